"""Thousands of runs of one test, in a fresh process: here they could use up what no meter sees."""

from __future__ import annotations

import subprocess

import pytest

from pytest_gpuleak.engine.recording import LongRun
from pytest_gpuleak.engine.session import Session
from pytest_gpuleak.model import Result
from pytest_gpuleak.runner import isolate

_SECONDS_TO_START = 120  # for imports, collection and the traced runs
_FEWEST_RUNS = 16  # if it is clean sooner, the growth depends on something in this process


def in_a_fresh_process(item: pytest.Item, session: Session, seconds: float) -> LongRun:
    options = [f"--gpuleak-max-time={max(seconds, 0.1)}"]
    try:
        _, messages, _ = isolate.spawn(item, session, options, 4 * seconds + _SECONDS_TO_START)
    except (OSError, subprocess.TimeoutExpired):
        return LongRun("not seen")
    payloads = (
        data["gpuleak"] for kind, data in messages if kind == "report" and "gpuleak" in data
    )
    result = next((Result.from_json(payload["result"]) for payload in payloads), None)
    if result is None or result.runs < _FEWEST_RUNS:
        return LongRun("not seen", result.runs if result else 0)
    if any(share.kind != "container" for share in result.shares):
        return LongRun("grew", result.runs)
    if result.verdict == "inconclusive":
        return LongRun("undecided", result.runs, result.reason or "")
    stopped = (finding.message for finding in result.findings if finding.kind == "bounded-growth")
    return LongRun("stopped", result.runs, next(stopped, ""))
