"""From the shares of a process's climbs to the result that users read."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from pytest_gpuleak.checking import causes, remedies
from pytest_gpuleak.heap import frames
from pytest_gpuleak.heap.holder import Holder
from pytest_gpuleak.meters.base import Channel, Layer
from pytest_gpuleak.model import Cause, Finding, Growth, Origin, Result
from pytest_gpuleak.monitor import numbers
from pytest_gpuleak.monitor.climbs import Climb
from pytest_gpuleak.monitor.gauges import LIVE_HEAP, TOTALS
from pytest_gpuleak.monitor.history import History
from pytest_gpuleak.monitor.rule import Share
from pytest_gpuleak.sampling import layers
from pytest_gpuleak.settings import Settings
from pytest_gpuleak.units import format_amount, format_size, plural

_SAMPLES = 32  # of a climb, in its `Growth`


def _name(gauge: Channel) -> str:
    return "the heap" if gauge == LIVE_HEAP else layers.describe(gauge)


def _rate(share: Share, unit: str) -> float:
    return (share.per_step or 0) if unit == "step" else share.per_second


def _held_by(share: Share, unit: str, settings: Settings) -> str:
    holder, gauge = share.holder, share.gauge
    if gauge.layer is Layer.RESERVED:
        where = "" if gauge.device is None else f" on device {gauge.device}"
        return (
            f"the reserve of {gauge.meter}{where}, "
            "which keeps growing while its live bytes do not "
            f"(max_cache is {format_size(settings.max_cache)})"
        )
    if holder is None or not holder.is_container:
        cycle = holder and holder.path
        in_a_cycle = f"a cycle through native code, which the collector cannot free: {cycle}"
        return in_a_cycle if cycle else gauge.held_by or causes.nobody(holder or Holder(""))
    what = causes.what_it_is(holder)
    if holder.limit and holder.length < holder.limit:
        full, most = format_size(share.when_full), format_size(settings.max_cache)
        return (
            f"{what} that takes {causes.entries(holder.limit)} and would hold "
            f"{full} when full (max_cache is {most})"
        )
    if holder.has_a_graph:
        return f"{what} whose autograd graph grows"
    has_entries = holder.length and holder.noun not in causes.BYTE_BUFFERS
    words = f"{what} that {'keeps gaining entries' if has_entries else 'keeps growing'}"
    return words + "; they are views, and each keeps a larger array" * holder.has_views


def _origins(share: Share, unit: str) -> list[Origin]:
    """A device's memory was allocated where the objects that stand for it were."""
    every, gauge = share.holder.origins if share.holder else [], share.gauge
    found = [origin for origin in every if origin.what == gauge.what] or every
    scale = _rate(share, unit) / (sum(origin.per_run for origin in found) or 1)
    names = {"meter": gauge.meter, "unit": gauge.unit, "what": gauge.what}
    return causes.ranked([replace(o, per_run=round(o.per_run * scale, 3), **names) for o in found])  # type: ignore[arg-type]


def _id_of(share: Share, program: str) -> str:
    if share.gauge.layer is Layer.RESERVED:
        return f"{share.gauge.meter}.reserve"
    return share.holder.id.replace("__mp_main__.", "__main__.") if share.holder else program


def _cause(name: str, shares: Sequence[Share], unit: str, settings: Settings) -> Cause:
    main = max(shares, key=lambda share: (share.gauge.kind != "host", share.total))
    holder = main.holder or Holder(name, "counter")
    is_container = holder.is_container or main.gauge.layer is Layer.RESERVED
    kind = "container" if is_container else "function" if main.holder else "test"
    words = _held_by(main, unit, settings)
    cause = Cause(name, kind, holder=words, path=holder.path if holder.is_container else words)
    for share in shares:
        what = share.gauge.what
        cause.amounts[what] = round(cause.amounts.get(what, 0) + _rate(share, unit), 3)
        cause.total[what] = round(cause.total.get(what, 0) + share.total)
    cause.origins, cause.names = _origins(main, unit), list(holder.names)
    cause.package = frames.installed_package(name) if holder.is_container else None
    cause.stored_at, cause.remedy = holder.stored_at, remedies.of(holder)
    cause.began = round(min(share.climb.start.seconds for share in shares), 2)
    cause.pids = [os.getpid()]
    return cause


def _growth(shares: Sequence[Share], history: History, unit: str, settings: Settings) -> Growth:
    gauge, climb = shares[0].gauge, shares[0].climb
    samples = climb.levels(history, gauge, _SAMPLES)
    rate = round(sum(_rate(share, unit) for share in shares), 3)
    threshold = settings.threshold(gauge.kind) if unit == "step" else 0
    growth = Growth(
        gauge.meter, gauge.kind, gauge.unit, rate, threshold, True, samples, gauge.label
    )
    growth.device, growth.resolution = gauge.device, gauge.resolution
    growth.reserved = gauge.layer is Layer.RESERVED
    return growth


def convict(result: Result, leaks: Sequence[Share], history: History, settings: Settings) -> None:
    """Make the result a leak, with one cause for each holder of these shares."""
    if any(share.per_step is None for share in leaks):
        result.run_is = "second"
    by_id: dict[str, list[Share]] = defaultdict(list)
    by_gauge: dict[Channel, list[Share]] = defaultdict(list)
    for share in leaks:
        by_id[_id_of(share, result.nodeid)].append(share)
        by_gauge[share.gauge].append(share)
    result.verdict, result.rule = "leak", "grows"
    found = (_cause(name, shares, result.run_is, settings) for name, shares in by_id.items())
    result.take_causes(sorted(found, key=Cause.rank))
    result.origins = causes.ranked([o for cause in result.shares for o in cause.origins])
    result.growth = [_growth(some, history, result.run_is, settings) for some in by_gauge.values()]


def too_short(gauge: Channel, climb: Climb, holder: Holder | None) -> str:
    gain = format_amount(climb.gain, gauge.unit)
    steps = f" and {plural(climb.steps, 'step')}" if climb.steps else ""
    held = f", into {holder.id}" if holder else ""
    return (
        f"{_name(gauge)} rose by {gain} in the last {climb.seconds:.1f} s{steps}{held}, "
        f"which is too short to judge: let it grow for {numbers.TIME_TO_JUDGE} s"
    )


def no_leak(share: Share, is_bounded: bool) -> Finding:
    """Return the finding for growth that a declared limit excuses, or that has stopped."""
    gain = f"{_name(share.gauge)} grew by {format_amount(share.total, share.gauge.unit)}"
    into = (
        f" into {causes.what_it_is(share.holder)}"
        if share.holder and share.holder.is_container
        else ""
    )
    if share.gauge.layer is Layer.RESERVED:
        return Finding("pool-growth", f"{gain}, and stopped at {share.last_rise:.0f} s")
    if is_bounded and share.holder:
        takes = f" that takes {causes.entries(share.holder.limit)}" if share.holder.limit else ""
        return Finding("bounded-growth", f"{gain}{into}{takes}")
    return Finding("bounded-growth", f"{gain}{into}, and stopped at {share.last_rise:.0f} s")


def points(history: History) -> Iterator[dict[str, float]]:
    pid, columns = os.getpid(), [history.columns[total] for total in TOTALS]
    for seconds, steps, *sizes in zip(history.seconds, history.steps, *columns, strict=True):
        point = {"seconds": round(seconds, 2), "steps": steps, "pid": pid}
        yield point | dict(zip(TOTALS, sizes, strict=True))
