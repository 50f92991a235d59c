"""From a verdict to the result that users read. As pure as the verdict."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain, islice
from statistics import median_low

from pytest_gpuleak.engine import causes, layers, trend
from pytest_gpuleak.engine.accounts import Account, Standing
from pytest_gpuleak.engine.case import Case
from pytest_gpuleak.engine.layers import Role, Series
from pytest_gpuleak.engine.recording import Known, Stop
from pytest_gpuleak.engine.verdict import Final
from pytest_gpuleak.meters.base import HEAP, Layer
from pytest_gpuleak.model import Finding, Growth, Result
from pytest_gpuleak.units import KIB, format_amount, format_size, plural

_WORTH_A_FINDING = 32 * KIB  # on the host, where small caches fill all the time
_MOST_NOTES = 3


def _growth(series: Series, account: Account | None, case: Case) -> Growth:
    channel = series.channel
    if account:
        found, rate, samples = account.trend, causes.leaked(account), series.own
    else:
        found, samples = trend.fit(series.raw, series.allowed, final=True), series.raw
        is_stray = series.role is Role.BACKSTOP  # pages that come now and then are no rate
        rate = median_low(trend.steps_of(samples)) if is_stray else found.per_run
    threshold, per_run = case.settings.threshold(channel.kind), round(float(rate), 3)
    meter, kind, unit = channel.meter, channel.kind, channel.unit
    growth = Growth(meter, kind, unit, per_run, threshold, bool(account), [*samples], channel.label)
    growth.device, growth.resolution = channel.device, channel.resolution
    growth.reserved, growth.fitted_from = channel.layer is Layer.RESERVED, found.fitted_from
    if account and (channel.api, channel.layer) == (HEAP, Layer.ALLOCATOR):
        for other in (one for one in case.series if one.channel.is_resident):
            growth.resident = round(min(max(trend.fit(other.own, 0, final=True).per_run, 0), rate))
    return growth


def _stopped(series: Series, case: Case) -> Iterator[Finding]:
    steps = trend.steps_of(series.own)
    rises = [run for run, step in enumerate(steps, 1) if step > series.allowed]
    total = min(series.own[-1] - series.own[0], series.raw[-1] - series.raw[0])
    least = _WORTH_A_FINDING if series.channel.kind == "host" else 1
    stopped = len(rises) >= 3 and rises[-1] <= len(steps) - 3
    if stopped and total >= max(least, sum(steps[run - 1] for run in rises) / 2):
        amount = format_amount(total, series.channel.unit)
        run = case.recording.run_number(rises[-1])
        full = (
            f", when this was full: {causes.with_its_limit(holder, case)}"
            for holder in case.recording.holders
            if case.course(holder).stopped_since
            if 2 * series.amount_in(holder.per_run) * len(rises) > total
        )
        message = f"{series.name} grew by {amount} and stopped at run {run}{next(full, '')}"
        yield Finding("bounded-growth", message)


def _bounded(case: Case) -> Iterator[Finding]:
    seen = set()
    for account in case.accounts:
        for share in case.shares(Standing.BOUNDED, [account]):
            holder = share.holder
            if holder.limit and holder.id not in seen:
                seen.add(holder.id)
                rate = format_amount(share.per_run, account.series.channel.unit)
                how = causes.with_its_limit(holder, case)
                message = f"{account.series.name} grows by {rate} per run into {how}"
                yield Finding("bounded-growth", message)


def filled(case: Case) -> Iterator[Finding]:
    """Containers that took more or larger entries, and then got no longer."""
    for holder in case.recording.holders:
        course, most = case.course(holder), max(holder.lengths, default=0)
        size = sum(holder.per_run.values()) * most / (holder.intake or 1)
        has_grown = course.gain or 2 * case.grown > size
        if course.stopped_since and has_grown and size >= _WORTH_A_FINDING:
            message = f"{causes.what_it_is(holder)}, grew to {causes.entries(most)}"
            yield Finding("bounded-growth", f"{message} ({format_size(size)}) and no further")


def _creeping(case: Case) -> list[str]:
    """Containers that gain in every run, and stay below the threshold."""
    return [
        f"{causes.what_it_is(holder)}, gains {causes.entries(course.gain)} in every run: "
        f"{format_size(holder.per_run.get(HEAP, 0))}, which is below the threshold"
        for holder in case.recording.holders
        if holder.lengths and holder.bound in ("none", "guessed")
        if (course := case.course(holder)).gains and course.gain >= 1
    ][:_MOST_NOTES]


def _facts(case: Case) -> Iterator[str]:
    for account in (*case.accounts, *case.companions):
        unit, found = account.series.channel.unit, account.trend
        rate, rest = (format_amount(t.per_run, unit) for t in (found, account.rest))
        yield (
            f"{account.series.name}: {found.shape.name.lower()} at {rate} per run; "
            f"without the containers that gain, {account.rest.shape.name.lower()} at {rest}"
        )
        for share in account.shares:
            holder = share.holder
            length = f", length {holder.lengths[-1]:,}" if holder.lengths else ""
            yield (
                f"  {format_amount(share.per_run, unit)} {holder.id}: {holder.state}{length}, "
                f"bound {holder.bound}, so {share.standing.name.lower()}"
            )


def _findings(case: Case, clean: bool) -> list[Finding]:
    found = list(_bounded(case))
    if clean and not found:
        exact = (series for series in case.series if series.role is Role.EXACT)
        found += islice(chain(*(_stopped(series, case) for series in exact), filled(case)), 1)
    for series, rate in ((pool.series, pool.trend.per_run) for pool in case.growing_pools):
        message = (
            f"{series.name} was still growing by {format_size(rate)} per run after "
            f"{plural(case.measured, 'run')}, to {format_size(series.raw[-1])}, "
            "while the pool's live bytes were flat"
        )
        if case.measured >= 3 and rate > 0:
            found.append(Finding("pool-growth", message))
    return found


def _blindness(case: Case) -> str | None:
    """Without an exact meter, a leak can hide in all the memory that is resident already."""
    samples = case.recording.samples
    resident = sum(values[0] for channel, values in samples.items() if channel.is_resident)
    heap = resident if layers.has_coarse_heap(samples) else 0
    if not (size := heap or case.recording.coarse_bytes):
        return None
    what, least = "the heap" if heap else "its child processes", format_size(size / case.measured)
    return f"no exact meter covers {what}, so only a leak of over {least} per run is ruled out"


def result(case: Case, final: Final) -> Result:
    recording = case.recording
    found = Result(recording.name, final.verdict, final.reason, rule=final.rule)
    leaking = {a.series.channel: a for a in case.leaking} if final.verdict == "leak" else {}
    if case.measured:
        series = case.series
        found.findings, found.facts = _findings(case, final.verdict == "clean"), list(_facts(case))
        if final.verdict == "clean":
            found.reason = _blindness(case)
            found.notes = _creeping(case) if case.settings.is_marked else []
    else:
        series = case.first_run if final.verdict == "clean" else []
    shown = [one for one in series if any(one.raw) or one.channel.kind == "device"]
    found.growth = [_growth(one, leaking.get(one.channel), case) for one in shown]
    found.growth.sort(key=lambda growth: 0 if growth.exceeded else 1 + (growth.unit == "count"))
    if leaking:
        found.shares = causes.causes(case)
        found.causes = [cause.id for cause in found.shares]
        found.origins = causes.ranked([o for cause in found.shares for o in cause.origins])
        found.holders = [cause.path for cause in found.shares if cause.path]
    return found


def settled(case: Case, final: Final) -> dict[str, Known]:
    """What later tests need not find out again. That something is bounded is never passed on."""
    if final.verdict == "leak":
        convicted = [share.holder for share in case.shares(Standing.LEAK, case.leaking)]
        members = (h for one in convicted for h in causes.open_members(one, case) if h.lengths)
        return {holder.known_as: "leak" for holder in (*convicted, *members)}
    if case.recording.stop is Stop.POSTPONED:
        return {holder.known_as: "postponed" for holder in case.new_leaks}
    if final.rule == "wait-for-eviction":
        return {one.id: "undecided" for one in case.pending or case.new_leaks if one.lengths}
    return {}
