"""Each device's memory in parts, which add up to the driver's figure for this process."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from pytest_gpuleak.footprint import levels
from pytest_gpuleak.heap.keepers import Keeper
from pytest_gpuleak.meters.base import (
    HEAP,
    Channel,
    Layer,
    Neighbours,
    Segment,
    Segments,
    Source,
    pool_key,
)
from pytest_gpuleak.meters.meter_set import MeterSet
from pytest_gpuleak.meters.support import captures, cuda_ranges
from pytest_gpuleak.units import MIB, format_size

CONTEXT, LEFT_OVER = "the context and its modules", "left over"
OUTSIDE = "blocks from outside any pool"
_UNNAMED = "live, held by native code"
_LARGE_BLOCK = 16 * MIB
_MOST_NAMED = 12  # holders in one pool, and as many that pin its free part


def _few(sizes: Counter[str], others: str) -> Counter[str]:
    """Return the largest by name, and the rest as one."""
    largest = Counter(dict(sizes.most_common(_MOST_NAMED)))
    largest[others] += sizes.total() - largest.total()
    return largest


def _by_segments(segments: Iterable[Segment], holder_at: Mapping[int, str]) -> Counter[str]:
    """A segment goes back to the driver only as a whole, so one live block pins all of it."""
    live, pinned, parts = Counter[str](), Counter[str](), Counter[str]()
    for segment in segments:
        named = [(b.size, holder_at.get(b.address) or b.purpose) for b in segment.live_blocks]
        for size, holder in named:
            if holder:
                live[holder] += size
            else:
                parts["CUDA graphs' pools" if segment.is_a_graphs else _UNNAMED] += size
        free = segment.size - sum(size for size, _ in named)
        if segment.is_a_graphs:
            parts["CUDA graphs' pools"] += free
        elif named:
            parts["free, until empty_cache()"] += segment.releasable
            pinned[f"free, but pinned by {max(named)[1] or 'native code'}"] += (
                free - segment.releasable
            )
        else:
            parts["free, until empty_cache()"] += free
    return parts + _few(live, "other holders") + _few(pinned, "free, but pinned by others")


def _by_totals(live: int, reserved: int, held: Counter[str]) -> Counter[str]:
    """For a pool that tells only how much it has."""
    parts = _few(held, "other holders")
    parts[f"{_UNNAMED}, or lost to rounding"] = max(live - held.total(), 0)
    parts["free"] = max(reserved - parts.total(), 0)
    return parts


class _Device:
    def __init__(
        self, index: Any, readings: Mapping[Channel, int], keepers: Sequence[Keeper]
    ) -> None:
        self._index, self._keepers = index, keepers
        self._readings = {c: size for c, size in readings.items() if c.device in (index, None)}
        self.parts: Counter[str] = Counter()
        self._known: list[range] = []  # the addresses of the pools that tell theirs
        self._in_other_pools = 0

    def _figure(self, meter: str, layer: Layer) -> int:
        own = levels.own(self._readings, "device", layer)
        return sum(size for channel, size in own.items() if channel.meter == meter)

    def add_pool(self, meter: Source, segments: Sequence[Segment] | None) -> None:
        keys = {pool_key(meter.name, self._index), pool_key(meter.name, None)}
        loads = [(load, k.label) for k in self._keepers for load in k.charged if load.key in keys]
        if segments is not None:
            parts = _by_segments(segments, {load.address: label for load, label in loads})
            self._known += (range(s.address, s.address + s.size) for s in segments)
        else:
            held: Counter[str] = Counter()
            for load, label in loads:
                held[label] += load.size
            live, reserved = (self._figure(meter.name, n) for n in (Layer.LIVE, Layer.RESERVED))
            parts = _by_totals(live, reserved, held)
            self._in_other_pools += parts.total()
        self.parts.update({f"{meter.name}: {name}": size for name, size in (+parts).items()})

    def _take(self, name: str, size: int, total: int | None) -> None:
        room = size if total is None else total - self.parts.total()
        if min(size, room) > 0:
            self.parts[name] = min(size, room)

    def _outside_pools(self, blocks: list[range]) -> Counter[str]:
        """Return the driver's blocks that belong to no pool, with the large ones by size.

        Pools that tell no addresses have blocks among these too. Theirs are those that hold an
        array, and then the powers of two, as JAX takes them, until the pools' total is reached.
        """
        outside = sum(map(len, blocks)) - self._in_other_pools
        arrays = [
            load.address for keeper in self._keepers for load in keeper.charged if load.key != HEAP
        ]
        sizes = [
            len(block)
            for block in blocks
            if len(block) >= _LARGE_BLOCK and not any(a in block for a in arrays)
        ]
        still_of_pools = sum(sizes) - outside
        found: Counter[int] = Counter()
        for size in sorted(sizes, key=lambda size: (size.bit_count() > 1, -size)):
            if still_of_pools > size / 2:
                still_of_pools -= size
            else:
                found[size] += 1
        parts = Counter(
            {f"{OUTSIDE}: {n} of {format_size(size)}": n * size for size, n in found.items()}
        )
        if parts.total() > outside:  # the pools' own could not be told apart
            parts.clear()
        parts = _few(parts, OUTSIDE)
        parts[OUTSIDE] += outside - parts.total()
        return parts

    def finish(self, is_cuda: bool) -> int:
        """Add what lies outside the pools. Return the total."""
        by_meter = (size for c, size in self._readings.items() if c.layer is Layer.SYSTEM)
        total = max(by_meter, default=None)
        blocks = cuda_ranges.blocks(self._index, self._known) if is_cuda else None
        if blocks is None:
            self._take(OUTSIDE, levels.outside_pools(self._readings), total)
        else:
            for name, size in self._outside_pools(blocks).most_common():
                self._take(name, size, total)
            if total is not None:  # what the driver counts but lists as no block is its context
                self._take(CONTEXT, cuda_ranges.largest_context(self._index), total)
        if total is not None:
            self._take(LEFT_OVER, total, total)
        return self.parts.total()


def of(meters: MeterSet, keepers: Sequence[Keeper]) -> Iterator[dict[str, Any]]:
    """Yield `index`, `total`, `parts` and `other_processes` for each device in use."""
    sources = [source for source in meters.awake(Source) if source.kind == "device"]
    every: dict[Channel, int] = {}
    if not captures.is_under_way():
        meters.each(sources, lambda source: every.update(source.glance()))
    readings = {c: n for layer in Layer for c, n in levels.own(every, "device", layer).items()}
    segments: dict[str, dict[int, list[Segment]]] = {}
    others: dict[Any, int] = defaultdict(int)
    in_use = [source for source in sources if any(c.meter == source.name for c in readings)]
    meters.each(
        (s for s in in_use if isinstance(s, Segments)),
        lambda s: segments.update({s.name: s.segments()}),
    )
    meters.each(
        (s for s in in_use if isinstance(s, Neighbours)),
        lambda s: others.update(s.of_other_processes()),
    )
    used: dict[Any, Channel] = {
        c.device: c for c, size in readings.items() if size and c.layer is not Layer.SHARED
    }
    for index in [index for index in used if index is not None] or list(used):
        device = _Device(index, readings, keepers)
        for source in in_use:
            if any(c.meter == source.name and c.layer is Layer.LIVE for c in readings):
                device.add_pool(source, segments.get(source.name, {}).get(index))
        total = device.finish(is_cuda=used[index].api == "cuda" and type(index) is int)
        parts = dict(device.parts.most_common())
        yield {"index": index, "total": total, "parts": parts, "other_processes": others.get(index)}
