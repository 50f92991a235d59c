"""The monitor of one process: its thread, and its result at any moment."""

from __future__ import annotations

import _thread
import signal
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

from pytest_gpuleak.footprint import levels, limits
from pytest_gpuleak.heap import kinds
from pytest_gpuleak.meters.base import Layer, PeakLines, Peaks
from pytest_gpuleak.meters.meter_set import MeterSet
from pytest_gpuleak.model import Finding, Result
from pytest_gpuleak.monitor import numbers, pausing, peaks, result, start_up
from pytest_gpuleak.monitor.explaining import Explainer
from pytest_gpuleak.monitor.gauges import LIVE_HEAP, Gauges
from pytest_gpuleak.monitor.rule import Share, Standing
from pytest_gpuleak.monitor.sampling import Sampling
from pytest_gpuleak.monitor.tracking import Tracker
from pytest_gpuleak.native import heap
from pytest_gpuleak.settings import Settings
from pytest_gpuleak.units import format_size

_REVIEW_EVERY = 0.4  # seconds
_SECONDS_TO_STOP = 60  # a thread that is still in native code at exit could crash the process
_MOST_ERRORS = 3


class Watched(NamedTuple):
    """What a monitor needs to know of its program."""

    name: str
    home: str | None  # its script, which is the user's code wherever it is installed
    epoch: float  # when it began, on the system's monotonic clock
    steps: Callable[[], int] = lambda: 0
    is_checking_itself: Callable[[], bool] = lambda: False  # by `steps()`, which looks would upset


