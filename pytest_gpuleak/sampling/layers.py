"""From raw channels to the series that are judged, so that one leak is reported once.

Each layer is judged only on what the more exact layers do not account for.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from enum import Enum, auto
from statistics import median_low
from typing import NamedTuple

from pytest_gpuleak.heap.holder import MAPPED
from pytest_gpuleak.meters.base import CHILDREN, HEAP, Channel, Layer
from pytest_gpuleak.meters.children import LIVE
from pytest_gpuleak.sampling import trend
from pytest_gpuleak.sampling.trend import Shape, Trend
from pytest_gpuleak.settings import Settings
from pytest_gpuleak.units import KIB, MIB

Samples = Mapping[Channel, Sequence[int]]

_WANDER = 16 * KIB  # how far the resident set moves by itself while the heap is flat
# Host bytes that come with growth on a device: the wrapper object and the driver's records.
_BESIDE_DEVICE_LEAK, _BESIDE_POOL_GROWTH = 4 * KIB, 64 * KIB
_ROUNDING = MIB  # by which an allocator may outgrow what was asked of it, beside doubling it
FEWEST_FOR_RESIDENT = 16  # runs that convict on a resident set
_RUNS_TO_SEE_RARE_RISES = 8
_FEWEST_RISES = 2  # one page that is touched for the first time is no growth
_SAME_RATE = 0.01
_SMALLEST_BLOCK, _UNWEIGHED_BLOCK = 16, 8 * KIB  # so that one block in a few runs gets traced
_RARE = 0.1  # blocks per run


class Role(Enum):
    """How much a series can prove."""

    EXACT = auto()
    COARSE = auto()  # convicts only of what nothing exact explains
    BACKSTOP = auto()  # the same, and wanders by itself
    RESERVE = auto()  # can only be a finding
    SHOWN = auto()  # reported, never judged


class Series(NamedTuple):
    """A channel's samples as they are judged."""

    channel: Channel
    role: Role
    raw: Sequence[int]
    own: Sequence[int]  # less what other series account for
    allowed: float  # growth per run
    rounds_up: bool = False  # as one of its channels does
    from_blocks: bool = False  # its bytes are a count of blocks, all taken to be of one size
    least_rise: float | None = None  # that is no stillness, where that is below `allowed`

    def rises_in_the_last(self, runs: int) -> int:
        """Return in how many of these runs it rose by more than the threshold.

        A remainder also rises when the part taken from it falls, so the whole must rise too.
        """
        own, raw = (trend.steps_of(samples[-runs - 1 :]) for samples in (self.own, self.raw))
        least = self.allowed if self.least_rise is None else self.least_rise
        return sum(step > least for step in map(min, own, raw))

    def may_have_just_risen(self) -> bool:
        """Return whether the last run raised it, or gave back pages that could hide a rise."""
        has_fallen = self.channel.is_resident and self.raw[-1] < self.raw[-2]
        return has_fallen or self.rises_in_the_last(1) > 0

    def _seldom_rises(self, runs: int, is_final: bool) -> bool:
        """Return whether a meter that wanders by itself rose in too few of these runs to count.

        A fall hides any rise in the same run, as when Python hands an arena back to the system.
        """
        measured = len(self.raw) - 1
        runs = min(runs, measured)
        if self.channel.is_resident and measured < _RUNS_TO_SEE_RARE_RISES and not is_final:
            # What earlier tests freed is given back in the first runs. So only the runs after the
            # lowest sample count, and they must be enough to show a rise.
            lowest_sample = self.raw.index(min(self.raw))
            runs = min(runs, measured - lowest_sample)
            if runs < min(measured, _FEWEST_RISES):
                return False
        # One leap of the heap hides a rise, and at the end no later look makes up for that.
        rises_needed = runs if runs < _RUNS_TO_SEE_RARE_RISES and not is_final else runs / 2
        steps = trend.steps_of(self.raw[-runs - 1 :])
        if any(step < -self.allowed for step in steps):
            rises_needed -= 1  # the run with the fall may have had a rise too
        return self.rises_in_the_last(runs) < max(rises_needed, _FEWEST_RISES)

    def is_still(self, runs: int, is_final: bool) -> bool:
        """Return whether it has stayed within its threshold for at least so many runs."""
        if self.role is Role.SHOWN:
            return True
        if self.role is Role.BACKSTOP:
            return self._seldom_rises(runs, is_final)
        both = self.raw, self.own
        return any(trend.is_still(samples, self.allowed, runs, is_final) for samples in both)

    def fit(self, is_final: bool) -> Trend:
        if self.role is not Role.BACKSTOP:
            return trend.fit(self.own, self.allowed, is_final)
        # A heap that reserves in leaps would hide the resident set's steady rise in the remainder.
        found = trend.fit(
            self.raw if self.channel.is_resident else self.own, self.allowed, is_final
        )
        is_proved = found.shape is Shape.STEADY and len(self.own) > FEWEST_FOR_RESIDENT
        return found if is_proved else found._replace(shape=Shape.UNCLEAR)

    def if_runaway(self, runaway: int) -> Trend | None:
        """Return steady growth if it has gained about the bytes that brought a safety stop."""
        grown = min(samples[-1] - samples[0] for samples in (self.own, self.raw))
        return (
            Trend(Shape.STEADY, grown / (len(self.own) - 1)) if grown >= runaway / 2 > 0 else None
        )

    def stayed(self, part_of_threshold: float) -> bool:
        """Return whether one run moved it by no more than this part of its threshold."""
        allowed = self.allowed * part_of_threshold
        own, raw = self.own[-1] - self.own[0], self.raw[-1] - self.raw[0]
        if self.role is Role.EXACT:
            return abs(own) <= allowed  # a fall may hide a rise
        # Code that is run for the first time becomes resident.
        most = MIB if self.role is Role.BACKSTOP else allowed
        return self.role is Role.SHOWN or min(own, raw) <= most

    @property
    def keys(self) -> tuple[str, ...]:
        """Of the blocks that it counts. The resident set stands in for a heap with no meter."""
        channel = self.channel
        if channel.api != HEAP or channel.is_live_heap:
            return (channel.key,)
        return (HEAP, MAPPED) if channel.is_resident and self.role is Role.COARSE else (MAPPED,)

    def amount_in(self, amounts: Mapping[str, float]) -> float:
        if self.channel.api != HEAP:
            return self.channel.amount_in(amounts)
        return sum(amounts.get(key, 0) for key in self.keys)

    @property
    def name(self) -> str:
        return describe(self.channel)


