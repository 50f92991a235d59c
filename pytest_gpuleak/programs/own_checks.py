"""What `gpuleak run` knows of a program's own `steps()` and `watch()`."""

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING, Any

from pytest_gpuleak.model import Result
from pytest_gpuleak.programs import combining

if TYPE_CHECKING:
    from pytest_gpuleak.programs.watching import Watch

count: list[Any] | None = None  # of their steps, as its first entry; None unless under `run`
_watches: deque[Watch] = deque(maxlen=16)
_earlier_leaks: dict[tuple[str, ...], Result] = {}  # of older watches, by their causes


def enlist(watch: Watch) -> None:
    if count is not None:
        if len(_watches) == _watches.maxlen and (oldest := _watches[0].result).verdict == "leak":
            _earlier_leaks[tuple(oldest.causes)] = oldest
        _watches.append(watch)


def note_step() -> None:
    if count is not None:
        count[0] += 1


def forget() -> None:
    _watches.clear()
    _earlier_leaks.clear()


def is_any_under_way() -> bool:
    return any(watch.is_checking for watch in list(_watches))


def _leaks() -> list[Result]:
    latest = (watch.result for watch in list(_watches))
    return [*_earlier_leaks.values(), *(result for result in latest if result.verdict == "leak")]


def causes() -> list[str]:
    return [cause for result in _leaks() for cause in result.causes]


def added_to(result: Result) -> Result:
    """Return the process's result with the leaks that they have found."""
    leaks = _leaks()
    return combining.with_own_checks(result, leaks) if leaks else result
