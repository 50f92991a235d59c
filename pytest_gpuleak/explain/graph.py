"""Walking the object graph. Every walk is bounded by its work, never by time."""

from __future__ import annotations

import gc
from array import array
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import compress, filterfalse, repeat
from operator import not_, or_
from types import ModuleType
from typing import Any

from pytest_gpuleak.explain import known_types

_CHUNK = 2000  # objects in one call, so that the loops run in C
_MOST_OBJECTS = 3_000_000  # that one search remembers: about 250 MB
_HUGE = 200_000  # of a container with more entries, only both ends are followed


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


def _followed(chunk: list[Any], found: list[Any]) -> list[Any]:
    if len(found) <= _HUGE:
        return found
    followed = []
    for item in chunk:
        own = parts([item])
        followed += own if len(own) <= _HUGE else own[: _HUGE // 10] + own[-_HUGE // 10 :]
    return followed


class PathSearch:
    """Shortest paths from roots to several targets, breadth first.

    Attributes:
        paths: for each target found, the objects from a root to it.
        fenced: objects that were reached but not entered.
    """

    def __init__(self, targets: Iterable[object], skip: Iterable[int]) -> None:
        self._wanted = set(map(id, targets))
        self._seen = set(skip)
        self.paths: dict[int, list[Any]] = {}
        self.fenced: list[object] = []

    def run(
        self, roots: list[object], fence: Callable[[list[Any]], list[Any]] | None = None
    ) -> None:
        """`fence` picks from a level the objects that are not to be entered."""
        levels = [roots]
        self._seen.update(map(id, roots))
        hits = [self._take(roots)]
        while levels[-1] and self._wanted and len(self._seen) < _MOST_OBJECTS:
            following: dict[int, object] = {}
            hits.append({})
            for chunk in chunks(levels[-1]):
                found = parts(chunk)
                hits[-1] |= self._take(found)
                followed = _followed(chunk, found)
                following.update(zip(map(id, followed), followed, strict=True))
            level = [item for key, item in following.items() if key not in self._seen]
            self._seen.update(following)
            if fence and (outside := fence(level)):
                self.fenced += outside
                keys = set(map(id, outside))
                level = [item for item in level if id(item) not in keys]
            levels.append(level)
        self._trace_back(levels, hits)

    def _take(self, items: list[Any]) -> dict[int, object]:
        if self._wanted.isdisjoint(map(id, items)):
            return {}
        found = {id(item): item for item in items if id(item) in self._wanted}
        self._wanted -= found.keys()
        return found

    def _trace_back(self, levels: list[list[Any]], hits: list[dict[int, object]]) -> None:
        paths: list[list[Any]] = []
        for depth in reversed(range(len(hits))):
            paths += ([target] for target in hits[depth].values())
            if depth and paths:
                parents: dict[int, object] = {}
                for parent, children in holders_among(levels[depth - 1], {id(p[0]) for p in paths}):
                    for child in children:
                        parents.setdefault(id(child), parent)
                # A path is dropped if another thread has moved one of its objects.
                paths = [[parents[id(p[0])], *p] for p in paths if id(p[0]) in parents]
        self.paths |= {id(path[-1]): path for path in paths}
