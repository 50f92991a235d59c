"""Every use of pytest's and pluggy's private parts, but for the test item's (item_state.py)."""

from __future__ import annotations

import functools
import logging
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import pytest
from _pytest import junitxml, runner
from _pytest.logging import catching_logs

PACKAGE = "pytest_gpuleak"
Proceed = Callable[[Mapping[str, object]], object]


def ini_value(config: pytest.Config, key: str) -> object:
    try:
        return config.getini(key)
    except (TypeError, pytest.UsageError):  # TOML has types, and 4096 is as good as "4096"
        return config._inicfg[key].value


def _id_of(item: pytest.Item) -> Any:
    return getattr(item, "id", item.nodeid)  # an object of its own since pytest 9.2


def call_deeper(function: Callable[[], None], frames: int) -> None:
    """So many frames further down the stack."""
    return call_deeper(function, frames - 1) if frames > 1 else function()


def show_line(config: pytest.Config, line: str) -> None:
    terminal = config.pluginmanager.get_plugin("terminalreporter")
    if terminal and not hasattr(config, "workerinput"):
        terminal.ensure_newline()
        terminal.write_line(f"\n{line}" if terminal._tw.width_of_current_line else line)
        terminal.flush()


@contextmanager
def intercepting(
    config: pytest.Config,
    handlers: Mapping[str, Callable[[Mapping[str, Any], Proceed], object]],
    filters: Mapping[str, Callable[[Any], bool]],
) -> Iterator[None]:
    """Send calls of the named hooks to a handler, which decides whether plugins get them.

    A filter picks the implementations of a hook that are called.
    """
    manager = config.pluginmanager
    original = manager._inner_hookexec

    def hookexec(name: str, methods: Any, arguments: Mapping[str, object], first: bool) -> object:
        __tracebackhide__ = True
        if name in filters:
            methods = list(filter(filters[name], methods))
        if name not in handlers:
            return original(name, methods, arguments, first)
        result = handlers[name](arguments, lambda given: original(name, methods, given, first))
        return result if first or result is not None else []

    manager._inner_hookexec = hookexec  # type: ignore[assignment]
    try:
        yield
    finally:
        manager._inner_hookexec = original


@contextmanager
def tearing_down_to(session: pytest.Session, node: Callable[[Any], Any]) -> Iterator[None]:
    """Given the next test, `node` says whose fixtures a tear-down is to leave up."""
    state: Any = session._setupstate
    tear_down, earlier = state.teardown_exact, vars(state).get("teardown_exact")
    state.teardown_exact = lambda nextitem: tear_down(node(nextitem))
    try:
        yield
    finally:
        del state.teardown_exact
        if earlier:
            state.teardown_exact = earlier


@contextmanager
def reporting_as(item: pytest.Item) -> Iterator[None]:
    """A worker of pytest-xdist sends reports only for the test that it takes to be running.
    Afterwards it tells the scheduler that this test has ended, so it must get its own back."""
    with ExitStack() as stack:
        for plugin in item.config.pluginmanager.get_plugins():
            if type(plugin).__name__ == "WorkerInteractor":
                stack.callback(setattr, plugin, "item_index", plugin.item_index)
                plugin.item_index = item.session.items.index(item)
        yield


def _fixture_finished_by(finalizer: object) -> pytest.FixtureDef[Any] | None:
    if isinstance(finalizer, functools.partial):
        fixture = getattr(finalizer.func, "__self__", None)
        if isinstance(fixture, pytest.FixtureDef):
            return fixture
    return None


def wider_fixtures(session: pytest.Session) -> Iterator[pytest.FixtureDef[Any]]:
    """The fixtures that are up between two tests."""
    for finalizers, _ in session._setupstate.stack.values():
        for fixture in map(_fixture_finished_by, finalizers):
            if fixture is not None and fixture.cached_result is not None:
                yield fixture


def fixtures_of(item: pytest.Item) -> Iterator[pytest.FixtureDef[Any]]:
    info = getattr(item, "_fixtureinfo", None)
    return (definitions[-1] for definitions in (info.name2fixturedefs if info else {}).values())


def other_finalizers(item: pytest.Item) -> Iterator[tuple[str, list[Any]]]:
    """Those of the session, module and class, and unittest's clean-ups, each with a name."""
    for node, (finalizers, _) in item.session._setupstate.stack.items():
        yield type(node).__name__.lower(), finalizers
    owners = ((getattr(item, "cls", None), "_class"), (sys.modules.get("unittest.case"), "_module"))
    for owner, scope in owners:
        if (cleanups := getattr(owner, f"{scope}_cleanups", None)) is not None:
            yield f"unittest.{scope[1:]}", cleanups


