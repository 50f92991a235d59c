"""Running one test item several times, while pytest and its plugins see it reported once."""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from types import FunctionType, ModuleType
from typing import Any

import pytest

from pytest_gpuleak.checking.check import Check
from pytest_gpuleak.checking.repeats import RepeatError
from pytest_gpuleak.heap import frames
from pytest_gpuleak.heap.roots import Root, Tools
from pytest_gpuleak.meters.support import process
from pytest_gpuleak.report.text import printable
from pytest_gpuleak.runner import internals, naming, other_plugins, random_state
from pytest_gpuleak.runner.internals import Proceed
from pytest_gpuleak.runner.item_state import ItemState
from pytest_gpuleak.runner.recompiles import Recompiles
from pytest_gpuleak.runner.reports import is_subtest, trouble
from pytest_gpuleak.runner.temporary_folders import TemporaryFolders
from pytest_gpuleak.subject import Subject

_FIRST_PROGRESS, _PROGRESS_EVERY = 2.0, 10.0
_TRACING_SLOWDOWN = 50
_UNHEARD = (
    "pytest_runtest_logstart",
    "pytest_runtest_logfinish",
    "pytest_exception_interact",
    "pytest_warning_recorded",
)
_FILTERS = {
    "pytest_runtest_makereport": other_plugins.is_pytests,
    "pytest_runtest_protocol": other_plugins.leaves_the_run_to_pytest,
}


def _cause(report: pytest.TestReport) -> str:
    crash = getattr(report.longrepr, "reprcrash", None)
    if isinstance(report.longrepr, tuple):
        return report.longrepr[2]
    lines = (crash.message if crash else report.longreprtext).strip().splitlines()
    return lines[0][:200] if lines else "no message"


def _setup_of(arguments: Mapping[str, Any]) -> tuple[str, Callable[[Callable[[], None]], None]]:
    """A fixture's name, and how to be called first at its tear-down."""
    return arguments["fixturedef"].argname, arguments["fixturedef"].addfinalizer


def _ignore(arguments: Mapping[str, Any], proceed: Proceed) -> None:
    pass


def _extend_timeout(arguments: Mapping[str, Any], proceed: Proceed) -> object:
    limits = arguments["settings"]
    longer = limits._replace(timeout=limits.timeout * _TRACING_SLOWDOWN)
    return proceed({**arguments, "settings": longer})


