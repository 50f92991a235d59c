"""The verdict once no more runs are made, with its reason in words."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from pytest_gpuleak.checking import numbers
from pytest_gpuleak.checking.budget import Budget, End
from pytest_gpuleak.checking.judging import Judgement, MeterGrowth, Standing
from pytest_gpuleak.heap.holder import Holder
from pytest_gpuleak.meters.base import HEAP
from pytest_gpuleak.model import Verdict
from pytest_gpuleak.sampling.layers import Role, Series
from pytest_gpuleak.sampling.trend import Shape
from pytest_gpuleak.units import format_amount, plural


class Decision(NamedTuple):
    verdict: Verdict
    rule: str
    reason: str | None = None
    judgement: Judgement | None = None
    confirmed: frozenset[int] = frozenset()  # the groups of holders whose wait was complete
    series: Sequence[Series] = ()  # that cleared it at once; computing them again takes long


STILL = Decision("clean", "still")
NO_METER = Decision("unmeasured", "no-meter", "no meter can read this process")
NO_REPEATS = Decision(
    "unmeasured", "no-repeats", "--gpuleak-no-repeats leaves growth per run unmeasured"
)
POSTPONED = Decision(
    "inconclusive",
    "postponed",
    "a long run was to follow the other tests, and they did not come to their end",
)


def _why_ended(budget: Budget) -> str:
    return budget.end.value if budget.end else "the limit on runs"


def cut_short(budget: Budget, rule: str) -> Decision:
    reason = budget.detail or f"{_why_ended(budget)} left too few runs"
    return Decision("unmeasured" if budget.end is End.BUDGET else "inconclusive", rule, reason)


def is_in_doubt(meters: Sequence[MeterGrowth], doubt: str | None) -> bool:
    """A busy device or a recompiling function casts doubt on the host's meters alone."""
    return doubt is not None and {growth.series.channel.kind for growth in meters} == {"host"}


def _still_growing(growth: MeterGrowth, runs: int, budget: Budget) -> str:
    series = growth.series
    rate = max(growth.trend.per_run, 0) or growth.gained / runs  # rare steps leave no fitted rate
    slowly = ", more and more slowly," if growth.trend.shape is Shape.FADING else ""
    growing = f"growing by {format_amount(rate, series.channel.unit)} per run{slowly}"
    how = growing if rate > 0 else "rising and falling"
    return (
        f"{series.name} was still {how} after {plural(runs, 'measured run')} ({_why_ended(budget)})"
    )


def _undecided(holder: Holder, judgement: Judgement) -> Decision:
    runs = plural(judgement.runs, "run")
    if cache := judgement.cache_beside(holder):
        reason = f"{holder.id} may only be filling {cache.id}, which was not yet full, after {runs}"
        return Decision("inconclusive", "beside-a-cache", reason, judgement)
    reason = f"{holder.id} keeps what it makes until its own tear-down, after {runs}"
    return Decision("inconclusive", "tear-down", reason, judgement)


def _may_be_a_warm_up(leak: MeterGrowth, judgement: Judgement) -> bool:
    """Small caches of the allocator and of native libraries fill unevenly for a while."""
    if any(holder.is_container for holder in judgement.parts(leak, Standing.LEAK)):
        return False
    gained = max(leak.gained, leak.series.raw[-1] - leak.series.raw[0])
    is_small = leak.series.channel.api == HEAP and gained < numbers.WARM_UP_BYTES
    return is_small and leak.trend.scatter > numbers.JITTER


def _is_contradicted(leak: MeterGrowth) -> bool:
    """A list that is swept now and then grows steadily for a few runs, but not in traced ones."""
    in_objects = sum(size for holder, size in leak.parts.items() if holder.evidence == "object")
    if leak.series.channel.meter != "pymalloc" or in_objects > leak.series.allowed:
        return False
    return 2 * leak.unexplained > leak.trend.per_run


def _of_a_leak(judgement: Judgement, budget: Budget, was_explained: bool) -> Decision:
    end, leaks = budget.end, judgement.leaks
    if not was_explained:
        is_early = (
            end in (End.FAILURE, End.PROGRAM) and judgement.runs < numbers.FEWEST_FOR_COUNTERS
        )
        if is_early or end is End.BUDGET:
            return cut_short(budget, "untrusted")
    if end and end is not End.FAILURE and all(_may_be_a_warm_up(one, judgement) for one in leaks):
        reason = _still_growing(leaks[0], judgement.runs, budget)
        return Decision("inconclusive", "untrusted", reason, judgement)
    is_brief = judgement.runs < numbers.FEWEST_AGAINST_THE_LEDGER
    if was_explained and is_brief and all(map(_is_contradicted, leaks)):
        reason = "Python objects piled up, but not in the traced runs"
        return Decision("inconclusive", "untrusted", reason, judgement)
    if end is End.FAILURE:
        return Decision("leak", "grows", f"after this growth, {budget.detail}", judgement)
    return Decision("leak", "grows", end and f"the runs were ended by {end.value}", judgement)


def of(judgement: Judgement, budget: Budget, was_explained: bool, doubt: str | None) -> Decision:
    """Return the first verdict that applies."""
    # The resident set wanders by itself, so it has to be steady to count at all.
    unclear = [g for g in judgement.unclear(was_explained) if g.series.role is not Role.BACKSTOP]
    if is_in_doubt(judgement.leaks or unclear, doubt):
        return Decision("inconclusive", "untrusted", doubt, judgement)
    if judgement.leaks:
        return _of_a_leak(judgement, budget, was_explained)
    if undecided := judgement.undecided():
        return _undecided(undecided[0], judgement)
    if budget.end is End.FAILURE or (unclear and budget.end is End.BUDGET):
        return cut_short(budget, "failed-repeat" if budget.end is End.FAILURE else "unclear")
    if unclear:
        reason = _still_growing(unclear[0], judgement.runs, budget)
        return Decision("inconclusive", "unclear", reason, judgement)
    return Decision("clean", "excused", None, judgement)
