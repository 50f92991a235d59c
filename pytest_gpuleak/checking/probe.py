"""The probe: it samples the meters after each run, and tells which of them still grow."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from statistics import median_low
from time import sleep
from types import FrameType
from typing import NamedTuple

from pytest_gpuleak import garbage
from pytest_gpuleak.checking import numbers
from pytest_gpuleak.checking.extra_steps import ExtraSteps
from pytest_gpuleak.meters.base import CHILDREN, Channel, Layer, Pools, Source
from pytest_gpuleak.meters.meter_set import MeterSet
from pytest_gpuleak.sampling import layers, trend
from pytest_gpuleak.sampling.layers import Series
from pytest_gpuleak.sampling.sampler import Column, Sampler
from pytest_gpuleak.sampling.trend import Shape, Trend
from pytest_gpuleak.settings import Settings
from pytest_gpuleak.subject import Subject

_LATE_FREE_SECONDS = 0.5  # a driver's thread can take this long to unmap a large block
_LINGER_SECONDS = 3  # that a thread or a process may take to end after its run
_PAUSE = 0.01
_RUNS_BETWEEN_COLLECTIONS = 64  # each moves the meters a little, which must not outweigh a leak


class Rising(NamedTuple):
    """A meter whose growth has not stopped."""

    series: Series
    trend: Trend


class Probe:
    """Sample 0 is taken before the subject's own run, and one after each measured run.

    Whatever stays on the heap between two samples reads as the subject's growth. So keep nothing
    that these methods return across a run, or call `resume` first.

    Attributes:
        first: the sample from which growth is judged.
        runs_of_filling: the first measured runs, in which a cache that is now full still grew.
        traced_bytes: what piles up on the heap in each run, once traced runs have shown that.
    """

    def __init__(self, meters: MeterSet, settings: Settings, subject: Subject) -> None:
        self._meters, self._settings, self._subject = meters, settings, subject
        self.sampler = Sampler(meters)
        self._extra_steps = ExtraSteps(subject, self.sampler.capacity)
        self.first = settings.warmup
        self.runs_of_filling = 0
        self.traced_bytes: float | None = None
        self._own_run: dict[Channel, list[int]] = {}
        self._collects_everything = self._frees_are_late = False  # for each sample
        self._collected_at = 0  # the sample of the latest full collection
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
        # Freeze once: at each sample, a cycle that every run replaces would look like a leak.
        # Older garbage must not be set against the first run.
        self._take(partial(garbage.freeze, may_collect_all=False), after_repeat=False)
        # A meter that woke during the run has nothing to compare with.
        columns = self.sampler.columns.values()
        if self.first and not any(c.since or c.figures[Column.TIMES_FREED] for c in columns):
            self._own_run = self.sampler.samples()
            for heap in [channel for channel in self._own_run if channel.is_live_heap][:1]:
                self._own_run[heap][-1] -= self._subject.overhead()

    def after_repeat(self) -> None:
        self._wait_for_late_frees()
        self._take(self._collect, after_repeat=True)

    def _collect(self) -> int:
        return garbage.collect_all() if self._collects_everything else garbage.collect()

    def _take(self, collect: Callable[[], int], after_repeat: bool) -> None:
        self.sampler.take(collect, after_repeat)
        if after_repeat:
            self._extra_steps.count_run(self.sampler.count - 1)
        if self.sampler.count == self.sampler.capacity:
            self.sampler.enlarge()
            self._extra_steps.enlarge(self.sampler.capacity)
            self.resume()

    def resume(self) -> None:
        """Go on sampling as if nothing had happened since the last sample."""
        self.sampler.retake(self._collect, hide_change=True)
        self._extra_steps.skip_steps_since_last_sample()

    @property
    def measured(self) -> int:
        """The runs since the first sample that is judged. It is negative during a warm-up."""
        return self.sampler.count - 1 - self.first

    @property
    def has_a_meter(self) -> bool:
        """A device-wide figure does not count."""
        return any(channel.layer is not Layer.SHARED for channel in self.sampler.columns)

    @property
    def may_get_a_meter(self) -> bool:
        """A library's pool is found only when a watched run allocates from it."""
        return any(source.module for source in self._meters.awake(Source))

    @property
    def has_coarse_heap(self) -> bool:
        return layers.has_coarse_heap(self.sampler.columns)

    @property
    def coarse_children(self) -> int:
        """The resident bytes of the child processes that no exact meter reads."""
        return getattr(self._meters.sources.get(CHILDREN), "coarse_bytes", 0)

    def own_run(self) -> list[Series]:
        """Return the series of the subject's own run; none if they cannot be compared."""
        return layers.compose(layers.in_bytes(self._own_run, None), self._settings, 1)

    def series(self, skipped: int = 0) -> list[Series]:
        """Return the series of the measured runs, the most exact first."""
        first = min(self.first + skipped, self.sampler.count - 1)
        samples = self._extra_steps.corrected(self.sampler.samples(first), first)
        in_bytes = layers.in_bytes(samples, self.traced_bytes)
        return layers.compose(in_bytes, self._settings, numbers.STILL_RUNS)

    def rising(self, still_runs: int, is_final: bool) -> list[Rising]:
        """Return the meters that neither stay still nor swing around a level.

        A stop must last for `still_runs`, and for a good part of all runs. When the wait
        `is_final`, a shorter one has to do.
        """
        if is_final:
            part = self.measured // numbers.STOP_PART_AT_THE_END
            still_runs = max(numbers.FEWEST_STILL_AT_THE_END, part)
        else:
            still_runs = max(still_runs, self.measured // numbers.STOP_PART)
        every = self.series(self.runs_of_filling)
        moving = (one for one in every if not one.is_still(still_runs, is_final))
        fitted = (Rising(one, self._fit(one, is_final)) for one in moving)
        return [one for one in fitted if one.trend.shape is not Shape.LEVEL]

    def _fit(self, series: Series, is_final: bool) -> Trend:
        """Steps in flight make the heap swing, and one such fall can cancel many steps' growth.

        So once traced runs have seen growth, a level counts only after many turns of those steps.
        """
        found, subject = series.fit(is_final), self._subject
        turns = self.measured * subject.steps_per_run / subject.steps_to_drain
        was_seen_growing = series.channel.is_live_heap and (self.traced_bytes or 0) > series.allowed
        is_too_soon = turns < trend.RUNS_TO_SEE_SWINGS and not is_final
        if found.shape is Shape.LEVEL and was_seen_growing and is_too_soon:
            return found._replace(shape=Shape.UNCLEAR)
        return found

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
        return min(sum(steps), max(median_low(steps or [0]), 0) * len(steps) or sum(steps))

    def growth_was_garbage(self, channels: Sequence[Channel], may_be_freed_late: bool) -> bool:
        """Return whether a full collection, or a pause, frees most of these channels' growth.

        Frozen garbage and late frees can pass for growth. If they did, sampling starts afresh,
        with more care.
        """
        last, columns = self.sampler.count - 1, self.sampler.columns
        if self._collects_everything or not channels or last == self._collected_at:
            return False
        is_late = may_be_freed_late or any(channel.lingers for channel in channels)
        self._frees_are_late = is_late and not self._subject.is_live
        self._levels_before = {channel: columns[channel].values[1] for channel in channels}
        self._wait_for_late_frees()
        grown = {channel.key: self._usual_growth(channel.key) for channel in channels}
        self.sampler.retake(garbage.collect_all, hide_change=False)
        freed = Counter[str]()
        for channel, column in columns.items():
            freed[channel.key] += column.figures[Column.SAVED] - column.values[last]
        went = all(2 * freed[key] > size > 0 for key, size in grown.items())
        went = went and (is_late or garbage.last_full_collection_found_any())
        self._frees_are_late = self._frees_are_late and went
        # The first time, the garbage may have been an earlier test's.
        self._collects_everything = went and (bool(self._collected_at) or self._frees_are_late)
        self._collected_at = last
        if not went:  # what the collection did free belongs to earlier tests
            for column in columns.values():
                column.shift(last, column.figures[Column.SAVED])
        if not self._collects_everything:
            self.sampler.retake(garbage.freeze, hide_change=True)
        return went

    def is_a_full_collection_due(self) -> bool:
        """Each sample collects all that a leak has kept since the last one, at a growing cost."""
        is_long_ago = self.sampler.count > self._collected_at + _RUNS_BETWEEN_COLLECTIONS
        return is_long_ago and garbage.is_full_collection_cheaper()

    def finds_new_pools(self) -> bool:
        """Return whether a look at all objects gives the meters more to read."""
        if not (pools := self._meters.awake(Pools)):
            return False
        known, objects = len(self.sampler.columns), garbage.listed()
        self._meters.each(pools, lambda meter: meter.rescan(objects))
        objects.clear()
        self.resume()
        return len(self.sampler.columns) > known

    def start_afresh(self) -> None:
        """Judge only the runs that are still to come."""
        self._levels_before = {c: self.sampler.reading(c) for c in self._levels_before}
        self.first, self._own_run, self.runs_of_filling = self.sampler.count - 1, {}, 0
