"""Settling and reading the meters, in storage that does not itself grow between samples."""

from __future__ import annotations

from array import array
from collections.abc import Callable

from pytest_gpuleak import garbage
from pytest_gpuleak.heap import cycles
from pytest_gpuleak.meters.base import Channel, Layer
from pytest_gpuleak.meters.meter_set import MeterSet
from pytest_gpuleak.meters.support import cuda_driver
from pytest_gpuleak.units import MIB

_FIRST_CAPACITY, _GROWTH_FACTOR = 16, 8  # most checks take three or four samples
_LARGE_GARBAGE = 8 * MIB  # on the host, where the collector keeps up with small objects
WATCHED_FOR_GARBAGE = 16  # runs: later samples are read only after their collection


class Column:
    """One channel's samples, and what was seen of it just before each collection."""

    __slots__ = ("figures", "since", "values")
    OFFSET, HIGH, FREED, TIMES_FREED, SAVED = range(5)

    def __init__(self, first: int, capacity: int, since: int) -> None:
        self.since = since  # earlier samples only repeat the first real one
        self.values = array("q", [first]) * capacity
        self.figures = array("q", [0, first, 0, 0, first])

    def shift(self, index: int, value: int) -> None:
        """Make a sample this value, and move all later ones by as much."""
        self.figures[Column.OFFSET] += value - self.values[index]
        self.values[index] = value


class Sampler:
    """Takes samples of all meters, and keeps them in a column for each channel."""

    def __init__(self, meters: MeterSet) -> None:
        self._meters = meters
        self.capacity, self.count = _FIRST_CAPACITY, 0
        self._columns: dict[Channel, Column] = {}
        self._retaking = False
        self.unsettled: str | None = None
        self.cycle: str | None = None  # one that held memory until a collection

    @property
    def columns(self) -> dict[Channel, Column]:
        if not (broken := self._meters.broken):
            return self._columns
        return {c: column for c, column in self._columns.items() if c.meter not in broken}

    def samples(self, start: int = 0) -> dict[Channel, list[int]]:
        return {c: column.values[start : self.count].tolist() for c, column in self.columns.items()}

    def _read(self, on_device: bool) -> dict[Channel, int]:
        return self._meters.read(self._meters.awake_on(on_device))

    def _settle(self) -> None:
        self.unsettled = self._meters.settle() or self.unsettled

    def _native_heap(self) -> dict[Channel, int]:
        heaps = [channel for channel in self._columns if channel.native_heap]
        readings = self._meters.read(self._meters.sources[channel.meter] for channel in heaps)
        return {channel: readings[channel] for channel in heaps if channel in readings}

    def _collect(self, collect: Callable[[], int], after_repeat: bool) -> dict[Channel, int]:
        """Read on both sides of a collection, to see what only it frees."""
        self._settle()
        layers = (Layer.LIVE, Layer.ALLOCATOR)
        names = {channel.meter for channel in self._columns if channel.layer in layers}
        exact = (m for m in self._meters.awake_on(device=True) if m.name in names)
        # Also when a sample is retaken: what this leaves in Python's free lists counts as heap.
        is_watched = self.count <= WATCHED_FOR_GARBAGE
        readings = self._meters.read(exact if is_watched else ())
        before = {c: n for c, n in readings.items() if c.layer in layers and c in self._columns}
        heap = self._native_heap() if after_repeat and is_watched else {}
        before |= {c: size for c, size in heap.items() if size > self.reading(c) + _LARGE_GARBAGE}
        cycle = None
        if after_repeat and self.cycle is None and any(before[c] > self.reading(c) for c in before):
            found, cycle = cycles.collect_and_describe(collect)
        else:
            found = collect()
        if found:
            self._settle()
        # Always, since a reading fills free lists, which the host's meters then count.
        devices = self._read(on_device=True)
        after = devices | (self._native_heap() if heap.keys() & before.keys() else {})
        for channel in before if found and not self._retaking else ():
            figures = self._columns[channel].figures
            figures[Column.HIGH] = max(figures[Column.HIGH], before[channel])
            freed = before[channel] - after.get(channel, before[channel])
            if freed > _LARGE_GARBAGE * channel.native_heap:
                figures[Column.FREED] = freed
                figures[Column.TIMES_FREED] += 1
                self.cycle = self.cycle or cycle
        return devices

    def reading(self, channel: Channel) -> int:
        """The latest, with whatever the samples leave out."""
        column = self._columns[channel]
        return column.values[max(self.count - 1, 0)] - column.figures[Column.OFFSET]

    def readings(self) -> dict[Channel, int]:
        return {channel: self.reading(channel) for channel in self.columns}

    def first_readings(self) -> dict[Channel, int]:
        """Of the channels that were there from the start."""
        return {c: column.values[0] for c, column in self.columns.items() if not column.since}

    def _store(self, readings: dict[Channel, int]) -> bool:
        """Returns whether storage had to be allocated."""
        allocated = False
        for channel, value in readings.items():
            if (column := self._columns.get(channel)) is None:
                column = self._columns[channel] = Column(value, self.capacity, self.count)
                allocated = True
            column.values[self.count] = value + column.figures[Column.OFFSET]
            if value > column.figures[Column.HIGH]:
                column.figures[Column.HIGH] = value
        return allocated

    def take_first(self, collect: Callable[[], int]) -> None:
        """Storage for the host's channels is made beforehand, to spare a second reading."""
        with cuda_driver.sparing_captures():
            self._store(self._collect(collect, after_repeat=False))
        expected = self._meters.on_host
        self._columns |= {channel: Column(0, self.capacity, 0) for channel in expected}
        garbage.clear_caches()
        readings = self._read(on_device=False)
        if readings.keys() != expected.keys():
            for channel in expected.keys() - readings.keys():
                del self._columns[channel]
            self._meters.on_host = dict.fromkeys(readings)
            self._store(readings)
            del readings, expected
            readings = self._read(on_device=False)
        self._store(readings)
        self.count = 1

    def take(self, collect: Callable[[], int], after_repeat: bool = False) -> None:
        latest = max(self.count - 1, 0)
        for column in self._columns.values():  # a channel that falls silent has not changed
            column.values[self.count] = column.values[latest]
        with cuda_driver.sparing_captures():
            self._store(self._collect(collect, after_repeat))
        garbage.clear_caches()
        if self._store(self._read(on_device=False)):  # new storage is part of the heap too
            self._store(self._read(on_device=False))
        self.count += 1

    def enlarge(self) -> None:
        """Make room for more samples. That moves the heap, so `retake` must follow."""
        self.capacity *= _GROWTH_FACTOR
        for column in self._columns.values():
            column.values *= _GROWTH_FACTOR

    def retake(self, collect: Callable[[], int], hide_change: bool) -> None:
        """Read the last sample again, after work of ours that may have moved the meters."""
        self.count -= 1
        for column in self._columns.values():  # kept in place: a copy would be on the heap
            column.figures[Column.SAVED] = column.values[self.count]
        self._retaking = True
        self.take(collect)
        self._retaking = False
        for column in self._columns.values() if hide_change else ():
            column.shift(self.count - 1, column.figures[Column.SAVED])
