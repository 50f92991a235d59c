"""What a result tells beside its verdict: growth that is bounded, and what could not be seen."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from pytest_gpuleak.checking import causes
from pytest_gpuleak.checking.judging import Judgement
from pytest_gpuleak.checking.probe import Probe
from pytest_gpuleak.heap.holder import Holder
from pytest_gpuleak.meters.base import HEAP
from pytest_gpuleak.model import Finding
from pytest_gpuleak.sampling import trend
from pytest_gpuleak.sampling.layers import Role, Series
from pytest_gpuleak.units import KIB, format_amount, format_size, plural

_WORTH_A_FINDING = 32 * KIB  # on the host, where small caches fill all the time
_FEWEST_RISES = 3
_MERE_NOISE = 10  # a step this many times below the mean is no part of the growth
_MOST_NOTES = 3


def of_caches(judgement: Judgement) -> Iterator[Finding]:
    """Yield a finding for each cache that is still filling."""
    for cache in judgement.caches():
        growth = next(growth for growth in judgement.meters if cache in growth.parts)
        rate = format_amount(growth.parts[cache], growth.series.channel.unit)
        into = causes.with_its_limit(cache, judgement)
        yield Finding(
            "bounded-growth", f"{growth.series.name} grows by {rate} per run into {into}", cache.id
        )


def of_pools(judgement: Judgement) -> Iterator[Finding]:
    for pool in judgement.pools:
        if judgement.runs >= _FEWEST_RISES and pool.trend.per_run > 0:
            message = (
                f"{pool.series.name} was still growing by {format_size(pool.trend.per_run)} per "
                f"run after {plural(judgement.runs, 'run')}, "
                f"to {format_size(pool.series.raw[-1])}, while the pool's live bytes were flat"
            )
            yield Finding("pool-growth", message)


def _fullest(holders: Sequence[Holder], series: Series, total: float, runs: int) -> Holder | None:
    """Return the container that has most of it, or else whose entries may: they can be handles."""
    containers = [holder for holder in holders if holder.is_container and not holder.is_tools]
    heavy = (one for one in containers if 2 * series.amount_in(one.per_run) * runs > total)
    filled = (one for one in containers if one.entries_per_run > 0)
    return next(heavy, None) or max(filled, key=lambda one: sum(one.per_run.values()), default=None)


def _when_full(holder: Holder) -> str:
    takes = f" that takes {causes.entries(holder.limit)}" if holder.limit else ""
    setting = f"; {holder.setting} limits it" if holder.setting else ""
    at = holder.stored_at
    line = f"; it is filled at {at['file']}:{at['line']}" if at else ""
    if holder.origins and not at:
        line = f"; its entries are made at {holder.origins[0].file}:{holder.origins[0].line}"
    return f", when this was full: {causes.what_it_is(holder)}{takes}{setting}{line}"


def of_a_stop(
    every: Sequence[Series], holders: Sequence[Holder], run_after: Callable[[int], int]
) -> Iterator[Finding]:
    """Yield findings for growth that has ended. `run_after` numbers a measured run among all."""
    for series in (one for one in every if one.role is Role.EXACT):
        steps = trend.steps_of(series.own)
        total = min(series.own[-1] - series.own[0], series.raw[-1] - series.raw[0])
        least_rise = max(series.allowed, total / len(steps) / _MERE_NOISE)
        rises = [run for run, step in enumerate(steps, 1) if step > least_rise]
        least = _WORTH_A_FINDING if series.channel.kind == "host" else 1
        has_stopped = len(rises) >= _FEWEST_RISES and rises[-1] <= len(steps) - _FEWEST_RISES
        if has_stopped and total >= max(least, sum(steps[run - 1] for run in rises) / 2):
            amount, run = format_amount(total, series.channel.unit), run_after(rises[-1])
            message = f"{series.name} grew by {amount} and stopped at run {run}"
            cache = _fullest(holders, series, total, len(rises))
            if cache:
                yield Finding("bounded-growth", message + _when_full(cache), cache.id)
            else:
                yield Finding("bounded-growth", message)
    for holder in (one for one in holders if one.entries_per_run > 0 and not one.is_tools):
        if holder.per_run.get(HEAP, 0) * holder.length >= _WORTH_A_FINDING * holder.entries_per_run:
            yield Finding(
                "bounded-growth", f"{causes.what_it_is(holder)}, grew and then stopped", holder.id
            )


def creeping(holders: Sequence[Holder]) -> list[str]:
    """Return a note for each container that gains in every run, and stays below the threshold."""
    return [
        f"{causes.what_it_is(holder)}, gains {causes.entries(holder.entries_per_run)} in every "
        f"run: {format_size(holder.per_run.get(HEAP, 0))}, which is below the threshold"
        for holder in holders
        if holder.entries_per_run >= 1
        and not (holder.limit or holder.is_tools or holder.has_teardown)
    ][:_MOST_NOTES]


def what_is_ruled_out(probe: Probe, judgement: Judgement | None) -> str | None:
    """Return how small a leak `clean` rules out, where no exact meter could have seen one."""
    for growth in judgement.meters if judgement else ():
        if growth.series.role is Role.BACKSTOP and growth.gained > 0:
            least = format_size(max(growth.series.allowed, growth.gained / probe.measured))
            return (
                f"{growth.series.name} kept rising, which no exact meter explains, "
                f"so only a leak of over {least} per run is ruled out"
            )
    # A leak can hide in all the memory that is resident already.
    resident = sum(n for c, n in probe.sampler.first_readings().items() if c.is_resident)
    heap = resident if probe.has_coarse_heap else 0
    if not (size := heap or probe.coarse_children):
        return None
    what, least = "the heap" if heap else "its child processes", format_size(size / probe.measured)
    return f"no exact meter covers {what}, so only a leak of over {least} per run is ruled out"


def facts(judgement: Judgement) -> Iterator[str]:
    """Yield each meter that rose, and each holder's part in that."""
    for growth in (*judgement.meters, *judgement.companions):
        unit, shape = growth.series.channel.unit, growth.trend.shape.name.lower()
        rate = format_amount(growth.trend.per_run, unit)
        yield f"{growth.series.name}: {shape} at {rate} per run"
        for holder, per_run in growth.parts.items():
            length = f", length {holder.length:,}" if holder.length else ""
            limit = f" of {holder.limit:,}" if holder.limit else ""
            standing = judgement.standing(holder).name.lower()
            amount = format_amount(per_run, unit)
            yield f"  {amount} {holder.id}: {holder.evidence}{length}{limit}, {standing}"
