"""One test's peaks, from each channel's highest value."""

from __future__ import annotations

from pytest_gpuleak.footprint import levels
from pytest_gpuleak.footprint.peak_tracker import PeakTracker
from pytest_gpuleak.meters.base import Layer
from pytest_gpuleak.sampling import layers
from pytest_gpuleak.sampling.sampler import Column, Sampler


def summarise(rises: PeakTracker, sampler: Sampler) -> dict[str, dict[str, int | None]]:
    """Live bytes, reserved bytes and the rise, by place; None where no meter could tell."""
    columns, marks = sampler.columns, rises.highs.marks()
    highs = {c: max(column.figures[Column.HIGH], marks.get(c, 0)) for c, column in columns.items()}
    firsts = {channel: column.values[0] for channel, column in columns.items()}
    grown = levels.change(firsts, highs)  # the CUDA ledger starts from 0 with each test
    outside = levels.outside_pools(grown) + levels.outside_pools(firsts)

    def total(place: str, layer: Layer) -> int:
        return sum(levels.own(highs, place, layer).values())

    live, reserved = None, levels.reserved(highs, "device")
    if any(levels.own(highs, "device", layer) for layer in (Layer.LIVE, Layer.ALLOCATOR)):
        live = total("device", Layer.LIVE) + outside
        reserved = max(reserved or 0, live, total("device", Layer.RESERVED) + outside)
    heap = sum(high for c, high in highs.items() if c.is_live_heap and not c.counts_blocks)
    on_host = {"live": heap if layers.has_exact_heap(highs) else None}
    on_host["reserved"] = total("host", Layer.SYSTEM) or None
    found = {"host": on_host, "device": {"live": live, "reserved": reserved}}
    return {place: sizes | {"rise": rises.by_place[place]} for place, sizes in found.items()}
