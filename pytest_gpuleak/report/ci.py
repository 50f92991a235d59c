"""JUnit properties, GitHub annotations and the step summary."""

from __future__ import annotations

import html
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from pytest_gpuleak.model import Origin, Result
from pytest_gpuleak.report import baseline, causes, terminal, text
from pytest_gpuleak.report.run import Run
from pytest_gpuleak.units import KIB

# GitHub shows ten errors and ten warnings of a step, and drops a summary of over 1 MiB, to which
# other tools may add.
_MOST_ANNOTATIONS, _MOST_SUMMARY_BYTES = 10, 512 * KIB
_LONGEST_CELL, _LONGEST_REPORT, _MOST_NOTES = 400, 4000, 40


def _place(origins: list[Origin]) -> str:
    return "".join(f"{origin.file}:{origin.line}" for origin in origins[:1])


def junit_properties(result: Result) -> list[tuple[str, str]]:
    properties: dict[str, object] = {"verdict": result.verdict, "runs": result.runs}
    properties |= {"reason": result.reason, "baseline": result.baseline}
    amounts = baseline.rounded(result.amounts())
    properties |= {f"per_run.{what}": size for what, size in amounts.items()}
    properties["origin"] = _place(result.origins)
    properties["causes"] = ",".join(result.causes)
    properties["findings"] = ",".join(finding.kind for finding in result.findings)
    return [(f"gpuleak.{k}", text.printable(str(v))) for k, v in properties.items() if v]


def junit_suite_properties(run: Run) -> Iterator[tuple[str, str]]:
    for shared in run.causes():
        yield f"gpuleak.cause.{text.printable(shared.cause.id)}", text.cause_report(shared)


def _other_news(run: Run) -> Iterator[Result]:
    """The results that have something to say which no cause says."""
    for result in run.noteworthy():
        leaks = any(not share.accepted for share in causes.shares_of(result))
        if result.findings or result.verdict == "inconclusive" or (result.failed and not leaks):
            yield result


def _escape(value: str, also: str = "") -> str:
    for character in f"%\r\n{also}":
        value = value.replace(character, f"%{ord(character):02X}")
    return value


class _Annotation(NamedTuple):
    failed: bool
    title: str
    message: str
    file: Path | None = None
    line: int | None = None

    def command(self, workspace: Path) -> str:
        properties = {}
        if file := self.file:  # GitHub wants it relative to the checkout
            file = file.relative_to(workspace) if file.is_relative_to(workspace) else file
            properties = {"file": file.as_posix(), "line": str(self.line or 1)}
        properties["title"] = self.title[:_LONGEST_CELL]
        where = ",".join(f"{k}={_escape(text.printable(v), ':,')}" for k, v in properties.items())
        level = "error" if self.failed else "warning"
        return f"::{level} {where}::{_escape(self.message[:_LONGEST_REPORT])}"


def _annotations(run: Run, root: Path, working_directory: Path) -> Iterator[_Annotation]:
    def of_test(result: Result) -> tuple[Path | None, int | None]:
        return (root / result.file if result.file else None), result.line

    for problem in run.problems:
        yield _Annotation(True, "gpuleak", text.printable(problem))
    for shared in run.causes():
        cause, report = shared.cause, text.cause_report(shared)
        if not cause.accepted:
            line = cause.line_to_change
            place = (working_directory / line[0], line[1]) if line else of_test(shared.example)
            yield _Annotation(shared.failed, f"gpuleak: {cause.id}", report, *place)
    for result in _other_news(run):
        failed = result.failed and not any(not s.accepted for s in causes.shares_of(result))
        report = text.report(result, with_causes=False)
        yield _Annotation(failed, f"gpuleak: {result.nodeid}", report, *of_test(result))


def workflow_commands(run: Run, root: Path, working_directory: Path) -> Iterator[str]:
    """Annotations: the run's problems, then each cause once, then other news."""
    workspace = Path(os.environ.get("GITHUB_WORKSPACE", root))
    annotations = list(_annotations(run, root, working_directory))
    for failed in (True, False):
        some = [annotation for annotation in annotations if annotation.failed is failed]
        if len(some) > _MOST_ANNOTATIONS:
            more = f"{len(some) - _MOST_ANNOTATIONS + 1:,} more are in the log's gpuleak summary"
            some[_MOST_ANNOTATIONS - 1 :] = [_Annotation(failed, "gpuleak", more)]
        yield from (annotation.command(workspace) for annotation in some)


def _inert(value: str, longest: int = _LONGEST_CELL) -> str:
    """Text that is neither HTML nor Markdown."""
    escaped = html.escape("\n".join(map(text.printable, value[:longest].split("\n"))))
    return escaped.translate({ord(character): f"&#{ord(character)};" for character in "|`*[]\\\n"})


def _row(*cells: str) -> str:
    return f"<tr><td>{'</td><td>'.join(_inert(text.printable(cell)) for cell in cells)}</td></tr>\n"


def _rows(run: Run) -> Iterator[str]:
    for shared in run.causes():
        cause = shared.cause
        if cause.accepted:
            state = "ignored" if cause.ignored else "known"
            yield _row(cause.id, f"leak ({state})", text.headline(shared))
    for result in sorted(_other_news(run), key=lambda result: not result.failed):
        about = (
            "; ".join(f.message for f in result.findings) if result.leaks else text.summary(result)
        )
        yield _row(result.nodeid, result.verdict, about)
    for result in run.noteworthy():
        if result.baseline == "fixed":
            yield _row(result.nodeid, "clean (fixed)", "it can leave the baseline")


def step_summary(run: Run) -> str:
    notes = [terminal.counts_line(run), *run.problems[:_MOST_NOTES]]
    notes += text.meter_lines(list(run.meters.values()), finished=True, in_full=False)
    page = "".join(f"<p>{_inert(text.printable(note))}</p>\n" for note in notes)
    room, left_out = _MOST_SUMMARY_BYTES - len(page.encode()), 0

    def fitting(parts: Iterator[str]) -> Iterator[str]:
        nonlocal room, left_out
        for part in parts:
            room -= len(part.encode())
            left_out += room < 0
            if room >= 0:
                yield part

    news = (text.cause_report(shared) for shared in run.causes() if not shared.cause.accepted)
    page += "".join(fitting(f"<pre>{_inert(story, _LONGEST_REPORT)}</pre>\n" for story in news))
    if rows := "".join(fitting(_rows(run))):
        head = "<tr><th>Cause or test</th><th>Verdict</th><th>What</th></tr>"
        page += f"<table>\n{head}\n{rows}</table>\n"
    more = f"<p>{left_out:,} more are in the log</p>\n" if left_out else ""
    return f"\n### pytest-gpuleak\n\n{page}{more}\n"
