"""The check without pytest: for scripts, notebooks and one block inside a test."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Iterable

from pytest_gpuleak import settings, units
from pytest_gpuleak.engine.check import Check
from pytest_gpuleak.engine.subject import RepeatError, Subject
from pytest_gpuleak.meters import built_in
from pytest_gpuleak.meters.custom import CustomSource, Meter
from pytest_gpuleak.meters.panel import Panel, Selection, check_names
from pytest_gpuleak.model import Result
from pytest_gpuleak.report import text


class Outcome(Result):
    """A result whose `str` is the report."""

    def __str__(self) -> str:
        return text.report(self) or f"Clean after {units.plural(self.runs, 'run')}"


class _Function(Subject):
    def __init__(self, function: Callable[[], object]) -> None:
        self._function = function
        self.name = getattr(function, "__qualname__", type(function).__name__)
        self.file = getattr(getattr(function, "__code__", None), "co_filename", None)

    def repeat(self, traced: bool = False) -> None:
        try:
            self._function()
        except Exception as error:
            raise RepeatError(f"failed: {type(error).__name__}: {error}") from None

    def roots(self) -> Iterable[tuple[str, object]]:
        return [(self.name, self._function)]


def _panel(wanted: object) -> Panel:
    given = wanted if isinstance(wanted, (list, tuple)) else [wanted]
    own = [CustomSource(meter) for meter in given if isinstance(meter, Meter)]
    names = units.parse_list([name for name in given if not isinstance(name, Meter)])
    sources = [*built_in(), *own]
    check_names("meters", (name.lstrip("-") for name in names), (s.name for s in sources))
    selection = Selection(names)
    if selection.included:
        selection.included |= {source.name for source in own}
    panel = Panel(selection)
    try:
        for source in sources:
            panel.add(source)
    except BaseException:
        panel.close()
        raise
    return panel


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
    panel = _panel(meters if isinstance(meters, (str, Meter)) else list(meters))
    try:
        running = Check(panel, resolved, _Function(fn))
        try:
            _call_first(fn)
            return Outcome(**vars(running.finish()))
        finally:
            running.close()
    finally:
        panel.close()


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
    """As `check`, but raise AssertionError for a leak, or if nothing could be measured."""
    __tracebackhide__ = True
    result = check(fn, meters=meters, **keywords)
    if result.verdict in ("leak", "unmeasured"):
        raise AssertionError(str(result))
    if result.verdict == "inconclusive":
        warnings.warn(str(result), stacklevel=2)
    return result
