"""One result from those of all of a program's processes."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from pytest_gpuleak.model import Cause, Growth, Origin, Result


def _per_second(result: Result) -> Result:
    """Return it in the unit that every process has."""
    first, last = result.history[0], result.history[-1]
    began = min((cause.began or 0 for cause in result.shares), default=0)
    first = next((point for point in result.history if point["seconds"] >= began), first)
    pace = (last["steps"] - first["steps"]) / ((last["seconds"] - first["seconds"]) or 1)
    result = Result.from_json(result.to_json())
    for cause in result.shares:
        cause.amounts = {what: round(size * pace, 3) for what, size in cause.amounts.items()}
    rates: list[Growth | Origin] = [*result.growth, *result.origins]
    for record in rates + [origin for cause in result.shares for origin in cause.origins]:
        record.per_run = round(record.per_run * pace, 3)
    return replace(result, run_is="second")


def _causes(results: Sequence[Result]) -> list[Cause]:
    """A cause has the rate of its fastest process, and the total of all."""
    found: dict[str, Cause] = {}
    for share in (share for result in results for share in result.shares):
        if (cause := found.get(share.id)) is None:
            found[share.id] = replace(share)
            continue
        cause.amounts = dict(Counter(cause.amounts) | Counter(share.amounts))
        cause.total = dict(Counter(cause.total) + Counter(share.total))
        cause.began = min(cause.began or 0, share.began or 0)
        cause.pids = sorted({*cause.pids, *share.pids})
        cause.origins = cause.origins or share.origins
    return sorted(found.values(), key=Cause.rank)


def in_one_unit(results: Sequence[Result]) -> Sequence[Result]:
    """Return them by the second, if any that leaks has counted no steps."""
    if any(result.verdict == "leak" and result.run_is == "second" for result in results):
        return [_per_second(result) if result.run_is == "step" else result for result in results]
    return results


def of_processes(results: Sequence[Result]) -> Result:
    """Return the worst verdict with its evidence. The first process's result comes first."""
    results = in_one_unit(results)
    order = ("leak", "inconclusive", "clean", "unmeasured")
    worst = min(results, key=lambda r: (order.index(r.verdict), -sum(r.amounts().values())))
    whole = replace(worst, runs=sum(result.runs for result in results))
    if worst.verdict != "leak" and whole.runs:
        whole.run_is = "step"
    if worst.reason and worst is not results[0]:
        whole.reason = f"in process {worst.history[0]['pid']}, {worst.reason}"
    whole.take_causes(_causes(results))
    whole.history = [point for result in results for point in result.history]
    findings = {(f.kind, f.message): f for result in results for f in result.findings}
    whole.findings = list(findings.values())
    whole.notes = list(dict.fromkeys([*worst.notes, *results[0].notes]))
    whole.account = next(filter(None, (result.account for result in results)), None)
    whole.levels, whole.peak = {}, {}
    for result in results:
        for name, level in result.levels.items():
            if level["peak"] > whole.levels.get(name, {}).get("peak", -1):
                whole.levels[name] = level
                whole.peak |= {name: result.peak[name]} if name in result.peak else {}
    return whole


def with_own_checks(result: Result, leaks: Sequence[Result]) -> Result:
    """Return a process's result with the causes that only its own `steps()` has found."""
    if result.verdict == "leak" and result.run_is != "step":
        return result
    if result.verdict != "leak":
        result = replace(result, verdict="leak", rule="grows", reason=None, run_is="step")
        result.growth, result.origins = leaks[0].growth, leaks[0].origins
    found = {cause.id: cause for cause in result.shares if cause.kind != "test"}
    for leak in leaks:
        first = (point for point in result.history if point["steps"] > result.runs - leak.runs)
        began = next(first, result.history[0])["seconds"]
        for cause in leak.shares:
            total = {what: size * leak.runs for what, size in cause.amounts.items()}
            found.setdefault(cause.id, replace(cause, total=total, began=began, pids=[os.getpid()]))
    result.take_causes(sorted(found.values(), key=Cause.rank))
    return result
