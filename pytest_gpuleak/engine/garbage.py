"""Collecting garbage before a sample without paying for a full collection each time."""

from __future__ import annotations

import gc
import sys
from time import perf_counter

_AFFORDABLE = 100  # a full collection is worth it after this many times its own cost
_clear_type_cache = getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache


class _Full:
    seconds = 0.02
    last = perf_counter()


def _ignore(unraisable: object) -> None:
    pass


def collect(generation: int = 2) -> int:
    """Collect what is not frozen. A finalizer's error would be put on an innocent test."""
    hook, sys.unraisablehook = sys.unraisablehook, _ignore
    try:
        return gc.collect(generation)
    finally:
        sys.unraisablehook = hook


def collect_all() -> int:
    gc.unfreeze()
    began = perf_counter()
    found = collect()
    _Full.last = perf_counter()
    _Full.seconds = _Full.last - began
    return found


def freeze(may_collect_all: bool = True) -> int:
    """Collect what is young, then hide all that exists from later collections.

    Our collections keep resetting the counters that would trigger a full one, so from time to
    time this makes that one instead.
    """
    due = may_collect_all and perf_counter() - _Full.last > _AFFORDABLE * _Full.seconds
    found = collect_all() if due else collect(1)
    gc.freeze()
    return found + collect()  # only the oldest generation's collection empties the free lists


def clear_caches() -> None:
    """The type cache holds on to attribute names, which looks like a slow leak."""
    _clear_type_cache()
