"""Whether a result fails its test."""

from __future__ import annotations

import pytest

from pytest_gpuleak.model import Result
from pytest_gpuleak.report import text
from pytest_gpuleak.runner.setup import Setup

_STRICT = "  This fails the test because of --gpuleak-strict"
_ALWAYS_FAILING = ("exit-crash", "peak", "kept")


def apply(result: Result, report: pytest.TestReport, setup: Setup, excused: bool) -> None:
    """Fail a passing report if the result calls for it. Strictness spares an `excused` test."""
    if setup.report_only or report.failed:
        return
    leaks = not setup.update_baseline and any(not share.accepted for share in result.shares)
    lines = [text.failure_line(result)] if leaks else []
    doubtful = bool(result.findings) or result.verdict in ("inconclusive", "unmeasured")
    anyway = any(finding.kind in _ALWAYS_FAILING for finding in result.findings)
    if anyway or (setup.strict and doubtful and report.passed and not excused and not leaks):
        lines += [text.report(result, with_causes=False), *[_STRICT] * (not anyway)]
        lines += [text.printable(f"  Check it alone: {result.command}")]
    if lines:
        report.outcome, report.longrepr = "failed", "\n".join(lines)
        vars(report).pop("wasxfail", None)
        result.failed = True
