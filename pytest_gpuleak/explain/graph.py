"""Walking the object graph. Every walk is bounded by its work, never by time."""

from __future__ import annotations

import gc
from array import array
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import compress, filterfalse, repeat
from operator import not_, or_
from types import ModuleType
from typing import Any

from pytest_gpuleak.explain import known_types

_CHUNK = 2000  # objects in one call, so that the loops run in C
_MOST_OBJECTS = 3_000_000  # that one search remembers: about 250 MB


def chunks(items: list[Any]) -> Iterator[list[Any]]:
    return (items[start : start + _CHUNK] for start in range(0, len(items), _CHUNK))


def _are(items: list[Any], classes: tuple[type, ...]) -> Iterator[bool]:
    plain = tuple(cls for cls in classes if type(cls) is type)
    found = map(issubclass, map(type, items), repeat(plain))
    for cls in classes:
        if type(cls) is not type:  # asking its metaclass would allocate, which is slow when traced
            found = map(or_, found, map(type.__subclasscheck__, repeat(cls), map(type, items)))
    return found


def instances(items: list[Any], classes: tuple[type, ...]) -> list[Any]:
    """As isinstance, which could run a `__class__` property."""
    return list(compress(items, _are(items, classes))) if classes else []


def without_modules(items: list[Any]) -> list[Any]:
    return list(compress(items, map(not_, _are(items, (ModuleType,)))))


def parts(items: list[Any]) -> list[Any]:
    """All that these objects refer to."""
    hiding = (*known_types.arrays(), *known_types.tensors())
    if not (special := instances(items, (ModuleType, *hiding))):
        return gc.get_referents(*items)
    # Asking a module can corrupt it (`_asyncio` on Python 3.12.3). Its variables are roots anyway.
    found = gc.get_referents(*without_modules(items))
    for item in instances(special, hiding):
        found += known_types.hidden_parts(item)
    return found


def untracked_containers(tracked: list[Any]) -> list[Any]:
    """The containers and buffers that the collector does not list, as they hold only plain data."""
    kinds = {dict, tuple, bytearray, array, *known_types.arrays()}
    seen: dict[int, object] = {}
    level = tracked
    while level and len(seen) < _MOST_OBJECTS:
        following: dict[int, object] = {}
        for chunk in chunks(level):
            untracked = list(filterfalse(gc.is_tracked, parts(chunk)))
            wanted = list(compress(untracked, map(kinds.__contains__, map(type, untracked))))
            following.update(zip(map(id, wanted), wanted, strict=True))
        level = [item for key, item in following.items() if key not in seen]
        seen |= following
    found = list(seen.values())
    arrays = filter(known_types.is_object_array, instances(found, known_types.arrays()))
    return [*instances(found, (dict, bytearray, array)), *arrays]


def holders_among(items: list[Any], held: Collection[int]) -> Iterator[tuple[Any, list[Any]]]:
    """Each item that refers directly to some of the objects with these ids, and to which."""
    for chunk in chunks(items):
        if any(map(held.__contains__, map(id, parts(chunk)))):
            if len(chunk) == 1:
                yield chunk[0], [part for part in parts(chunk) if id(part) in held]
            else:
                step = max(1, len(chunk) // 12)
                for start in range(0, len(chunk), step):
                    yield from holders_among(chunk[start : start + step], held)


def paths(starts: Iterable[int], following: Callable[[int], Iterable[int]]) -> Iterator[list[int]]:
    """The shortest to each node that the starts lead to, nearest first."""
    waiting = deque([start] for start in starts)
    seen = {path[0] for path in waiting}
    while waiting:
        yield (path := waiting.popleft())
        for node in filterfalse(seen.__contains__, following(path[-1])):
            seen.add(node)
            waiting.append([*path, node])
