"""Containers that look like a leak while they fill, but have a bound."""

from __future__ import annotations

import functools
import gc
import sys
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from pytest_gpuleak.explain.names import is_gpu_object

_LRU_CACHE = type(functools.lru_cache(len))
_SHARED = (type, ModuleType, FunctionType, BuiltinFunctionType, CodeType)
_MOST_OBJECTS = 500_000


class Keeper(NamedTuple):
    name: str
    size: Callable[[], int]
    contents: Callable[[], Sequence[object]]
    bound: int | None = None  # None: it lets go at a tear-down


def _cache_keeper(cache: Any) -> Keeper:
    name = f"the lru_cache of {cache.__dict__.get('__qualname__', 'a function')}"
    return Keeper(name, lambda: cache.cache_info().currsize, lambda: [cache], cache.cache_info()[2])


def _weigh(roots: Iterable[object]) -> tuple[int, int]:
    """The bytes, and the GPU libraries' objects, that the roots hold."""
    seen: set[int] = set()
    size = on_gpu = 0
    waiting = list(roots)
    while waiting and len(seen) < _MOST_OBJECTS:
        item = waiting.pop()
        if id(item) in seen or issubclass(type(item), _SHARED):
            continue
        seen.add(id(item))
        on_gpu += is_gpu_object(item)
        try:
            size += sys.getsizeof(item)
        except Exception:
            size += object.__sizeof__(item)
        waiting += gc.get_referents(item)
    return size, on_gpu


class Survey:
    """Every keeper's size at one moment of a confirmation."""

    def __init__(self, objects: Iterable[Any], others: Iterable[Keeper]) -> None:
        keepers = list(others)
        for item in objects:
            if type(item) is _LRU_CACHE and item.cache_info().maxsize:
                keepers.append(_cache_keeper(item))
            elif type(item) is deque and item.maxlen:
                contents = functools.partial(list[object], item)
                keepers.append(Keeper("a deque", item.__len__, contents, item.maxlen))
        self._sizes = [(keeper, keeper.size()) for keeper in keepers]

    def excuse(self, grown: float, runs: int, on_host: bool) -> str | None:
        """Name the keeper that has taken in most of what was gained since the survey."""
        filling = [
            (keeper, before, now)
            for keeper, before in self._sizes
            if (now := keeper.size()) > before and (keeper.bound is None or now < keeper.bound)
        ]
        if not filling:
            return None
        size, on_gpu = _weigh(item for keeper, _, _ in filling for item in keeper.contents())
        gained = sum(now - before for _, before, now in filling)
        new_share = gained / sum(now for _, _, now in filling)
        if (size * new_share < grown / 2) if on_host else (on_gpu * new_share < runs / 2):
            return None
        keeper, _, now = max(filling, key=lambda entry: entry[2] - entry[1])
        if keeper.bound is None:
            return f"{keeper.name} keeps what it makes until its own tear-down"
        return f"{keeper.name} is still filling ({now:,} of {keeper.bound:,} entries)"
