"""Reading pytest's reports of a test's phases."""

from __future__ import annotations

import pytest


def is_subtest(report: pytest.TestReport) -> bool:
    return hasattr(report, "context")


def trouble(report: pytest.TestReport) -> str | None:
    """How a report falls short of a pass."""
    if report.passed or (report.skipped and is_subtest(report)):
        return None
    if report.skipped:
        return "xfailed" if hasattr(report, "wasxfail") else "skipped"
    return {"setup": "failed in set-up", "teardown": "failed in tear-down"}.get(
        report.when, "failed"
    )
