"""Finding growth that no block accounts for: by lengths, and by counters read between lines."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Collection, Generator, Iterator
from contextlib import ExitStack
from typing import Any

from pytest_gpuleak import garbage
from pytest_gpuleak.explain import frames, graph, lines, sizes, source, survey, tally, tracing
from pytest_gpuleak.explain.holder import Holder
from pytest_gpuleak.explain.scene import Found, Scene, Suspect
from pytest_gpuleak.explain.survey import LengthAt
from pytest_gpuleak.meters.base import HEAP, Block, Trace

_FEWEST_BYTES = 16  # per run, by which a container's own storage must grow
_MOST_CONTAINERS = 20


def _containers() -> list[Any]:
    tracked = garbage.everything()
    return tracked + graph.untracked_containers(tracked)


def _lengthened(before: dict[int, int], scene: Scene) -> Iterator[tuple[Holder, LengthAt]]:
    """The containers that got longer. What they gained may be no new object: bytes, or None."""
    now = sizes.census(objects := _containers())
    gains = {key: (now[key] - before[key]) / scene.runs for key in now.keys() & before.keys()}
    longer = (item for item in objects if gains.get(id(item), 0) > 0)
    rates = [(gains[id(item)] * sizes.slot_bytes(item), item) for item in longer]
    rates = sorted(rates, key=lambda pair: -pair[0])[:_MOST_CONTAINERS]
    requests = [(item, item, ()) for rate, item in rates if rate >= _FEWEST_BYTES]
    namings = survey.name_containers(requests, objects, scene)
    objects.clear()
    for rate, item in rates:
        if (named := namings.get(id(item))) and named.route and named.is_holder:
            holder = named.holder()
            holder.per_run, holder.intake, holder.in_place = {HEAP: rate}, gains[id(item)], True
            yield holder, LengthAt(named.route, scene.roots)


def _find_writers(buffers: list[tuple[Holder, LengthAt]], scene: Scene) -> Iterator[None]:
    """One more round, with their lengths read between lines."""
    counters = [lines.Counter(length.or_0) for _, length in buffers]
    for _ in range(scene.runs):
        with lines.following(counters, scene.home, scene.caller):
            yield
    for (holder, _), counter in zip(buffers, counters, strict=True):
        size = holder.per_run.pop(HEAP) / holder.intake / scene.runs
        blocks = [Block(c.stack, (c.after - c.before) * size) for c in counter.changes]
        survey.describe(holder, {HEAP: [block for block in blocks if block.amount > 0]}, scene)
        holder.per_run[HEAP] = size * holder.intake * scene.runs


def _by_serial(trace: Trace, counter: lines.Counter) -> Iterator[Block]:
    ends = [change.after for change in counter.changes]
    for block in trace.survivors():
        index = bisect.bisect_left(ends, block.serial)
        if index < len(ends) and counter.changes[index].before < block.serial:
            yield block._replace(stack=counter.changes[index].stack)


def _by_function(key: str, blocks: list[Block], scene: Scene) -> Iterator[Found]:
    functions = defaultdict(list)
    for block in blocks:
        if frames.lead(block.stack, scene.home) and (frame := frames.innermost(block.stack)):
            functions[source.dotted_name(frame)].append(block)
    for function, some in functions.items():
        holder = Holder(function, "unseen")
        survey.describe(holder, {key: some}, scene)
        yield Found(holder)


def locate(
    scene: Scene, suspects: dict[str, Suspect], known: Collection[str], busy_lines: set[str]
) -> Generator[None, None, list[Found]]:
    """Yields whenever the subject must run once more.

    `known` are the ids of the holders found already, and `busy_lines` the lines that fill them.
    """
    lengths = sizes.census(_containers()) if HEAP in suspects else {}
    found: list[Found] = []
    with ExitStack() as undo:
        traces = tracing.open_traces(scene, [s.channel for s in suspects.values()], undo)
        serials = {key: lines.Counter(t.serial) for key, t in traces.items() if t.serial}
        counters = {k: serials.get(k) or s.counter(scene.meters) for k, s in suspects.items()}
        for _ in range(scene.runs):
            with lines.following(list(counters.values()), scene.home, scene.caller):
                yield
        scene.settle()
        for key, counter in counters.items():
            if key in serials:
                blocks = list(_by_serial(traces[key], counter))
            else:
                expected = suspects[key].per_run * scene.runs
                blocks = tally.from_changes(counter.changes, expected, busy_lines, scene.home)
            blocks = [block._replace(amount=block.amount / scene.runs) for block in blocks]
            found += _by_function(key, blocks, scene)
    longer = _lengthened(lengths, scene) if lengths else ()
    if buffers := [(holder, length) for holder, length in longer if holder.id not in known]:
        yield from _find_writers(buffers, scene)
    return found + [Found(*one) for one in buffers]
