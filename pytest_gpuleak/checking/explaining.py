"""Explaining the meters that rise: snapshots for the holders, and traced runs for their lines."""

from __future__ import annotations

from collections.abc import Generator, Iterator, Sequence
from functools import partial
from itertools import chain
from math import ceil
from typing import TypeVar

from pytest_gpuleak import garbage
from pytest_gpuleak.checking.budget import BUDGET_SPENT, Budget, End
from pytest_gpuleak.checking.probe import Probe, Rising
from pytest_gpuleak.checking.runs import Runs
from pytest_gpuleak.checking.session import Session
from pytest_gpuleak.heap import kinds, locating, tracing
from pytest_gpuleak.heap.context import TraceContext
from pytest_gpuleak.heap.growth import LongAgo
from pytest_gpuleak.heap.holder import MAPPED, Holder
from pytest_gpuleak.heap.lines import Suspect
from pytest_gpuleak.heap.roots import Root, Roots
from pytest_gpuleak.heap.snapshot import Snapshot
from pytest_gpuleak.meters.base import CHILDREN, HEAP, Caches, Channel, Layer, NativeCache
from pytest_gpuleak.meters.children import LIVE, Children
from pytest_gpuleak.meters.support import process
from pytest_gpuleak.native import signals
from pytest_gpuleak.sampling import layers, trend
from pytest_gpuleak.settings import Settings
from pytest_gpuleak.subject import Subject
from pytest_gpuleak.workers import tracing as tracing_in_workers

_T = TypeVar("_T")
# A round has one run for so many measured ones, which evens out chance.
_PART_OF_STEADY_RUNS, _PART_OF_UNEVEN_RUNS = 16, 4
_MOST_FOR_EVENNESS, _MOST_IN_A_ROUND = 32, 64
_PART_OF_THE_TIME = 80  # of the runs that fit in max_time: traced runs are several times slower
_RUNS_FOR_EACH_WORKER = 4
_FEWEST_LEFT = 8  # runs to judge, after those in which a cache filled
_MOST_ATTEMPTS = 3  # to trace a leak that comes only in some runs, once the verdict is due
_LEAST_EXPLAINED = 1 / 4  # of such a leak's growth: if tracing found less, it missed the rise


def missed_the_rise(rising: Sequence[Rising], holders: Sequence[Holder]) -> bool:
    """Return whether the most exact meter rises only in some runs, and tracing found little
    of its growth. A round of traced runs may then have fallen between two rises."""
    if not rising:
        return False
    series, growth = rising[0]  # the most exact meter comes first
    longest_gap = trend.runs_per_rise(series.own, max)
    skips_runs = series.role is layers.Role.EXACT and longest_gap > 1
    # A "counter" holder is not from tracing: `locate` found it by reading a meter between lines.
    traced = (holder for holder in holders if holder.evidence != "counter")
    explained = sum(series.amount_in(holder.per_run) for holder in traced)
    return skips_runs and explained < _LEAST_EXPLAINED * growth.per_run


