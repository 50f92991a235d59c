"""The summary at the end of a run."""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Iterator

from pytest_gpuleak.model import Cause, Result
from pytest_gpuleak.report import account, baseline, text, timeline
from pytest_gpuleak.report.causes import Shared
from pytest_gpuleak.report.run import Run
from pytest_gpuleak.units import format_size, plural

_MOST_LISTED, _TESTS_NAMED, _PEAKS_LISTED = 30, 3, 5
Line = tuple[str, str | None]  # the text and its colour


def counts_line(run: Run) -> str:
    over = Counter(result.verdict for result in run.noteworthy() if result.is_over_a_limit)
    by_verdict = run.counts() | {"clean": run.counts()["clean"] - over["clean"]}
    counts = [f"{count:,} {verdict}" for verdict, count in by_verdict.items() if count]
    counts += [f"{over.total():,} over a limit"] * bool(over)
    noun = "program" if run.is_program else "test"
    line = f"{plural(len(run), noun)}: {', '.join(counts)}" if counts else "no test was checked"
    if run.interrupted and run.is_program and not run.cut_short_by:
        return f"{line} so far"
    if run.interrupted:
        return (
            f"{line}; the run was cut short{f' by {run.cut_short_by}' if run.cut_short_by else ''}"
        )
    return (
        line
        if counts or run.every_test
        else f"{line}: pass --gpuleak, or mark tests with leakcheck"
    )


def discovery(result: Result, share: Cause) -> str:
    """One line as soon as a cause is found, which is in the log however the run ends."""
    line = share.line_to_change
    where = (
        f", {'stored' if share.stored_at else 'allocated'} at {line[0]}:{line[1]}" if line else ""
    )
    what = f"{text.amounts(share, result)} per run{text.on_ranks(share)}"
    return text.printable(f"gpuleak: found {share.id}: {what}{where}")


def _cause(shared: Shared, verbosity: int, is_program: bool) -> Iterator[Line]:
    cause = shared.cause
    if cause.accepted:
        state = "ignored" if cause.ignored else "known"
        yield f"{state} leak {cause.id}: {text.headline(shared)}", "yellow"
        if cause.renamed_from:
            yield f"  renamed from {', '.join(cause.renamed_from)}: update the baseline", None
    else:
        first, *rest = text.cause_report(shared).split("\n")
        yield first, "red"
        yield from ((line, None) for line in rest)
    if not (shared.failed or is_program) and (
        verbosity > 0 or not cause.accepted
    ):  # or failures name them
        named = shared.tests if verbosity > 0 else shared.tests[:_TESTS_NAMED]
        yield from ((f"  in {test}", None) for test in named)
        if more := len(shared.tests) - len(named):
            yield f"  and in {more:,} more: -v lists all", None


def _about(result: Result) -> Iterator[tuple[str, Line]]:
    """Lines about one test, each under the heading by which long lists are cut."""
    name = result.nodeid
    if result.verdict == "inconclusive":
        yield "inconclusive tests", (f"inconclusive {name}: {result.reason}", "yellow")
    if result.baseline == "fixed":
        yield "fixed leaks", (f"fixed {name}: it can leave the baseline", "green")
    for cause in result.fixed if result.baseline != "fixed" else ():
        yield "fixed leaks", (f"fixed {cause}, in {name}: it can leave the baseline", "green")
    for note in (note for note in result.notes if note.startswith(baseline.FAR_MORE)):
        yield "tests far above the baseline", (f"known {name}: {note}", "yellow")
    for finding in (f for f in result.findings if not (f.about or f.is_an_exceeded_limit)):
        yield "findings", (f"{finding.kind} {name}: {finding.message.splitlines()[0]}", "yellow")


