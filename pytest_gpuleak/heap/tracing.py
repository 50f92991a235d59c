"""Traced runs: two rounds with the ledgers on, between three snapshots."""

from __future__ import annotations

import atexit
from collections.abc import Generator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

from pytest_gpuleak import garbage
from pytest_gpuleak.heap import blocks, frames, kinds, lines, sizes, storing
from pytest_gpuleak.heap.context import TraceContext
from pytest_gpuleak.heap.holder import Holder
from pytest_gpuleak.heap.holders import Search
from pytest_gpuleak.heap.ledger_recorder import LedgerRecorder
from pytest_gpuleak.heap.snapshot import Snapshot
from pytest_gpuleak.heap.tracemalloc_recorder import TracemallocRecorder
from pytest_gpuleak.meters.base import HEAP, Block, Channel, Trace, Tracer
from pytest_gpuleak.native import heap

ROUNDS = 2
_WORTH_A_ROUND = 512  # bytes per run, that a container must gain for its lines to be looked for


class Explanation(NamedTuple):
    holders: list[Holder]
    snapshot: Snapshot  # the last one
    containers: dict[Holder, Any]  # for `find_writers`; these are the user's live objects


class _Notes(kinds.Unseen):
    """What tracing gathers between its rounds. It grows, so the snapshots must not see it."""

    def __init__(self) -> None:
        self.snapshots: list[Snapshot] = []
        self.live_blocks: dict[str, list[list[Block]]] = {}  # of each meter, after each round


def open_traces(
    context: TraceContext, channels: Sequence[Channel], undo: ExitStack
) -> dict[str, Trace]:
    """Start recording on the channels whose meters can record each block. Return them by key."""
    meters = ((channel, context.meters.sources[channel.meter]) for channel in channels)
    traces = {c.key: undo.enter_context(m.trace(c)) for c, m in meters if isinstance(m, Tracer)}
    return {key: trace for key, trace in traces.items() if trace}


def _recorder(context: TraceContext) -> blocks.Recorder:
    may_use_the_ledger = context.may_patch and context.may_follow_lines and not heap.why_missing()
    if may_use_the_ledger and (ledger := heap.HostLedger()).open():
        return LedgerRecorder(ledger, context.is_live)
    return TracemallocRecorder()


def find_writers(
    containers: dict[Holder, Any], context: TraceContext
) -> Generator[None, None, None]:
    """Run until each has gained, for a round at most, with their lengths read between lines."""
    counters = [lines.Counter(partial(sizes.length_or_0, item)) for item in containers.values()]
    runs = 0
    while runs < context.runs and not all(counter.changes for counter in counters):
        runs += 1
        with lines.following(
            counters, context.home, context.caller, context.is_live, with_libraries=False
        ):
            yield
    for holder, counter in zip(containers, counters, strict=True):
        holder.stored_at = holder.stored_at or storing.from_changes(counter.changes, context.home)
        if holder.is_buffer:  # no block shows where it was filled
            size = holder.per_run[HEAP] / holder.entries_per_run / runs
            written = [Block(c.stack, (c.after - c.before) * size) for c in counter.changes]
            context.note_lines(holder, {HEAP: [block for block in written if block.amount > 0]})


def _is_worth_a_line(holder: Holder) -> bool:
    """Of the user's own containers even small ones are, since their entries may be handles."""
    if holder.is_tools or (holder.stored_at and not holder.is_buffer):
        return False
    is_large = any(
        size >= (_WORTH_A_ROUND if key == HEAP else 1) for key, size in holder.per_run.items()
    )
    return is_large or (not holder.limit and frames.installed_package(holder.id) is None)


def _two_rounds(
    context: TraceContext, channels: Sequence[Channel], compares_each_round: bool
) -> Generator[None, None, Explanation]:
    notes, exit_handlers = _Notes(), atexit._ncallbacks()
    with ExitStack() as undo:
        traces = open_traces(context, channels, undo)

        def note_live_blocks() -> None:
            for key, one in traces.items():
                notes.live_blocks.setdefault(key, []).append(list(one.survivors()))

        recorder = _recorder(context)  # first, since loading it adds to ctypes' tables
        undo.callback(recorder.close)
        context.settle()
        note_live_blocks()
        notes.snapshots.append(Snapshot(context.roots()))
        for round_ in range(ROUNDS):
            garbage.collect()  # it empties the free lists, whose objects no ledger would see made
            for _ in range(context.runs):
                with recorder.recording():
                    yield
            context.settle()
            note_live_blocks()  # first, since a meter may then free its own records
            recorder.end_round(round_)
            if compares_each_round or round_ == ROUNDS - 1:
                notes.snapshots.append(Snapshot(context.roots()))
        of_meters = [
            block
            for key, lists in notes.live_blocks.items()
            for block in blocks.new_in_meter(key, lists)
        ]
        search = Search(notes.snapshots, recorder, of_meters, context)
        holders = search.holders(atexit._ncallbacks() - exit_handlers >= ROUNDS)
        containers = {h: search.containers[h] for h in holders if h in search.containers}
        return Explanation(holders, notes.snapshots[-1], containers)


def trace(
    context: TraceContext, channels: Sequence[Channel], compares_each_round: bool = True
) -> Generator[None, None, Explanation]:
    """Return the holders of the growth. This yields whenever the code must run once more.

    `channels` are those that grow, beside the host's heap. Without `compares_each_round`, an
    object need only grow over both rounds together.
    """
    explanation = yield from _two_rounds(context, channels, compares_each_round)
    wanted = {h: item for h, item in explanation.containers.items() if _is_worth_a_line(h)}
    return explanation._replace(containers=wanted if context.may_follow_lines else {})
