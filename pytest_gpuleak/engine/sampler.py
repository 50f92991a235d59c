"""Settling and reading the meters, in storage that does not itself grow between samples."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Sequence

from pytest_gpuleak.engine import garbage
from pytest_gpuleak.explain import cycles
from pytest_gpuleak.meters.base import Channel, Layer
from pytest_gpuleak.meters.panel import Panel

_MOST_PREALLOCATED = 4096


class Column:
    """One channel's samples, and what was seen of it just before each collection."""

    __slots__ = ("figures", "since", "values")
    OFFSET, HIGH, FREED, TIMES_FREED = range(4)

    def __init__(self, first: int, capacity: int, since: int) -> None:
        self.since = since  # earlier samples only repeat the first real one
        self.values = array("q", [first]) * capacity
        self.figures = array("q", [0, first, 0, 0])


class Sampler:
    def __init__(self, panel: Panel, capacity: int) -> None:
        self._panel = panel
        self._capacity = min(capacity, _MOST_PREALLOCATED)
        self._columns: dict[Channel, Column] = {}
        self.count = 0
        self.unsettled: str | None = None
        self.cycle: str | None = None  # one that held device memory until a collection

    @property
    def columns(self) -> dict[Channel, Column]:
        broken = self._panel.broken
        return {c: column for c, column in self._columns.items() if c.meter not in broken}

    def samples(self, start: int = 0) -> dict[Channel, Sequence[int]]:
        return {c: column.values[start : self.count] for c, column in self.columns.items()}

    def _read(self, host: bool) -> dict[Channel, int]:
        sources = [source for source in self._panel.awake() if (source.kind == "host") == host]
        return self._panel.read(sources)

    def _settled_devices(self) -> dict[Channel, int]:
        self.unsettled = self._panel.settle() or self.unsettled
        return self._read(host=False)

    def _collect(self, collect: Callable[[], int], after_repeat: bool) -> dict[Channel, int]:
        """Read the devices on both sides of a collection, to see what only it frees."""
        before = self._settled_devices()
        exact = [
            c for c in before if c.layer in (Layer.LIVE, Layer.ALLOCATOR) and c in self._columns
        ]
        cycle = None
        if after_repeat and self.cycle is None and any(before[c] > self._last(c) for c in exact):
            found, cycle = cycles.collect_and_describe(collect)
        else:
            found = collect()
        if not found or all(channel.meter == "locked" for channel in before):
            return before
        after = self._settled_devices()
        for channel in exact:
            figures = self._columns[channel].figures
            figures[Column.HIGH] = max(figures[Column.HIGH], before[channel])
            if (freed := before[channel] - after.get(channel, before[channel])) > 0:
                figures[Column.FREED] = freed
                figures[Column.TIMES_FREED] += 1
                self.cycle = self.cycle or cycle
        return after

    def _last(self, channel: Channel) -> int:
        column = self._columns[channel]
        return column.values[max(self.count - 1, 0)] - column.figures[Column.OFFSET]

    def _store(self, readings: dict[Channel, int]) -> bool:
        """Returns whether storage had to be allocated."""
        allocated = False
        for channel, value in readings.items():
            if (column := self._columns.get(channel)) is None:
                column = self._columns[channel] = Column(value, self._capacity, self.count)
                allocated = True
            column.values[self.count] = value + column.figures[Column.OFFSET]
            column.figures[Column.HIGH] = max(column.figures[Column.HIGH], value)
        return allocated

    def take(self, collect: Callable[[], int], after_repeat: bool = False) -> None:
        if self.count == self._capacity:
            self._capacity *= 2
            for column in self._columns.values():
                column.values *= 2
        for column in self._columns.values():  # a channel that falls silent has not changed
            column.values[self.count] = column.values[max(self.count - 1, 0)]
        self._store(self._collect(collect, after_repeat))
        garbage.clear_caches()
        while self._store(self._read(host=True)):
            pass  # read again, now that the new storage is part of the heap
        self.count += 1

    def retake(self, collect: Callable[[], int], hide_change: bool) -> None:
        """Read the last sample again, after work of ours that may have moved the meters."""
        self.count -= 1
        before = {c: column.values[self.count] for c, column in self._columns.items()}
        freed = {c: column.figures[Column.FREED :] for c, column in self._columns.items()}
        self.take(collect)
        for channel, value in before.items():
            column = self._columns[channel]
            column.figures[Column.FREED :] = freed[channel]
            if hide_change:
                column.figures[Column.OFFSET] += value - column.values[self.count - 1]
                column.values[self.count - 1] = value
