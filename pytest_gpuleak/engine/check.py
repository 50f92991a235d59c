"""One check: repeat, sample, and decide when to stop."""

from __future__ import annotations

import gc
from contextlib import suppress
from dataclasses import replace
from functools import partial
from time import perf_counter, sleep

from pytest_gpuleak.engine import (
    collection,
    explanation,
    first_run,
    garbage,
    layers,
    peaks,
    verdict,
)
from pytest_gpuleak.engine.children import Children
from pytest_gpuleak.engine.headroom import Danger, Headroom
from pytest_gpuleak.engine.keepers import Survey
from pytest_gpuleak.engine.sampler import Column, Sampler
from pytest_gpuleak.engine.subject import RepeatError, Subject
from pytest_gpuleak.engine.verdict import Judgement, Stop
from pytest_gpuleak.meters.base import Channel, Layer
from pytest_gpuleak.meters.panel import Panel
from pytest_gpuleak.model import Result
from pytest_gpuleak.settings import Settings
from pytest_gpuleak.units import MIB, format_amount, format_size

_PATIENCE, _PATIENCE_IF_SLOW, _SLOW_SECONDS = 6, 3, 0.25  # flat runs asked for after growth
# A leak first fills memory that is resident already, so RSS alone gets more runs, if quick.
_RSS_RUNS, _RSS_SECONDS = 48, 0.25
_LATE_FREE_SECONDS = 0.5  # a driver's thread can take this long to unmap a large block
_NO_METER = "no meter can read this process"
_SURVEY_AT_RUN, _SURVEY_AT_GROWTH = 8, 256 * MIB


