"""Memory that needs no slope: the live and the reserved bytes in some readings."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from math import inf
from operator import attrgetter

from pytest_gpuleak.meters.base import CHILDREN, HEAP, Channel, Layer
from pytest_gpuleak.sampling import layers

Readings = Mapping[Channel, int]
PLACES = ("host", "device")
_kind_of = attrgetter("kind")


def own(readings: Readings, place: str, layer: Layer) -> dict[Channel, int]:
    """Bytes of this process, each counted once."""
    return {
        c: size
        for c, size in readings.items()
        if c.layer is layer and c.kind == place and c.api != CHILDREN
        if not (c.counts_blocks or (place == "host" and c.host_cost))
    }


def outside_pools(readings: Readings) -> int:
    """Device bytes that a ledger counts, and no pool does."""
    return sum(
        max(0, size - sum(readings[part] for part in layers.accounted_for(ledger, readings)))
        for ledger, size in own(readings, "device", Layer.ALLOCATOR).items()
    )


def _is_heap_in_bytes(readings: Readings) -> bool:
    return layers.has_exact_heap(readings) and not any(c.counts_blocks for c in readings)


def live(readings: Readings, place: str) -> int | None:
    """Live bytes, or a change in them. Pools' reserves stay apart."""
    if place not in map(_kind_of, readings):
        return None
    pools = own(readings, place, Layer.LIVE).values()
    if place == "host":
        return sum(pools) if _is_heap_in_bytes(readings) else reserved(readings, place)
    reserves = own(readings, place, Layer.RESERVED).values()
    if own(readings, place, Layer.ALLOCATOR) or any([*pools, *reserves]):
        return sum(pools) + outside_pools(readings)
    return reserved(readings, place)  # only the system's figure can have seen anything


def reserved(readings: Readings, place: str) -> int | None:
    by_meter: dict[str, int] = defaultdict(int)
    for channel, size in own(readings, place, Layer.SYSTEM).items():
        by_meter[channel.meter] += size
    if place == "device" and (pools := own(readings, place, Layer.RESERVED)):
        by_meter[""] = sum(pools.values())
    return max(by_meter.values(), default=None)


def change(before: Readings, after: Readings) -> dict[Channel, int]:
    """A pool that was not there before was empty. Of other meters, nothing is known."""
    return {
        c: size - before.get(c, 0)
        for c, size in after.items()
        if c in before or (c.api != HEAP and c.layer in (Layer.LIVE, Layer.RESERVED))
    }


def blind_up_to(readings: Readings, place: str) -> float:
    """The bytes that `live` can miss. A leak first fills memory that is resident already."""
    if place == "host":
        return 0 if _is_heap_in_bytes(readings) else inf
    if own(readings, place, Layer.LIVE) or own(readings, place, Layer.ALLOCATOR):
        return 0
    return min((c.resolution for c in own(readings, place, Layer.SYSTEM)), default=0)
