"""Naming the reference cycle that kept memory or handles until a collection."""

from __future__ import annotations

import gc
import sys
from collections import defaultdict
from collections.abc import Callable
from itertools import islice

from pytest_gpuleak.explain import graph, known_types, loads, names
from pytest_gpuleak.units import MIB

_MOST_OBJECTS, _MOST_TRIES = 50_000, 200
_NOT_THE_USERS = {"builtins", "functools", "ctypes", *known_types.TOOL_PACKAGES}


def collect_and_describe(collect: Callable[[], int]) -> tuple[int, str | None]:
    """Collect as usual, but look at the garbage before it goes."""
    flags, kept = gc.get_debug(), len(gc.garbage)
    gc.set_debug(flags | gc.DEBUG_SAVEALL)
    try:
        found = collect()
        cycle = _describe(gc.garbage[kept : kept + _MOST_OBJECTS])
    finally:
        gc.set_debug(flags)
        del gc.garbage[kept:]
    return found + collect(), cycle


def _is_heavy(item: object) -> bool:
    if found := loads.of(item):
        return found[0].place == "device" or found[0].size >= MIB
    return known_types.may_hold_a_handle(type(item))


def _describe(garbage: list[object]) -> str | None:
    objects = {id(item): item for item in garbage}
    holds: dict[int, list[int]] = defaultdict(list)
    held_by: dict[int, list[int]] = defaultdict(list)
    owners: dict[int, object] = {}
    for key, item in objects.items():
        parts = graph.parts([item])
        for part in parts:
            if id(part) in objects:
                holds[key].append(id(part))
                held_by[id(part)].append(key)
        if heavy := list(filter(_is_heavy, parts)):
            owners[key] = min(heavy, key=sys.getrefcount)  # the one that little else holds
    # With a project's own meter, the best guess is an instance of the project's own classes.
    users = (k for k, item in objects.items() if names.package_of(type(item)) not in _NOT_THE_USERS)
    for upward in islice(graph.paths(owners or users, held_by.__getitem__), _MOST_TRIES):
        ways = graph.paths(upward[-1:], holds.__getitem__)
        if path := [objects[key] for key in next((w for w in ways if w[0] in holds[w[-1]]), ())]:
            # Start from an instance, not from its __dict__ or a list.
            is_plain = [names.package_of(type(item)) == "builtins" for item in path]
            start = min(range(len(path)), key=is_plain.__getitem__)
            path = [*path[start:], *path[: start + 1]]
            text = " -> ".join([names.label(path[0]), *names.describe_path(path)])
            owned = owners.get(upward[0])
            return text if owned is None else f"{text}, which holds the {names.type_name(owned)}"
    return None
