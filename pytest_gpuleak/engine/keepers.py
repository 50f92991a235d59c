"""Containers that look like a leak while they fill, but have a bound."""

from __future__ import annotations

import gc
import sys
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from pytest_gpuleak.explain import names

_SHARED = (ModuleType, FunctionType, BuiltinFunctionType, CodeType)
_MOST_OBJECTS = 1_000_000
_CURSORS_PER_SWEEP = 200


class Keeper(NamedTuple):
    name: str
    size: Callable[[], int]
    contents: Callable[[], Sequence[object]]
    bound: int | None = None  # None: it lets go at a tear-down
    intake: Callable[[], int] | None = None  # entries ever added, where that is known

    def entered(self) -> int:
        return (self.intake or self.size)()


def _cache_keeper(cache: Any) -> Keeper:
    return Keeper(
        f"the lru_cache of {cache.__dict__.get('__qualname__', 'a function')}",
        lambda: cache.cache_info().currsize,
        lambda: [cache],
        cache.cache_info().maxsize,
        lambda: cache.cache_info().misses,
    )


def _sequence_keeper(name: str, items: Collection[object], bound: int | None) -> Keeper:
    return Keeper(name, items.__len__, lambda: list(items), bound)


def _keepers_among(objects: Iterable[Any]) -> Iterator[Keeper]:
    connection = getattr(sys.modules.get("_sqlite3"), "Connection", ())
    for item in objects:
        if type(item) is deque and item.maxlen:
            yield _sequence_keeper("a deque", item, item.maxlen)
        elif names.bound_of(item):
            yield _cache_keeper(item)
        elif issubclass(type(item), connection):  # it lists even cursors that are long gone
            for part in gc.get_referents(item):
                if type(part) is list:
                    yield _sequence_keeper("sqlite3's list of cursors", part, _CURSORS_PER_SWEEP)


def _is_shared(item: Any) -> bool:
    """Code and declared classes. A class made on the fly belongs to whatever holds it."""
    if issubclass(type(item), type):
        return names.is_declared(item)
    return issubclass(type(item), _SHARED)


def _weigh(roots: Iterable[object]) -> tuple[int, int]:
    """The bytes, and the GPU libraries' objects, that the roots hold."""
    seen: set[int] = set()
    size = on_gpu = 0
    waiting = list(roots)
    while waiting and len(seen) < _MOST_OBJECTS:
        item = waiting.pop()
        if id(item) in seen:
            continue
        seen.add(id(item))
        if not _is_shared(item):
            on_gpu += names.is_gpu_object(item)
            try:
                size += sys.getsizeof(item)
            except Exception:
                size += object.__sizeof__(item)
            waiting += gc.get_referents(item)
    return size, on_gpu


class Survey:
    """What every keeper had taken in, at one moment of a confirmation."""

    def __init__(self, objects: Iterable[Any], others: Iterable[Keeper]) -> None:
        keepers = [*others, *_keepers_among(objects)]
        self._before = [(keeper, keeper.entered()) for keeper in keepers]

    def excuse(self, grown: float, runs: int, on_host: bool) -> str | None:
        """Name the keeper that has taken in most of what was gained since the survey.

        A full cache still grows while this test's entries push out smaller ones. One that has
        turned over well before the end explains nothing.
        """
        filling = [
            (keeper, min(gained, keeper.size()))
            for keeper, before in self._before
            if runs / 16 < (gained := keeper.entered() - before) < 1.5 * (keeper.bound or gained)
            and keeper.size()
        ]
        if not filling:
            return None
        # Entries share objects, so all are weighed together.
        size, on_gpu = _weigh(item for keeper, _ in filling for item in keeper.contents())
        new_share = max(gained / keeper.size() for keeper, gained in filling)
        # The older entries may weigh less than their share.
        held, needed = (size, grown / 2) if on_host else (on_gpu, runs / 2)
        if held * min(1, 2.5 * new_share) < needed:
            return None
        keeper, gained = max(filling, key=lambda entry: entry[1])
        if keeper.bound is None:
            return f"{keeper.name} keeps what it makes until its own tear-down"
        added = f"this test added {gained:,} of {keeper.bound:,} entries"
        return f"{keeper.name} is still filling ({added})"
