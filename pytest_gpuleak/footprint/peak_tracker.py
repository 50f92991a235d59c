"""How high live memory goes in a run, above where the run began."""

from __future__ import annotations

import threading
from collections.abc import Callable
from math import inf

from pytest_gpuleak.footprint import levels
from pytest_gpuleak.footprint.levels import PLACES, Readings
from pytest_gpuleak.meters import mimalloc
from pytest_gpuleak.meters.base import Channel, Layer, Peaks
from pytest_gpuleak.meters.meter_set import MeterSet
from pytest_gpuleak.meters.support import host_helper
from pytest_gpuleak.meters.support.high_water import HighWater
from pytest_gpuleak.native import heap
from pytest_gpuleak.units import KIB

_LEAST_MARK = 256 * KIB


def _resident_rise(before: Readings, after: Readings, marks: Readings) -> int:
    """Return how far the resident set rose in a run, which shows what any allocator handed out.

    Code that was run for the first time becomes resident too. It stays so, and takes no new
    writable map, which is how it is left out.
    """
    gains = levels.change(before, after)
    stayed = min((n for c, n in gains.items() if c.meter == "rss"), default=0)
    went = (n - max(before[c], after[c]) for c, n in marks.items() if c.is_resident and c in gains)
    return max(stayed, 0) + max([0, *went])


class PeakTracker:
    """The heap is counted in the allocators' hooks where a limit asks for it. In a repeat a thread
    polls it as well, which sees the calls that pass the hooks by. A test's own run must not see
    that thread."""

    def __init__(self, meters: MeterSet, counts_heap: bool) -> None:
        self._meters, self._counts_heap = meters, counts_heap
        self._stop: Callable[[], object] | None = None
        self._is_counting = self._was_polled = self.was_on_another_thread = False
        self._counted: int | None = None
        self._resident_rise = 0
        self.by_place: dict[str, int | None] = dict.fromkeys(PLACES)  # None: nothing could tell
        self.unseen: dict[str, float] = dict.fromkeys(PLACES, inf)  # by how much more it may be
        self.highs = HighWater()  # of each channel

    def observe(self, may_poll: bool, on_device: bool) -> None:
        """Follow peaks closely, until `stop`."""
        self._is_counting = self._counts_heap and heap.start_counting(_LEAST_MARK)
        polls = self._was_polled = may_poll
        wanted = [m for m in self._meters.awake(Peaks) if (on_device if m.on_device else polls)]
        self._stop = self._meters.observe(wanted) if wanted else None

    def stop(self) -> None:
        if self._is_counting:
            level, self._is_counting = heap.stop_counting(), False
            marks = level.marks[: level.count]
            theirs = sum(mark.gain for mark in marks if mark.thread != threading.get_ident())
            self.was_on_another_thread |= 2 * theirs > sum(mark.gain for mark in marks)
            self._counted = max(self._counted or 0, level.peak)
        stop, self._stop = self._stop, None
        if stop:
            stop()

    def note_run(self, before: Readings, after: Readings, is_repeat: bool = False) -> None:
        """Take in the marks of the run that has just ended."""
        meters = self._meters.awake(Peaks)
        marks: dict[Channel, int] = {}
        self._meters.each(meters, lambda meter: marks.update(meter.peaks()))
        heaps = [c for c in before if c.native_heap and c.is_live_heap]
        was_polled = self._was_polled and not host_helper.poller.was_cut_short
        is_exact = self._counted is not None or (was_polled and marks.keys() & heaps)
        marks |= {c: max(before[c] + (self._counted or 0), marks.get(c, 0)) for c in heaps}
        highs = self.highs.marks()
        new = {c: mark for c, mark in marks.items() if mark and mark != highs.get(c)}
        self.highs.note(dict.fromkeys(after, 0) | new)  # the first run makes room for a repeat's
        rises = levels.change(before, {c: max(n, new.get(c, 0)) for c, n in after.items()})
        live = levels.live(rises, "host")
        resident_rise = _resident_rise(before, after, new)
        if is_exact and not mimalloc.is_in_use():
            rise = max(self._counted or 0, (live or 0) if heaps else 0)
            self._note("host", rise, 0)
            self._resident_rise = max(self._resident_rise, resident_rise)
            self.unseen["host"] = max(0, self._resident_rise - (self.by_place["host"] or 0))
        elif is_exact:  # Python's own objects are in maps that only the resident set shows
            self._note("host", max(self._counted or 0, resident_rise), inf)
        elif levels.own(new, "host", Layer.SYSTEM) and self.unseen["host"]:  # the kernel's mark
            self._note("host", max(live or 0, levels.reserved(rises, "host") or 0), inf)
        elif live is not None and is_repeat:
            self._note("host", live, inf)
        if any(c.kind == "device" and c.layer in (Layer.LIVE, Layer.ALLOCATOR) for c in marks):
            ceilings = (pair for meter in meters for pair in meter.ceilings().items())
            hidden = sum(max(0, top - before.get(c, 0)) for c, top in ceilings if c not in marks)
            self._note("device", levels.live(rises, "device") or 0, hidden)

    def _note(self, place: str, rise: int, unseen: float) -> None:
        self.by_place[place] = max(rise, self.by_place[place] or 0)
        self.unseen[place] = min(unseen, self.unseen[place])