def _limits_and_caches(run: Run) -> Iterator[Line]:
    """Yield each limit that was passed, and then each cache once."""
    caches: dict[str, list[str]] = {}
    for result in run.noteworthy():
        for finding in result.findings:
            line = f"{finding.kind} {result.nodeid}: {finding.message}"
            if finding.is_an_exceeded_limit:
                yield line, "red"
            elif finding.about:
                caches.setdefault(finding.about, []).append(line)
    for first, *others in caches.values():
        yield first + (f" (and in {plural(len(others), 'more test')})" if others else ""), "yellow"


def _tests(run: Run, verbose: bool) -> Iterator[Line]:
    listed: Counter[str] = Counter()
    unmeasured: Counter[str | None] = Counter()
    notes: Counter[str] = Counter()
    coarse: Counter[str] = Counter()
    for result in run.noteworthy():
        for heading, line in _about(result):
            listed[heading] += 1
            if verbose or listed[heading] <= _MOST_LISTED:
                yield line
        if result.verdict == "unmeasured":
            unmeasured[result.reason] += 1
        elif not result.leaks:
            if result.verdict == "clean" and result.reason:
                coarse[result.reason.partition(", so")[0]] += 1
            notes.update(result.notes)
    for heading, count in listed.items():
        if count > _MOST_LISTED and not verbose:
            yield f"and {count - _MOST_LISTED:,} more {heading}: -v lists all", None
    for why, count in coarse.items():
        yield (
            f"coarse, {plural(count, 'clean test')}: {why}, so a small host leak can pass",
            "yellow",
        )
    for finding in run.findings:
        yield f"{finding.kind} outside any test: {finding.message}", "yellow"
    for reason, count in unmeasured.most_common(None if verbose else _MOST_LISTED):
        yield f"unmeasured, {plural(count, 'test')}: {reason}", None
    for note, count in notes.most_common(_MOST_LISTED):
        yield f"note{'' if run.is_program else ' on ' + plural(count, 'test')}: {note}", None


def _peaks(run: Run) -> Iterator[Line]:
    for place in ("host", "device"):
        peaks = ((result.peak.get(place, {}), result.nodeid) for result in run)
        for peak, name in heapq.nlargest(_PEAKS_LISTED, peaks, key=lambda p: p[0].get("rise") or 0):
            if live := peak.get("live") or peak.get("reserved"):
                reserved = format_size(peak.get("reserved") or live)
                sizes = f"{format_size(live)} live, {reserved} reserved"
                sizes += f", a rise of {format_size(peak.get('rise') or 0)}"
                yield f"peak on {place}: {sizes}, in {name}", None


def _lines(run: Run, verbosity: int) -> Iterator[Line]:
    yield from (
        (line, None) for line in text.meter_lines(list(run.meters.values()), True, verbosity > 0)
    )
    for result in run if verbosity > 1 else ():
        if result.rule:
            runs = plural(result.runs, "run")
            yield f"{result.verdict} {result.nodeid}: by the rule {result.rule}, after {runs}", None
            yield from ((f"  {fact}", None) for fact in result.facts)
    for shared in run.causes():
        yield from _cause(shared, verbosity, run.is_program)
    for pattern in run.unused_ignores:
        yield f"unused pattern: --gpuleak-ignore={pattern} matched no cause in this run", "yellow"
    yield from _limits_and_caches(run)
    yield from _tests(run, verbosity > 0)
    for result in run if run.is_program else ():
        yield from ((line, None) for line in text.level_lines(result))
    yield from ((line, None) for line in (() if run.is_program else timeline.lines(run)))
    for result in (result for result in run.noteworthy() if result.account and run.is_program):
        yield "the program ran out of memory", "red"
        yield from ((line, None) for line in account.lines(result.account or {}))
    yield from _peaks(run) if verbosity > 0 else ()
    yield counts_line(run), None
    yield from ((f"FAILED: {problem}", "red") for problem in run.problems)


def summary(run: Run, verbosity: int) -> Iterator[Line]:
    lines = ((text.printable(line), colour) for line, colour in _lines(run, verbosity))
    return ((text.for_a_program(line) if run.is_program else line, c) for line, c in lines)