def describe(channel: Channel) -> str:
    name = channel.label if channel.kind == "handles" else f"{channel.meter} {channel.label}"
    return name if channel.device is None else f"{name} on device {channel.device}"


def _less(samples: Sequence[int], parts: Iterable[Sequence[int]]) -> Sequence[int]:
    for part in parts:
        if min(part) != max(part):
            samples = [value - taken + part[0] for value, taken in zip(samples, part, strict=True)]
    return samples


def overlaps(one: Channel, other: Channel) -> bool:
    """Whether two channels can describe the same bytes."""
    comparable = type(one.device) is int and type(other.device) is int
    return one.kind == other.kind and (not comparable or one.device == other.device)


def accounted_for(channel: Channel, channels: Iterable[Channel]) -> list[Channel]:
    """The channels whose bytes are part of this one's."""
    if channel.api == CHILDREN or channel.layer in (Layer.LIVE, Layer.SHARED):
        return []
    others = [o for o in channels if o.kind == channel.kind and overlaps(channel, o)]
    if channel.layer is Layer.RESERVED:
        return [o for o in others if o.layer is Layer.LIVE and o.meter == channel.meter]
    if channel.layer is Layer.ALLOCATOR:
        return [o for o in others if o.in_allocator and o.api == channel.api]
    if channel.api == HEAP:
        return [o for o in others if o.is_live_heap]
    ledgers = [o for o in others if o.layer is Layer.ALLOCATOR]
    return ledgers + [o for o in others if o.in_allocator and all(o.api != k.api for k in ledgers)]


def _role(channel: Channel, settings: Settings, exact_heap: bool) -> Role:
    if channel.layer is Layer.SHARED or channel.accepted or channel.label.lower() in settings.allow:
        return Role.SHOWN
    if channel.layer is Layer.RESERVED:
        return Role.RESERVE
    if channel.wander or (channel.is_resident and exact_heap):
        return Role.BACKSTOP
    return Role.COARSE if channel.api == HEAP or channel.layer is Layer.SYSTEM else Role.EXACT


def _host_side_effects(found: Iterable[Series], patience: int) -> float:
    """Host growth per run that is only the shadow of growth elsewhere."""
    total, records = 0.0, 0
    for series in found:
        rate = trend.recent_rate(series.raw, patience)
        if rate > 0 and series.channel.layer is not Layer.SHARED:
            total += rate * series.channel.host_cost
            if series.role is Role.RESERVE and trend.recent_rate(series.own, patience) > 0:
                records = _BESIDE_POOL_GROWTH
            elif series.channel.kind in ("device", "pinned"):
                records = max(records, _BESIDE_DEVICE_LEAK)
    return total + records


def has_exact_heap(channels: Iterable[Channel]) -> bool:
    return any(channel.native_heap for channel in channels)


def has_coarse_heap(channels: Iterable[Channel]) -> bool:
    return any(channel.api == HEAP for channel in channels) and not has_exact_heap(channels)


