"""Collecting garbage before a sample without paying for a full collection each time."""

from __future__ import annotations

import atexit
import gc
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import chain, compress, repeat
from operator import and_, is_not
from time import perf_counter
from typing import Any

_AFFORDABLE = 100  # a full collection is worth it after this many times its own cost
_clear_type_cache = getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache

# The generations whose collection moves its survivors into the oldest one.
_PROMOTING = slice(1 if sys.version_info < (3, 14) else 0, None)
_FROZEN_BY_PYTHON = 5000  # Python 3.12 keeps a few hundred immortal objects frozen


class _State:
    full_seconds = 0.02  # that a full collection takes
    last_full = perf_counter()
    seconds_since = 0.0  # that other collections have taken since
    survivors_died = False  # whether it found garbage
    froze = False  # whether what is frozen is our doing
    promotions = 0  # at the end of the latest `freeze`
    were_promoted = True  # between the two latest
    may_collect_all = True
    was_frozen_again = False  # after a full collection by the program, since our last one
    is_collecting = has_thawed_for_the_program = False


def _ignore(unraisable: object) -> None:
    pass


def collect(generation: int = 2) -> int:
    """Collect what is not frozen. A finalizer's error would be put on an innocent test."""
    hook, sys.unraisablehook = sys.unraisablehook, _ignore
    began, _State.is_collecting = perf_counter(), True
    try:
        return gc.collect(generation)
    finally:
        _State.is_collecting = False
        sys.unraisablehook = hook
        _State.seconds_since += perf_counter() - began


def is_full_collection_cheaper() -> bool:
    """Each collection walks all that has survived since `freeze`, so a leak makes them ever dearer.
    A full one and a new `freeze` mend that. But frozen cycles that die later pass for growth."""
    is_safe = _State.may_collect_all and not _State.survivors_died
    return is_safe and _State.seconds_since > 2 * _State.full_seconds


def last_full_collection_found_any() -> bool:
    return _State.survivors_died


def _caller_froze() -> bool:
    return not _State.froze and gc.get_freeze_count() > _FROZEN_BY_PYTHON


@atexit.register  # frozen objects are never finalised, so a file among them is never flushed
def thaw() -> None:
    """Undo `freeze`. What the tests froze themselves stays frozen."""
    if _State.froze:
        _State.froze = False
        gc.unfreeze()


def thaw_for_the_program(phase: str, info: dict[str, int]) -> None:
    """For `gc.callbacks`: a program's own full collection must free what it would without us."""
    if phase == "start" and info["generation"] == 2 and not _State.is_collecting:
        _State.has_thawed_for_the_program = _State.froze
        thaw()
    elif phase == "stop" and _State.has_thawed_for_the_program:
        _State.has_thawed_for_the_program, _State.was_frozen_again = False, True
        freeze_as_it_is()


def collect_what_the_program_froze() -> None:
    """Free what we were using when the program last collected, which froze it.

    Its next collection would free that, and the drop would hide its growth.
    """
    if _State.was_frozen_again and _State.froze:
        collect_all()
        freeze_as_it_is()


def leave_full_collections_to_the_caller() -> None:
    """For ranks: a finalizer may be a collective call, so none may collect by itself."""
    _State.may_collect_all = False


def may_collect_all() -> bool:
    return _State.may_collect_all


def collect_all() -> int:
    return collect_everything() if _State.may_collect_all else collect()


def collect_everything() -> int:
    thaw()
    began = perf_counter()
    found = collect()
    _State.last_full = perf_counter()
    _State.full_seconds = _State.last_full - began
    _State.seconds_since, _State.survivors_died = 0.0, found > 0
    _State.was_frozen_again = False
    return found


def freeze(may_collect_all: bool = True) -> int:
    """Collect what is young, then hide all that exists from later collections.

    Our collections keep resetting the counters that would trigger a full one, so from time to
    time this makes that one instead.
    """
    if _caller_froze():
        return collect()
    _State.were_promoted = _promotions() != _State.promotions
    due = perf_counter() - _State.last_full > _AFFORDABLE * _State.full_seconds
    found = collect_all() if due and may_collect_all and _State.may_collect_all else collect(1)
    gc.freeze()
    _State.froze = True
    found += collect()  # only the oldest generation's collection empties the free lists
    _State.promotions = _promotions()
    return found


def _promotions() -> int:
    return sum(generation["collections"] for generation in gc.get_stats()[_PROMOTING])


def may_have_frozen_new_garbage() -> bool:
    """Return whether objects made between the two latest calls of `freeze` escaped its collection.

    They can do so only by surviving one of the interpreter's own collections meanwhile.
    """
    return _State.were_promoted


def freeze_as_it_is() -> None:
    if not _caller_froze():
        gc.freeze()
        _State.froze = True


def select(objects: Iterable[Any], is_wanted: Callable[[list[Any]], Iterable[object]]) -> list[Any]:
    """Return some of the objects, in a way that lets no other thread see references to the others.

    A thread inside `tuple(generator)` dies if anything else refers to its tuple, and one that
    resizes an array fails likewise. So both arguments must be lazy and written in C. They are then
    gone through in a single step, which no thread interrupts.
    """
    every: list[Any] = []
    filling, emptying = map(every.extend, [objects]), map(list.clear, [every])
    wanted = compress(every, is_wanted(every))
    return list(chain(filter(None, filling), wanted, filter(None, emptying)))


def _without_tuples(objects: Iterator[Any], addresses: Collection[int] | None) -> list[Any]:
    def is_wanted(every: list[Any]) -> Iterable[object]:
        is_no_tuple = map(is_not, map(type, every), repeat(tuple))
        if addresses is None:
            return is_no_tuple
        return map(and_, is_no_tuple, map(addresses.__contains__, map(id, every)))

    found = select(objects, is_wanted)
    # The list may have listed itself, and such a cycle would keep all the others alive.
    others = list(compress(found, map(is_not, found, repeat(found))))
    found.clear()
    return others


def _tracked(*generations: int | None) -> Iterator[Any]:
    return chain.from_iterable(map(gc.get_objects, generations))


def recent() -> list[Any]:
    """Return the tracked objects that are cheap to list: all since `freeze`, or the youngest."""
    return _without_tuples(_tracked(None) if _State.froze else _tracked(0, 1), None)


def unfrozen() -> list[Any]:
    """Return all tracked objects that are not frozen, but for tuples."""
    return _without_tuples(_tracked(None), None)


def listed(addresses: Collection[int] | None = None) -> list[Any]:
    """Return all tracked objects, or those at these addresses, but for tuples.

    What the program froze is left out, since there is no way to freeze only that again.
    """
    had_frozen = _State.froze
    thaw()
    found = _without_tuples(_tracked(None), addresses)
    if had_frozen:
        freeze_as_it_is()
    return found


def clear_caches() -> None:
    """The type cache holds on to attribute names, which looks like a slow leak."""
    _clear_type_cache()
