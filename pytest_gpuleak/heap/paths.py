"""Retaining paths: the ways from named roots to an object, as a snapshot has them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from pytest_gpuleak.heap import frames, names
from pytest_gpuleak.heap.roots import Root, Roots
from pytest_gpuleak.heap.snapshot import Snapshot

_LONGEST, _WIDEST = 40, 500
_STEPS_PAST_A_ROOT = 6  # further up there may be a name that is the same in every test


class Path(NamedTuple):
    root: Root
    objects: list[Any]  # from the root's value down
    is_tools: bool = False  # it passes through a test tool


class _Search:
    """The search upwards from one row. Each of its `open` paths is a list of rows, top first."""

    def __init__(self, row: int) -> None:
        self.open = [[row]]
        self.ended: list[list[int]] = []
        self._seen = {row}
        self._steps_left = _LONGEST

    def step(self, referrers: dict[int, list[int]], snapshot: Snapshot, roots: Roots) -> None:
        self._steps_left -= 1
        paths, self.open = self.open, []
        for path in paths:
            if roots.named_at(snapshot.table.addresses[path[0]]) or not referrers[path[0]]:
                self.ended.append(path)
            for referrer in referrers[path[0]]:
                if roots.is_namespace(snapshot.table.addresses[referrer]):
                    self.ended.append([referrer, *path])
                    self._steps_left = min(self._steps_left, _STEPS_PAST_A_ROOT)
                elif referrer not in self._seen and referrer < snapshot.first_unnamed_row:
                    self._seen.add(referrer)
                    self.open.append([referrer, *path])
        del self.open[_WIDEST if self._steps_left else 0 :]


def _in_the_tree(snapshot: Snapshot, row: int) -> list[int]:
    path = [row]
    while parent := snapshot.table.parents[path[0]]:
        path.insert(0, parent)
    return path


def _named(objects: list[Any], roots: Roots) -> list[Path]:
    """Return this way down once for each name that its top has."""
    top, tools = objects[0], roots.tools
    for index in reversed(range(len(objects))):
        if tools.own(objects[index]):
            if any(roots.named_at(id(item)) for item in objects[index + 1 :]):
                return []  # the way passes through a fixture, whose own name is the better one
            name = f"{names.module_of(type(objects[index]))}.{names.type_name(objects[index])}"
            return [Path(Root(name, name, objects[index]), objects[index:], is_tools=True)]
    if not roots.is_namespace(id(top)):
        return [Path(root, objects) for root in roots.named_at(id(top))]
    module = roots.module_at(id(top))
    is_tools = bool(module) and tools.own_module(module or "")
    if len(objects) == 1:  # the namespace itself gains variables
        name = module or f"{top.f_globals.get('__name__')}.{top.f_code.co_name}"
        return [Path(Root(name, name, top, module), objects, is_tools)]
    if not module and not frames.is_users(top.f_code.co_filename, None):
        # A library's running function, such as a trainer's loop, only passes the user's object on.
        for index, item in enumerate(objects[1:], 1):
            home = names.module_of(type(item))
            if frames.is_users_module(home):
                name = f"{home}.{names.of_type(type(item), '__qualname__')}"
                return [Path(Root(name.replace(".<locals>", ""), name, item), objects[index:])]
    variables = roots.variables_in(id(top), [id(objects[1])])
    return [Path(root, objects[1:], is_tools) for root in variables]


def retaining_paths(snapshot: Snapshot, rows: Iterable[int], roots: Roots) -> dict[int, list[Path]]:
    """Return the paths to each row: the shortest first, and those through tools last."""
    searches = {row: _Search(row) for row in rows}
    while tops := {path[0] for search in searches.values() for path in search.open}:
        referrers = snapshot.referrers(tops)
        for search in searches.values():
            search.step(referrers, snapshot, roots)
    ways = {row: [*search.ended, _in_the_tree(snapshot, row)] for row, search in searches.items()}
    objects = snapshot.objects({r for some in ways.values() for way in some for r in way}, roots)

    def rank(pair: tuple[list[int], Path]) -> tuple[bool, int, int]:
        way, path = pair
        return path.is_tools, len(path.objects), way[0]  # modules have rows in import order

    found = {}
    for row, some in ways.items():
        whole = (way for way in some if all(step in objects for step in way))
        named = [(way, p) for way in whole for p in _named([objects[r] for r in way], roots)]
        found[row] = [path for _, path in sorted(named, key=rank)]
    return found
