"""JUnit properties, GitHub annotations and the step summary."""

from __future__ import annotations

import html
import os
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from pytest_gpuleak.model import Result
from pytest_gpuleak.report import baseline, terminal, text
from pytest_gpuleak.report.run import Run

_MOST_ROWS = 300  # GitHub drops a summary of over 1 MiB
_LONGEST_CELL = 400


def _first_origin(result: Result) -> str:
    return "".join(f"{origin.file}:{origin.line}" for origin in result.origins[:1])


def junit_properties(result: Result) -> list[tuple[str, str]]:
    properties: dict[str, object] = {"verdict": result.verdict, "runs": result.runs}
    properties |= {"reason": result.reason, "baseline": result.baseline}
    properties |= {f"per_run.{what}": size for what, size in baseline.amounts(result).items()}
    properties["origin"] = _first_origin(result)
    properties["findings"] = ",".join(finding.kind for finding in result.findings)
    return [(f"gpuleak.{k}", text.printable(str(v))) for k, v in properties.items() if v]


def _is_news(result: Result) -> bool:
    return result.failed or bool(result.findings) or result.verdict in ("leak", "inconclusive")


def _escape(value: str, also: str = "") -> str:
    for character in f"%\r\n{also}":
        value = value.replace(character, f"%{ord(character):02X}")
    return value


def workflow_commands(run: Run, root: Path, working_directory: Path) -> Iterator[str]:
    """Annotations. GitHub wants paths relative to the checkout."""
    workspace = os.environ.get("GITHUB_WORKSPACE", root)
    for result in filter(_is_news, run):
        if result.baseline == "known" and not result.failed:
            continue
        properties = {}
        if result.origins or result.file:
            origin = result.origins[0] if result.origins else None
            file = working_directory / origin.file if origin else root / str(result.file)
            relative = file.relative_to(workspace) if file.is_relative_to(workspace) else file
            properties["file"] = relative.as_posix()
            properties["line"] = str(origin.line if origin else result.line or 1)
        properties["title"] = f"gpuleak: {result.nodeid}"
        where = ",".join(f"{k}={_escape(text.printable(v), ':,')}" for k, v in properties.items())
        yield f"::{'error' if result.failed else 'warning'} {where}::{_escape(text.report(result))}"
    for problem in run.problems:
        yield f"::error title=gpuleak::{_escape(text.printable(problem))}"


def _inert(value: str) -> str:
    """Text that is neither HTML nor Markdown."""
    escaped = html.escape(text.printable(value)[:_LONGEST_CELL])
    return escaped.translate({ord(character): f"&#{ord(character)};" for character in "|`*[]\\"})


def step_summary(run: Run) -> str:
    news = (result for result in run if _is_news(result) or result.baseline == "fixed")
    ranked = sorted(news, key=lambda result: (not result.failed, result.baseline == "known"))
    rows = []
    for result in islice(ranked, _MOST_ROWS):
        verdict = result.verdict + (f" ({result.baseline})" if result.baseline else "")
        cells = map(_inert, (result.nodeid, verdict, text.summary(result), _first_origin(result)))
        rows.append(f"<tr><td>{'</td><td>'.join(cells)}</td></tr>\n")
    notes = [terminal.counts_line(run), *run.problems]
    notes += text.meter_lines(list(run.meters.values()), finished=True)
    if len(ranked) > _MOST_ROWS:
        notes.append(f"{len(ranked) - _MOST_ROWS:,} more tests are in the log")
    head = "<tr><th>Test</th><th>Verdict</th><th>What</th><th>Allocated at</th></tr>\n"
    table = f"<table>\n{head}{''.join(rows)}</table>\n" if rows else ""
    paragraphs = "".join(f"<p>{_inert(note)}</p>\n" for note in notes)
    return f"\n### pytest-gpuleak\n\n{paragraphs}{table}\n"
