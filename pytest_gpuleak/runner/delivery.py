"""Putting a test's result on its report, which is all that leaves the process."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import pytest

from pytest_gpuleak.checking import verdicts
from pytest_gpuleak.checking.session import Session
from pytest_gpuleak.footprint import fixtures
from pytest_gpuleak.footprint.limits import Limit
from pytest_gpuleak.model import MeterStatus, Result
from pytest_gpuleak.report import ignore, text
from pytest_gpuleak.report.baseline import Baseline
from pytest_gpuleak.runner import naming, policy
from pytest_gpuleak.runner.plans import Plan
from pytest_gpuleak.runner.rerun import Rerun
from pytest_gpuleak.runner.setup import Setup

_EXCUSED = ("skipped", "xfailed", "not called")


class Test:
    """The test in progress, until its result has gone out on a report."""

    def __init__(self, item: pytest.Item, plan: Plan) -> None:
        self.item, self.plan = item, plan
        self.result: Result | None = None
        self.trouble: str | None = None
        self.runs: Rerun | None = None
        self.account: dict[str, Any] | None = None  # of memory, if the test ran out
        self.delivered = self.is_isolated = False
        self.meters: list[dict[str, Any]] = []  # an isolated process's
        # It is given the test, as a cycle would leave garbage that misleads the next check.
        self.replay: Callable[[Test], None] | None = None
        self.levels_before: Callable[[], dict[str, int | None]] = dict  # if it gets no result


def own_failure(item: pytest.Item, error: Exception) -> Result:
    reason = f"the check itself failed: {type(error).__name__}: {error}"
    return Result(item.nodeid, "inconclusive", reason)


def _tense(trouble: str | None) -> str:
    trouble = trouble or "not called"
    return f"was {trouble}" if trouble.startswith(("skipped", "not called")) else trouble


class Delivery:
    """`decides` is false in an isolated process, whose parent does."""

    def __init__(
        self, setup: Setup, session: Session, baseline: Baseline | None, decides: bool
    ) -> None:
        self._setup, self._session, self._baseline = setup, session, baseline
        self._decides = decides
        self._meters_sent: list[dict[str, Any]] = []

    def _changed_meters(self) -> list[dict[str, Any]]:
        statuses = self._session.meters.statuses.values()
        if list(map(vars, statuses)) == self._meters_sent:
            return []
        self._meters_sent = [vars(status).copy() for status in statuses]
        return list(map(MeterStatus.to_json, statuses))

    def result(self, test: Test, report: pytest.TestReport) -> None:
        item, plan = test.item, test.plan
        if test.result is None:
            never_ran = (test.trouble or "").startswith(_EXCUSED) and not plan.opted_out
            reason = (None if never_ran else plan.reason) or f"it {_tense(test.trouble)}"
            test.result = Result(
                naming.name(item), "unmeasured", reason, before=test.levels_before()
            )
        result, test.delivered = test.result, True
        result.account = result.account or test.account
        result.file, line, _ = item.location
        result.worker = getattr(item.config, "workerinput", {}).get("workerid")
        if test.is_isolated:  # each test has had a process of its own
            result.before, result.after = {}, {}
        result.line = None if line is None else line + 1
        if self._decides:
            self._decide(test, result, report)
        meters = test.meters or self._changed_meters()
        vars(report)["gpuleak"] = {"result": result.to_json(), "meters": meters}

    def _decide(self, test: Test, result: Result, report: pytest.TestReport) -> None:
        item = test.item
        result.pytest_id = None if result.nodeid == item.nodeid else item.nodeid
        if result.verdict != "clean" or result.findings:
            result.command = naming.command(item)
        for share in result.shares:
            share.ignored = ignore.accepts(share, result.nodeid, self._setup.ignore)
        if self._baseline:
            self._baseline.compare(result)
        excuses = (*_EXCUSED, "failed", "needed a rerun")
        excused = test.plan.opted_out or (test.trouble or "").startswith(excuses)
        excused |= result.rule == verdicts.NO_REPEATS.rule and not result.findings
        policy.apply(result, report, self._setup, excused)

    def ended_fixtures(self, test: Test | None, report: pytest.TestReport) -> None:
        """On a tear-down's report: what wider fixtures have left alive. A limit fails it."""
        session = self._session
        ended = [taken for taken in session.timeline.fixtures if taken.at_teardown is not None]
        session.timeline.fixtures = [
            taken for taken in session.timeline.fixtures if taken not in ended
        ]
        if not (ended and test and test.runs) or test.trouble:  # pytest still has its arguments
            return
        left = []
        for taken, place, size, holder in fixtures.left_alive(ended, session.meters, test.runs):
            finding = None
            if (most := taken.limits.get(place)) is not None:
                finding = Limit("kept", place, most).finding(size, holder, taken.title)
            fails = finding and not self._setup.report_only
            if finding and fails:
                told = text.printable(f"Finding ({finding.kind}): {finding.message}")
                report.longrepr = f"{report.longreprtext}\n{told}".strip()
                report.outcome = "failed"
            left.append([taken.test, taken.name, finding and finding.to_json(), bool(fails)])
        if left:
            vars(report).setdefault("gpuleak", {})["outlived"] = left