class Check:
    """Create it just before the subject's first run, then call `finish`, then `close`.

    With `lockstep`, other processes repeat along with this one, so no run is added or left out.
    """

    _repeating = 0  # checks that are in a repeat now: a test can call check() itself

    def __init__(
        self,
        panel: Panel,
        settings: Settings,
        subject: Subject,
        fast: bool = False,
        lockstep: bool = False,
    ) -> None:
        self._panel, self._settings, self._subject = panel, settings, subject
        self._fast = fast and settings.runs is None and settings.warmup > 0
        self._lockstep = lockstep
        self._limit = settings.runs or settings.max_runs
        self._sampler = Sampler(panel, self._limit + settings.warmup + 2)
        self._headroom = Headroom(panel, settings.max_growth)
        self._children = Children()
        self._survey: tuple[Survey, int] | None = None
        self._danger: Danger | None = None
        self._failure: str | None = None
        self._highs: dict[Channel, int] = {}
        self._thorough = False  # collect everything for each sample
        self._frees_are_late = False
        self._patience = _PATIENCE
        self._runs, self._seconds = 1, 0.0  # so far; of the last repeat
        self._first = max(settings.warmup - 1, 0)  # the sample that the fit starts from
        panel.begin()
        self._before = panel.read(s for s in panel.awake() if s.kind != "host" or s.resolution > 1)
        self.measures_first_run = self._fast or not settings.warmup
        if self.measures_first_run:
            self._start_meters()
            self._sampler.take(garbage.freeze)
            gc.unfreeze()  # the first run is the test's own, and may look for old objects
            self._first += self._fast
        self._began = perf_counter()

    def close(self) -> None:
        self._panel.each(lambda source: source.stop(), self._panel.awake())
        gc.unfreeze()

    def _start_meters(self) -> None:
        self._panel.each(lambda source: source.start(), self._panel.awake())

    @property
    def _measured(self) -> int:
        return self._sampler.count - 1 - self._first

    def _samples(self) -> layers.Samples:
        return self._sampler.samples(self._first if self._measured > 0 else 0)

    def finish(self) -> Result:
        if perf_counter() - self._began > _SLOW_SECONDS:
            self._patience = _PATIENCE_IF_SLOW
        self._start_meters()
        # Freeze once: at each sample, a cycle that every run replaces would look like a leak.
        # If the first run is measured, older garbage must not be set against it.
        self._sampler.take(partial(garbage.freeze, may_collect_all=not self._sampler.count))
        started_children = self._children.were_started()
        self._headroom.note_first_run(self._before, self._sampler.samples())

        may_wake = any(source.module for source in self._panel.awake())  # a pool found in a repeat
        if not (self._measures_anything() or may_wake or self._lockstep):
            judgement = Judgement("unmeasured", _NO_METER)
        elif self._fast and (
            clean := first_run.judge(self._sampler, self._settings, self._subject)
        ):
            judgement = clean
        else:
            judgement = self._confirm()
        result = self._result(judgement)
        if started_children:
            result.notes.append("The test started a child process, whose memory is not watched")
        # Python 3.11's tracemalloc loses memory, which an outer check would put on its test.
        if judgement.leaks and not self._lockstep and not Check._repeating:
            leaks, room = judgement.leaks, self._headroom
            explanation.add(
                result, leaks, self._panel, self._sampler, room, self._subject, self._seconds
            )
        return result

    def _measures_anything(self) -> bool:
        return any(channel.layer is not Layer.SHARED for channel in self._sampler.columns)

    def _confirm(self) -> Judgement:
        while True:
            stop = self._repeat_until_decided()
            self._note_peaks()
            if self._failure:
                return replace(self._judge(stop), verdict="inconclusive", reason=self._failure)
            judgement = self._judge(stop)
            if not judgement.leaks or self._survives_second_look(judgement, stop):
                return self._cross_examine(judgement, stop)
            if self._settings.runs or self._thorough:
                judgement.withdraw("most of the growth was freed by a pause or a full collection")
                return judgement
            # Frozen garbage or a late free passed for growth: measure again, with more care.
            self._thorough, self._danger = True, None
            self._first = self._sampler.count - 1

    def _repeat(self) -> None:
        self._runs += 1
        Check._repeating += 1
        began = perf_counter()
        try:
            if self._runs == 2:
                with self._panel.observing():
                    self._subject.repeat()
            else:
                self._subject.repeat()
        except RepeatError as error:
            self._failure = self._failure or f"run {self._runs} {error}"
        finally:
            Check._repeating -= 1
            self._seconds = perf_counter() - began

    def _repeat_until_decided(self) -> Stop:
        settings = self._settings
        fewest, coarse = settings.min_runs, not layers.has_exact_heap(self._sampler.columns)
        coarse = coarse and any(channel.meter == "rss" for channel in self._sampler.columns)
        began, next_look = perf_counter(), 1
        confirming_since = None
        while True:
            measured = self._measured
            if measured >= self._limit:
                return Stop.FIXED if settings.runs else Stop.RUNS
            if not self._lockstep:
                if self._failure:
                    return Stop.RUNS
                if measured >= next_look:
                    next_look = measured + 1 + measured // 16  # a look costs more as runs add up
                    if self._fast and measured == 1 and verdict.is_still(self._samples(), settings):
                        return Stop.FLAT
                    if not verdict.is_settled(self._samples(), settings, self._patience):
                        self._survey_if_due(perf_counter() - began)
                    elif measured < fewest:
                        next_look = min(next_look, fewest)
                    elif not settings.runs and not (
                        coarse and measured < _RSS_RUNS and perf_counter() - began < _RSS_SECONDS
                    ):
                        return Stop.FLAT
                self._danger = self._headroom.danger(self._sampler.samples())
                if self._danger:
                    return Stop.SAFETY
                if measured >= fewest and not settings.runs:
                    confirming_since = confirming_since or perf_counter()
                    if perf_counter() - confirming_since > settings.max_time:
                        return Stop.TIME
            self._subject.progress(self._runs, perf_counter() - began)
            self._repeat()
            if not self._failure or self._lockstep:
                self._wait_for_late_frees()
                collect = garbage.collect_all if self._thorough else garbage.collect
                self._sampler.take(collect, after_repeat=True)

    def _survey_if_due(self, seconds: float) -> None:
        """Look once at all objects: for bounded caches, missed pools and frozen garbage."""
        grown = max(samples[-1] - samples[0] for samples in self._samples().values())
        if self._survey is None and (
            self._measured >= min(_SURVEY_AT_RUN, self._limit // 2)
            or seconds > self._settings.max_time / 4
            or grown > min(_SURVEY_AT_GROWTH, (self._settings.max_growth or 1 << 62) // 8)
        ):
            garbage.collect_all()
            objects = gc.get_objects()
            self._panel.each(lambda source: source.rescan(objects), self._panel.awake())
            self._survey = Survey(objects, self._subject.keepers()), self._sampler.count
            del objects
            self._sampler.retake(
                garbage.collect if self._thorough else garbage.freeze, hide_change=True
            )

    def _judge(self, stop: Stop) -> Judgement:
        if not self._measures_anything():
            return Judgement("unmeasured", _NO_METER)
        danger = self._danger
        if self._sampler.count < 2:
            judgement = Judgement("inconclusive")
        else:
            alarming = danger.grown if danger and danger.repeated else 0
            judgement = verdict.judge(
                self._samples(), self._settings, stop, self._patience, alarming
            )
        if self._failure:
            judgement.withdraw(self._failure)
        elif danger and not judgement.leaks and not danger.repeated:
            judgement.withdraw(
                f"another run might not fit in the {format_size(danger.free)} that is free"
            )
        return judgement

    def _wait_for_late_frees(self) -> None:
        if self._frees_are_late:
            self._panel.settle()
            sleep(_LATE_FREE_SECONDS)

    def _survives_second_look(self, judgement: Judgement, stop: Stop) -> bool:
        if stop is Stop.SAFETY and self._measured < _SURVEY_AT_RUN:
            self._frees_are_late = True
            self._wait_for_late_frees()
        elif self._thorough:
            return True
        before = self._samples()
        self._sampler.retake(garbage.collect_all, hide_change=False)
        after = self._samples()
        return any(
            after[channel][-1] - after[channel][0] >= (before[channel][-1] - before[channel][0]) / 2
            for channel in judgement.leaks
            if channel in after
        )

    def _cross_examine(self, judgement: Judgement, stop: Stop) -> Judgement:
        """Withdraw a conviction whose growth is known to have a bound."""
        excuses = [self._excuse(channel, g.per_run) for channel, g in judgement.leaks.items()]
        if excuses and all(excuses):
            channel, growth = next(iter(judgement.leaks.items()))
            amount = format_amount(growth.per_run, channel.unit)
            judgement.withdraw(
                f"{verdict.describe(channel)} grew by {amount} per run, but {excuses[0]}"
            )
        elif judgement.leaks and stop in (Stop.TIME, Stop.SAFETY):
            judgement.reason = f"the runs were ended by {stop.value}"
        return judgement

    def _excuse(self, channel: Channel, per_run: float) -> str | None:
        if self._sampler.unsettled and channel.kind == "host":
            return self._sampler.unsettled
        if self._survey:
            survey, at = self._survey
            runs = self._sampler.count - at
            if runs and (excuse := survey.excuse(per_run * runs, runs, channel.kind == "host")):
                return excuse
        with suppress(Exception):
            source = self._panel.sources[channel.meter]
            return source.excuse(channel, per_run * self._measured, self._measured)
        return None

    def _note_peaks(self) -> None:
        for found in self._panel.each(lambda source: source.peaks(), self._panel.awake()):
            self._highs.update(found)

    def _result(self, judgement: Judgement) -> Result:
        if self._runs == 1:
            self._note_peaks()
        columns = self._sampler.columns
        if self._runs > 1 or judgement.verdict == "clean":
            self._panel.credit({c.meter for c in columns if c.layer is not Layer.SHARED})
        blind_spots = self._panel.each(lambda source: source.blind_spot(), self._panel.awake())
        highs = {c: max(k.figures[Column.HIGH], self._highs.get(c, 0)) for c, k in columns.items()}
        return Result(
            self._subject.name,
            judgement.verdict,
            judgement.reason,
            self._runs,
            judgement.growth,
            findings=[*collection.findings(self._sampler, self._measured), *judgement.findings],
            notes=[*self._panel.notes, *filter(None, [self._sampler.unsettled, *blind_spots])],
            peak=peaks.summarise(highs, {c: column.values[0] for c, column in columns.items()}),
            warmup=max(0, self._runs - max(self._measured, 0)) if self._runs > 1 else 0,
        )
