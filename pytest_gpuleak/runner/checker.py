"""The plugin of a process that runs tests: it checks each, and puts the result on its report."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Generator
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import pytest

from pytest_gpuleak import settings
from pytest_gpuleak.engine import repeats
from pytest_gpuleak.engine.check import Check
from pytest_gpuleak.engine.session import Session
from pytest_gpuleak.engine.watchdog import Watchdog
from pytest_gpuleak.meters.base import Leftovers, Peaks, Pools
from pytest_gpuleak.meters.meter_set import check_names
from pytest_gpuleak.meters.support import host_helper
from pytest_gpuleak.model import MeterStatus, Result
from pytest_gpuleak.report import ci, ignore
from pytest_gpuleak.report.baseline import Baseline
from pytest_gpuleak.runner import (
    internals,
    isolate,
    naming,
    notes,
    plans,
    policy,
    postponed,
    ranks,
    reports,
    requirements,
)
from pytest_gpuleak.runner.plans import Plan
from pytest_gpuleak.runner.rerun import Rerun
from pytest_gpuleak.runner.session_meters import SessionMeters
from pytest_gpuleak.runner.setup import Setup

if TYPE_CHECKING:
    from pytest_gpuleak.runner.child import Child
    from pytest_gpuleak.runner.reporter import Reporter

_EXCUSED = ("skipped", "xfailed", "not called")
_REMEDY = (
    "Mark the test no_leakcheck, or use --gpuleak-isolate so that a crash fails only this test."
)


class _Test:
    """The test in progress, until its result has gone out on a report."""

    def __init__(self, item: pytest.Item, plan: Plan) -> None:
        self.item, self.plan = item, plan
        self.result: Result | None = None
        self.trouble: str | None = None
        self.runs: Rerun | None = None
        self.delivered = False
        self.meters: list[dict[str, Any]] = []  # an isolated process's
        self.replay: Callable[[], None] | None = None


class Checker:
    """Wraps pytest's run of each test: docs/architecture.md, "Repeating a test"."""

    def __init__(self, config: pytest.Config, setup: Setup, reporter: Reporter | None) -> None:
        self._config, self._setup, self._reporter = config, setup, reporter
        self._child: Child | None = config.pluginmanager.get_plugin("gpuleak-child")
        self._has_ranks = ranks.rank() is not None
        self._baseline = Baseline(setup.baseline, setup.update_baseline) if setup.baseline else None
        self._test: _Test | None = None
        self._postponed: deque[_Test] = deque()
        self._log = os.dup(2)  # pytest is not capturing now
        config.add_cleanup(lambda: os.close(self._log))
        self._meters_sent: list[dict[str, Any]] = []
        self._repeated: deque[str] = deque(maxlen=3)
        self._allowed = settings.resolve(*setup.places).allow
        self._allowed_by_marker: dict[str, frozenset[str]] = {}
        self.meters = SessionMeters(config, setup.meters)
        config.add_cleanup(self.meters.close)
        if setup.fast and any(not meter.on_device for meter in self.meters.working(Peaks)):
            stack = ExitStack()
            config.add_cleanup(stack.close)
            stack.enter_context(host_helper.poller.kept())
        workers = getattr(config, "workerinput", {}).get("workercount", 1)
        self._session = Session(self.meters, self._accepts, setup.budget, workers)
        if self._child:
            self._session.learn(self._child.session)
        self.meters.add_project_hooks()
        self._share_meters()

    def _accepts(self, cause: str) -> bool:
        in_baseline = self._baseline is not None and self._baseline.knows(cause)
        return in_baseline or ignore.matches(cause, self._setup.ignore)

    def _share_meters(self) -> None:
        if self._reporter:
            self._reporter.expect(self.meters.statuses.values())

    def check_meters(self) -> None:
        """Refuse unknown and impossible meters, now that every conftest.py is known."""
        setup, meters = self._setup, self.meters
        meters.add_project_hooks()
        check_names("--gpuleak-meters", (word.lstrip("-") for word in setup.meters), meters.sources)
        check_names("--gpuleak-require", setup.require, meters.sources)
        if self._reporter:
            requirements.check_possible(setup.require, meters)
        self._share_meters()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> Generator[None, object, object]:
        if self._test:  # one of our own runs
            return (yield)
        plan = plans.plan(item, self._setup, self._has_ranks)
        self.meters.each(self.meters.working(Leftovers), lambda meter: meter.owner(item.nodeid))
        test = self._test = _Test(item, plan) if plan else None
        try:
            with ExitStack() as stack:
                if self._postponed:  # they will need the session's fixtures
                    session = item.session
                    stack.enter_context(internals.tearing_down_to(session, lambda n: n or session))
                if test and self._wants_isolation(test.plan):
                    self._isolate(test, nextitem)
                elif test and test.plan.settings:
                    self._check(test, nextitem, test.plan.settings)
                outcome = yield
            if nextitem is None:
                self._finish_postponed(may_run=True)
            return outcome
        finally:
            self._test = None
            self.meters.each(self.meters.awake(Pools), lambda meter: meter.idle())

    def _finish_postponed(self, may_run: bool) -> None:
        while self._postponed:
            test = self._test = self._postponed[0]
            item, runs, given = test.item, test.runs, test.plan.settings
            assert runs and test.result and given
            internals.report_as(item)
            test.replay = None
            if may_run and not (item.session.shouldfail or item.session.shouldstop):
                watchdog = Watchdog(runs.name, self._log, _REMEDY)
                try:
                    test.result = postponed.check_again(
                        test.result, runs, self._session, given, watchdog
                    )
                except pytest.exit.Exception:
                    raise
                except Exception as error:
                    test.result = _own_failure(item, error)
            self._postponed.popleft()
            following = self._postponed[0].item if self._postponed else None
            self._replay(test, following, runs.held(), runs.teardown)
        self._test = None

    @pytest.hookimpl(specname="pytest_runtest_protocol", tryfirst=True)
    def pytest_runtest_protocol_replay(self) -> bool | None:
        """The outer call runs nothing. It reports, inside the other plugins' wrappers."""
        if self._test and self._test.replay:
            self._test.replay()
            return True
        return None

    def _wants_isolation(self, plan: Plan) -> bool:
        possible = not (self._child or self._has_ranks)
        return self._setup.isolate and possible and not (plan.opted_out or plan.error)

    def _check(self, test: _Test, nextitem: pytest.Item | None, given: settings.Settings) -> None:
        """A wider fixture may have patched what we rely on. That must not end the test run."""
        item = test.item
        if given.allow != self._allowed:
            self._allowed_by_marker[item.nodeid] = given.allow
        if self._baseline:
            peaks = self._baseline.peak_limits(naming.name(item))
            if self._setup.update_baseline:
                peaks = {} if self._setup.baseline_peaks else None
            given = given if peaks is None else replace(given, baseline_peaks=peaks)
        try:
            runs = test.runs = Rerun(item, nextitem, self._has_ranks)
            check = Check(self._session, given, runs, self._setup.fast)
        except Exception as error:  # pytest goes on to run the test as usual
            test.result = _own_failure(item, error)
            return
        try:
            if self._run_first(test, runs, check):
                try:
                    watchdog = Watchdog(runs.name, self._log, _REMEDY)
                    result = repeats.finish(check, runs.repeat, watchdog)
                except pytest.exit.Exception:
                    raise
                except Exception as error:
                    result = _own_failure(item, error)
                test.result = None if runs.trouble else result
        except BaseException:
            if runs.call:  # interrupted in a repeat: the test itself has passed
                test.result = Result(runs.name, "inconclusive", "the run was interrupted")
                test.plan = test.plan._replace(opted_out=True)
            for report in runs.held():
                item.ihook.pytest_runtest_logreport(report=report)
            raise
        finally:
            for close in (check.close, runs.close):
                with suppress(Exception):
                    close()
        test.replay = lambda: self._replay(test, nextitem, runs.held(), runs.teardown)
        if check.is_postponed and (teardown := runs.teardown):
            self._postponed.append(test)
            if self._reporter and test.result:
                self._reporter.keep_place(test.result)
            test.replay = lambda: internals.finish_teardown(item, nextitem, teardown, log=False)

    def _run_first(self, test: _Test, runs: Rerun, check: Check) -> bool:
        """Returns whether repeats follow.

        Run 1 must be called as deep in the stack as they are. Libraries keep the stack of their
        latest call, as `torch.manual_seed` does, and a deeper one would look like growth.
        """
        runs.first(check)
        test.trouble = runs.trouble
        # A rank whose run failed still repeats: the others will wait for it.
        return not runs.trouble or self._has_ranks

    def _isolate(self, test: _Test, nextitem: pytest.Item | None) -> None:
        item = test.item
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        outcome = isolate.run(item, self._session)
        test.result, test.meters = outcome.result, outcome.meters
        test.trouble = next(filter(None, map(reports.trouble, outcome.reports)), None)
        test.replay = lambda: self._replay(
            test, nextitem, outcome.reports[:-1], outcome.reports[-1]
        )

    def _replay(
        self,
        test: _Test,
        nextitem: pytest.Item | None,
        held: list[pytest.TestReport],
        teardown: pytest.TestReport | None,
    ) -> None:
        item = test.item
        for report in held:
            item.ihook.pytest_runtest_logreport(report=report)
        if test.result and test.result.runs > 1 and not self._wants_isolation(test.plan):
            self._repeated.append(item.nodeid)
        if teardown:
            internals.finish_teardown(item, nextitem, teardown)
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self) -> None:
        if self._test and self._test.plan.error:
            pytest.fail(self._test.plan.error, pytrace=False)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed:
            for note in notes.on_failure(report, self._repeated, self._session.timeline):
                notes.attach(report, note)
        test = self._test
        if test is None:
            return
        so_far = test.runs.trouble if test.runs else None
        test.trouble = test.trouble or reports.trouble(report) or so_far
        is_call = report.when == "call" and not reports.is_subtest(report)
        if not test.delivered and (is_call or report.when not in ("setup", "call")):
            try:
                self._deliver(test, report)
            except Exception as error:
                payload = {"result": _own_failure(test.item, error).to_json(), "meters": []}
                vars(report)["gpuleak"] = payload
        if test.result and report.when != "setup" and self._config.getoption("xmlpath", None):
            report.user_properties = [*report.user_properties, *ci.junit_properties(test.result)]

    def _deliver(self, test: _Test, report: pytest.TestReport) -> None:
        item, plan = test.item, test.plan
        if test.result is None:
            never_ran = test.trouble in _EXCUSED and not plan.opted_out
            reason = (None if never_ran else plan.reason) or f"it {_tense(test.trouble)}"
            test.result = Result(naming.name(item), "unmeasured", reason)
        result, test.delivered = test.result, True
        result.file, line, _ = item.location
        result.worker = getattr(self._config, "workerinput", {}).get("workerid")
        if self._wants_isolation(plan):  # each test has had a process of its own
            result.after = {}
        result.line = None if line is None else line + 1
        if not self._child:  # its parent decides
            result.pytest_id = None if result.nodeid == item.nodeid else item.nodeid
            if result.verdict != "clean" or result.findings:
                result.command = naming.command(item)
            for share in result.shares:
                share.ignored = ignore.accepts(share, result.nodeid, self._setup.ignore)
            if self._baseline:
                self._baseline.compare(result)
            excused = plan.opted_out or (test.trouble or "").startswith(
                (*_EXCUSED, "failed", "needed a rerun")
            )
            policy.apply(result, report, self._setup, excused)
        vars(report)["gpuleak"] = {
            "result": result.to_json(),
            "meters": test.meters or self._changed_meters(),
        }

    def _changed_meters(self) -> list[dict[str, Any]]:
        statuses = self.meters.statuses.values()
        now = [vars(status).copy() for status in statuses]
        if now == self._meters_sent:
            return []
        self._meters_sent = now
        return list(map(MeterStatus.to_json, statuses))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtestloop(self) -> Generator[None, object, object]:
        try:
            return (yield)
        finally:  # if it was cut short
            self._finish_postponed(may_run=False)

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self) -> None:
        leftovers = self.meters.each(
            self.meters.working(Leftovers), lambda meter: list(meter.leftovers(self._is_allowed))
        )
        found = [(owner, finding.to_json()) for some in leftovers for owner, finding in some]
        if self._reporter:
            self._reporter.add_leftovers(found)
        elif self._child:
            self._child.send("leftovers", found)
            self._child.send("session", self._session.to_json())
        else:
            self._config.workeroutput["gpuleak"] = found  # type: ignore[attr-defined]

    def _is_allowed(self, owner: str | None, handle_type: str) -> bool:
        return handle_type.lower() in self._allowed_by_marker.get(owner or "", self._allowed)


def _own_failure(item: pytest.Item, error: Exception) -> Result:
    reason = f"the check itself failed: {type(error).__name__}: {error}"
    return Result(item.nodeid, "inconclusive", reason)


def _tense(trouble: str | None) -> str:
    trouble = trouble or "not called"
    return f"was {trouble}" if trouble in ("skipped", "not called") else trouble
