"""The recorder: it settles and samples, and judges nothing."""

from __future__ import annotations

import gc
import sys
from array import array
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from statistics import median_low
from time import sleep
from types import FrameType

from pytest_gpuleak import garbage
from pytest_gpuleak.engine import trend
from pytest_gpuleak.engine.recording import Recording
from pytest_gpuleak.engine.sampler import Column, Sampler
from pytest_gpuleak.engine.session import Session
from pytest_gpuleak.engine.subject import Subject
from pytest_gpuleak.explain.holder import Holder
from pytest_gpuleak.explain.scene import Found
from pytest_gpuleak.meters.base import CHILDREN, Channel, Pools, Source

_LATE_FREE_SECONDS = 0.5  # a driver's thread can take this long to unmap a large block
_LINGER_SECONDS = 3  # that a thread or a process may take to end after its run
_PAUSE = 0.01


class _Watched:
    """A container whose length is read with each sample."""

    def __init__(self, holder: Holder, read: Callable[[], int | None], now: int, sampler: Sampler):
        self.holder, self.read = holder, read
        self.saved = array("q", [0])  # an int of its own would move the heap
        self.since = max(sampler.count - 1, 0)
        self.lengths = array("q", [now]) * sampler.capacity

    def note(self, sample: int) -> None:
        length = self.read()
        self.lengths[sample] = self.lengths[sample - 1] if length is None else length


