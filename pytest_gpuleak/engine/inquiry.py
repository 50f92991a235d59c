"""Traced runs for one step of the plan: what to follow, and where their findings go."""

from __future__ import annotations

import threading
from collections.abc import Generator, Iterator
from functools import partial
from itertools import chain
from time import sleep

from pytest_gpuleak import garbage
from pytest_gpuleak.engine import layers, remote
from pytest_gpuleak.engine.accounts import Account
from pytest_gpuleak.engine.allowance import resource_of
from pytest_gpuleak.engine.case import MOST_RUNS_IN_A_ROUND, Case
from pytest_gpuleak.engine.plan import Step
from pytest_gpuleak.engine.recorder import Recorder
from pytest_gpuleak.engine.session import Session
from pytest_gpuleak.engine.subject import Subject
from pytest_gpuleak.explain import locating, tracing
from pytest_gpuleak.explain.holder import MAPPED, Holder
from pytest_gpuleak.explain.roots import Root
from pytest_gpuleak.explain.scene import Found, Scene, Suspect
from pytest_gpuleak.meters.base import CHILDREN, HEAP, Caches, Channel, Layer, NativeCache
from pytest_gpuleak.meters.children import LIVE, Children

_RUNS_FOR_BLOCKS = 3  # in a round: a count of blocks wavers too much to show which calls leak
_PAUSES, _PAUSE = 4, 0.02  # seconds
_TOKEN_BYTES = 256  # per run: entries this small may be mere numbers that stand for handles


def _may_own(holder: Holder, unseen: Holder) -> bool:
    """Going by their lines, or for mere tokens by their functions."""
    functions = [{(o.file, o.function) for o in one.origins} for one in (holder, unseen)]
    has_tokens = bool(holder.lengths) and holder.per_run.get(HEAP, 0) < _TOKEN_BYTES
    shares_a_line = not set(holder.lines).isdisjoint(unseen.lines)
    return shares_a_line or (has_tokens and not functions[0].isdisjoint(functions[1]))


def _excuse_bystanders(found: list[Found], earlier: list[Holder]) -> None:
    """A container that keeps changing while no test runs is filled by some other thread.

    If that thread empties it during the survey, its stack still tells whose the blocks were.
    """
    changing = {id(holder): (holder, length) for holder, length in found if length}
    for _ in range(_PAUSES):
        before = {key: length() for key, (_, length) in changing.items()}
        sleep(_PAUSE * bool(changing))
        changing = {key: pair for key, pair in changing.items() if pair[1]() != before[key]}
    for holder, _ in changing.values():
        holder.by_clock = True
    holders = [holder for holder, _ in found]
    theirs = [o.stack for holder in holders + earlier if holder.by_clock for o in holder.origins]
    for holder in holders:
        if holder.by_clock or (holder.origins and all(o.stack in theirs for o in holder.origins)):
            holder.excuse()


