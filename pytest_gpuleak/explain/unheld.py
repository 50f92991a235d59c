"""The survivors that no older object reaches: in a cycle, or lost."""

from __future__ import annotations

import os
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cache
from itertools import filterfalse, groupby, islice
from typing import NamedTuple

from pytest_gpuleak.explain import frames, graph, names, source
from pytest_gpuleak.explain.blocks import Survivor
from pytest_gpuleak.explain.pointers import Graph
from pytest_gpuleak.meters.base import Stack

RUNTIME, AT_EXIT = "runtime", "atexit"
_MOST_TRIES, _MOST_VISITS = 50, 2_000_000
_NEARLY = 0.95
_NEVER_FREE = ["<frozen os>", os.__file__]  # glibc keeps each value that setenv was given
if sys.version_info[:2] == (3, 12):  # it keeps each part of a path
    _NEVER_FREE.append(os.path.join(os.path.dirname(os.__file__), "pathlib.py"))


class Unheld(NamedTuple):
    function: str  # that allocated most of it
    rivals: list[str]  # that allocated about as much
    nodes: set[int]
    kept: list[Survivor]
    cycle: str  # its links, in words


def _components(found: Graph, nodes: set[int]) -> Iterator[set[int]]:
    links: dict[int, list[int]] = defaultdict(list)
    for node in nodes & found.edges.keys():
        for target in nodes.intersection(found.edges[node]):
            links[node].append(target)
            links[target].append(node)
    left = set(nodes)
    while left:
        component = level = {left.pop()}
        while level := {other for node in level for other in links.get(node, ())} - component:
            component |= level
        left -= component
        yield component


def _cycle(found: Graph, nodes: set[int]) -> str:
    """Two Python objects that keep each other, with a link that the collector cannot see."""

    def following(node: int) -> list[int]:
        return [target for target in found.edges.get(node, ()) if target in nodes]

    def through_native(node: int) -> list[int]:
        return [] if found.is_python(node) else following(node)

    hidden = (
        [start, *path]
        for start in sorted(nodes & found.objects.keys())
        for path in graph.paths(filterfalse(found.is_python, following(start)), through_native)
        if path[-1] != start and path[-1] in found.objects
    )
    reach = cache(lambda node: found.reach([node]))
    tried = islice(hidden, max(_MOST_TRIES, _MOST_VISITS // len(nodes)))
    closed = (path for path in tried if path[0] in reach(path[-1]))
    for start, *_, end in sorted(islice(closed, _MOST_TRIES), key=len):
        for path in graph.paths([end], following):
            if path[-1] == start:
                runs = groupby(path, found.objects.__contains__)
                parts = ([found.objects[n] for n in run] for is_object, run in runs if is_object)
                words = (" -> ".join([names.label(p[0]), *names.describe_path(p)]) for p in parts)
                return " -> native code -> ".join([names.label(found.objects[start]), *words])
    return ""


def _function(stack: Stack, home: str | None) -> str:
    frame = frames.innermost(stack) if frames.lead(stack, home) else None
    return source.dotted_name(frame) if frame and stack[0].file not in _NEVER_FREE else RUNTIME


def by_function(found: Graph, nodes: set[int], home: str | None, at_exit: bool) -> list[Unheld]:
    """What is connected stays together. With `at_exit`, exit handlers were added in each run."""
    function_of = cache(lambda site: _function(found.source.stack(site), home))
    groups: dict[str, set[int]] = defaultdict(set)
    rivals: dict[str, set[str]] = defaultdict(set)
    for component in _components(found, nodes):
        weights: Counter[str] = Counter()
        for block in map(found.blocks.__getitem__, component):
            weights[function_of(block.site)] += block.size  # type: ignore[assignment]
        if at_exit and any(callable(found.objects.get(node)) for node in component):
            weights = Counter([AT_EXIT])
        weights[RUNTIME] = 0
        # Arrays of one shape make ties, which a few bytes must not decide anew in each round.
        least = _NEARLY * max(weights.values())
        *others, function = sorted(f for f, size in weights.items() if size >= least)
        groups[function] |= component
        rivals[function].update(others if least else ())
    surplus = found.surplus()  # the largest groups get it first
    return [
        Unheld(function, sorted(rivals[function]), members, kept, _cycle(found, members))
        for function, members in sorted(groups.items(), key=lambda group: -len(group[1]))
        if (kept := found.net_growth(members, surplus))
    ]