class Recorder:
    """Records one check. Sample 0 is taken before the subject's own run, and one after each run."""

    def __init__(self, session: Session, subject: Subject, warmup: int) -> None:
        self._session, self._meters, self._subject = session, session.meters, subject
        self.sampler = Sampler(self._meters)
        self.first = warmup  # the sample that the fit starts from
        self.recording = Recording(subject.name, {}, runs_before=warmup)  # `snapshot` completes it
        self._watched: list[_Watched] = []
        self.unwatched: list[Holder] = []  # those with no length to read
        self._thorough = False  # collect everything for each sample
        self._collected_at = 0  # the sample of the latest full collection
        self._frees_are_late = False
        self._levels_before: dict[Channel, int] = {}  # of what is waited for

    def start_meters(self) -> None:
        self._meters.each(self._meters.awake(Source), lambda source: source.start())

    def before_first_run(self) -> None:
        # A running frame gets an object when something first walks the stack. Let that be us.
        frame: FrameType | None = sys._getframe()
        while frame:
            frame = frame.f_back
        self.sampler.take_first(partial(garbage.freeze, may_collect_all=not self._subject.is_live))
        garbage.thaw()  # the first run is the test's own, and may look for old objects

    def after_first_run(self) -> None:
        self.start_meters()
        self.take_in(list(self._session.watched.values()))
        # Freeze once: at each sample, a cycle that every run replaces would look like a leak.
        # Older garbage must not be set against the first run.
        self._take(partial(garbage.freeze, may_collect_all=False))
        for watched in self._watched:
            watched.since = 1

    def mark(self) -> None:
        """Sample, after a measured run."""
        self._wait_for_late_frees()
        self._take(self._collect, after_repeat=True)

    def _collect(self) -> int:
        return garbage.collect_all() if self._thorough else garbage.collect()

    def _take(self, collect: Callable[[], int], after_repeat: bool = False) -> None:
        sampler = self.sampler
        for watched in self._watched:
            watched.note(sampler.count)
        sampler.take(collect, self._note_bystanders, after_repeat)
        if sampler.count == sampler.capacity:
            sampler.enlarge()
            for watched in self._watched:
                watched.lengths *= sampler.capacity // len(watched.lengths)
            self.resume()

    def _note_bystanders(self) -> None:
        """Their entries can be taken from the heap's figure only if both are of one instant."""
        for watched in self._watched:
            if watched.holder.by_clock:
                watched.note(self.sampler.count)

    def resume(self) -> None:
        """Go on sampling as if nothing had happened since the last sample."""
        last = self.sampler.count - 1
        for watched in self._watched:
            watched.saved[0] = watched.lengths[last]
            watched.note(last)
        self.sampler.retake(self._collect, True, self._note_bystanders)
        for watched in self._watched:
            for index in range(last):
                watched.lengths[index] += watched.lengths[last] - watched.saved[0]

    def snapshot(self) -> Recording:
        count, first = self.sampler.count, min(self.first, self.sampler.count - 1)
        holders = self.unwatched + [
            replace(w.holder, lengths=w.lengths[max(w.since, first) : count].tolist())
            for w in self._watched
        ]
        return replace(
            self.recording,
            samples=self.sampler.samples(first),
            holders=holders,
            runs_to_drain=self._subject.steps_to_drain // self._subject.steps_per_run,
            known=self._session.known_among([self.recording.unexplained, *holders]),
            doubt=self.sampler.unsettled or self._subject.doubt(count + self.recording.traced_runs),
            coarse_bytes=getattr(self._meters.sources.get(CHILDREN), "coarse_bytes", 0),
        )

    def first_run(self) -> dict[Channel, list[int]]:
        """The samples around the test's own run, unless they cannot show that it kept nothing."""
        # A meter that woke during the run has nothing to compare with.
        if any(c.since or c.figures[Column.TIMES_FREED] for c in self.sampler.columns.values()):
            return {}
        samples = {channel: values[:2] for channel, values in self.sampler.samples().items()}
        for heap in [channel for channel in samples if channel.is_live_heap][:1]:
            samples[heap][-1] -= self._subject.overhead()
        return samples

    def _wait_for_late_frees(self) -> None:
        if not self._frees_are_late:
            return
        self._meters.settle()
        lingering = {c: level for c, level in self._levels_before.items() if c.lingers}
        sources = {self._meters.sources[channel.meter] for channel in lingering}
        for _ in range(round((_LINGER_SECONDS if lingering else _LATE_FREE_SECONDS) / _PAUSE)):
            now = self._meters.read(sources)
            if lingering and all(now.get(c, 0) <= level for c, level in lingering.items()):
                return
            sleep(_PAUSE)

    def _usual_growth(self, key: str) -> int:
        """Of the channels with this key, since the last full collection and without a warm-up."""
        samples = self.sampler.samples(max(self.first, self._collected_at))
        same = (values for channel, values in samples.items() if channel.key == key)
        steps = trend.steps_of(list(map(sum, zip(*same, strict=True))))
        return min(sum(steps), max(median_low(steps), 0) * len(steps) or sum(steps))

    def growth_goes_away(
        self, channels: Sequence[Channel], after_a_pause: bool, is_counted: bool
    ) -> bool:
        """Whether a full collection, or a pause, frees most of these channels' latest growth.

        Frozen garbage and late frees can pass for growth. If they did, sampling starts afresh,
        with more care. Growth that `is_counted` by containers' lengths goes only if one shrinks.
        If another thread empties its container meanwhile, that is no sign of either.
        """
        if self._thorough or not channels:
            return False
        is_late = after_a_pause or any(channel.lingers for channel in channels)
        self._frees_are_late = is_late and not self._subject.is_live
        columns = self.sampler.columns
        self._levels_before = {channel: columns[channel].values[1] for channel in channels}
        self._wait_for_late_frees()
        grown = {channel.key: self._usual_growth(channel.key) for channel in channels}
        self.sampler.retake(garbage.collect_all, hide_change=False)
        last, freed = self.sampler.count - 1, Counter[str]()
        for channel, column in columns.items():
            freed[channel.key] += column.figures[Column.SAVED] - column.values[last]
        shrunk = [w.holder for w in self._watched if (w.read() or 0) < w.lengths[last]]
        went = all(2 * freed[key] > size for key, size in grown.items())
        went &= not any(holder.by_clock for holder in shrunk) and (bool(shrunk) or not is_counted)
        self._frees_are_late &= went
        # The first time, the garbage may have been an earlier test's.
        self._thorough = went and (bool(self._collected_at) or self._frees_are_late)
        self._collected_at, self.recording.rechecked = last, self._thorough or not went
        if not went:  # what the collection did free belongs to earlier tests
            for column in columns.values():
                column.shift(last, column.figures[Column.SAVED])
        del grown, freed, shrunk
        if not self._thorough:
            self.sampler.retake(garbage.freeze, hide_change=True)
        return went

    def finds_new_pools(self, everywhere: bool) -> bool:
        """Whether a look at the young objects, or at all, gives the meters more to read."""
        if not (pools := self._meters.awake(Pools)):
            return False
        known = len(self.sampler.columns)
        with garbage.lent():
            objects = garbage.everything() if everywhere else gc.get_objects()
            self._meters.each(pools, lambda meter: meter.rescan(objects))
            objects.clear()
        self.resume()
        return len(self.sampler.columns) > known

    @property
    def measured(self) -> int:
        return self.sampler.count - 1 - self.first

    def start_afresh(self) -> None:
        self._levels_before = {c: self.sampler.reading(c) for c in self._levels_before}
        self.recording.stop, self.recording.runaway, self.recording.fast = None, 0, False
        self.recording.runs_before += self.measured
        self.first = self.sampler.count - 1
        self.recording.surveyed_at, self.recording.located = None, False
        self._watched = [watched for watched in self._watched if watched.holder.in_place]
        self.unwatched = []
        self.resume()

    def take_in(self, found: list[Found]) -> None:
        """Holders that were watched already keep their lengths."""
        earlier = list(self._watched)
        for holder, length in found:
            if length is None or (now := length()) is None:
                self.unwatched.append(holder)
            elif same := [w for w in earlier if w.holder.id == holder.id and w.read() == now]:
                earlier.remove(same[0])
                same[0].holder = holder
            else:
                self._watched.append(_Watched(holder, length, now, self.sampler))

    def for_later_tests(self, leaks: Collection[str]) -> dict[str, Found]:
        """A trace can miss a buffer with spare room, and a list that another thread empties."""
        buffers = (w for w in self._watched if w.holder.in_place and w.holder.id in leaks)
        bystanders = (w for w in self._watched if w.holder.by_clock and len(set(w.lengths)) > 1)
        return {w.holder.id: Found(w.holder, w.read) for w in (*buffers, *bystanders)}
