"""From raw channels to the series that are judged, so that one leak is reported once.

Each layer is judged only on what the more exact layers do not account for.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from enum import Enum, auto
from typing import NamedTuple

from pytest_gpuleak.engine import trend
from pytest_gpuleak.meters.base import HEAP, Channel, Layer
from pytest_gpuleak.settings import Settings
from pytest_gpuleak.units import KIB

Samples = Mapping[Channel, Sequence[int]]

_WANDER = 16 * KIB  # how far the resident set moves by itself while the heap is flat
# Host bytes that come with growth on a device: the wrapper object and the driver's records.
_BESIDE_DEVICE_LEAK, _BESIDE_POOL_GROWTH = 4 * KIB, 64 * KIB


class Role(Enum):
    EXACT = auto()
    COARSE = auto()  # convicts only of what nothing exact explains
    BACKSTOP = auto()  # the same, and wanders by itself
    RESERVE = auto()  # can only be a finding
    SHOWN = auto()  # reported, never judged


class Line(NamedTuple):
    channel: Channel
    role: Role
    raw: Sequence[int]
    own: Sequence[int]  # less what other lines account for
    allowed: float

    def is_flat(self, patience: int) -> bool:
        if self.role is Role.SHOWN:
            return True
        # A remainder also rises when the part taken from it falls, so both must grow.
        both = (self.raw,) if self.own is self.raw else (self.raw, self.own)
        if self.role is Role.BACKSTOP:
            return any(trend.is_quiet(samples, self.allowed) for samples in both)
        return any(trend.is_flat(samples, self.allowed, patience) for samples in both)


def _less(samples: Sequence[int], parts: Iterable[Sequence[int]]) -> Sequence[int]:
    for part in parts:
        if part[0] != part[-1] or min(part) != max(part):
            samples = [value - taken + part[0] for value, taken in zip(samples, part, strict=True)]
    return samples


def overlaps(one: Channel, other: Channel) -> bool:
    """Whether two channels can describe the same bytes."""
    comparable = type(one.device) is int and type(other.device) is int
    return one.kind == other.kind and (not comparable or one.device == other.device)


def accounted_for(channel: Channel, channels: Iterable[Channel]) -> list[Channel]:
    """The channels whose bytes are part of this one's."""
    others = [other for other in channels if other != channel and overlaps(channel, other)]
    if channel.layer is Layer.RESERVED:
        return [o for o in others if o.layer is Layer.LIVE and o.meter == channel.meter]
    if channel.layer is Layer.ALLOCATOR:
        return [o for o in others if o.drawn and o.api == channel.api]
    if channel.layer is Layer.SYSTEM and channel.api == HEAP:
        return [o for o in others if o.is_live_heap]
    if channel.layer is Layer.SYSTEM:
        ledgers = [o for o in others if o.layer is Layer.ALLOCATOR]
        return ledgers + [o for o in others if o.drawn and all(o.api != k.api for k in ledgers)]
    return []


def _role(channel: Channel, settings: Settings, exact_heap: bool) -> Role:
    if channel.layer is Layer.SHARED or channel.accepted or channel.label.lower() in settings.allow:
        return Role.SHOWN
    if channel.layer is Layer.RESERVED:
        return Role.RESERVE
    if channel.api == HEAP:
        return Role.BACKSTOP if channel.layer is Layer.SYSTEM and exact_heap else Role.COARSE
    return Role.COARSE if channel.layer is Layer.SYSTEM else Role.EXACT


def _host_side_effects(lines: Iterable[Line], patience: int) -> float:
    """Host growth per run that is only the shadow of growth elsewhere."""
    total, records = 0.0, 0
    for line in lines:
        rate = trend.recent_rate(line.raw, patience)
        if rate > 0 and line.channel.layer is not Layer.SHARED:
            total += rate * line.channel.host_cost
            if line.role is Role.RESERVE and trend.recent_rate(line.own, patience) > 0:
                records = _BESIDE_POOL_GROWTH
            elif line.channel.kind in ("device", "pinned"):
                records = max(records, _BESIDE_DEVICE_LEAK)
    return total + records


def has_exact_heap(channels: Iterable[Channel]) -> bool:
    return any(channel.meter == "malloc" for channel in channels)


def compose(samples: Samples, settings: Settings, patience: int) -> list[Line]:
    exact_heap = has_exact_heap(samples)

    def line(channel: Channel, allowed: float) -> Line:
        role, raw = _role(channel, settings, exact_heap), samples[channel]
        if channel.api == HEAP and channel.layer is Layer.SYSTEM:
            allowed = max(allowed, _WANDER if exact_heap else channel.resolution / 2)
        own = _less(raw, (samples[part] for part in accounted_for(channel, samples)))
        return Line(channel, role, raw, own, allowed)

    lines = [line(c, settings.threshold(c.kind)) for c in samples if c.api != HEAP]
    allowed = settings.host_threshold + _host_side_effects(lines, patience)
    # One Python object has parts in both heaps, so they are judged as their sum.
    if heaps := [c for c in samples if c.is_live_heap]:
        total = [sum(values) for values in zip(*(samples[heap] for heap in heaps), strict=True)]
        larger = max(heaps, key=lambda heap: samples[heap][-1] - samples[heap][0])
        lines.append(Line(larger, Role.EXACT, total, total, allowed))
    outer = [c for c in samples if c.api == HEAP and c.layer in (Layer.ALLOCATOR, Layer.SYSTEM)]
    # Another malloc maps its memory in leaps, so there the resident set is the better guide.
    outer.sort(key=lambda channel: (channel.layer is Layer.SYSTEM) == exact_heap)
    lines += [line(channel, allowed) for channel in outer]
    return lines
