"""The survivors that no older object reaches: in a cycle, or lost."""

from __future__ import annotations

import os
import sys
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator
from itertools import islice
from typing import NamedTuple

from pytest_gpuleak.explain import frames, names, source
from pytest_gpuleak.explain.blocks import Survivor
from pytest_gpuleak.explain.pointers import Graph
from pytest_gpuleak.meters.base import Stack

RUNTIME, AT_EXIT = "runtime", "atexit"
_MOST_TRIES = 50
_NEVER_FREE = ["<frozen os>", os.__file__]  # glibc keeps each value that setenv was given
if sys.version_info[:2] == (3, 12):  # it keeps each part of a path
    _NEVER_FREE.append(os.path.join(os.path.dirname(os.__file__), "pathlib.py"))


class Unheld(NamedTuple):
    function: str  # that allocated most of it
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


def _paths(found: Graph, start: int, through: Callable[[int], bool]) -> Iterator[list[int]]:
    """The shortest to each node, nearest first."""
    waiting, seen = deque([[start]]), {start}
    while waiting:
        path = waiting.popleft()
        for node in found.edges.get(path[-1], ()):
            if node not in seen:
                seen.add(node)
                yield [*path, node]
                if through(node):
                    waiting.append([*path, node])


def _cycle(found: Graph, nodes: set[int]) -> str:
    """Two Python objects that keep each other, with a link that the collector cannot see."""

    def is_native(node: int) -> bool:
        return node in nodes and not found.is_python(node)

    hidden = (
        path
        for start in sorted(nodes & found.objects.keys())
        if any(map(is_native, found.edges.get(start, ())))
        for path in _paths(found, start, is_native)
        if path[2:] and path[-1] in nodes and path[-1] in found.objects
    )
    for start, *_, end in sorted(islice(hidden, _MOST_TRIES), key=len):
        for path in _paths(found, end, nodes.__contains__):
            if path[-1] == start:
                loop = [found.objects[node] for node in path if node in found.objects]
                links = [names.label(loop[-1]), "native code", names.label(loop[0])]
                return " -> ".join([*links, *names.describe_path(loop)])
    return ""


def _function(stack: Stack, home: str | None) -> str:
    frame = frames.innermost(stack) if frames.lead(stack, home) else None
    return source.dotted_name(frame) if frame and stack[0].file not in _NEVER_FREE else RUNTIME


def by_function(found: Graph, nodes: set[int], home: str | None, at_exit: bool) -> list[Unheld]:
    """What is connected stays together. With `at_exit`, exit handlers were added in each run."""
    functions: dict[int | Stack, str] = {}
    groups: dict[str, set[int]] = defaultdict(set)
    for component in _components(found, nodes):
        weights: Counter[str] = Counter()
        for block in map(found.blocks.__getitem__, component):
            if block.site not in functions:
                functions[block.site] = _function(found.source.stack(block.site), home)
            weights[functions[block.site]] += block.size  # type: ignore[assignment]
        if at_exit and any(callable(found.objects.get(node)) for node in component):
            weights = Counter([AT_EXIT])
        groups[max(weights, key=lambda f: (f != RUNTIME, weights[f], f))] |= component
    surplus = found.surplus()  # the largest groups get it first
    return [
        Unheld(function, members, kept, _cycle(found, members))
        for function, members in sorted(groups.items(), key=lambda group: -len(group[1]))
        if (kept := found.net_growth(members, surplus))
    ]
