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


def enlist(watch: Watch) -> None:
    if count is not None:
        _watches.append(watch)


def note_step() -> None:
    if count is not None:
        count[0] += 1


def forget() -> None:
    _watches.clear()


def is_any_under_way() -> bool:
    return any(watch.is_checking for watch in list(_watches))


def causes() -> list[str]:
    return [cause for watch in list(_watches) for cause in watch.result.causes]


def added_to(result: Result) -> Result:
    """Return the process's result with the leaks that they have found."""
    leaks = [watch.result for watch in list(_watches) if watch.result.verdict == "leak"]
    return combining.with_own_checks(result, leaks) if leaks else result
