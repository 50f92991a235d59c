"""One result from those of all ranks. Every rank computes the same."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from pytest_gpuleak.model import VERDICTS, Cause, Finding, Growth, Result
from pytest_gpuleak.units import ranks_in_words

_UNEVEN = 1.25  # ranks whose amounts differ by more


def _causes(results: Sequence[Result]) -> list[Cause]:
    """A cause has the most that any one rank leaks, so a baseline holds for any number of them."""
    found: dict[str, Cause] = {}
    for rank, result in enumerate(results):
        for share in result.shares:
            cause = found.setdefault(share.id, replace(share, ranks=[]))
            kinds = cause.amounts | share.amounts
            cause.amounts = {
                k: max(cause.amounts.get(k, 0), share.amounts.get(k, 0)) for k in kinds
            }
            cause.names = list(dict.fromkeys(cause.names + share.names))
            cause.confirmed = cause.confirmed or share.confirmed
            if cause.ranks and share.began is not None:  # a program's, whose totals add up
                cause.total = dict(Counter(cause.total) + Counter(share.total))
                cause.began, cause.pids = (
                    min(cause.began or 0, share.began),
                    cause.pids + share.pids,
                )
            cause.ranks.append(rank)
    for cause in found.values():
        sizes = {
            rank: sum(s.amounts.values())
            for rank, r in enumerate(results)
            for s in r.shares
            if s.id == cause.id
        }
        if max(sizes.values()) > _UNEVEN * min(sizes.values()):
            cause.worst_rank = max(sizes, key=sizes.__getitem__)
        cause.ranks = cause.ranks if len(cause.ranks) < len(results) else []
    return sorted(found.values(), key=Cause.rank)


def _findings(results: Sequence[Result]) -> list[Finding]:
    ranks: dict[tuple[str, str], list[int]] = {}
    for rank, result in enumerate(results):
        for finding in result.findings:
            ranks.setdefault((finding.kind, finding.message), []).append(rank)
    return [
        Finding(
            kind, f"{message} ({ranks_in_words(some)})" if len(some) < len(results) else message
        )
        for (kind, message), some in ranks.items()
    ]


def merged(results: Sequence[Result]) -> Result:
    """Return the worst verdict with its evidence, the highest peak and the fullest timeline."""
    rank, worst = min(enumerate(results), key=lambda pair: VERDICTS.index(pair[1].verdict))
    leaks: dict[str, Growth] = {}
    for growth in sorted((g for result in results for g in result.leaks), key=lambda g: g.per_run):
        leaks[f"{growth.meter if growth.label != 'heap' else ''}/{growth.label}"] = growth
    whole = replace(worst, runs=max(result.runs for result in results))
    whole.before, whole.after, whole.kept = {}, {}, {}
    for place in {place for result in results for place in result.kept}:
        whole.kept[place] = max((r.kept.get(place) for r in results), key=lambda size: size or -1)
        whole.before[place] = max(
            (r.before.get(place) for r in results), key=lambda size: size or -1
        )
        levels = [result.after[place] for result in results if place in result.after]
        if levels:
            whole.after[place] = max(levels, key=lambda level: level.get("live") or 0)
    whole.growth = [*leaks.values(), *(growth for growth in worst.growth if not growth.exceeded)]
    whole.take_causes(_causes(results))
    whole.findings = _findings(results)
    whole.history = [point for result in results for point in result.history]
    whole.notes = list(dict.fromkeys(note for result in results for note in result.notes))
    whole.peak = {
        place: max((r.peak.get(place, {}) for r in results), key=lambda peak: peak.get("rise") or 0)
        for place in worst.peak
    }
    if worst.reason and any(result.reason != worst.reason for result in results):
        whole.reason = f"on rank {rank}, {worst.reason}"
    return whole
