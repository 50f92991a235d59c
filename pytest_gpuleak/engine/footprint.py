"""Memory that needs no slope: what a test's own run keeps, and how high one run goes."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from pytest_gpuleak.engine import layers
from pytest_gpuleak.meters.base import CHILDREN, HEAP, Channel, Layer, Peaks
from pytest_gpuleak.meters.meter_set import MeterSet
from pytest_gpuleak.meters.support.high_water import HighWater

Readings = Mapping[Channel, int]
PLACES = ("host", "device")


def _own(readings: Readings, place: str, layer: Layer) -> dict[Channel, int]:
    """Bytes of this process, each counted once."""
    return {
        c: size
        for c, size in readings.items()
        if (c.kind, c.layer) == (place, layer)
        and c.api != CHILDREN
        and not (c.counts_blocks or (place == "host" and c.host_cost))
    }


def live(readings: Readings, place: str) -> int | None:
    """Live bytes, or a change in them. Pools' reserves stay apart."""
    pools = _own(readings, place, Layer.LIVE)
    if place == "host":
        exact = layers.has_exact_heap(readings) and not any(c.counts_blocks for c in readings)
        return sum(pools.values()) if exact else reserved(readings, place)
    ledgers = _own(readings, place, Layer.ALLOCATOR)
    outside_pools = sum(
        max(0, size - sum(readings[part] for part in layers.accounted_for(ledger, readings)))
        for ledger, size in ledgers.items()
    )
    if (
        not ledgers
        and not any(_own(readings, place, Layer.RESERVED).values())
        and not any(pools.values())
    ):
        return reserved(readings, place)  # only the system's figure can have seen anything
    return sum(pools.values()) + outside_pools


def reserved(readings: Readings, place: str) -> int | None:
    by_meter: dict[str, int] = {}
    for channel, size in _own(readings, place, Layer.SYSTEM).items():
        by_meter[channel.meter] = by_meter.get(channel.meter, 0) + size
    if place == "device" and (pools := _own(readings, place, Layer.RESERVED)):
        by_meter[""] = sum(pools.values())
    return max(by_meter.values(), default=None)


def change(before: Readings, after: Readings) -> dict[Channel, int]:
    """A pool that was not there before was empty. Of other meters, nothing is known."""
    return {
        c: size - before.get(c, 0)
        for c, size in after.items()
        if c in before or (c.api != HEAP and c.layer in (Layer.LIVE, Layer.RESERVED))
    }


class Rises:
    """The highest live bytes during a run, less those at its start.

    Attributes:
        by_place: the largest so far; None where nothing could tell.
        highs: each channel's high-water mark.
    """

    def __init__(self, meters: MeterSet) -> None:
        self._meters = meters
        self._stop: Callable[[], object] | None = None
        self.by_place: dict[str, int | None] = dict.fromkeys(PLACES)
        self.highs = HighWater()

    def observe(self, on_host: bool, on_device: bool) -> None:
        """Follow peaks closely, until `stop`."""
        wanted = [m for m in self._meters.awake(Peaks) if (on_device if m.on_device else on_host)]
        self._stop = self._meters.observe(wanted)

    def stop(self) -> None:
        stop, self._stop = self._stop, None
        if stop:
            stop()

    def note_run(self, before: Readings, after: Readings, observed: bool) -> None:
        """Take in the marks of the run that has just ended."""
        marks: dict[Channel, int] = {}
        self._meters.each(self._meters.awake(Peaks), lambda meter: marks.update(meter.peaks()))
        highs = self.highs.marks()
        new = {c: mark for c, mark in marks.items() if mark and mark != highs.get(c)}
        self.highs.note(dict.fromkeys(after, 0) | new)  # the first run makes room for a repeat's
        rises = change(before, {c: max(size, new.get(c, 0)) for c, size in after.items()})
        for place in PLACES:
            pools = _own(after, place, Layer.LIVE) | _own(after, place, Layer.ALLOCATOR)
            knows = (observed and place == "host") or any(c in marks for c in pools)
            if place == "host" and not observed:  # only the kernel's mark can have moved
                resident = reserved(rises, place) if _own(new, place, Layer.SYSTEM) else None
                rise = (
                    max(filter(None, [resident, live(rises, place)]), default=0)
                    if resident
                    else None
                )
            else:
                rise = live(rises, place) if knows else None
            if rise is not None:
                self.by_place[place] = max(rise, self.by_place[place] or 0)