class Inquiry:
    """Made from the case, which it does not keep. It will ask for so many `runs`, each of which
    is expected to use up `rates`, by resource."""

    def __init__(
        self, case: Case, step: Step, recorder: Recorder, session: Session, subject: Subject
    ) -> None:
        self._recorder, self._session, self._subject = recorder, session, subject
        self._step, self._may_patch = step, case.settings.host_ledger
        self._holders, accounts = case.recording.holders, case.accounts
        self._stopped = frozenset(h.id for h in self._holders if case.course(h).stopped_since)
        recording = case.recording
        self._period = max(case.runs_per_rise, recording.runs_per_round, recording.runs_to_drain)
        if any(account.series.from_blocks and not account.leaks for account in accounts):
            self._period = max(self._period, _RUNS_FOR_BLOCKS)
        children = session.meters.sources.get(CHILDREN)
        is_theirs = any(series.channel in LIVE.values() for series in case.moving)
        self._workers = children.workers if is_theirs and isinstance(children, Children) else None
        if self._workers and (count := len(self._workers.listening())) > 1:  # they take turns
            self._period = max(self._period, min(2 * count, MOST_RUNS_IN_A_ROUND))
        self.runs = self._period * (tracing.ROUNDS + subject.is_live if step is Step.TRACE else 1)
        self.rates = {resource_of(a.series.channel) or "host": a.trend.per_run for a in accounts}
        self._moving = [s.channel for s in case.moving if s.channel.layer is not Layer.RESERVED]
        unseen = (account for account in accounts if account.unseen > account.series.allowed)
        self._suspects = {account.series.keys[0]: self._suspect(account) for account in unseen}

    def _suspect(self, account: Account) -> Suspect:
        channel, columns = account.series.channel, self._recorder.sampler.columns
        if channel.meter == "pymalloc" and channel.is_live_heap:  # too slow to read at each line
            channel = next((c for c in columns if c.native_heap and c.is_live_heap), channel)
        parts = [] if channel.layer is Layer.RESERVED else layers.accounted_for(channel, columns)
        return Suspect(channel, account.unseen, parts)

    def _scene(self, caches: list[NativeCache]) -> Scene:
        meters, subject = self._session.meters, self._subject
        held = [Root(c.id, c.id, c.holder) for c in caches if c.holder is not None]

        def settle() -> None:
            meters.settle()
            garbage.collect()
            garbage.clear_caches()
            meters.settle()

        channels: dict[str, Channel] = {c.key: c for c in self._recorder.sampler.columns}
        for channel in self._recorder.sampler.columns:
            if channel.api == HEAP:
                channels = {HEAP: channel, MAPPED: channel} | channels
        return Scene(
            meters,
            subject.file,
            lambda: [*subject.roots(), *held],
            subject.tools,
            subject.caller,
            settle,
            self._period,
            channels,
            self._session.namings,
            self._stopped,
            frozenset(name for name, state in self._session.known.items() if state == "leak"),
            subject.is_live,
        )

    def _entries(self, meter: Caches, cache: NativeCache) -> int:
        return sum(self._session.meters.each([meter], lambda _: cache.entries()))

    def _holder_of(self, cache: NativeCache, intake: float, found: list[Found]) -> Holder:
        """It takes the place of any parts of it that were found, as its meter knows more."""
        holder = Holder(cache.id, "cache", noun="native cache", path=cache.id, bound="enforced")
        holder.limit, holder.setting, holder.intake = cache.limit or 0, cache.setting, intake
        holder.largest_entry = cache.largest_entry
        holder.fills = sorted({c.key for c in filter(cache.fills, self._recorder.sampler.columns)})
        for part in [part for part in found if part.holder.id.startswith(holder.id)]:
            found.remove(part)
            holder.origins += part.holder.origins
            holder.intake = holder.intake or part.holder.intake
            holder.take_in(part.holder.per_run)
        return holder

    def _trace(self) -> Generator[None, None, list[Found]]:
        meters = self._session.meters
        lists = meters.each(meters.awake(Caches), lambda m: [(m, c) for c in m.caches()])
        caches = [(cache, partial(self._entries, meter, cache)) for meter, cache in chain(*lists)]
        before = [length() for _, length in caches]
        scene = self._scene([cache for cache, _ in caches])
        trace = tracing.trace(scene, self._moving, self._may_patch)
        if self._workers:
            trace = remote.beside(trace, self._workers, scene, self._may_patch)
        found = yield from trace
        for (cache, length), earlier in zip(caches, before, strict=True):
            holder = self._holder_of(cache, (length() - earlier) / self.runs, found)
            if holder.intake > 0:
                found.append(Found(holder, length))
        self._recorder.unwatched.clear()
        recording = self._recorder.recording
        recording.located, recording.runs_per_round = False, self._period
        recording.surveyed_at = self._recorder.measured
        return found

    def _locate(self) -> Generator[None, None, list[Found]]:
        """What a line adds beside a holder's objects is taken to be theirs."""
        self._recorder.recording.located = True
        holders = [holder for holder in self._holders if holder.bound != "tool"]
        known = {holder.id for holder in self._holders if holder.lengths or holder.bound != "tool"}
        lines = {line for holder in holders for line in holder.lines}
        found = yield from locating.locate(self._scene([]), self._suspects, known, lines)
        for holder, _ in found:
            beside = (other.group for other in holders if _may_own(other, holder))
            holder.group = next(beside, holder.group)
        return found

    def steps(self) -> Iterator[None]:
        """Yields whenever the subject must run once more."""
        recorder, recording = self._recorder, self._recorder.recording
        if not recording.traced_runs:
            recording.traced_at = recorder.measured
        with garbage.lent():
            found = yield from (self._trace() if self._step is Step.TRACE else self._locate())
        if not self._subject.is_live and threading.active_count() > 1:
            _excuse_bystanders(found, self._holders)
        recorder.take_in(found)