def all_finalizers(fixture: pytest.FixtureDef[Any]) -> list[Callable[[], object]]:
    return fixture._finalizers


def own_finalizers(fixture: pytest.FixtureDef[Any]) -> list[Callable[[], object]]:
    """Those that the fixture's author asked for, by `yield` or `addfinalizer`."""
    return [
        finalizer
        for finalizer in fixture._finalizers
        if _fixture_finished_by(finalizer) is None
        and getattr(finalizer, "__module__", None) != "_pytest.fixtures"
        and not getattr(getattr(finalizer, "func", None), "__module__", "").startswith(PACKAGE)
    ]


def drop_spent_finalizers(session: pytest.Session) -> None:
    """Each set-up of a function's fixture leaves a finalizer on the wider ones that it uses."""
    for fixture in wider_fixtures(session):
        fixture._finalizers[:] = [
            finalizer
            for finalizer in fixture._finalizers
            if (dependant := _fixture_finished_by(finalizer)) is None
            or dependant.cached_result is not None
        ]


def session_records(config: pytest.Config) -> list[list[Any]]:
    """Lists that pytest appends to in every run of a test, for the whole session."""
    records: list[Any] = [config.hook.pytest_warning_recorded._call_history]
    if xml := config.stash.get(junitxml.xml_key, None):
        records.append(xml.global_properties)
    return records


def add_junit_properties(config: pytest.Config, properties: Iterable[tuple[str, str]]) -> None:
    """For the whole suite."""
    if xml := config.stash.get(junitxml.xml_key, None):
        for name, value in properties:
            xml.add_global_property(name, value)


def tmp_path_factory(config: pytest.Config) -> pytest.TempPathFactory | None:
    return getattr(config, "_tmp_path_factory", None)


def forget_failed_subtests(item: pytest.Item) -> None:
    """pytest 9 counts them on the side, and would fail the first run's report over a repeat's."""
    with suppress(ImportError, KeyError):
        from _pytest.subtests import failed_subtests_key

        counts: dict[Any, int] = item.config.stash[failed_subtests_key]
        counts.pop(_id_of(item), None)


@contextmanager
def logs_muted(config: pytest.Config) -> Iterator[None]:
    """Keep repeats out of the live log and the log file."""
    plugin = config.pluginmanager.get_plugin("logging-plugin")
    handlers = [plugin.log_cli_handler, plugin.log_file_handler] if plugin else []
    nothing = logging.Filter("\0")
    for handler in handlers:
        handler.addFilter(nothing)
    try:
        yield
    finally:
        for handler in handlers:
            handler.removeFilter(nothing)


@contextmanager
def _capturing_teardown(item: pytest.Item) -> Iterator[None]:
    manager = item.config.pluginmanager
    with ExitStack() as stack:
        if capture := manager.get_plugin("capturemanager"):
            stack.enter_context(capture.item_capture("teardown", item))
        if logs := manager.get_plugin("logging-plugin"):
            handler = stack.enter_context(catching_logs(logs.report_handler, logs.log_level))
            handler.reset()
            stack.callback(
                lambda: item.add_report_section(
                    "teardown", "log", handler.stream.getvalue().strip()
                )
            )
        runner._update_current_test_var(item, "teardown")
        stack.callback(runner._update_current_test_var, item, None)
        yield


def finish_teardown(
    item: pytest.Item, nextitem: pytest.Item | None, report: pytest.TestReport, log: bool = True
) -> None:
    """Tear down the wider fixtures that the next test does not need, and log the report."""
    session, state = item.session, item.session._setupstate
    if session.shouldfail or session.shouldstop:
        nextitem = None
    call = None
    if list(state.stack) != (nextitem.listchain() if nextitem else [])[: len(state.stack)]:
        known = len(item._report_sections)
        stops = (pytest.exit.Exception, KeyboardInterrupt)
        with _capturing_teardown(item):
            call = pytest.CallInfo.from_call(
                lambda: state.teardown_exact(nextitem), "teardown", stops
            )
        report.duration += call.duration
        report.sections += [
            (f"Captured {key} {when}", text) for when, key, text in item._report_sections[known:]
        ]
        if call.excinfo and report.passed:
            failure = pytest.TestReport.from_item_and_call(item, call)
            report.outcome, report.longrepr = failure.outcome, failure.longrepr
    if log:
        item.ihook.pytest_runtest_logreport(report=report)
    if log and call and runner.check_interactive_exception(call, report):
        item.ihook.pytest_exception_interact(node=item, call=call, report=report)