def in_bytes(samples: Samples, traced: float | None) -> Samples:
    """Turn counts of blocks into bytes, given the bytes per run that tracing saw pile up.

    Until it has, a block counts for enough to be noticed.
    """
    if not (counts := [channel for channel in samples if channel.counts_blocks]):
        return samples

    def rate(channel: Channel) -> float:
        return trend.fit(samples[channel], 0, final=True).per_run

    size: float = _UNWEIGHED_BLOCK
    if traced is not None:  # tracing also sees what malloc gives
        elsewhere = sum(rate(c) for c in samples if c.native_heap and c.is_live_heap)
        usual = median_low(trend.steps_of(samples[counts[0]]))
        blocks = usual if usual > 0 else max(rate(counts[0]), _RARE)
        size = max(_SMALLEST_BLOCK, (traced - max(elsewhere, 0)) / blocks)
    return {**samples, **{c: [round(count * size) for count in samples[c]] for c in counts}}


def compose(samples: Samples, settings: Settings, patience: int) -> list[Series]:
    exact_heap = has_exact_heap(samples)

    def one(channel: Channel, allowed: float) -> Series:
        role, raw = _role(channel, settings, exact_heap), samples[channel]
        least_rise = allowed if channel.is_resident and exact_heap else None
        if channel.is_resident:
            allowed = max(allowed, _WANDER if exact_heap else channel.resolution / 2)
        own = _less(raw, (samples[part] for part in accounted_for(channel, samples)))
        return Series(channel, role, raw, own, max(allowed, channel.wander), least_rise=least_rise)

    heap_of_children = LIVE["host"]
    others = (c for c in samples if c.api != HEAP and c != heap_of_children)
    found = [one(channel, settings.threshold(channel.kind)) for channel in others]
    if heap_of_children in samples:
        theirs = _host_side_effects((s for s in found if s.channel.api == CHILDREN), patience)
        found.append(one(heap_of_children, settings.host_threshold + theirs))
    allowed = settings.host_threshold + _host_side_effects(found, patience)
    shown = (series for series in found if series.role is Role.SHOWN)
    footprint = sum(max(0, trend.recent_rate(s.raw, patience)) * s.channel.footprint for s in shown)
    # One Python object has parts in both heaps, so they are judged as their sum.
    if heaps := [c for c in samples if c.is_live_heap]:
        total = [sum(values) for values in zip(*(samples[heap] for heap in heaps), strict=True)]
        larger = max(heaps, key=lambda heap: samples[heap][-1] - samples[heap][0])
        on_heap = min(footprint, _BESIDE_POOL_GROWTH)  # the rest is a thread's stack
        rounds_up = any(heap.rounds_up for heap in heaps)
        counted = any(heap.counts_blocks for heap in heaps)
        found += [Series(larger, Role.EXACT, total, total, allowed + on_heap, rounds_up, counted)]
    outer = [c for c in samples if c.api == HEAP and c.layer in (Layer.ALLOCATOR, Layer.SYSTEM)]
    # Another malloc maps its memory in leaps, so there the resident set is the better guide.
    outer.sort(key=lambda channel: (channel.layer is Layer.SYSTEM) == exact_heap)
    found += [one(channel, allowed + footprint) for channel in outer]
    return sorted(found, key=_exactness)


def _exactness(series: Series) -> tuple[bool, int]:
    # A device leak also grows handles and host memory, so judge the device first.
    order = ("device", "pinned", "handles", "host")
    return series.role not in (Role.EXACT, Role.RESERVE), order.index(series.channel.kind)


def is_explained(
    series: Series, rate: float, growing: Sequence[tuple[Series, float]], steady: bool
) -> bool:
    """Whether a more exact series that grows, as a leak or not, accounts for this one."""
    channel = series.channel
    if series.role is Role.RESERVE:
        return False
    if series.role is Role.EXACT:  # two libraries may count the same block
        return channel.kind != "handles" and any(
            math.isclose(rate, other_rate, rel_tol=_SAME_RATE)
            for other, other_rate in growing
            if other.channel.meter != channel.meter and overlaps(channel, other.channel)
            if CHILDREN not in (channel.api, other.channel.api)
        )
    related = [(o, r) for o, r in growing if channel.kind == "host" or o.channel.kind != "host"]
    coarse = [o.channel for o, _ in related if o.role in (Role.COARSE, Role.BACKSTOP)]
    if same_kind := [other for other in coarse if other.kind == channel.kind]:
        # Several coarse meters read one figure; only another device or region adds to it.
        return channel.api == HEAP or any(other.meter != channel.meter for other in same_kind)
    if steady and series.role is Role.COARSE and all(o.channel.api == HEAP for o, _ in related):
        return False  # nothing else grows, or only the heap, which was taken out exactly
    if any(other.channel.kind == "handles" for other, _ in related):
        return True  # a handle's footprint is the driver's secret
    explained = sum(other_rate for _, other_rate in related)
    if channel.is_resident and all(other.channel.is_live_heap for other, _ in related):
        return bool(related) and rate <= explained  # the heap's own rate is not in this one
    return bool(related) and rate <= 2 * explained + max(_ROUNDING, channel.resolution)
