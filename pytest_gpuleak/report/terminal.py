"""The summary at the end of a run."""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Iterator

from pytest_gpuleak.model import Result
from pytest_gpuleak.report import text
from pytest_gpuleak.report.run import Run
from pytest_gpuleak.units import format_size, plural

_MOST_LISTED = 30
_PEAKS_LISTED = 5
Line = tuple[str, str | None]  # the text and its colour


def counts_line(run: Run) -> str:
    counts = [f"{count:,} {verdict}" for verdict, count in run.counts().items() if count]
    if not counts:
        return "no test was checked: pass --gpuleak, or mark tests with leakcheck"
    return f"{plural(len(run), 'test')}: {', '.join(counts)}"


def _about(result: Result) -> Iterator[tuple[str, Line]]:
    """Lines about one test, each under the heading by which long lists are cut."""
    name = result.nodeid
    if result.baseline == "known":
        yield "known leaks", (f"known leak {name}: {text.summary(result)}", "yellow")
    elif result.leaks:
        yield "", (f"LEAK {name}: {text.summary(result)}", "red")
        if not result.failed:  # no failure has told the story
            yield from (("", (f"  {line}", None)) for line in text.report(result).split("\n")[1:])
            return
    elif result.verdict == "inconclusive":
        yield "inconclusive tests", (f"inconclusive {name}: {result.reason}", "yellow")
    if result.baseline == "fixed":
        yield "fixed leaks", (f"fixed {name}: it can leave the baseline", "green")
    for finding in result.findings:
        yield "findings", (f"{finding.kind} {name}: {finding.message}", "yellow")


def _lines(run: Run, verbose: bool) -> Iterator[Line]:
    yield from ((line, None) for line in text.meter_lines(list(run.meters.values()), finished=True))
    listed: Counter[str] = Counter()
    unmeasured: Counter[str | None] = Counter()
    notes: Counter[str] = Counter()
    peaks: dict[str, list[tuple[int, int, str]]] = {"host": [], "device": []}
    for result in run:
        for heading, line in _about(result):
            listed[heading] += 1
            if verbose or not heading or listed[heading] <= _MOST_LISTED:
                yield line
        if result.verdict == "unmeasured":
            unmeasured[result.reason] += 1
        elif not result.leaks:
            notes.update(result.notes)
        for place, largest in peaks.items():
            peak = result.peak.get(place, {})
            if size := peak.get("live") or peak.get("reserved"):
                push = heapq.heappush if len(largest) < _PEAKS_LISTED else heapq.heappushpop
                push(largest, (size, peak.get("reserved") or size, result.nodeid))
    for heading, count in listed.items():
        if heading and count > _MOST_LISTED and not verbose:
            yield f"and {count - _MOST_LISTED:,} more {heading}: -v lists all", None
    for finding in run.findings:
        yield f"{finding.kind} outside any test: {finding.message}", "yellow"
    for reason, count in unmeasured.most_common(None if verbose else _MOST_LISTED):
        yield f"unmeasured, {plural(count, 'test')}: {reason}", None
    for note, count in notes.most_common(_MOST_LISTED):
        yield f"note on {plural(count, 'test')}: {note}", None
    for place, largest in peaks.items() if verbose else ():
        for live, reserved, name in sorted(largest, reverse=True):
            sizes = f"{format_size(live)} live, {format_size(reserved)} reserved"
            yield f"peak on {place}: {sizes}, in {name}", None
    yield counts_line(run), None
    yield from ((f"FAILED: {problem}", "red") for problem in run.problems)


def summary(run: Run, verbose: bool) -> Iterator[Line]:
    return ((text.printable(line), colour) for line, colour in _lines(run, verbose))
