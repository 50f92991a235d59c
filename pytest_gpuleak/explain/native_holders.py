"""Survivors that no Python object of the program refers to."""

from __future__ import annotations

import sys
from collections import Counter, defaultdict
from collections.abc import Iterator

from pytest_gpuleak.explain import frames, graph, known_types, names, source, tally
from pytest_gpuleak.explain.evidence import Site
from pytest_gpuleak.explain.survivors import Survivors, stack_of
from pytest_gpuleak.meters.base import Block, Channel

_MOST_CANDIDATES, _MOST_SITES = 500, 5
UNSEEN_OBJECTS = (
    "native code: no Python object refers to what this line allocated, "
    "yet its reference count stays above zero"
)


def of_blocks(native: str | None) -> str:
    """The holder of memory that is no Python object."""
    return f"native code{f' in {native}' if native else ''}; no Python container grows with it"


def _held_from_outside(survivors: Survivors, keys: set[int]) -> list[int]:
    """Those with more references than other survivors account for, oldest first."""
    objects = survivors.objects
    inside = Counter(map(id, graph.parts(list(objects.values()))))
    objects[0] = object()  # shows the count of something that only we hold
    counts = {
        key: sys.getrefcount(objects[key]) - inside[key]
        for key in objects
        if key in keys or not key
    }
    del objects[0]
    return [key for key, count in counts.items() if count > counts[0]]


def _describe(survivors: Survivors, start: int, reach: set[int]) -> str:
    payloads = known_types.Payloads()
    reached = [item for key, item in survivors.objects.items() if key in reach]
    targets = [item for item in reached if payloads.of(item).has_graph]
    targets = targets or [max(reached, key=lambda item: survivors.share(id(item)))]
    search = graph.PathSearch(targets, skip=())
    search.run([survivors.objects[start]], lambda level: [x for x in level if id(x) not in reach])
    path = min(search.paths.values(), key=len, default=[survivors.objects[start]])
    text = " -> ".join([names.label(path[0]), *names.describe_path(path)])
    if not payloads.of(path[-1]).has_graph:
        return f"native code, whose reference count keeps {text}"
    through = ", through a hook or a saved value" if path[1:] else ""
    return (
        f"an autograd graph{through}: {text}. The garbage collector cannot see a cycle through it"
    )


def of_objects(
    survivors: Survivors, keys: set[int], channel: Channel, home: str | None
) -> Iterator[tuple[Site, set[int]]]:
    """Native code holds some of these objects, and they hold the others.

    Yields a site for each function that made such objects, with the ids of all that they hold.
    """
    starts = _held_from_outside(survivors, {key for key in keys if survivors.share(key)})
    reaches = {
        key: survivors.reach([survivors.objects[key]]) & keys for key in starts[-_MOST_CANDIDATES:]
    }
    weights = {key: sum(map(survivors.share, reach)) for key, reach in reaches.items()}
    by_line = defaultdict(list)
    for key in sorted(reaches, key=lambda key: -weights[key]):
        by_line[frames.innermost(stack_of(survivors.births[key]))].append(key)
    by_line.pop(None, None)
    taken: set[int] = set()
    payloads = known_types.Payloads()
    for line, found in list(by_line.items())[:_MOST_SITES]:
        held = set().union(*(reaches[key] for key in found)) - taken
        taken |= held
        blocks = [Block(stack_of(b), amount) for b, amount in survivors.by_line(held).items()]
        if line and (origins := tally.origins(blocks, channel, home)):
            holder = _describe(survivors, found[0], reaches[found[0]])
            site = Site(source.dotted_name(line), channel.key, tally.total(blocks), holder, origins)
            site.opaque = any(payloads.of(survivors.objects[key]).opaque for key in held)
            yield site, held
