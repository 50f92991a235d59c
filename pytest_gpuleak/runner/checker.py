"""The plugin of a process that runs tests: it checks each, and puts the result on its report."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Generator
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import pytest

from pytest_gpuleak import settings
from pytest_gpuleak.account import out_of_memory
from pytest_gpuleak.checking import repeats
from pytest_gpuleak.checking.check import Check
from pytest_gpuleak.checking.repeats import RankGroup
from pytest_gpuleak.checking.session import Session
from pytest_gpuleak.checking.watchdog import Watchdog
from pytest_gpuleak.heap.frames import Shown
from pytest_gpuleak.meters.base import Leftovers, Pools, Source
from pytest_gpuleak.meters.meter_set import check_names
from pytest_gpuleak.meters.support import requirements
from pytest_gpuleak.model import Result
from pytest_gpuleak.ranks.crew import ApartError
from pytest_gpuleak.report import account, ci, ignore
from pytest_gpuleak.report.baseline import Baseline
from pytest_gpuleak.runner import internals, isolate, naming, notes, plans, postponed, reports
from pytest_gpuleak.runner.delivery import Delivery, Test, own_failure
from pytest_gpuleak.runner.plans import Plan
from pytest_gpuleak.runner.rerun import Rerun
from pytest_gpuleak.runner.session_meters import SessionMeters
from pytest_gpuleak.runner.setup import Setup
from pytest_gpuleak.runner.together import Ranks

if TYPE_CHECKING:
    from pytest_gpuleak.runner.child import Child
    from pytest_gpuleak.runner.reporter import Reporter

_REMEDY = (
    "Mark the test no_leakcheck, or use --gpuleak-isolate so that a crash fails only this test."
)


class Checker:
    """Wraps pytest's run of each test: docs/architecture.md, "Repeating a test"."""

    def __init__(self, config: pytest.Config, setup: Setup, reporter: Reporter | None) -> None:
        self._config, self._setup, self._reporter = config, setup, reporter
        self._child: Child | None = config.pluginmanager.get_plugin("gpuleak-child")
        self._baseline = Baseline(setup.baseline, setup.update_baseline) if setup.baseline else None
        self._test: Test | None = None
        self._postponed: deque[Test] = deque()
        self._log = os.dup(2)  # pytest is not capturing now
        config.add_cleanup(lambda: os.close(self._log))
        config.add_cleanup(partial(setattr, Shown, "from_folder", Shown.from_folder))
        Shown.from_folder = str(config.invocation_params.dir)
        self._ranks = Ranks(self._log)
        self._item: pytest.Item | None = None  # that is being run, checked or not
        self._repeated: list[pytest.Item] = []
        self._allowed = settings.resolve(*setup.places).allow
        self._allowed_by_marker: dict[str, frozenset[str]] = {}
        self.meters = SessionMeters(config, setup.meters)
        config.add_cleanup(self.meters.close)
        workers = getattr(config, "workerinput", {}).get("workercount", 1)
        self._session = Session(self.meters, self._accepts, setup.budget, workers)
        self._delivery = Delivery(setup, self._session, self._baseline, not self._child)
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
        for name in meters.sources.keys() & setup.require:
            meters.sources[name].is_named = True
        if self._reporter:
            requirements.check_possible(setup.require, meters)
        self._share_meters()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> Generator[None, object, object]:
        if self._test:  # one of our own runs
            return (yield)
        self._item, plan = item, plans.plan(item, self._setup, self._ranks.apart)
        self.meters.each(self.meters.working(Leftovers), lambda meter: meter.owner(item.nodeid))
        test = self._test = Test(item, plan) if plan else None
        try:
            with ExitStack() as stack:
                if self._postponed:  # they will need the session's fixtures
                    session = item.session
                    stack.enter_context(internals.tearing_down_to(session, lambda n: n or session))
                if test and self._wants_isolation(test.plan):
                    self._isolate(test, nextitem)
                elif test and test.plan.settings:
                    self._check(test, nextitem, test.plan.settings)
                elif test:
                    readings = self.meters.read(self.meters.awake(Source))
                    test.levels_before = partial(self._session.timeline.live, readings)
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
            self._item, test.replay = item, None
            if may_run and not (
                item.session.shouldfail or item.session.shouldstop or self._ranks.apart
            ):
                self._session.allowance.divide_among(waits=len(self._postponed))
                group = self._ranks.group(item, given)
                again = partial(postponed.check_again, test.result, runs, self._session, given)
                test.result, _ = self._concluded(item, again, group, lambda: False)
            self._postponed.popleft()
            following = self._postponed[0].item if self._postponed else None
            with internals.reporting_as(item):
                self._replay(test, following, runs.held(), runs.teardown)
        self._test = None

    def _concluded(
        self,
        item: pytest.Item,
        repeat: Callable[[Watchdog, RankGroup], Result],
        group: RankGroup,
        is_postponed: Callable[[], bool],
    ) -> tuple[Result, bool]:
        """The result of all ranks, and whether a long run must follow."""
        watchdog = Watchdog(naming.name(item), self._log, _REMEDY, self._ranks.are_several)
        try:
            own = repeat(watchdog, group)
            return group.one_result(own, is_postponed())
        except pytest.exit.Exception:
            raise
        except ApartError as error:
            return Result(naming.name(item), "inconclusive", str(error)), False
        except Exception as error:
            return own_failure(item, error), False

    @pytest.hookimpl(specname="pytest_runtest_protocol", tryfirst=True)
    def pytest_runtest_protocol_replay(self) -> bool | None:
        """The outer call runs nothing. It reports, inside the other plugins' wrappers."""
        if self._test and self._test.replay:
            self._test.replay(self._test)
            return True
        return None

    def _wants_isolation(self, plan: Plan) -> bool:
        possible = not (self._child or self._ranks.are_several)
        return self._setup.isolate and possible and not (plan.opted_out or plan.error)

    def _with_baseline(
        self, given: settings.Settings, baseline: Baseline, test: str
    ) -> settings.Settings:
        if self._setup.update_baseline:
            peaks: dict[str, int] | None = {} if self._setup.baseline_peaks else None
            return replace(given, baseline_peaks=peaks, baseline_amounts={})
        return replace(
            given,
            baseline_peaks=baseline.peak_limits(test),
            baseline_amounts=baseline.amounts(test),
            baseline_cause=baseline.only_cause(test),
        )

    def _check(self, test: Test, nextitem: pytest.Item | None, given: settings.Settings) -> None:
        """A wider fixture may have patched what we rely on. That must not end the test run."""
        item = test.item
        if given.allow != self._allowed:
            self._allowed_by_marker[item.nodeid] = given.allow
        if self._baseline:
            given = self._with_baseline(given, self._baseline, naming.name(item))
        try:
            runs = test.runs = Rerun(item, nextitem, self._ranks.are_several)
            runs.lockstep, group = bool(self._ranks.apart), self._ranks.group(item, given)
            check = Check(self._session, given, runs, self._setup.fast)
        except Exception as error:  # pytest goes on to run the test as usual
            test.result = own_failure(item, error)
            return
        waits, test.levels_before = False, check.own_run.levels_before
        try:
            if self._run_first(test, runs, check, group):
                finish = partial(repeats.finish, check, runs.repeat)
                result, waits = self._concluded(item, finish, group, lambda: check.is_postponed)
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
        test.replay = lambda test: self._replay(test, nextitem, runs.held(), runs.teardown)
        if waits and (teardown := runs.teardown):
            self._postponed.append(test)
            if self._reporter and test.result:
                self._reporter.keep_place(test.result)
            test.replay = lambda _: internals.finish_teardown(item, nextitem, teardown, log=False)

    def _run_first(self, test: Test, runs: Rerun, check: Check, group: RankGroup) -> bool:
        """Returns whether repeats follow.

        Run 1 must be called as deep in the stack as they are. Libraries keep the stack of their
        latest call, as `torch.manual_seed` does, and a deeper one would look like growth.
        """
        internals.call_deeper(partial(runs.first, check), frames=2)
        test.trouble = group.after_own_run(runs.trouble)
        # With no channel, a rank whose run failed still repeats: the others will wait for it.
        return not test.trouble or runs.lockstep

    def _isolate(self, test: Test, nextitem: pytest.Item | None) -> None:
        item = test.item
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        outcome = isolate.run(item, self._session)
        test.result, test.meters, test.is_isolated = outcome.result, outcome.meters, True
        test.trouble = next(filter(None, map(reports.trouble, outcome.reports)), None)
        test.replay = lambda test: self._replay(
            test, nextitem, outcome.reports[:-1], outcome.reports[-1]
        )

    def _replay(
        self,
        test: Test,
        nextitem: pytest.Item | None,
        held: list[pytest.TestReport],
        teardown: pytest.TestReport | None,
    ) -> None:
        item = test.item
        for report in held:
            item.ihook.pytest_runtest_logreport(report=report)
        if test.result and test.result.runs > 1 and not test.is_isolated:
            self._repeated.append(item)
        if teardown:
            internals.finish_teardown(item, nextitem, teardown)
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self) -> None:
        if self._test and self._test.plan.error:
            pytest.fail(self._test.plan.error, pytrace=False)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if report.failed and call.excinfo:
            with suppress(Exception):  # it reads users' objects
                if found := out_of_memory.is_one(call.excinfo.value) and out_of_memory.account_of(
                    call.excinfo.value
                ):
                    notes.attach(report, "\n".join(account.lines(found)))
                    if self._test:
                        self._test.account = found
        return report

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        test, timeline = self._test, self._session.timeline
        if report.failed and self._item:
            with suppress(Exception):  # it reads users' objects
                for note in notes.on_failure(report, self._item, self._repeated, timeline):
                    notes.attach(report, note)
        if test is not None:
            self._deliver(test, report)
        if report.when == "teardown" and self._session.timeline.fixtures:
            with suppress(Exception):  # a wider fixture may have patched what we rely on
                self._delivery.ended_fixtures(test, report)

    def _deliver(self, test: Test, report: pytest.TestReport) -> None:
        so_far = test.runs.trouble if test.runs else None
        test.trouble = test.trouble or reports.trouble(report) or so_far
        is_call = report.when == "call" and not reports.is_subtest(report)
        if not test.delivered and (is_call or report.when not in ("setup", "call")):
            try:
                self._delivery.result(test, report)
            except Exception as error:
                payload = {"result": own_failure(test.item, error).to_json(), "meters": []}
                vars(report)["gpuleak"] = payload
        if test.result and report.when != "setup" and self._config.getoption("xmlpath", None):
            report.user_properties = [*report.user_properties, *ci.junit_properties(test.result)]

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        if self._ranks.are_several and not self._config.getoption("collectonly"):
            found = ((item, plans.plan(item, self._setup, None)) for item in session.items)
            self._ranks.assemble(item.nodeid for item, plan in found if plan and plan.settings)
            if self._reporter:
                self._reporter.is_quiet = bool(self._ranks.crew and self._ranks.crew.rank)
        try:
            return (yield)
        finally:  # if it was cut short
            self._finish_postponed(may_run=False)
            self._ranks.leave()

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
