"""Traced runs inside the children that answer, in step with this process's own."""

from __future__ import annotations

from collections.abc import Generator
from functools import partial

from pytest_gpuleak.explain.holder import GROUPS, MAPPED, Holder
from pytest_gpuleak.explain.scene import Found, Scene
from pytest_gpuleak.meters import children
from pytest_gpuleak.meters.support.workers import Workers

_Trace = Generator[None, None, list[Found]]
_KEYS = {MAPPED: children.RESIDENT.key} | {place: c.key for place, c in children.LIVE.items()}


def _length(workers: Workers, pids: list[int], routes: dict[int, object]) -> int | None:
    """In all workers. One that had no turn in the traced runs follows another's route."""
    borrowed = next(iter(routes.values()))
    return sum(workers.ask(pid, "length", routes.get(pid, borrowed)) or 0 for pid in pids) or None


def _joined(
    found: list[tuple[int, Holder, object]], workers: Workers, pids: list[int]
) -> list[Found]:
    """The workers of a pool run the same code, so holders with one id are one."""
    joined: dict[str, tuple[Holder, dict[int, object]]] = {}
    groups: dict[tuple[int, int], int] = {}
    for pid, holder, route in found:
        holder.per_run = {_KEYS[place]: size for place, size in holder.per_run.items()}
        holder.group = groups.setdefault((pid, holder.group), next(GROUPS))
        first, routes = joined.setdefault(holder.id, (holder, {}))
        if route:
            routes.setdefault(pid, route)
        if first is not holder:
            first.intake += holder.intake
            first.limit += holder.limit
            first.take_in(holder.per_run)
    return [
        Found(holder, partial(_length, workers, pids, routes) if routes else None)
        for holder, routes in joined.values()
    ]


def beside(own: _Trace, workers: Workers, scene: Scene, may_patch: bool) -> _Trace:
    pids = workers.listening()
    takes_turns = len(pids) > 1
    theirs: list[tuple[int, Holder, object]] = []
    try:
        for pid in pids:
            workers.ask(pid, "trace", scene.home, scene.runs, may_patch, scene.is_live, takes_turns)
        while True:
            try:
                next(own)
            except StopIteration as end:
                return [*end.value, *_joined(theirs, workers, pids)]
            yield
            for pid in pids:
                answer = workers.ask(pid, "end_run") or ()
                theirs += ((pid, Holder.from_json(holder), route) for holder, route in answer)
    finally:
        own.close()
        for pid in pids:
            workers.ask(pid, "end_trace")
