"""The test's own run: what it and its wider fixtures keep, its peak, and the limits on both."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from pytest_gpuleak import garbage
from pytest_gpuleak.engine import footprint, limits, peaks
from pytest_gpuleak.engine.footprint import PLACES, Readings
from pytest_gpuleak.engine.recorder import Recorder
from pytest_gpuleak.engine.session import Session
from pytest_gpuleak.engine.subject import Subject
from pytest_gpuleak.explain import kept, lines, tally
from pytest_gpuleak.explain.scene import Suspect
from pytest_gpuleak.meters.base import Channel, Layer, Peaks, Source
from pytest_gpuleak.model import Origin, Result
from pytest_gpuleak.settings import Settings
from pytest_gpuleak.units import MIB

_WORTH_A_FULL_COLLECTION = 8 * MIB  # kept by a run: it may be only garbage
_LINES_NAMED = 3
_TOO_QUICK_TO_POLL = 0.001  # seconds: the first look would come after the run


class OwnRun:
    """Measures around the first run. Nothing here needs a repeat, except to name a peak's lines.

    Attributes:
        limits: those that the settings give.
        rises: of the first run and the first repeat.
    """

    def __init__(
        self, session: Session, settings: Settings, subject: Subject, recorder: Recorder, fast: bool
    ) -> None:
        self._session, self._subject, self._recorder = session, subject, recorder
        self._meters = session.meters
        self.limits = list(limits.given(settings))
        self.rises = footprint.Rises(session.meters)
        given = {(limit.kind, limit.place) for limit in self.limits}
        if settings.baseline_peaks is not None:  # measured alike when recorded and when compared
            given |= {("peak", place) for place in PLACES}
        self.needs_ledgers = any(place == "device" for _, place in given)
        self._observed = fast or any(kind == "peak" for kind, _ in given)
        self._on_device = ("peak", "device") in given
        self._finder = kept.Finder() if any(kind == "kept" for kind, _ in given) else None
        self._fixtures: dict[str, dict[str, int]] = {}
        self._kept: dict[str, int | None] = {}
        self._taken: Counter[Channel] = Counter()  # by wider fixtures
        self._end: Readings = {}
        self._in_fixture = False
        self._lines: list[Origin] = []

    def begin(self) -> None:
        if self._observed:
            self.rises.observe(on_host=True, on_device=self._on_device)

    def _read(self) -> Readings:
        self._meters.settle()
        garbage.collect(1)
        return self._meters.read(self._meters.awake(Source))

    @contextmanager
    def setting_up(self, fixture: str) -> Iterator[None]:
        """What a wider fixture takes is its own, and so is its peak."""
        if self._in_fixture:
            yield
            return
        self.rises.stop()
        self._in_fixture, before = True, self._read()
        try:
            yield
        finally:
            self._in_fixture = False
            with suppress(Exception):  # the fixture may have patched what we rely on
                self._note_fixture(fixture, footprint.change(before, self._read()))

    def _note_fixture(self, fixture: str, taken: Readings) -> None:
        sizes = {place: footprint.live(taken, place) or 0 for place in PLACES}
        self._fixtures[fixture] = {place: size for place, size in sizes.items() if size > 0}
        self._taken.update(taken)
        self._meters.each(self._meters.awake(Peaks), lambda meter: meter.begin())
        if self._observed:
            self.rises.observe(on_host=True, on_device=self._on_device)

    @property
    def _start(self) -> Readings:
        """The levels from which the test itself started."""
        columns = self._recorder.sampler.columns
        first = {c: column.values[0] for c, column in columns.items() if not column.since}
        return {c: first.get(c, 0) + self._taken[c] for c in first.keys() | self._taken.keys()}

    def _measure_kept(self) -> None:
        self._end = self._recorder.sampler.readings()
        grown = footprint.change(self._start, self._end)
        for place in PLACES:
            size = footprint.live(grown, place)
            self._kept[place] = size if size is None else max(size, 0)

    def end(self) -> None:
        """Once the sample after the run has been taken."""
        self._measure_kept()
        least = min([_WORTH_A_FULL_COLLECTION, *(x.most for x in self.limits if x.kind == "kept")])
        if any((size or 0) > least for size in self._kept.values()):
            garbage.collect_all()
            self._recorder.sampler.retake(garbage.freeze, hide_change=False)
            self._measure_kept()
        self.rises.note_run(self._start, self._end, self._observed)

    def begin_first_repeat(self, seconds: float) -> None:
        """`seconds` is how long the first run took."""
        self.rises.observe(on_host=seconds > _TOO_QUICK_TO_POLL, on_device=True)

    def end_first_repeat(self) -> None:
        self.rises.note_run(self._end, self._end, observed=True)

    def _peak_lines(
        self, place: str, rise: int, run: Callable[[], Iterator[bool]]
    ) -> Iterator[bool]:
        """Follow the place's channels through one more run, into `self._lines`."""
        columns, home = self._recorder.sampler.columns, self._subject.file
        exact = (Layer.LIVE,) if place == "host" else (Layer.LIVE, Layer.ALLOCATOR)
        channels = [c for c in columns if c.kind == place and c.layer in exact]
        channels = [c for c in channels if c.native_heap or not c.is_live_heap]
        counters = {c: Suspect(c, rise, ()).counter(self._meters) for c in channels}
        with lines.following(list(counters.values()), home, self._subject.caller, opcodes=True):
            yield from run()
        tops: list[tuple[int, bool, Channel, list[lines.Change]]] = []
        for channel, counter in counters.items():
            if changes := counter.changes:
                top = max(range(len(changes)), key=lambda index: changes[index].after)
                height = changes[top].after - changes[0].before
                tops.append((height, channel.layer is Layer.LIVE, channel, changes[: top + 1]))
        # A pool's own figure is better than the ledger's, which also sees its reserve grow.
        for height, _, channel, changes in sorted(tops, key=lambda top: top[1::-1], reverse=True):
            if height > rise / 4:
                blocks = tally.from_changes(changes, height, (), home)
                self._lines = tally.origins(blocks, channel, home)[:_LINES_NAMED]
                return

    def report(self, result: Result, run: Callable[[], Iterator[bool]] | None) -> Iterator[bool]:
        """Fill in the result. `run` makes one more traced run, if that is possible."""
        result.kept, result.fixtures = self._kept, {n: s for n, s in self._fixtures.items() if s}
        result.peak = peaks.summarise(self.rises.highs.marks(), self._recorder.sampler)
        for place in PLACES:
            result.peak[place]["rise"] = self.rises.by_place[place]
        for limit in self.limits:
            self._lines = []
            if (size := limit.figure(result)) is None:
                result.findings.append(limit.unmeasured())
            elif limit.is_passed(result):
                holder = None
                if limit.kind == "peak" and run:
                    yield from self._peak_lines(limit.place, size, run)
                elif limit.kind == "kept" and self._finder:
                    with garbage.lent():
                        subject = self._subject
                        holder = self._finder.holder(
                            size, limit.place, subject.roots(), subject.tools()
                        )
                result.findings.append(limit.finding(result, holder, self._lines))
        added = footprint.change(self._end, self._recorder.sampler.readings())
        result.after = self._session.timeline.note(result, self._end, added)