class Explainer(kinds.Unseen):
    """Keeps the latest explanation.

    Attributes:
        holders: of the growth.
        stopped: the containers that an earlier explanation found growing, and the latest did not.
        explained_at: the measured runs that had been made by then; None before the first.
        was_for_a_rise: whether a meter was rising then, by more than its threshold.
        can_trace: whether there can be another explanation.
        notes: why there could not.
    """

    def __init__(
        self,
        runs: Runs,
        probe: Probe,
        budget: Budget,
        session: Session,
        settings: Settings,
        subject: Subject,
    ) -> None:
        self._runs, self._probe, self._budget = runs, probe, budget
        self._session, self._settings, self._subject = session, settings, subject
        self._meters = session.meters
        self.holders: list[Holder] = []
        self.stopped: list[Holder] = []
        self.explained_at: int | None = None
        self.was_for_a_rise = False
        # There is one ledger, and an outer check may need it.
        self.can_trace = settings.may_repeat and not subject.lockstep and not Runs.in_a_repeat
        self.notes: list[str] = []
        # These channels have been read between lines since the latest explanation.
        self._located: set[Channel] = set()
        self._round = 1  # the runs between two snapshots
        self._snapshot: Snapshot | None = None  # the last one of the latest explanation

    @property
    def _traced_runs(self) -> int:
        """The runs that one attempt at an explanation makes."""
        return tracing.ROUNDS * self._round

    def _workers(self, rising: Sequence[Rising]) -> Children | None:
        children = self._meters.sources.get(CHILDREN)
        is_theirs = any(one.series.channel in LIVE.values() for one in rising)
        return children if is_theirs and isinstance(children, Children) else None

    def _runs_in_a_round(self, rising: Sequence[Rising], evens_out: bool) -> int:
        """Return enough to take in a rise of the most exact meter.

        A round that `evens_out` chance is longer, if runs are cheap.
        """
        period = trend.runs_per_rise(rising[0].series.own, max) if rising else 1
        needed = max(period, self._subject.steps_to_drain // self._subject.steps_per_run)
        if self._subject.is_live:  # a loop's variables still have what its latest step made
            needed = max(needed, 2)
        if children := self._workers(rising):
            needed = max(needed, _RUNS_FOR_EACH_WORKER * (len(children.workers.listening()) - 1))
        cheap = self._budget.runs_in_max_time() / _PART_OF_THE_TIME
        is_steady = not rising or rising[0].trend.shape is trend.Shape.STEADY
        part = _PART_OF_STEADY_RUNS if is_steady else _PART_OF_UNEVEN_RUNS
        for_evenness = min(self._probe.measured / part, cheap, _MOST_FOR_EVENNESS)
        periods = int(max(needed, for_evenness if evens_out else 0) / period) or 1
        return max(1, min(periods * period, _MOST_IN_A_ROUND, int(8 * cheap)))

    def _fits(self, rising: Sequence[Rising], runs: int) -> bool:
        resource_of = self._session.allowance.resource_of
        rates = {resource_of(one.series.channel) or "host": one.trend.per_run for one in rising}
        return self._session.allowance.fits(rates, runs)

    def _may_run(self, rising: Sequence[Rising], runs: int) -> bool:
        budget = self._budget
        if not self.can_trace or (budget.end and not budget.end.allows_traced_runs):
            return False
        if not self._fits(rising, runs):
            self.can_trace = False
            self.notes.append("Too little is free to run it again and find the origin")
        elif budget.session_seconds_left() < runs * budget.seconds_per_run:
            self.can_trace = False
            budget.stop(End.BUDGET, BUDGET_SPENT)
        return self.can_trace

    def _context(self, caches: Sequence[NativeCache] = ()) -> TraceContext:
        meters, subject = self._meters, self._subject

        def roots() -> Roots:
            with_objects = (cache for cache in caches if cache.holder is not None)
            of_caches = (Root(c.id, c.id, c.holder, claims_first=True) for c in with_objects)
            return Roots([*subject.roots(), *of_caches], subject.tools())

        def settle() -> None:
            meters.settle()
            garbage.collect()
            garbage.clear_caches()
            meters.settle()

        channels: dict[str, Channel] = {c.key: c for c in self._probe.sampler.columns}
        for channel in self._probe.sampler.columns:
            if channel.api == HEAP:
                channels = {HEAP: channel, MAPPED: channel} | channels
        long_ago = LongAgo(self._probe.measured)
        if self.explained_at is not None:
            long_ago = LongAgo(self._probe.measured - self.explained_at, self._snapshot)
        may_patch, home = self._settings.host_ledger, subject.file
        context = TraceContext(
            meters, channels, home, roots, settle, self._round, long_ago, may_patch
        )
        return context._replace(caller=subject.caller, is_live=subject.is_live)

    def _entries(self, meter: Caches, cache: NativeCache) -> int:
        return sum(self._meters.each([meter], lambda _: cache.entries()))

    def _holder_of(self, cache: NativeCache, holders: list[Holder]) -> Holder:
        """Return a native cache's holder, and move any of its parts out of `holders` into it."""
        holder = Holder(cache.id, "cache", noun="native cache", path=cache.id)
        holder.limit, holder.setting = cache.limit or 0, cache.setting
        holder.largest_entry = cache.largest_entry
        holder.fills = sorted({c.key for c in filter(cache.fills, self._probe.sampler.columns)})
        for part in [part for part in holders if part.id.startswith(holder.id)]:
            holders.remove(part)
            holder.origins += part.origins
            holder.take_in(part.per_run)
        return holder

    def _trace(self, rising: Sequence[Rising]) -> Generator[None, None, tracing.Explanation]:
        meters = self._meters
        lists = meters.each(meters.awake(Caches), lambda m: [(m, c) for c in m.caches()])
        caches = [(cache, partial(self._entries, meter, cache)) for meter, cache in chain(*lists)]
        before = [entries() for _, entries in caches]
        context = self._context([cache for cache, _ in caches])
        channels = [one.series.channel for one in rising]
        trace = tracing.trace(context, [c for c in channels if c.layer is not Layer.RESERVED])
        if children := self._workers(rising):
            trace = tracing_in_workers.beside(
                trace, children.workers, context, self._probe.measured
            )
        explanation = yield from trace
        holders = explanation.holders
        for (cache, entries), earlier in zip(caches, before, strict=True):
            holder = self._holder_of(cache, holders)
            holder.length = entries()
            holder.entries_per_run = (holder.length - earlier) / self._traced_runs
            if holder.entries_per_run > 0 or holder.per_run:
                holders.append(holder)
        return explanation

    def _ignoring_errors(
        self, steps: Generator[None, None, _T]
    ) -> Generator[bool, None, _T | None]:
        """Make the runs that `steps` asks for. If they fail, the meters have to judge alone."""
        runs, problem = self._runs, None
        try:
            while not runs.failure and self._budget.end is not End.PROGRAM:
                self._budget.search(steps)
                yield from runs.traced()
            problem = runs.failure
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]
        except Exception as error:
            if self._subject.is_live:
                signals.raise_if_from_a_handler(error)
            problem = f"{type(error).__name__}: {error}"
        finally:
            steps.close()
        if runs.failure and runs.was_blocked:
            self._budget.stop(End.FAILURE, runs.failure)
        else:
            runs.failure = None  # a run that is not traced may still pass
        self.can_trace = False
        if problem:
            self.notes.append(f"Tracing failed, so the origin may be missing: {problem}")
        return None

    def _skip_runs_of_filling(self, holders: Sequence[Holder]) -> None:
        """A cache that has filled is not among the new holders, so its growth is not judged."""
        if self.explained_at is None:
            return
        probe = self._probe
        still_growing = {holder.id for holder in holders if holder.entries_per_run > 0}
        for cache in self.holders:
            if cache.limit and cache.entries_per_run > 0 and cache.id not in still_growing:
                to_go = (cache.limit - cache.length) / cache.entries_per_run
                full_at = min(ceil(self.explained_at + to_go), probe.measured - _FEWEST_LEFT)
                probe.runs_of_filling = max(probe.runs_of_filling, full_at)

    def _trace_a_rise(
        self, rising: Sequence[Rising], attempts: int
    ) -> Generator[bool, None, tracing.Explanation | None]:
        """Trace until the traced runs take in a rise, or the attempts are used up.

        Return None if the last attempt failed. The earlier ones missed the rise, so they say
        nothing about its holder.
        """
        found = yield from self._ignoring_errors(self._trace(rising))
        for _ in range(attempts - 1):
            has_missed = found is not None and missed_the_rise(rising, found.holders)
            if not (has_missed and self._may_run(rising, self._traced_runs)):
                break
            del found  # its snapshot is large
            found = yield from self._ignoring_errors(self._trace(rising))
        return found

    def explain(self, rising: Sequence[Rising], is_last: bool = False) -> Iterator[bool]:
        """Find the holders anew, if there can be traced runs. `is_last`: the verdict follows."""
        self._round = self._runs_in_a_round(rising, evens_out=True)
        if not self._fits(rising, self._traced_runs):
            self._round = 1
        if not self._may_run(rising, self._traced_runs):
            return
        self._budget.begin_run()
        holders = None
        if found := (yield from self._trace_a_rise(rising, _MOST_ATTEMPTS if is_last else 1)):
            holders, self._snapshot = found.holders, found.snapshot
            if found.containers:  # the holders stand even if this run cannot be made
                writers = tracing.find_writers(found.containers, self._context())
                yield from self._ignoring_errors(writers)
        del found
        garbage.collect_what_the_program_froze()
        process.return_free_memory()  # what the snapshots left resident could hide a leak
        self._budget.reserve_the_last_run()
        if holders is not None:
            self._skip_runs_of_filling(holders)
            self.was_for_a_rise = bool(rising)
            ids = {holder.id for holder in holders}
            self.stopped += (h for h in self.holders if h.is_container and h.id not in ids)
            self.holders = holders
            self.explained_at = self._probe.measured
            self._located.clear()
            self._probe.traced_bytes = sum(holder.per_run.get(HEAP, 0) for holder in holders)

    def forget(self) -> bool:
        """Free the latest snapshot. Return whether there was one."""
        snapshot, self._snapshot = self._snapshot, None
        return snapshot is not None

    def _suspect(self, channel: Channel, per_run: float) -> Suspect:
        columns = self._probe.sampler.columns
        if channel.meter == "pymalloc" and channel.is_live_heap:  # too slow to read at each line
            channel = next((c for c in columns if c.native_heap and c.is_live_heap), channel)
        parts = [] if channel.layer is Layer.RESERVED else layers.accounted_for(channel, columns)
        return Suspect(channel, per_run, parts)

    def next_to_locate(
        self, unexplained: Sequence[tuple[Rising, float]]
    ) -> list[tuple[Rising, float]]:
        """Return the meters to read between lines next, each with its unexplained growth per run.

        The host's meters come last. They are slow to read, and would use up the time in which a run
        is followed. Their growth is often a side effect of a leak of device memory or of handles,
        and then needs no line of its own.
        """
        on_host, elsewhere = [], []
        for rising, per_run in unexplained:
            channel = rising.series.channel
            if channel in self._located:
                continue
            if channel.kind == "host":
                on_host.append((rising, per_run))
            else:
                elsewhere.append((rising, per_run))
        return elsewhere or on_host

    def locate(self, unexplained: Sequence[tuple[Rising, float]]) -> Iterator[bool]:
        """Add the functions in which these meters rise by what no holder explains."""
        rising = [one for one, _ in unexplained]
        self._located.update(one.series.channel for one in rising)
        self._round = self._runs_in_a_round(rising, evens_out=False)
        if not self._may_run(rising, self._round):
            return
        suspects = {
            one.series.keys[0]: self._suspect(one.series.channel, per_run)
            for one, per_run in unexplained
        }
        steps = locating.locate(self._context(), suspects, self.holders)
        self.holders += (yield from self._ignoring_errors(steps)) or ()
