"""What one object refers to, and searches along such references."""

from __future__ import annotations

import gc
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import chain, filterfalse
from types import ModuleType
from typing import Any

from pytest_gpuleak import garbage
from pytest_gpuleak.heap import known_types, names


def _lazily_of(item: Any) -> Iterable[Any]:
    """Nothing is read until the result is gone through, which C can then do in one step."""
    if issubclass(type(item), ModuleType):  # asking a module can corrupt it, in Python 3.12.3
        return [names.attributes_of(item)]
    found: Iterable[Any] = chain.from_iterable(map(gc.get_referents, [item]))
    if issubclass(type(item), dict):  # it does not tell the collector of keys that are strings
        return chain(found, chain.from_iterable(map(dict.keys, [item])))
    return chain(found, known_types.hidden_parts(item))


def of(item: Any) -> list[Any]:
    """Return all that an object refers to, also what it hides from the garbage collector."""
    return list(_lazily_of(item))


def among(item: Any, addresses: Collection[int]) -> list[Any]:
    """Return the objects at these addresses that the item refers to, holding none of its others."""
    return garbage.select(
        _lazily_of(item), lambda every: map(addresses.__contains__, map(id, every))
    )


def items_of(mapping: dict[Any, Any]) -> list[tuple[Any, Any]]:
    """Return a dict's pairs, or none if another thread changes it just then."""
    try:
        return list(dict.items(mapping))
    except RuntimeError:
        return []


def paths(starts: Iterable[int], following: Callable[[int], Iterable[int]]) -> Iterator[list[int]]:
    """Yield the shortest path to each node that the starts lead to, nearest first."""
    waiting = deque([start] for start in starts)
    seen = {path[0] for path in waiting}
    while waiting:
        yield (path := waiting.popleft())
        for node in filterfalse(seen.__contains__, following(path[-1])):
            seen.add(node)
            waiting.append([*path, node])