class Rerun(Subject):
    """One test item as the subject of a check.

    Attributes:
        trouble: why the first run cannot be followed by repeats.
        setup, call, teardown: the first run's reports that are held back until there is a result.
    """

    def __init__(self, item: pytest.Item, nextitem: pytest.Item | None, has_ranks: bool) -> None:
        self.name, self.file = naming.name(item), str(item.path)
        self.trouble: str | None = None
        self.setup: pytest.TestReport | None = None
        self.call: pytest.TestReport | None = None
        self.teardown: pytest.TestReport | None = None
        self._item, self._nextitem, self._has_ranks = item, nextitem, has_ranks
        self.others_follow = nextitem is not None
        self._state = ItemState(item)
        self._generators: list[Any] = []
        self._recompiles: Recompiles | None = None
        self._first_reports: list[pytest.TestReport] = []
        self._holds_setup = self._was_set_up = False
        self._folders = TemporaryFolders(item.config)
        self._next_progress = _FIRST_PROGRESS
        self._failure: str | None = None

    def _run(self, handlers: Mapping[str, Any], filters: Mapping[str, Any]) -> None:
        item = self._item

        def down_to(nextitem: Any) -> Any:
            """Its tear-down stops at its own fixtures, whichever test is next."""
            return item.parent if self._has_ranks or not self.trouble else nextitem

        with (
            internals.intercepting(item.config, handlers, filters),
            internals.tearing_down_to(item.session, down_to),
        ):
            item.config.hook.pytest_runtest_protocol(item=item, nextitem=self._nextitem)

    def first(self, check: Check) -> None:
        """The test's own run. Its passing call and its tear-down are held back.

        If the verdict rests on it, so is its set-up: other plugins keep what they are sent.
        """

        def set_up_fixture(arguments: Mapping[str, Any], proceed: Proceed) -> object:
            __tracebackhide__ = True
            fixture = arguments["fixturedef"]
            with ExitStack() as stack:
                if fixture.scope != "function":
                    with suppress(Exception):  # whatever we rely on may have been patched
                        stack.enter_context(check.own_run.setting_up(*_setup_of(arguments)))
                return proceed(arguments)

        self._holds_setup = check.judges_first_run
        self._run(
            {
                "pytest_runtest_logreport": self._hold,
                "pytest_runtest_logfinish": _ignore,
                "pytest_enter_pdb": self._note_debugger,
                "pytest_runtest_setup": self._note_setup,
                "pytest_fixture_setup": set_up_fixture,
            },
            {},
        )
        if self.call is None:
            self.trouble = self.trouble or "not called"
        self._state.after_first_run()

    def _hold(self, arguments: Mapping[str, Any], proceed: Proceed) -> None:
        report = arguments["report"]
        self.trouble = self.trouble or trouble(report)
        self._first_reports.append(report)
        if self.setup and (self.trouble or is_subtest(report)):
            proceed({"report": self.setup})
            self.setup = None
        if report.when == "setup" and self._holds_setup and not self.trouble:
            self.setup = report
        elif report.when == "teardown":
            if self.teardown:  # pytest-rerunfailures has begun again
                proceed({"report": self.teardown})
            self.teardown = report
        elif report.when == "call" and not self.trouble and not is_subtest(report):
            self.call = report
        else:
            proceed(arguments)

    def _note_setup(self, arguments: Mapping[str, Any], proceed: Proceed) -> object:
        __tracebackhide__ = True
        if self._was_set_up:
            self.trouble = "needed a rerun"
        self._was_set_up = True
        return proceed(arguments)

    def _note_debugger(self, arguments: Mapping[str, Any], proceed: Proceed) -> object:
        self.trouble = self.trouble or "stopped in the debugger"
        return proceed(arguments)

    @contextmanager
    def _unheard(self) -> Iterator[None]:
        config = self._item.config
        with ExitStack() as stack:
            stack.enter_context(internals.logs_muted(config))
            stack.enter_context(self._folders.for_a_repeat())
            stack.enter_context(other_plugins.same_examples(self._item))
            if config.getoption("capture", "no") != "fd" or config.getoption("setupshow", False):
                stack.enter_context(process.silenced())
            yield

    def repeat(self, traced: bool) -> None:
        handlers: dict[str, Any] = dict.fromkeys(_UNHEARD, _ignore)
        handlers["pytest_runtest_logreport"] = self._inspect
        if traced:
            handlers["pytest_timeout_set_timer"] = _extend_timeout
        self._failure = None
        with self._unheard():
            try:
                self._run(handlers, _FILTERS)
            finally:
                self._state.reset()
        if self._failure:
            if not self.trouble:
                internals.forget_failed_subtests(self._item)
            raise RepeatError(self._failure)

    def _inspect(self, arguments: Mapping[str, Any], proceed: Proceed) -> None:
        report = arguments["report"]
        if not self._failure and (how := trouble(report)):
            self._failure = f"{how}, so it cannot be repeated: {_cause(report)}"

    def held(self) -> list[pytest.TestReport]:
        """The reports that are still to be logged, but for the tear-down's."""
        return [report for report in (self.setup, self.call) if report]

    def before_repeats(self) -> None:
        self._generators, self._recompiles = random_state.save(), Recompiles()

    def doubt(self, repeats: int) -> str | None:
        return self._recompiles.doubt(repeats) if self._recompiles else None

    def resume(self) -> None:
        """For more repeats after `close`, when no test is left to run."""
        self.others_follow, self._next_progress = False, _FIRST_PROGRESS
        self._state.resume()

    def close(self) -> None:
        random_state.restore(self._generators)
        self._state.restore()
        if self._recompiles:
            self._recompiles.give_back()

    def roots(self) -> Iterator[Root]:
        for fixture in internals.wider_fixtures(self._item.session):
            value = fixture.cached_result[0] if fixture.cached_result else None
            dotted, text = (
                f"{fixture.func.__module__}.{fixture.argname}",
                f"fixture {fixture.argname}",
            )
            finalizers = internals.own_finalizers(fixture)
            # A factory with a tear-down keeps what it makes, on purpose.
            cleans_up = type(value) is FunctionType and bool(finalizers)
            yield Root(dotted, text, value, has_teardown=cleans_up)
            pending = internals.all_finalizers(fixture)
            yield Root(dotted, f"the tear-down of {text}", pending, has_teardown=True)
        for name, pending in internals.other_finalizers(self._item):
            yield Root(f"{name}.finalizers", f"the tear-down of {name}", pending, has_teardown=True)

    def tools(self) -> Tools:
        """The installed plugins. One that is a whole package, or named as a plugin, owns it all."""
        manager = self._item.config.pluginmanager
        modules, objects = [], []
        for plugin in manager.get_plugins():
            is_module = isinstance(plugin, ModuleType)
            name = plugin.__name__ if is_module else type(plugin).__module__
            file = getattr(sys.modules.get(name), "__file__", None)
            if file and not frames.is_users(file, self.file):
                package = name.partition(".")[0]
                modules.append(package if "pytest" in package else name)
                objects += [] if is_module else [plugin]
        return Tools(set(modules), [*objects, self._item.config, self._item.session])

    def overhead(self) -> int:
        """The reports, and the three values of PYTEST_CURRENT_TEST, which libc never frees."""
        seen = {id(self._item.nodeid), id(self._item.location), *map(id, self._item.keywords)}
        size, waiting = 3 * (len(self._item.nodeid) + 96), list[object](self._first_reports)
        while waiting:
            part = waiting.pop()
            if id(part) not in seen and type(part) is not type and part is not None:
                seen.add(id(part))
                size += -(-sys.getsizeof(part) // 16) * 16
                if isinstance(part, (pytest.TestReport, dict, list, tuple)):
                    waiting += gc.get_referents(part)
        return size + self._state.pytests_share()

    def progress(self, runs: int, seconds: float) -> bool:
        is_due = seconds >= self._next_progress and runs > 1
        if is_due:
            self._next_progress = seconds + _PROGRESS_EVERY
            line = f"gpuleak: still checking {printable(self.name)}: {runs} runs, {seconds:.0f} s"
            internals.show_line(self._item.config, line)
        return is_due
