"""The memory that objects carry: arrays, tensors, buffers and long containers."""

from __future__ import annotations

import gc
import sys
from collections.abc import Hashable, Iterator
from itertools import compress, filterfalse
from typing import Any, NamedTuple

from pytest_gpuleak.explain import graph, known_types, sizes
from pytest_gpuleak.units import KIB

_PLAIN = (bytes, str, *sizes.BUFFERS)
_LEAST_BYTES, _LEAST_ENTRIES = 16 * KIB, 256
_SAMPLED, _LEVELS = 16, 3  # entries of a long container that are weighed, and how deep
_MOST_REFERENCES = 6  # to a part of an entry, with ours: any more, and it is shared


class Load(NamedTuple):
    key: Hashable  # the same for all that share this memory, such as views
    place: str  # "host" or "device"
    size: int


Carriers = dict[int, tuple[Any, list[Load]]]  # by id


def _long_container(item: Any) -> int:
    """With its small entries, going by a sample of them."""
    entries, weight = graph.parts([item]), 0
    level = sample = entries[:: max(1, len(entries) // _SAMPLED)]
    for _ in range(_LEVELS):
        level = [part for part in level if sys.getrefcount(part) <= _MOST_REFERENCES]
        weight += sum(sizes.own_bytes(part) for part in level if not of(part, weigh=False))
        level = graph.parts(level)[:_LEAST_ENTRIES]
    return sizes.own_bytes(item) + weight * len(entries) // max(len(sample), 1)


def of(item: Any, weigh: bool = True) -> list[Load]:
    if found := known_types.storages(item):
        return list(map(Load._make, found))
    if issubclass(type(item), _PLAIN):
        size = sizes.length(item) or sizes.own_bytes(item)
        return [Load(id(item), "host", size)] if size >= _LEAST_BYTES else []
    if (sizes.length(item) or 0) >= _LEAST_ENTRIES:
        return [Load(id(item), "host", _long_container(item) if weigh else 0)]
    return []


def _with_untracked(tracked: list[Any]) -> Iterator[list[Any]]:
    for level in graph.chunks(tracked):
        while level:
            yield level
            parts = filterfalse(gc.is_tracked, gc.get_referents(*graph.without_modules(level)))
            level = list({id(part): part for part in parts}.values())


def carriers(tracked: list[Any]) -> Carriers:
    """Among these objects, and among their parts that the collector does not list."""
    found: Carriers = {}
    wanted: dict[type, bool] = {}
    for some in _with_untracked(tracked):
        for cls in set(map(type, some)) - wanted.keys():
            wanted[cls] = known_types.has_storage(cls)
        items = list(compress(some, map(wanted.__getitem__, map(type, some))))
        for base in (bytes, str, *sizes.COLLECTIONS):
            least = _LEAST_BYTES if base in _PLAIN else _LEAST_ENTRIES
            typed = graph.instances(some, (base,))
            items += compress(typed, map(least.__le__, map(base.__len__, typed)))
        for item in items + graph.instances(some, sizes.BUFFERS):
            if id(item) not in found and (loads := of(item)):
                found[id(item)] = item, loads
    return found


def census(found: Carriers) -> dict[Hashable, int]:
    """It keeps nothing alive."""
    return {load.key: load.size for _, loads in found.values() for load in loads}
