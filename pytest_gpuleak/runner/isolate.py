"""Checking one test in a fresh process. Never a fork: a GPU context does not survive one."""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
import tempfile
import warnings
from typing import Any, Literal, NamedTuple

import pytest

from pytest_gpuleak.checking.session import Session
from pytest_gpuleak.model import Finding, Result
from pytest_gpuleak.runner import internals, naming
from pytest_gpuleak.runner.reports import is_subtest

ORDER_VARIABLE = "_PYTEST_GPULEAK_ORDER"
_BOOT = (
    "import json, sys; sys.path[:] = json.loads(sys.argv.pop(1)); "
    "import pytest; sys.exit(pytest.main())"
)
_OUTPUT_KEPT = 4000


class Outcome(NamedTuple):
    reports: list[pytest.TestReport]  # the last is the tear-down's
    result: Result | None
    meters: list[dict[str, Any]]


def address(item: pytest.Item) -> list[str]:
    """Finds an item again, also where its node id depends on the command line."""
    return [str(item.path), item.nodeid.partition("::")[2]]


def _command(config: pytest.Config) -> list[str]:
    given = list(config.invocation_params.args)
    extra = ["--capture=fd"] if hasattr(config.option, "capture") else []
    if config.getoption("cov_source", None):
        extra += ["--cov-append", "--cov-report=", "--cov-fail-under=0"]
    end = given.index("--") if "--" in given else len(given)
    arguments = ["-p", "pytest_gpuleak.runner.child", *given[:end], *extra, *given[end:]]
    return [sys.executable, "-c", _BOOT, json.dumps(list(map(str, sys.path))), *arguments]


def _spawn(item: pytest.Item, session: Session) -> tuple[int, list[tuple[str, Any]], str]:
    """The exit status, what the process sent, and the end of its output.

    The files have no name, and the process ends with this one, so nothing outlives a signal.
    """
    config, folders = item.config, internals.tmp_path_factory(item.config)
    with tempfile.TemporaryFile() as messages, tempfile.TemporaryFile() as output:
        order = {
            "address": address(item),
            "session": session.to_json(),
            "messages": messages.fileno(),
            "parent": os.getpid(),
            "basetemp": folders and str(folders.getbasetemp() / "isolated"),
            "seed": config.getoption("randomly_seed", None),
        }
        status = subprocess.run(
            _command(config),
            cwd=config.invocation_params.dir,
            env={**os.environ, ORDER_VARIABLE: json.dumps(order)},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            pass_fds=[messages.fileno()],
        ).returncode
        messages.seek(0)
        lines = messages.read().split(b"\n")[:-1]  # a crash may cut the last one short
        output.seek(max(0, output.seek(0, os.SEEK_END) - _OUTPUT_KEPT))
        tail = output.read().decode(errors="replace")
    return status, [tuple(json.loads(line)) for line in lines], tail


def _report(
    item: pytest.Item, when: Literal["setup", "call", "teardown"], failure: str | None = None
) -> pytest.TestReport:
    outcome: Literal["failed", "passed"] = "failed" if failure else "passed"
    keywords: dict[str, Any] = dict.fromkeys(item.keywords, 1)
    return pytest.TestReport(item.nodeid, item.location, keywords, outcome, failure, when)


def _revive(item: pytest.Item, data: dict[str, Any]) -> pytest.TestReport:
    config = item.config
    data |= {"nodeid": item.nodeid, "location": item.location}
    for key in ("sections", "user_properties"):  # JSON has no tuples
        data[key] = list(map(tuple, data[key]))
    if isinstance(data["longrepr"], list):
        data["longrepr"] = tuple(data["longrepr"])
    report: pytest.TestReport = config.hook.pytest_report_from_serializable(
        config=config, data=data
    )
    return report


def _warn(item: pytest.Item, text: str, category: str, file: str, line: int) -> None:
    kind = type(category, (UserWarning,), {"__module__": "builtins"})
    kind = kind if not hasattr(item.config, "workerinput") else UserWarning  # xdist imports it
    message = warnings.WarningMessage(kind(text), kind, file, line)
    item.ihook.pytest_warning_recorded.call_historic(
        kwargs={
            "warning_message": message,
            "nodeid": item.nodeid,
            "when": "runtest",
            "location": None,
        }
    )


def _ending(status: int) -> str:
    names = {-number: number.name for number in signal.Signals}
    return f"was killed by {names[status]}" if status in names else f"exited with status {status}"


def run(item: pytest.Item, session: Session) -> Outcome:
    status, messages, output = _spawn(item, session)
    reports: list[pytest.TestReport] = []
    result, meters, expected = None, [], None
    for kind, data in messages:
        if kind == "report":
            if payload := data.pop("gpuleak", None):
                result, meters = Result.from_json(payload["result"]), payload["meters"]
                result.nodeid = naming.name(item)
                for share in result.shares:
                    share.id = result.nodeid if share.kind == "test" else share.id
                result.causes = [share.id for share in result.shares]
            reports.append(_revive(item, data))
        elif kind == "warning":
            _warn(item, *data)
        elif kind == "leftovers" and result:
            result.findings += [Finding.from_json(finding) for _, finding in data]
        elif kind == "session":
            session.learn(data)
        elif kind == "finished":
            expected = data
    if expected == pytest.ExitCode.INTERRUPTED and any(kind == "exit" for kind, _ in messages):
        pytest.exit(next(data for kind, data in messages if kind == "exit"))
    if status == expected and not reports:
        failure = f"--gpuleak-isolate: a fresh process did not collect this test\n\n{output}"
        return Outcome([_report(item, "setup", failure), _report(item, "teardown")], None, [])
    if status != expected:
        when = (
            "before the check ended" if result is None else "after the test, at tear-down or exit"
        )
        message = f"its process {_ending(status)} {when}"
        reports = reports or [_report(item, "setup")]
        if result is None:
            result = Result(naming.name(item), "unmeasured", "its process crashed")
            reports.append(_report(item, "call", f"Finding (exit-crash): {message}"))
        result.findings.append(Finding("exit-crash", message))
        calls = [r for r in reports if r.when == "call" and not is_subtest(r)]
        (calls or reports)[-1].sections.append(("Captured output of the crashed process", output))
    if reports[-1].when != "teardown":
        reports.append(_report(item, "teardown"))
    return Outcome(reports, result, meters)
