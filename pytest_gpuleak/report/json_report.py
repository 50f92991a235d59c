"""The JSON report."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pytest_gpuleak.model import Finding, MeterStatus, Result
from pytest_gpuleak.report import files
from pytest_gpuleak.report.run import Run
from pytest_gpuleak.report.validation import checked
from pytest_gpuleak.units import GIB

FORMAT = 1
# The run's attributes that stand in the report as they are.
_PLAIN = {
    "project": str,
    "date": str,
    "is_program": bool,
    "interrupted": bool,
    "cut_short_by": str,
    "problems": list[str],
    "unused_ignores": list[str],
}
_DERIVED = ("format", "summary", "causes")


def _lines(run: Run) -> Iterator[str]:
    head = {
        "format": FORMAT,
        "summary": run.counts(),
        **{name: getattr(run, name) for name in _PLAIN},
        "findings": [finding.to_json() for finding in run.findings],
        "meters": [meter.to_json() for meter in run.meters.values()],
        "causes": [shared.to_json() for shared in run.causes()],
    }
    yield "{\n"
    for key, value in (head | run.extra).items():
        yield f"{json.dumps(key)}: {json.dumps(value)},\n"
    yield '"tests": ['
    for index, result in enumerate(run.as_json()):  # one at a time: the whole may be large
        yield f"{',' if index else ''}\n{result}"
    yield "\n]}\n"


def write(path: Path, run: Run) -> None:
    files.write_atomically(path, _lines(run))


def read(path: Path) -> Run:
    data = files.read_json(path, "the report", FORMAT, GIB)
    run = Run()

    def take(name: str, wanted: Any) -> Any:
        return checked(data.pop(name), wanted, name)

    try:
        run.add_meters(map(MeterStatus.from_json, take("meters", list[MeterStatus])))
        for result in map(Result.from_json, take("tests", list[Result])):
            run.add(result)
        if "findings" in data:
            run.findings = list(map(Finding.from_json, take("findings", list[Finding])))
        for name in _PLAIN.keys() & data.keys():
            setattr(run, name, take(name, _PLAIN[name]))
    except KeyError as error:
        raise files.FileError(f"the report {path} lacks the key {error}") from None
    except (TypeError, ValueError) as error:
        raise files.FileError(f"the report {path} is malformed: {error}") from None
    run.extra = {key: value for key, value in data.items() if key not in _DERIVED}
    return run
