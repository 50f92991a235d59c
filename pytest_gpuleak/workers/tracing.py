"""Traced runs inside the workers that answer, in step with this process's own."""

from __future__ import annotations

from collections.abc import Generator, Iterable

from pytest_gpuleak.heap import holders
from pytest_gpuleak.heap.context import TraceContext
from pytest_gpuleak.heap.holder import GROUPS, MAPPED, Holder
from pytest_gpuleak.heap.tracing import Explanation
from pytest_gpuleak.meters import children
from pytest_gpuleak.meters.support.workers import Workers

_Trace = Generator[None, None, Explanation]
_KEYS = {MAPPED: children.RESIDENT.key} | {place: c.key for place, c in children.LIVE.items()}


def _joined(found: Iterable[tuple[int, Holder]]) -> list[Holder]:
    """The workers of a pool run the same code, so holders with one id are one."""
    groups: dict[tuple[int, int], int] = {}
    every = []
    for pid, holder in found:
        holder.per_run = {_KEYS[place]: size for place, size in holder.per_run.items()}
        holder.group = groups.setdefault((pid, holder.group), next(GROUPS))
        holder.is_filled_by_a_thread = False  # all of a worker's threads are older than the trace
        every.append(holder)
    return holders.merged(every, are_separate_objects=True)


def beside(own: _Trace, workers: Workers, context: TraceContext, runs_so_far: int) -> _Trace:
    """Return the holders of this process and of its workers."""
    pids = workers.listening()
    theirs: list[tuple[int, Holder]] = []
    try:
        for pid in pids:
            counts = context.runs, runs_so_far // len(pids)
            workers.ask(pid, "trace", context.home, *counts, context.may_patch)
        while True:
            try:
                next(own)
            except StopIteration as end:
                found: Explanation = end.value
                return found._replace(holders=found.holders + _joined(theirs))
            yield
            for pid in pids:
                theirs += (
                    (pid, Holder.from_json(one)) for one in workers.ask(pid, "end_run") or ()
                )
    finally:
        own.close()
        for pid in pids:
            workers.ask(pid, "end_trace")
