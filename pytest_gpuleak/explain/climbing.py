"""From objects up to the roots that lead to them, one pass over the heap for each level."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache
from types import ModuleType
from typing import Any

from pytest_gpuleak.explain import graph, known_types, names, roots
from pytest_gpuleak.explain.roots import Named, Root, Tools
from pytest_gpuleak.native import heap

_MOST_LEVELS, _WIDEST = 32, 500
_LEVELS_PAST_A_ROOT = 6  # further up there may be a name that is the same in every test


def searchable(tracked: list[Any]) -> list[Any]:
    """Without the C library, what the collector does not list must be listed beforehand."""
    if not heap.why_missing():
        return tracked
    return list({id(x): x for x in tracked + graph.untracked_containers(tracked)}.values())


def parents(objects: list[Any], children: dict[int, Any]) -> Iterator[tuple[Any, Any]]:
    """Each object that refers to one of the children, with that child."""
    if heap.why_missing():
        held = graph.holders_among(objects, children)
        return ((parent, child) for parent, parts in held for child in parts)
    ranges = heap.Ranges(sorted(children), [1] * len(children))
    rows = heap.referrers(objects, ranges, [ModuleType], [object])
    return ((parent, child) for _, parent, _, child in rows)


class _Roots:
    def __init__(self, own: Iterable[Root], tools: Tools) -> None:
        self.tools = tools
        self.modules = {id(variables): name for name, variables in roots.modules()}
        self.by_value: dict[int, list[Root]] = defaultdict(list)
        for root in (*own, *roots.of_threads()):
            self.by_value[id(root.value)].append(root)

    def at(self, path: list[Any]) -> tuple[list[Named], bool]:
        """The roots at the top of this path, and whether there is any point in going higher."""
        top = path[0]
        if (module := self.modules.get(id(top))) and path[1:]:
            ids = (f"{module}.{key}" for key, value in list(top.items()) if value is path[1])
            is_tools = self.tools.own_module(module)
            return [Named(Root(i, i, path[1], module), path[1:], is_tools) for i in ids], False
        if self.tools.own(top):
            name = f"{names.module_of(type(top))}.{names.type_name(top)}"
            return [Named(Root(name, name, top), path, is_tools=True)], False
        return [Named(root, path) for root in self.by_value.get(id(top), ())], True


class _Climb:
    """From one target."""

    def __init__(self, target: object) -> None:
        self.paths: list[list[Any]] = [[target]]
        self.found: list[Named] = []
        self._seen = {id(target)}
        self._levels_left = _MOST_LEVELS

    def arrive(self, known: _Roots) -> None:
        paths, self.paths = self.paths, []
        for path in paths:
            found, goes_on = known.at(path)
            self.found += found
            if goes_on and self._levels_left > 0:
                self.paths.append(path)
            if found:  # another tool's records must not end the search for a user's variable
                most = _LEVELS_PAST_A_ROOT * (1 + found[0].is_tools)
                self._levels_left = min(self._levels_left, most)

    def step(self, parents: dict[int, list[Any]], modules: dict[int, str]) -> None:
        self._levels_left -= 1
        paths, self.paths = self.paths, []
        for path in paths:
            for parent in parents[id(path[0])]:
                is_new = id(parent) not in self._seen and len(self.paths) < _WIDEST
                if id(parent) in modules or (is_new and type(parent) is not path[0]):
                    self._seen.add(id(parent))
                    self.paths.append([parent, *path])


def ways(
    targets: Iterable[object], objects: list[Any], own: Iterable[Root], tools: Tools
) -> dict[int, list[Named]]:
    """The ways to each target, by its id: the shortest first, and those of tools last."""
    known, climbs = _Roots(own, tools), {id(target): _Climb(target) for target in targets}
    if not climbs:
        return {}
    objects, kinds = searchable(objects), known_types.arrays()
    arrays = cache(lambda: graph.instances(graph.untracked_containers(objects), kinds))
    above: dict[int, list[Any]] = {}
    while any(climb.paths for climb in climbs.values()):
        for climb in climbs.values():
            climb.arrive(known)
        tops = (path[0] for climb in climbs.values() for path in climb.paths)
        if new := {id(top): top for top in tops if id(top) not in above}:
            found: dict[int, dict[int, Any]] = {key: {} for key in new}
            for parent, child in parents(objects, new):
                found[id(child)][id(parent)] = parent
            if kinds and any(not found[key] for key in new.keys() & climbs.keys()):
                for array, held in graph.holders_among(arrays(), new):  # they hide their entries
                    for child in held:
                        found[id(child)][id(array)] = array
            above |= {key: list(some.values()) for key, some in found.items()}
        for climb in climbs.values():
            climb.step(above, known.modules)
    order = {name: index for index, name in enumerate(known.modules.values())}

    def rank(named: Named) -> tuple[bool, int, int]:
        return named.is_tools, len(named.path), order.get(named.root.module or "", -1)

    return {key: sorted(climb.found, key=rank) for key, climb in climbs.items()}
