"""Whether a result fails its test."""

from __future__ import annotations

import pytest

from pytest_gpuleak.model import Result
from pytest_gpuleak.report import text
from pytest_gpuleak.runner.setup import Setup

_STRICT = "  This fails the test because of --gpuleak-strict"


def fails_anyway(result: Result, setup: Setup) -> bool:
    """What fails with or without --gpuleak-strict."""
    accepted = result.baseline == "known" or setup.update_baseline
    crashed = any(finding.kind == "exit-crash" for finding in result.findings)
    return crashed or (result.verdict == "leak" and not accepted)


def apply(
    result: Result, report: pytest.TestReport, setup: Setup, excused: bool, name: str
) -> None:
    """Fail a passing report if the result calls for it. Strictness spares an `excused` test."""
    if setup.report_only or report.failed:
        return
    doubtful = bool(result.findings) or result.verdict in ("inconclusive", "unmeasured")
    anyway = fails_anyway(result, setup)
    if anyway or (setup.strict and doubtful and report.passed and not excused):
        story = text.report(result, name)
        report.outcome, report.longrepr = "failed", story if anyway else f"{story}\n{_STRICT}"
        vars(report).pop("wasxfail", None)
        result.failed = True
