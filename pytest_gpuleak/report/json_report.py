"""The JSON report."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path

from pytest_gpuleak.model import VERDICTS, Finding, MeterStatus, Result
from pytest_gpuleak.report import files, text
from pytest_gpuleak.report.run import Run
from pytest_gpuleak.units import GIB

FORMAT = 1


def _lines(run: Run) -> Iterator[str]:
    head = {
        "format": FORMAT,
        "summary": run.counts(),
        "interrupted": run.interrupted,
        "problems": run.problems,
        "findings": [finding.to_json() for finding in run.findings],
        "meters": [meter.to_json() for meter in run.meters.values()],
    }
    yield "{\n"
    for key, value in (head | run.extra).items():
        yield f"{json.dumps(key)}: {json.dumps(value)},\n"
    yield '"tests": ['
    for index, result in enumerate(run):  # one at a time: the whole may be large
        yield f"{',' if index else ''}\n{json.dumps(result.to_json())}"
    yield "\n]}\n"


def write(path: Path, run: Run) -> None:
    files.write_atomically(path, _lines(run))


def read(path: Path) -> Run:
    data = files.read_json(path, "the report", FORMAT, GIB)
    run = Run()
    try:
        run.add_meters(map(MeterStatus.from_json, data.pop("meters")))
        for result in map(Result.from_json, data.pop("tests")):
            if result.verdict not in VERDICTS or not isinstance(result.nodeid, str):
                raise ValueError(f"test {result.nodeid!r} has the verdict {result.verdict!r}")
            text.report(result)  # a value of the wrong type fails here, not halfway through a write
            run.add(result)
        run.findings = [Finding.from_json(finding) for finding in data.pop("findings", ())]
        run.problems = [str(problem) for problem in data.pop("problems", ())]
    except KeyError as error:
        raise files.FileError(f"the report {path} lacks the key {error}") from None
    except (AttributeError, TypeError, ValueError) as error:
        raise files.FileError(f"the report {path} is malformed: {error}") from None
    run.interrupted = bool(data.pop("interrupted", False))
    run.extra = {key: value for key, value in data.items() if key not in ("format", "summary")}
    return run
