"""One test's peaks, from each channel's highest value."""

from __future__ import annotations

from collections.abc import Mapping

from pytest_gpuleak.engine import layers
from pytest_gpuleak.engine.sampler import Column, Sampler
from pytest_gpuleak.meters.base import CHILDREN, Channel, Layer


def summarise(marks: Mapping[Channel, int], sampler: Sampler) -> dict[str, dict[str, int | None]]:
    """Live and reserved bytes for host and device; None where no meter could tell."""
    columns = sampler.columns
    highs = {c: max(column.figures[Column.HIGH], marks.get(c, 0)) for c, column in columns.items()}
    firsts = {channel: column.values[0] for channel, column in columns.items()}

    def total(kind: str, layer: Layer, meter: str | None = None) -> int | None:
        found = [
            high
            for c, high in highs.items()
            if c.kind == kind
            and c.layer is layer
            and c.api != CHILDREN
            and meter in (None, c.meter)
        ]
        return sum(found) if found else None

    live = total("device", Layer.LIVE)
    outside_pools = 0
    for ledger, high in highs.items():
        if ledger.kind == "device" and ledger.layer is Layer.ALLOCATOR:
            pools = layers.accounted_for(ledger, highs)
            # The CUDA ledger starts from 0 with each test, so compare rises.
            rise = high - firsts[ledger] - sum(highs[pool] - firsts[pool] for pool in pools)
            outside_pools += max(0, rise) + max(0, firsts[ledger] - sum(firsts[p] for p in pools))
            live = live or 0
    reserved = [total("device", Layer.SYSTEM, meter) for meter in {c.meter for c in highs}]
    if live is not None:
        live += outside_pools
        reserved += [live, (total("device", Layer.RESERVED) or 0) + outside_pools]
    heap = [high for c, high in highs.items() if c.is_live_heap and not c.counts_blocks]
    return {
        "host": {
            "live": sum(heap) if layers.has_exact_heap(highs) else None,
            "reserved": total("host", Layer.SYSTEM),
        },
        "device": {
            "live": live,
            "reserved": max((size for size in reserved if size is not None), default=None),
        },
    }
