"""Reads what the comments in a suite of cases promise, and compares a report with that."""

import ast
import re
from pathlib import Path
from typing import NamedTuple

from conftest import name_of

CASES = Path(__file__).with_name("cases")
_COMMENT = re.compile(r"# leaks (\S+) (\d+|some)(?: in (\w+))?( somewhere)?")


class Leak(NamedTuple):
    what: str
    per_run: int | None
    line: int | None  # None: it need not have an origin


def expected_leaks(path):
    source = Path(path).read_text()
    tests = [
        node
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.FunctionDef) and node.name.startswith("test_")
    ]
    leaks = {}
    for line, text in enumerate(source.splitlines(), start=1):
        if match := _COMMENT.search(text):
            name = match[3] or next(t.name for t in tests if t.lineno <= line <= t.end_lineno)
            per_run = None if match[2] == "some" else int(match[2])
            leaks[name] = Leak(match[1], per_run, None if match[4] else line)
    return leaks


def mismatches(path, tests, host_error=0.1):
    """Host sizes must be right within `host_error`, and all others exactly."""
    leaks = expected_leaks(path)
    for test in tests:
        leak = leaks.get(name_of(test["nodeid"]))
        found = {
            g["label"] if g["kind"] == "handles" else g["kind"]: g["per_run"]
            for g in test["growth"]
            if g["exceeded"]
        }
        origins = [(Path(o["file"]).name, o["line"]) for o in test["origins"]]
        kinds = [g["kind"] for g in test["growth"] if g["exceeded"] and g["kind"] != "handles"]
        problem = None
        if test["verdict"] != ("leak" if leak else "clean"):
            problem = f"is {test['verdict']}: {test['reason'] or found}"
        elif not leak:
            continue
        elif leak.what not in found:
            problem = f"leaks {found}, not {leak.what}"
        elif leak.per_run and abs(found[leak.what] / leak.per_run - 1) > host_error * (
            leak.what == "host"
        ):
            problem = f"leaks {found}, not {leak.per_run}"
        elif leak.per_run and kinds not in ([], [leak.what]):
            problem = f"is reported more than once: {kinds}"
        elif leak.line and origins[:1] != [(Path(path).name, leak.line)]:
            problem = f"has origins {origins}, not line {leak.line}: {test['notes']}"
        if problem:
            yield f"{test['nodeid']} {problem}"
