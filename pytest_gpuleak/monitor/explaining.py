"""When to look at a program whose memory rises, and when to record its allocations."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from time import monotonic

from pytest_gpuleak import garbage
from pytest_gpuleak.heap import kinds
from pytest_gpuleak.heap.holder import Holder
from pytest_gpuleak.meters.base import Caches, Channel, Layer, Tracer
from pytest_gpuleak.meters.meter_set import MeterSet
from pytest_gpuleak.meters.support import captures, process
from pytest_gpuleak.monitor import climbs, numbers, origins, rule
from pytest_gpuleak.monitor.looks import LOOKS_COMPARED, REST, Looks
from pytest_gpuleak.monitor.pausing import MainThread
from pytest_gpuleak.monitor.rule import Judgement, Standing
from pytest_gpuleak.monitor.sampling import Sampling
from pytest_gpuleak.monitor.tracking import Tracker
from pytest_gpuleak.settings import Settings

# These only say when things are done; they decide no verdict.
_SHORTEST_GAP = 0.6  # seconds between two looks, and twice what the last one took
_EARLY_GAP, _LATER_GAP = 0.2, 0.6  # of a climb's length, until its holders are known, and then
_SPARE_TIME = 1 / 200  # of the run, for looks at memory that has risen and does not yet climb
_SHORTEST_ROUND, _ROUNDS_IN_MAX_TIME = 0.25, 4
_LONGEST_UNHELD_REST = 1.0  # seconds: growth with no holder is often no leak, so it gets less
_MOST_RECORDINGS = 3  # for one cause


class Explainer(kinds.Unseen):
    """A program whose memory is level is never looked at.

    Attributes:
        looks: which have the objects that grew.
        functions: those that allocated what no object retains, at the latest recording.
        was_garbage: the bytes of a climb that a full collection freed.
        notes: why something could not be found.
    """

    def __init__(
        self,
        meters: MeterSet,
        sampling: Sampling,
        tracker: Tracker,
        settings: Settings,
        home: str | None,
    ) -> None:
        self._meters, self._sampling, self._tracker = meters, sampling, tracker
        self._gauges, self._history = sampling.gauges, sampling.history
        self._settings, self._home = settings, home
        self.main = MainThread()
        self.looks = Looks(self.main, sampling, home)
        self.functions: list[Holder] = []
        self.was_garbage = 0
        self.notes: dict[str, None] = {}
        self.recording: origins.Recording | None = None
        self._looked_at = self._look_seconds = self._all_seconds = 0.0
        self._levels: dict[Channel, int] = {}  # at the last look
        self._recordings: dict[object, int] = {}  # how many there have been, for each cause
        self._collected_for: set[tuple[Channel, float]] = set()  # climbs, by their starts

    def judgement(self) -> Judgement:
        suspects = list(self.looks.suspects.values())
        return Judgement(
            self._tracker.climbs, self._history, suspects, self.functions, self._settings
        )

    def _has_compared(self, climb: climbs.Climb) -> bool:
        """Return whether a climb has had enough looks to say that no object has its growth."""
        moments = self.looks.moments
        return len(moments) == LOOKS_COMPARED and moments[0].seconds >= climb.start.seconds

    def _held_levels(self) -> dict[Channel, int]:
        history = self._history
        since = history.index_at(history.seconds[-1] - numbers.HELD_FOR)
        return {gauge: min(history.columns[gauge][since:]) for gauge in self._tracker.gauges()}

    def _is_a_look_due(self) -> bool:
        tracker, now, levels = self._tracker, self._sampling.now().seconds, self._held_levels()
        waited = now - self._looked_at
        if waited < max(_SHORTEST_GAP, 2 * self._look_seconds):
            return False
        for gauge in (gauge for gauge in tracker.rising if gauge.layer is not Layer.RESERVED):
            climb = tracker.climbs[gauge]
            gap = (_LATER_GAP if self._has_compared(climb) else _EARLY_GAP) * climb.seconds
            rise = levels[gauge] - self._levels.get(gauge, climb.start.level)
            if waited >= gap and rise > climb.per_second * min(gap, waited) / 4:
                return True
        # A leak that comes once in an epoch is seen in time only if each of its rises has a look.
        first = tracker.after_start_up()
        for gauge, level in levels.items():
            before = self._levels.get(gauge, self._history.columns[gauge][first])
            if (
                gauge.layer is Layer.LIVE
                and level - before > rule.limit_of(gauge, self._settings) / 2
            ):
                length = now - self._history.seconds[0]
                return self._all_seconds + _SHORTEST_GAP < _SPARE_TIME * length
        return False

    def _note_caches(self) -> None:
        meters, gauges = self._meters, list(self._tracker.gauges())

        def note(meter: Caches) -> None:
            for cache in meter.caches():
                fills = [gauge.key for gauge in gauges if cache.fills(gauge)]
                self.looks.note_cache(cache, cache.entries(), fills)

        readable = (s for s in self._gauges.sources() if not s.is_per_thread)
        meters.each([source for source in readable if isinstance(source, Caches)], note)

    @contextmanager
    def _looking(self) -> Iterator[None]:
        began = monotonic()
        self._levels = self._held_levels()
        try:
            yield
            self._note_caches()
        finally:
            self._looked_at = self._sampling.now().seconds
            self._look_seconds = min(monotonic() - began, _SHORTEST_GAP)
            self._all_seconds += self._look_seconds
            self._gauges.ours = self.looks.own_bytes
            process.return_free_memory()

    def look(self) -> None:
        with self._looking():
            self.looks.take()

    def _ledgers(self, undo: ExitStack) -> list[Channel]:
        """Start the ledgers of a driver's calls, if its figure climbs. Return their channels."""
        if not any((g.kind, g.layer) == ("device", Layer.SYSTEM) for g in self._tracker.rising):
            return []
        meters = self._meters
        ledgers = [s for s in self._gauges.sources() if s.is_intrusive and not s.module]
        undo.callback(meters.each, ledgers, lambda source: source.stop())
        meters.each(ledgers, lambda source: source.start())
        readings = meters.read(source for source in ledgers if isinstance(source, Tracer))
        return [channel for channel in readings if channel.kind == "device"]

    def _record(self, round_seconds: float) -> None:
        """Record two rounds, and end them with a look."""
        with ExitStack() as undo:
            channels = self._ledgers(undo)
            with self.main.paused():
                recording = origins.Recording(self._meters, self._home, channels)
            self.recording = undo.enter_context(closing(recording))
            undo.callback(setattr, self, "recording", None)
            times = [monotonic()]
            self._sampling.read_for(round_seconds)
            with self.main.paused():
                recording.end_first_round()
                times.append(monotonic())
            self._sampling.read_for(round_seconds)
            with self._looking():
                times.append(monotonic())
                snapshot, suspects = self.looks.take(
                    recording.end_second_round, recording.find_owners
                )
                self._sampling.sleep(REST)
                rounds = [times[1] - times[0], times[2] - times[1]]
                with self.main.paused():
                    self.functions = list(recording.explain(snapshot, suspects, rounds))
                del snapshot

    def _was_only_garbage(self, share: rule.Share) -> bool:
        """Make one full collection for a climb that no object has. Return whether that freed it."""
        name = share.gauge, share.climb.start.seconds
        if name in self._collected_for or not (gc.isenabled() and garbage.may_collect_all()):
            return False
        self._collected_for.add(name)
        self.main.collect_garbage()
        self._sampling.read_for(numbers.HELD_FOR)
        column = self._history.columns[share.gauge]
        freed = share.climb.top.level - min(
            column[self._history.index_at(share.climb.top.seconds) :]
        )
        if 2 * freed < share.climb.gain:
            return False
        self.was_garbage = max(self.was_garbage, freed)
        self._tracker.give_up(share.gauge)
        return True

    def _lacks_lines(self, share: rule.Share) -> bool:
        if share.gauge.layer is Layer.RESERVED or share.gauge not in self._tracker.rising:
            return False
        is_known = share.holder is not None and bool(share.holder.origins)
        return not is_known and self._recordings.get(self._name_of(share), 0) < _MOST_RECORDINGS

    @staticmethod
    def _name_of(share: rule.Share) -> object:
        return share.holder.id if share.holder else share.gauge

    def _next_to_explain(self) -> rule.Share | None:
        """Return a share that is a leak or is heading for one, and has no lines yet."""
        judgement = self.judgement()
        for share in filter(self._lacks_lines, judgement.shares):
            standing, limit = judgement.standing(share), rule.limit_of(share.gauge, self._settings)
            is_large = standing in (Standing.LEAK, Standing.TOO_SHORT)
            if share.is_held:
                is_heading_there = share.per_second * numbers.TIME_TO_JUDGE > limit
                if is_large or (
                    standing is Standing.SMALL
                    and is_heading_there
                    and share.when_full > self._settings.max_cache
                ):
                    return share
            elif is_large and self._has_compared(share.climb) and judgement.is_steady(share):
                return share
        return None

    def _explain(self, share: rule.Share) -> None:
        if not share.is_held and self._was_only_garbage(share):
            return
        name = self._name_of(share)
        self._recordings[name] = self._recordings.get(name, 0) + 1
        problem = origins.why_impossible(self.main.is_traced)
        if problem or not self._settings.host_ledger:
            self._recordings[name] = _MOST_RECORDINGS
            self.notes[f"Lines were not looked for: {problem or 'the host ledger is off'}"] = None
            return
        rest = climbs.longest_rest(self._history, self._history.floor(share.gauge), share.climb)
        longest = self._settings.max_time / _ROUNDS_IN_MAX_TIME
        rest = rest if share.is_held else min(rest, _LONGEST_UNHELD_REST)
        self._record(min(max(1.2 * rest, _SHORTEST_ROUND) * self._recordings[name], longest))

    def has_explained(self, share: rule.Share) -> bool:
        """Return whether the search for its holder and its lines has had its chance."""
        was_tried = self._name_of(share) in self._recordings
        if share.gauge.layer is Layer.RESERVED or (share.holder and share.holder.origins):
            return True
        return was_tried or (share.is_held and share.gauge not in self._tracker.rising)

    def take_a_last_look(self) -> None:
        """At the end of a run, for growth that is large and has had too few looks."""
        large = self.judgement().having(Standing.LEAK, Standing.TOO_SHORT)
        if self.looks.moments and any(
            not s.holder and s.gauge in self._tracker.rising and s.gauge.layer is Layer.LIVE
            for s in large
        ):
            self.look()

    def act(self) -> None:
        """Do the one thing that is due, if any is."""
        if captures.is_under_way() or self._sampling.gauges.imports.is_under_way():
            return
        is_rested = self._sampling.now().seconds - self._looked_at >= _SHORTEST_GAP
        share = self._next_to_explain() if is_rested else None
        if share and (self._name_of(share) not in self._recordings or self._is_a_look_due()):
            self._explain(share)
        elif self._is_a_look_due():
            self.look()
