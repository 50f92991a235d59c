"""Naming the reference cycle that kept memory or handles until a collection."""

from __future__ import annotations

import gc
import sys
from collections import defaultdict
from collections.abc import Callable
from itertools import islice

from pytest_gpuleak.heap import arrays, known_types, names, references, sizes
from pytest_gpuleak.meters.base import HEAP
from pytest_gpuleak.units import MIB

OF_A_TOOL = "a test tool's own"  # such as the one around the exception of `pytest.raises`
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
    if found := arrays.buffers([[(0, item)]]):
        return found[0].key != HEAP or found[0].size >= MIB
    if issubclass(type(item), known_types.numpy_arrays()):
        return bool(known_types.numpy_arrays()[0].nbytes.__get__(item) >= MIB)
    if type(item) in (bytes, str, *sizes.BUFFERS):
        return (len(item) if isinstance(item, (bytes, str)) else sizes.length_or_0(item)) >= MIB
    return known_types.may_hold_a_handle(type(item))


def _describe(garbage: list[object]) -> str | None:
    objects = {id(item): item for item in garbage}
    holds: dict[int, list[int]] = defaultdict(list)
    held_by: dict[int, list[int]] = defaultdict(list)
    owners: dict[int, object] = {}
    for key, item in objects.items():
        parts = references.of(item)
        for part in parts:
            if id(part) in objects:
                holds[key].append(id(part))
                held_by[id(part)].append(key)
        if heavy := list(filter(_is_heavy, parts)):
            owners[key] = min(heavy, key=sys.getrefcount)  # the one that little else holds
    # With a project's own meter, the best guess is an instance of the project's own classes.
    users = (k for k, item in objects.items() if names.package_of(type(item)) not in _NOT_THE_USERS)
    found = None
    for upward in islice(references.paths(owners or users, held_by.__getitem__), _MOST_TRIES):
        ways = references.paths(upward[-1:], holds.__getitem__)
        if path := [objects[key] for key in next((w for w in ways if w[0] in holds[w[-1]]), ())]:
            if any(names.package_of(type(item)) in known_types.TOOL_PACKAGES for item in path):
                found = OF_A_TOOL
                continue
            # Start from an instance, not from its __dict__ or a list.
            is_plain = [names.package_of(type(item)) == "builtins" for item in path]
            start = min(range(len(path)), key=is_plain.__getitem__)
            path = [*path[start:], *path[: start + 1]]
            text = " -> ".join([names.label(path[0]), *names.describe_path(path)])
            owned = owners.get(upward[0])
            return text if owned is None else f"{text}, which holds the {names.type_name(owned)}"
    return found
