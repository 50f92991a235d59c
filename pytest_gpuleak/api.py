"""The check without pytest: for scripts, notebooks and one block inside a test."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Iterable
from contextlib import closing

from pytest_gpuleak import settings, units
from pytest_gpuleak.checking import repeats
from pytest_gpuleak.checking.check import Check
from pytest_gpuleak.checking.repeats import RankGroup, RepeatError
from pytest_gpuleak.checking.session import Session
from pytest_gpuleak.checking.watchdog import Watchdog
from pytest_gpuleak.heap.roots import Root
from pytest_gpuleak.meters.custom import Meter
from pytest_gpuleak.meters.opening import open_meters
from pytest_gpuleak.model import Result
from pytest_gpuleak.report import text
from pytest_gpuleak.subject import Subject

_STANDARD_ERROR = 2


class Outcome(Result):
    """A result whose `str` is the report."""

    def __str__(self) -> str:
        return text.report(self) or f"Clean after {units.plural(self.runs, 'run')}"


class _Function(Subject):
    def __init__(self, function: Callable[[], object]) -> None:
        self._function = function
        self.name = getattr(function, "__qualname__", type(function).__name__)
        self.file = getattr(getattr(function, "__code__", None), "co_filename", None)

    def repeat(self, traced: bool) -> None:
        try:
            self._function()
        except Exception as error:
            raise RepeatError(f"failed: {type(error).__name__}: {error}") from None

    def roots(self) -> Iterable[Root]:
        module = getattr(self._function, "__module__", None)
        dotted = ".".join(filter(None, [module, self.name.replace(".<locals>", "")]))
        return [Root(dotted, self.name, self._function)]


def check(
    fn: Callable[[], object], *, meters: str | Iterable[str | Meter] = (), **keywords: object
) -> Outcome:
    """Call `fn` repeatedly and return the result; its attributes are a JSON report's keys.

    The keywords are those of the `leakcheck` marker. `meters` selects built-in meters by name,
    as --gpuleak-meters does, and adds `Meter` objects. If the first call raises, so does this.
    """
    if not callable(fn):
        raise TypeError(f"check() takes a function to call, not {type(fn).__name__}")
    resolved = settings.resolve(settings.parse(keywords), marked=True)
    subject = _Function(fn)
    with (
        closing(open_meters(meters)) as opened,
        closing(Check(Session(opened), resolved, subject)) as running,
    ):
        _call_first(fn)
        watchdog = Watchdog(subject.name, _STANDARD_ERROR, "The function must bear being repeated.")
        return Outcome(**vars(repeats.finish(running, subject.repeat, watchdog, RankGroup())))


def _call_first(fn: Callable[[], object]) -> None:
    returned = fn()
    if inspect.iscoroutine(returned) or inspect.isgenerator(returned):
        returned.close()
        raise TypeError(
            f"calling the function made a {type(returned).__name__} and ran none of it: "
            "pass one that does, such as `lambda: asyncio.run(fn())`"
        )


def assert_no_leak(
    fn: Callable[[], object], *, meters: str | Iterable[str | Meter] = (), **keywords: object
) -> Outcome:
    """As `check`, but raise AssertionError for a leak, an exceeded limit, or nothing measured."""
    __tracebackhide__ = True
    result = check(fn, meters=meters, **keywords)
    enforce(result)
    return result


def enforce(result: Outcome) -> None:
    __tracebackhide__ = True
    kinds = {finding.kind for finding in result.findings}
    if result.verdict in ("leak", "unmeasured") or kinds & {"peak", "kept"}:
        raise AssertionError(str(result))
    if result.verdict == "inconclusive" or "unmeasured-limit" in kinds:
        warnings.warn(str(result), stacklevel=3)
