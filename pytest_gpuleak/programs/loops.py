"""`steps`: the check for a `for` loop, such as a training loop."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, Generic, TypeVar

from pytest_gpuleak import api, settings
from pytest_gpuleak.checking.session import Session
from pytest_gpuleak.meters.custom import Meter
from pytest_gpuleak.meters.opening import open_meters
from pytest_gpuleak.programs.watching import Program, Watch

_T = TypeVar("_T")
_END: Any = object()


class Steps(Generic[_T]):
    """Each `for` loop over it yields each item once, and is checked by itself."""

    def __init__(
        self, iterable: Iterable[_T], meters: str | Iterable[str | Meter], given: settings.Settings
    ) -> None:
        self._iterable, self._meters, self._settings = iterable, meters, given
        self._first_pass = [iter(iterable)]  # made now, so that what is not iterable fails here
        self._own: Iterator[_T] | None = None
        self._watch: Watch | None = None

    @property
    def result(self) -> api.Outcome:
        """What is known so far."""
        if self._watch:
            return self._watch.result
        return api.Outcome("steps", "inconclusive", "the loop has not run", runs=0)

    def __iter__(self) -> Iterator[_T]:
        return self._own or self._loop()

    def __next__(self) -> _T:
        self._own = self._own or self._loop()
        return next(self._own)

    def _loop(self) -> Iterator[_T]:
        __tracebackhide__ = True
        items = self._first_pass.pop() if self._first_pass else iter(self._iterable)
        session = Session(open_meters(self._meters))
        program = Program.at(sys._getframe(1), True)
        watch = self._watch = Watch(session, self._settings, program)
        try:
            watch.begin()
            # In a box, so that no variable of ours keeps hold of the item.
            while (box := [next(items, _END)])[0] is not _END:
                yield box.pop()
                watch.step()
                if watch.result.verdict == "leak" and watch.would_fill_memory():
                    break
        except GeneratorExit:  # a `break`, at which nothing can be raised
            if watch.close().verdict == "leak":
                warnings.warn(str(self.result), stacklevel=2)
            raise
        finally:
            watch.close()
        api.enforce(self.result)


def steps(
    iterable: Iterable[_T], *, meters: str | Iterable[str | Meter] = (), **keywords: object
) -> Steps[_T]:
    """Yield each item once, and take each pass through the loop as a run.

    A leak is logged when it is confirmed. When the items end, or for safety sooner, it raises
    AssertionError. The keywords are those of `check`, and the returned object has the `result`.
    """
    return Steps(iterable, meters, settings.resolve(settings.parse(keywords), marked=True))
