"""Collecting garbage before a sample without paying for a full collection each time."""

from __future__ import annotations

import atexit
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter

_AFFORDABLE = 100  # a full collection is worth it after this many times its own cost
_clear_type_cache = getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache


_FROZEN_BY_PYTHON = 5000  # Python 3.12 keeps a few hundred immortal objects frozen


class _State:
    full_seconds = 0.02  # that a full collection takes
    last_full = perf_counter()
    seconds_since = 0.0  # that other collections have taken since
    survivors_died = False  # whether it found garbage
    froze = False  # whether what is frozen is our doing
    may_collect_all = True


def _ignore(unraisable: object) -> None:
    pass


def collect(generation: int = 2) -> int:
    """Collect what is not frozen. A finalizer's error would be put on an innocent test."""
    hook, sys.unraisablehook = sys.unraisablehook, _ignore
    began = perf_counter()
    try:
        return gc.collect(generation)
    finally:
        sys.unraisablehook = hook
        _State.seconds_since += perf_counter() - began


def is_full_collection_cheaper() -> bool:
    """Each collection walks all that has survived since `freeze`, so a leak makes them ever dearer.
    A full one and a new `freeze` mend that. But frozen cycles that die later pass for growth."""
    is_safe = _State.may_collect_all and not _State.survivors_died
    return is_safe and _State.seconds_since > 2 * _State.full_seconds


def _caller_froze() -> bool:
    return not _State.froze and gc.get_freeze_count() > _FROZEN_BY_PYTHON


@atexit.register  # frozen objects are never finalised, so a file among them is never flushed
def thaw() -> None:
    """Undo `freeze`. What the tests froze themselves stays frozen."""
    if _State.froze:
        _State.froze = False
        gc.unfreeze()


def leave_full_collections_to_the_caller() -> None:
    """For ranks: a finalizer may be a collective call, so none may collect by itself."""
    _State.may_collect_all = False


def collect_all() -> int:
    return collect_everything() if _State.may_collect_all else collect()


def collect_everything() -> int:
    thaw()
    began = perf_counter()
    found = collect()
    _State.last_full = perf_counter()
    _State.full_seconds = _State.last_full - began
    _State.seconds_since, _State.survivors_died = 0.0, found > 0
    return found


def freeze(may_collect_all: bool = True) -> int:
    """Collect what is young, then hide all that exists from later collections.

    Our collections keep resetting the counters that would trigger a full one, so from time to
    time this makes that one instead.
    """
    if _caller_froze():
        return collect()
    due = perf_counter() - _State.last_full > _AFFORDABLE * _State.full_seconds
    found = collect_all() if due and may_collect_all and _State.may_collect_all else collect(1)
    gc.freeze()
    _State.froze = True
    return found + collect()  # only the oldest generation's collection empties the free lists


def freeze_as_it_is() -> None:
    if not _caller_froze():
        gc.freeze()
        _State.froze = True


@contextmanager
def lent() -> Iterator[None]:
    """Let other code freeze and unfreeze. Afterwards everything is frozen, as it was."""
    theirs = _caller_froze()
    try:
        yield
    finally:
        collect()
        gc.freeze()
        _State.froze = not theirs


def recent() -> list[object]:
    """The tracked objects that are cheap to list: all since `freeze`, or else the youngest."""
    return gc.get_objects() if _State.froze else gc.get_objects(0) + gc.get_objects(1)


def everything() -> list[object]:
    """All tracked objects, the frozen ones too. Afterwards they are all frozen."""
    gc.unfreeze()
    found = gc.get_objects()
    gc.freeze()
    return found


def listed() -> list[object]:
    """All tracked objects. If none was frozen, none is afterwards."""
    return everything() if gc.get_freeze_count() > _FROZEN_BY_PYTHON else gc.get_objects()


def clear_caches() -> None:
    """The type cache holds on to attribute names, which looks like a slow leak."""
    _clear_type_cache()
