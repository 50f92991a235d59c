"""Traced runs: two rounds with the ledgers on, and then a survey of what survived."""

from __future__ import annotations

import atexit
import gc
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack
from itertools import compress, count, repeat
from operator import is_
from typing import Any

from pytest_gpuleak import garbage
from pytest_gpuleak.explain import blocks, frames
from pytest_gpuleak.explain.blocks import ELSEWHERE, Source, Survivor
from pytest_gpuleak.explain.pointers import Graph
from pytest_gpuleak.explain.scene import Found, Scene
from pytest_gpuleak.explain.survey import Survey
from pytest_gpuleak.meters.base import HEAP, Channel, Trace, Tracer

ROUNDS = 2
_NEGLIGIBLE = 512  # bytes per run


def open_traces(scene: Scene, channels: Sequence[Channel], undo: ExitStack) -> dict[str, Trace]:
    """Of the channels whose meters can record each block, by their keys."""
    meters = ((channel, scene.meters.sources[channel.meter]) for channel in channels)
    traces = {c.key: undo.enter_context(m.trace(c)) for c, m in meters if isinstance(m, Tracer)}
    return {key: trace for key, trace in traces.items() if trace}


def _without_our_own(survivors: list[Survivor], source: Source) -> list[Survivor]:
    sites = {block.site for block in survivors}
    ours = {site for site in sites if frames.made_by_us(source.stack(site))}
    return [block for block in survivors if block.site not in ours or block.type == ELSEWHERE]


def _among_known_leaks(
    survey: Callable[[list[Any], Scene], list[Found]], young: list[Any], scene: Scene
) -> list[Found]:
    """Nothing, unless earlier tests' leaks hold all that survived. That spares the whole heap."""
    namings = {key: one for key, one in scene.namings.items() if one.id in scene.leaks}
    roots = list(scene.roots())
    containers = [one.route.follow(roots) for one in namings.values() if one.route]
    found = survey(containers + young, scene._replace(namings=namings)) if containers else []
    rest = [h for h, _ in found if h.id not in scene.leaks and h.bound != "tool"]
    is_all = sum(h.per_run.get(HEAP, 0) for h in rest) < _NEGLIGIBLE
    is_all &= all(holder.per_run.keys() <= {HEAP} for holder in rest)
    return found if is_all and any(length for _, length in found) else []


def trace(
    scene: Scene, channels: Sequence[Channel], may_patch: bool
) -> Generator[None, None, list[Found]]:
    """Yields whenever the subject must run once more. `channels` move, beside the host's heap."""
    with ExitStack() as undo:
        traces = open_traces(scene, channels, undo)
        lists = {key: [list(one.survivors())] for key, one in traces.items()}
        exit_handlers = atexit._ncallbacks()
        scene.settle()
        gc.freeze()
        source = blocks.open_source(may_patch)
        undo.callback(source.close)
        for round_ in range(ROUNDS):
            # A program's second round is twice as long: steps in flight must store what they made.
            for _ in range(scene.runs * (1 + round_ * scene.is_live)):
                with source.recording():
                    yield
            scene.settle()
            young = gc.get_objects() if round_ else []
            for key, one in traces.items():  # first, since a meter may then free its own records
                lists[key].append(list(one.survivors()))
            if not round_:
                source.end_first_round()
        everything = garbage.everything()
        undo.callback(everything.clear)  # these two hold this frame
        undo.callback(young.clear)
        del everything[next(compress(count(), map(is_, everything, repeat(young))))]
        survivors = source.end(everything, young)
        for key, some in lists.items():
            survivors += blocks.of_a_meter(key, some, source)
        survivors = _without_our_own(survivors, source)

        def survey(objects: list[Any], scene: Scene) -> list[Found]:
            graph = Graph(source, survivors, young, objects)
            graph.may_lag, graph.takes_turns = scene.is_live, scene.takes_turns
            return Survey(graph, objects, scene).holders(exit_handlers)

        return _among_known_leaks(survey, young, scene) or survey(everything, scene)