class Monitor(kinds.Unseen):
    """Reads the meters, looks at the heap when they rise, and judges. `start` it, and `finish`."""

    def __init__(
        self, meters: MeterSet, settings: Settings, watched: Watched, may_touch_devices: bool = True
    ) -> None:
        self._meters, self._settings, self._watched = meters, settings, watched
        meters.are_for_a_program = True
        self._gauges = Gauges(meters, settings, may_touch_devices)
        self._sampling = Sampling(self._gauges, watched.epoch, watched.steps)
        self._tracker = Tracker(self._sampling.history, settings)
        self._explainer = Explainer(meters, self._sampling, self._tracker, settings, watched.home)
        self._is_running = _thread.allocate_lock()
        self._errors: list[str] = []
        self._host_peak: peaks.HostPeak | None = None
        self._device_lines, self._device_lines_at = "", 0
        self._heaviest: dict[str, tuple[str, int]] = {}
        self._is_final = False

    @property
    def has_used_a_device(self) -> bool:
        return not self._gauges.may_touch_devices or any(
            c.kind == "device" for c in self._gauges.readings
        )

    def start(self, after_review: Callable[[], object]) -> None:
        """Our thread is no `threading.Thread`, so the program neither lists it nor waits for it."""
        self._sampling.read(is_forced=True)
        if (most := self._settings.max_host_peak) is not None and self._settings.host_ledger:
            with suppress(OSError):
                self._host_peak = peaks.HostPeak(most, self._watched.home)
        if self._settings.max_device_peak is not None and self._gauges.may_touch_devices:
            self._meters.each(self._meters.working(PeakLines), lambda meter: meter.record_lines())
        self._is_running.acquire()
        has_begun = _thread.allocate_lock()
        has_begun.acquire()
        pausing.put_off_collections()
        # The thread inherits this mask, so the program's signals never land on it.
        earlier = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            _thread.start_new_thread(self._serve, (after_review, has_begun))
        except RuntimeError:  # the system allows no more threads
            pausing.allow_collections()
            self._is_running.release()
            raise
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, earlier)
        has_begun.acquire()  # its first sleep gives the program its collector back

    def _serve(self, after_review: Callable[[], object], has_begun: _thread.LockType) -> None:
        has_begun.release()
        try:
            while not self._sampling.is_stopped and len(self._errors) < _MOST_ERRORS:
                try:
                    self._sampling.read_for(_REVIEW_EVERY)
                    if not self._sampling.is_stopped:
                        self._review()
                        after_review()
                except Exception as error:
                    self._note_error(error)
        finally:
            pausing.allow_collections()
            self._is_running.release()

    def _note_error(self, error: Exception) -> None:
        self._errors.append(f"{type(error).__name__}: {error}")

    def _review(self) -> None:
        self._follow_peaks()
        self._tracker.review()
        self._gauges.is_rising = bool(self._tracker.rising)
        if not self._watched.is_checking_itself():
            with heap.uncounted(self._host_peak is not None):
                self._explainer.act()

    def _follow_peaks(self) -> None:
        meters, sources = self._meters, self._gauges.sources()
        pools = [s for s in sources if isinstance(s, Peaks) and s.module]
        marks = dict(self._gauges.readings)
        meters.each(pools, lambda meter: marks.update(meter.peaks()))
        self._sampling.note_peak("device", peak := self._gauges.on_devices(marks))
        self._sampling.note_peak("reserved", levels.reserved(marks, "device") or 0)
        if self._host_peak:
            self._host_peak.update()
        most = self._settings.max_device_peak
        if most is not None and peak > max(most, self._device_lines_at * 1.1):
            recorders = [source for source in sources if isinstance(source, PeakLines)]
            found = meters.each(recorders, lambda meter: list(meter.blocks_at_the_peak()))
            sizes = ((block.stack, int(block.amount)) for some in found for block in some)
            self._device_lines, self._device_lines_at = (
                peaks.in_words(sizes, self._watched.home),
                peak,
            )

    def abandon(self) -> None:
        """In a forked child, where our thread is gone: undo what it was in the middle of."""
        pausing.allow_collections()
        self._explainer.main.hiding.cancel()
        if self._host_peak:
            self._host_peak.close()
        if self._explainer.recording:
            self._explainer.recording.close()

    def finish(self, names_start_up: bool = False) -> None:
        """Stop the thread, and take the last reading and any look that is still owed."""
        self._sampling.stop()
        if self._is_final or not self._is_running.acquire(True, _SECONDS_TO_STOP):
            return
        self._is_final = True
        try:
            self._sampling.read(is_forced=True)
            self._follow_peaks()
            if self._host_peak:
                self._host_peak.close()
            self._tracker.review(is_final=True)
            self._explainer.take_a_last_look()
            is_large = any(self._kept(place) > numbers.LIMITS[place] for place in levels.PLACES)
            is_limited = any(limit.kind == "kept" for limit in limits.given(self._settings))
            if is_limited or (names_start_up and is_large and not self._tracker.climbs):
                self._heaviest = start_up.heaviest_variables()
        except Exception as error:
            self._note_error(error)
        finally:
            pausing.allow_collections()
            self._explainer.main.hiding.cancel()

    def _above_the_start(self, place: str, which: str) -> int:
        level = self._sampling.levels[place]
        imported = self._gauges.imports.taken[LIVE_HEAP] if place == "host" else 0
        return max(level[which] - level["start"] - imported, 0)

    def _kept(self, place: str) -> int:
        return self._above_the_start(place, "end")

    def _rise(self, place: str) -> int:
        if place == "host" and self._host_peak:
            return self._host_peak.rise
        return self._above_the_start(place, "peak")

    def _exceeded_limits(self) -> Iterator[Finding]:
        for limit in limits.given(self._settings):
            if limit.kind == "kept":
                holder, _ = self._heaviest.get(limit.place, ("", 0))
                yield from peaks.findings(limit, self._kept(limit.place) * self._is_final, holder)
            elif limit.place == "device":
                yield from peaks.findings(limit, self._rise("device"), self._device_lines)
            elif self._host_peak:
                yield from peaks.findings(limit, self._rise("host"), self._host_peak.lines)
            else:  # a brief peak may have come between two readings
                is_passed = self._rise("host") > limit.most
                yield from peaks.findings(limit, self._rise("host") if is_passed else None, "")

    def leaks(self, ran_out_of_memory: bool = False) -> list[Share]:
        """Return the shares that are leaks. Until the end, each first gets its search for lines."""
        explainer = self._explainer
        standings = [Standing.LEAK, *[Standing.TOO_SHORT] * ran_out_of_memory]
        found = explainer.judgement().having(*standings)
        return [share for share in found if self._is_final or explainer.has_explained(share)]

    def what_there_is_to_tell(self) -> object:
        """Return a value that changes whenever a cause or an exceeded limit comes or goes."""
        leaks = {
            (s.gauge, s.holder and s.holder.id, bool(s.holder and s.holder.origins))
            for s in self.leaks()
        }
        return leaks, self._sampling.levels and [
            finding.kind for finding in self._exceeded_limits()
        ]

    def _judge(self, found: Result, ran_out_of_memory: bool) -> None:
        judgement = self._explainer.judgement()
        if leaks := self.leaks(ran_out_of_memory):
            result.convict(found, leaks, self._sampling.history, self._settings)
            if not found.origins and any(
                share.gauge.layer is not Layer.RESERVED for share in leaks
            ):
                found.notes += self._explainer.notes or ["Its lines were not found before the end"]
        elif unproved := judgement.having(Standing.LEAK, Standing.TOO_SHORT):
            share = max(unproved, key=lambda share: share.total)
            found.verdict, found.rule = "inconclusive", "too-short"
            found.reason = result.too_short(share.gauge, share.climb, share.holder)
        elif ran_out_of_memory:
            found.verdict, found.rule = "inconclusive", "out-of-memory"
            found.reason = "it ran out of memory, with no steady growth before"
        elif self._errors and (len(self._errors) >= _MOST_ERRORS or self._tracker.climbs):
            found.verdict, found.rule = "inconclusive", "untrusted"
            found.reason = f"the check itself failed: {self._errors[-1]}"
        elif not self._tracker.climbs and (rise := self._tracker.brief_rise()):
            found.verdict, found.rule = "inconclusive", "too-short"
            found.reason = result.too_short(*rise, None)
        for standing in (Standing.BOUNDED, Standing.STOPPED):
            shares = judgement.having(standing)
            found.findings += (result.no_leak(s, standing is Standing.BOUNDED) for s in shares)

    def result(self, ran_out_of_memory: bool = False) -> Result:
        """Return what is known so far. Call it on our thread, or after `finish`."""
        sampling, steps = self._sampling, self._watched.steps()
        found = Result(self._watched.name, "clean", runs=steps, rule="still")
        found.run_is = "step" if steps else "second"
        found.history = list(result.points(sampling.history))
        self._meters.credit(self._gauges.readings)
        if not any(self._tracker.gauges()):
            found.verdict, found.rule = "unmeasured", "no-meter"
            found.reason = "no meter can read this process"
            return found
        self._judge(found, ran_out_of_memory)
        found.findings += self._exceeded_limits()
        if size := self._explainer.was_garbage:
            message = f"{format_size(size)} piled up in cycles, until a full collection freed it"
            found.findings.append(Finding("gc-dependent", message))
        found.levels = {
            name: dict(level) for name, level in sampling.levels.items() if level["peak"]
        }
        for place in (place for place in levels.PLACES if place in found.levels):
            reserved = sampling.levels["reserved"]["peak"] if place == "device" else None
            live = max(
                found.levels[place]["peak"], found.levels[place]["start"] + self._rise(place)
            )
            found.peak[place] = {"live": live, "reserved": reserved, "rise": self._rise(place)}
            found.levels[place]["peak"], found.kept[place] = live, self._kept(place)
            holder, size = self._heaviest.get(place, ("", 0))
            if size > numbers.LIMITS[place]:
                found.notes.append(f"{holder} took {format_size(size)} on the {place}, and stopped")
        found.notes += self._meters.notes
        return found
