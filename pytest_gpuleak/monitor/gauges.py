"""Reading the meters while the program runs, and making of their channels what is judged.

A gauge is a channel as a program's history has it: the heaps are summed, and what imports and
our own snapshots took is left out.
"""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from time import thread_time

from pytest_gpuleak.footprint import levels
from pytest_gpuleak.heap import kinds, names
from pytest_gpuleak.meters.base import CHILDREN, HEAP, Channel, Layer, Source
from pytest_gpuleak.meters.meter_set import MeterSet
from pytest_gpuleak.meters.support import process
from pytest_gpuleak.monitor.importing import Imports
from pytest_gpuleak.sampling import layers
from pytest_gpuleak.settings import Settings

LIVE_HEAP = Channel("heap", "heap", "host", Layer.LIVE, HEAP)
HEAP_RESERVE = Channel("heap", "reserve", "host", Layer.RESERVED, HEAP)
OUTSIDE_THE_HEAP = Channel("rss", "resident", "host", Layer.SYSTEM, HEAP)
TOTALS = ("host", "device", "reserved")

# A group of meters rests for so many times what reading it took, and at least for so long.
# While memory rises the rest is shorter, since that is when readings are worth their cost.
_REST_FACTOR, _REST_FACTOR_IN_A_RISE, _SHORTEST_REST = 200, 25, 0.05
_SHORTEST_REST_OF_POOLS = 0.02


def _is_being_imported(module: str | None) -> bool:
    spec = (names.attributes_of(sys.modules.get(module or "")) or {}).get("__spec__")
    return bool(getattr(spec, "_initializing", False))


def _anonymous_resident(readings: Mapping[Channel, int]) -> int | None:
    """Return the resident bytes that are no file's, since a mapped data set is no leak."""
    resident = next((size for channel, size in readings.items() if channel.is_resident), None)
    with suppress(OSError):
        return resident and (process.status_bytes("RssAnon")[0] or resident)
    return resident


def _of_the_heap(readings: Mapping[Channel, int]) -> Iterator[tuple[Channel, int]]:
    resident = _anonymous_resident(readings)
    if layers.has_exact_heap(readings) and not any(c.counts_blocks for c in readings):
        by_layer: Counter[Layer] = Counter()
        for channel in (channel for channel in readings if channel.api == HEAP):
            by_layer[channel.layer] += readings[channel]
        yield LIVE_HEAP, by_layer[Layer.LIVE]
        yield HEAP_RESERVE, by_layer[Layer.RESERVED]
        if resident is not None:  # an array that is filled slowly was in the heap's figure before
            yield OUTSIDE_THE_HEAP, max(resident - by_layer[Layer.RESERVED], 0)
    elif resident is not None:
        yield LIVE_HEAP, resident


class Gauges(kinds.Unseen):
    """The pools of devices are read more often than the rest, since they swing most in a step.

    Attributes:
        readings: the latest of each channel.
        ours: the heap bytes that our own snapshots take.
        is_rising: whether some gauge climbs.
        pools_due: when `read` should next be called.
        may_touch_devices: false in a process that was forked from one which had used a GPU.
    """

    def __init__(self, meters: MeterSet, settings: Settings, may_touch_devices: bool) -> None:
        self._meters, self._settings = meters, settings
        self.may_touch_devices = may_touch_devices
        self.readings: dict[Channel, int] = {}
        self.ours = 0
        self.imports = Imports()
        self._started: set[Source] = set()
        self._lowest: dict[Channel, int] = {}  # of the pools, since the last point
        self._previous: dict[Channel, int] = {}  # of the gauges, at the last point
        self.pools_due = self._read_at = self._cost = 0.0
        self.is_rising, self._highest_resident = False, 0

    def sources(self) -> list[Source]:
        """Return the meters that can be read now."""
        return [
            source
            for source in self._meters.awake(Source)
            if not _is_being_imported(source.module)
            if self.may_touch_devices or not source.on_device
        ]

    def _read(self, sources: list[Source]) -> tuple[dict[Channel, int], float]:
        """Return their readings, and the seconds that those took."""
        began = thread_time()
        new = [s for s in sources if s not in self._started and not s.is_intrusive]
        self._started.update(new)
        self._meters.each(new, lambda source: source.start())
        readings: dict[Channel, int] = {}
        self._meters.each(sources, lambda source: readings.update(source.glance()))
        self.readings |= readings
        return readings, thread_time() - began

    def _read_the_pools(self, now: float) -> None:
        readings, cost = self._read([source for source in self.sources() if source.module])
        for channel, size in readings.items():
            self._lowest[channel] = min(size, self._lowest.get(channel, size))
        shortest = _SHORTEST_REST_OF_POOLS if readings else _SHORTEST_REST
        self.pools_due = now + max(cost * _REST_FACTOR, shortest)

    def _is_at_a_new_height(self) -> bool:
        """The resident size costs nothing to read. It is in pages, and only Linux gives it."""
        with suppress(OSError):
            return process.page_counts().resident > self._highest_resident
        return False

    def read(self, now: float, is_forced: bool = False) -> bool:
        """Read the meters that are due. Return whether there is enough for a new point."""
        if is_forced or now >= self.pools_due:
            self._read_the_pools(now)
        rested = now - self._read_at
        if not is_forced and rested < max(self._cost * _REST_FACTOR, _SHORTEST_REST):
            if rested < max(self._cost * _REST_FACTOR_IN_A_RISE, _SHORTEST_REST):
                return False
            if not (self.is_rising or self._is_at_a_new_height()):
                return False
        _, self._cost = self._read([source for source in self.sources() if not source.module])
        self._read_at = now
        with suppress(OSError):
            self._highest_resident = max(self._highest_resident, process.page_counts().resident)
        return True

    def _is_judged(self, channel: Channel) -> bool:
        is_allowed = channel.accepted or channel.label.lower() in self._settings.allow
        return (
            channel.api not in (HEAP, CHILDREN)
            and channel.layer is not Layer.SHARED
            and not is_allowed
        )

    def point(self) -> dict[Channel, int]:
        """Return each gauge's level, for a new point of the history."""
        readings, self._lowest = self.readings | self._lowest, {}
        found = {channel: size for channel, size in readings.items() if self._is_judged(channel)}
        found.update(_of_the_heap(readings))
        if LIVE_HEAP in found:
            found[LIVE_HEAP] -= self.ours
        self._previous = found
        return self.imports.left_out(found)

    def on_devices(self, readings: Mapping[Channel, int]) -> int:
        """Return the live bytes of pools, or the driver's figure if no library has a pool."""
        if any(source.module and source.kind == "device" for source in self._meters.awake(Source)):
            return sum(levels.own(readings, "device", Layer.LIVE).values())
        return levels.live(readings, "device") or 0

    def totals(self) -> dict[str, int]:
        """Return the figures that users read: live bytes on each side, and the devices' reserve."""
        return {
            "host": self._previous.get(LIVE_HEAP, 0),
            "device": self.on_devices(self.readings),
            "reserved": levels.reserved(self.readings, "device") or 0,
        }
