"""`steps`: the check for a loop whose passes cannot be repeated, such as a training loop."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from time import perf_counter
from types import FrameType
from typing import Any, Generic, TypeVar

from pytest_gpuleak import api, settings
from pytest_gpuleak.engine.check import Check
from pytest_gpuleak.engine.recording import Stop
from pytest_gpuleak.engine.session import Session
from pytest_gpuleak.engine.subject import Subject
from pytest_gpuleak.explain import frames
from pytest_gpuleak.meters.custom import Meter
from pytest_gpuleak.model import Result

_T = TypeVar("_T")
_END: Any = object()
_REST = 25  # after a clean stretch, the loop runs unwatched for this many times what watching cost
_STEPS_AT_REST = 100  # and for at least so many steps
_STEPS_IN_A_LATER_STRETCH = 24  # so that it sees what happens in every tenth step, twice


class _Body(Subject):
    def __init__(self, caller: FrameType) -> None:
        frame: FrameType | None = caller
        while frame and not frames.is_users(frame.f_code.co_filename, None):  # a progress bar's
            frame = frame.f_back
        self.caller = frame = frame or caller
        self.file = frame.f_code.co_filename
        self.name = f"{frames.display_path(self.file)}:{frame.f_lineno}"


class Steps(Generic[_T]):
    """Yields each item once. Stretches of the loop are checked, each pass as a run.

    Attributes:
        result: the worst verdict of any stretch so far.
    """

    def __init__(
        self, iterable: Iterable[_T], meters: str | Iterable[str | Meter], given: settings.Settings
    ) -> None:
        self._items, self._meters, self._settings = iter(iterable), meters, given
        self._steps, self._ended, self._cost = 0, False, 0.0
        self._own: Iterator[_T] | None = None
        self.result = api.Outcome("steps", "inconclusive", "the loop has not run", runs=0)

    def __iter__(self) -> Iterator[_T]:
        return self._own or self._loop()

    def __next__(self) -> _T:
        self._own = self._own or self._loop()
        return next(self._own)

    def _one(self) -> Iterator[_T]:
        """The next item, of which no variable of ours keeps hold."""
        box = [next(self._items, _END)]
        self._ended = box[0] is _END
        if not self._ended:
            self._steps += 1
            yield box.pop()

    def _loop(self) -> Iterator[_T]:
        __tracebackhide__ = True
        body, given = _Body(sys._getframe(1)), self._settings
        try:
            with closing(api.open_meters(self._meters)) as meters:
                session = Session(meters)
                while not self._ended:
                    self._cost = 0.0
                    found = yield from self._stretch(session, given, body)
                    if found and found.leaks and self._is_unsafe(session, found):
                        break
                    given = replace(
                        given,
                        min_runs=min(
                            given.max_runs, max(given.min_runs, _STEPS_IN_A_LATER_STRETCH)
                        ),
                    )
                    until, rested = perf_counter() + _REST * self._cost, 0
                    while not self._ended and (rested < _STEPS_AT_REST or perf_counter() < until):
                        yield from self._one()
                        rested += 1
                        if found and found.leaks and self._is_unsafe(session, found):
                            self._ended = True
        except GeneratorExit:  # a `break`, at which nothing can be raised
            if self.result.verdict == "leak":
                warnings.warn(str(self.result), stacklevel=2)
            raise
        finally:
            self.result.runs, body.caller = self._steps, None
        api.enforce(self.result)

    @staticmethod
    def _is_unsafe(session: Session, leak: Result) -> bool:
        rates = {"host" if what == "pinned" else what: n for what, n in leak.amounts().items()}
        return not session.allowance.fits(rates, 2) or Stop.SAFETY.value in (leak.reason or "")

    def _stretch(
        self, session: Session, given: settings.Settings, body: _Body
    ) -> Generator[_T, None, Result | None]:
        began = perf_counter()
        with closing(Check(session, given, body)) as check, closing(check.runs()) as runs:
            self._cost += perf_counter() - began
            try:
                while True:
                    yield from self._one()
                    if self._ended:
                        break
                    began = perf_counter()
                    if check.executions == 1:
                        check.end_first_run()
                    next(runs)
                    self._cost += perf_counter() - began
            except StopIteration as end:
                return self._keep(end.value)
            finally:
                if check.executions > 1 and runs.gi_frame:  # type: ignore[attr-defined]
                    self._keep(self._without_another_run(check, runs))
        return None

    @staticmethod
    def _without_another_run(check: Check, runs: Iterator[bool]) -> Result:
        check.end(Stop.END, "the loop had too few steps to judge")
        while True:
            try:
                next(runs)
            except StopIteration as end:
                return end.value  # type: ignore[no-any-return]

    def _keep(self, found: Result) -> Result:
        """A stretch that the loop's end cut short does not unsettle an earlier one."""
        order = ("inconclusive", "unmeasured", "clean", "leak")
        earlier = self.result
        if order.index(found.verdict) >= order.index(earlier.verdict) and earlier.verdict != "leak":
            self.result = api.Outcome(**vars(found))
            self.result.findings += [f for f in earlier.findings if f.kind in ("peak", "kept")]
        return found


def steps(
    iterable: Iterable[_T], *, meters: str | Iterable[str | Meter] = (), **keywords: object
) -> Steps[_T]:
    """Yield each item once, and take each pass through the loop as a run.

    When the items end, or for safety sooner, raise AssertionError if the loop leaks. The keywords
    are those of `check`, and the object that is returned has the `result`.
    """
    given = settings.resolve(settings.parse(keywords), marked=True)
    return Steps(iterable, meters, replace(given, may_run_long=False))
