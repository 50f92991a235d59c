"""The test's own run: what it and its wider fixtures keep, its peak, and the limits on both."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from functools import partial

from pytest_gpuleak import garbage
from pytest_gpuleak.footprint import fixtures, levels, limits, peak_lines, peaks
from pytest_gpuleak.footprint.fixtures import Taken
from pytest_gpuleak.footprint.imports import Imports
from pytest_gpuleak.footprint.levels import PLACES, Readings
from pytest_gpuleak.footprint.limits import Limit
from pytest_gpuleak.footprint.peak_lines import Run
from pytest_gpuleak.footprint.peak_tracker import PeakTracker
from pytest_gpuleak.footprint.timeline import Timeline
from pytest_gpuleak.meters.base import Channel, Layer, Peaks
from pytest_gpuleak.meters.meter_set import MeterSet
from pytest_gpuleak.model import Result
from pytest_gpuleak.sampling.sampler import Sampler
from pytest_gpuleak.settings import Settings
from pytest_gpuleak.subject import Subject
from pytest_gpuleak.units import MIB

_WORTH_A_FULL_COLLECTION = 8 * MIB  # kept by a run: it may be only garbage
_TOO_QUICK_TO_POLL = 0.001  # seconds: the first look would come after the run


class OwnRun:
    """Measures around the first run. Nothing here needs a repeat, except to name a peak's lines."""

    def __init__(
        self,
        meters: MeterSet,
        sampler: Sampler,
        timeline: Timeline,
        settings: Settings,
        subject: Subject,
    ) -> None:
        self._meters, self._sampler, self._timeline = meters, sampler, timeline
        self._subject = subject
        self.limits = list(limits.given(settings))
        given = {(limit.kind, limit.place) for limit in self.limits}
        if settings.baseline_peaks is not None:  # measured alike when recorded and when compared
            given |= {("peak", place) for place in PLACES}
        self.peaks = PeakTracker(meters, ("peak", "host") in given and settings.host_ledger)
        self.needs_ledgers = any(place == "device" for _, place in given)
        self._on_device = ("peak", "device") in given
        self._most_kept = {x.place: x.most for x in self.limits if x.kind == "kept"}
        self._census = None
        if self._most_kept:
            self._census = timeline.census.for_limits(self._most_kept, meters, subject)
        self.imports = Imports(meters)
        self.imports.start()
        self._imported_by_fixtures = 0
        self._fixtures: dict[str, dict[str, int]] = {}
        self._kept: dict[str, int | None] = {}
        self._taken: Counter[Channel] = Counter()  # by wider fixtures
        self._end: Readings = {}
        self._in_fixture = self._started_device = False

    def begin(self) -> None:
        self.peaks.observe(may_poll=False, on_device=self._on_device)

    @contextmanager
    def setting_up(
        self, fixture: str, at_teardown: Callable[[Callable[[], None]], None]
    ) -> Iterator[None]:
        """What a wider fixture takes is its own, and so is its peak."""
        if self._in_fixture:
            yield
            return
        self.peaks.stop()
        self._in_fixture, before, imported = True, fixtures.read(self._meters), self.imports.taken
        try:
            yield
        finally:
            self._in_fixture = False
            with suppress(Exception):  # the fixture may have patched what we rely on
                if (
                    taken := self._note_fixture(fixture, before, self.imports.taken - imported)
                ).matters:
                    self._timeline.fixtures.append(taken)
                    at_teardown(partial(fixtures.note_teardown, taken, self._meters))
                self._meters.each(self._meters.awake(Peaks), lambda meter: meter.begin())
                self.begin()

    def _note_fixture(self, fixture: str, before: Readings, imported: int) -> Taken:
        change = levels.change(before, fixtures.read(self._meters))
        self._imported_by_fixtures += imported
        grown = Counter({place: levels.live(change, place) or 0 for place in PLACES})
        sizes = dict(grown - Counter(host=imported))
        taken = Taken(fixture, self._subject.name, sizes, self._most_kept, before, self._census)
        if self._most_kept and taken.matters:
            self._census = self._timeline.census.renewed(self._meters, self._subject)
            change = levels.change(before, fixtures.read(self._meters))
        self._fixtures[fixture] = sizes
        self._taken.update(change)
        return taken

    @property
    def _start(self) -> Readings:
        """The levels from which the test itself started."""
        first = self._sampler.first_readings()
        return first | {c: first.get(c, 0) + size for c, size in self._taken.items()}

    def levels_before(self) -> dict[str, int | None]:
        return self._timeline.live(self._sampler.first_readings())

    def _measure_kept(self) -> None:
        start, self._end = self._start, self._sampler.readings()
        grown = levels.change(start, self._end)
        devices = [c for c in self._end if c.kind == "device" and c.layer is not Layer.SHARED]
        self._started_device = any(map(self._end.get, devices)) and not any(map(start.get, devices))
        if self._started_device:  # the system's figure is then mostly the context
            for channel in levels.own(grown, "device", Layer.SYSTEM):
                del grown[channel]
        for place in PLACES:
            size = levels.live(grown, place)
            imported = self.imports.taken - self._imported_by_fixtures if place == "host" else 0
            self._kept[place] = size if size is None else max(size - imported, 0)

    def end(self) -> None:
        """Once the sample after the run has been taken."""
        self.imports.stop()
        self._measure_kept()
        least = min([_WORTH_A_FULL_COLLECTION, *self._most_kept.values()])
        may_be_garbage = garbage.may_have_frozen_new_garbage() and not self._subject.is_live
        if (self._most_kept or may_be_garbage) and max(n or 0 for n in self._kept.values()) > least:
            garbage.collect_all()
            self._sampler.retake(garbage.freeze, hide_change=False)
            self._measure_kept()
        self.peaks.note_run(self._start, self._end)

    def begin_first_repeat(self, seconds: float) -> None:
        """`seconds` is how long the first run took."""
        may_poll = seconds > _TOO_QUICK_TO_POLL or bool(self.limits)
        self.peaks.observe(may_poll, on_device=True)

    def end_first_repeat(self) -> None:
        self.peaks.note_run(self._end, self._end, is_repeat=True)

    def _could_hide(self, limit: Limit, size: int) -> bool:
        """Whether the meters might have shown this figure though the limit was exceeded."""
        if limit.kind == "peak":
            return size + self.peaks.unseen[limit.place] > limit.most
        return levels.blind_up_to(self._end, limit.place) > limit.most

    def _why(self, limit: Limit, size: int, run: Run | None) -> Generator[bool, None, str]:
        if limit.kind == "kept":
            return fixtures.holder(self._census, limit.place, size, self._subject)
        if not run:
            return ""
        if limit.place == "host" and self.peaks.was_on_another_thread:
            return (yield from peak_lines.on_any_thread(size, run, self._subject))
        channels = [c for c in self._sampler.columns if c.kind == limit.place]
        return (yield from peak_lines.by_counters(channels, size, run, self._subject, self._meters))

    def report(self, result: Result, run: Run | None) -> Iterator[bool]:
        """Fill in the result. `run` makes one more traced run, if that is possible."""
        result.kept, result.fixtures = self._kept, {n: s for n, s in self._fixtures.items() if s}
        result.peak = peaks.summarise(self.peaks, self._sampler)
        for place, peak in result.peak.items():  # what it keeps was there at its end
            if peak["rise"] is not None:
                peak["rise"] = max(peak["rise"], self._kept.get(place) or 0)
        for limit in self.limits:
            size = limit.figure(result)
            if size is not None and limit.is_passed(result):
                why = yield from self._why(limit, size, run)
                result.findings.append(limit.finding(size, why))
            elif size is None or self._could_hide(limit, size):
                result.findings.append(limit.unmeasured())
        result.before, result.started_device = self.levels_before(), self._started_device
        added = levels.change(self._end, self._sampler.readings())
        result.after = self._timeline.note(result, self._end, added)
