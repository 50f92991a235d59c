"""Collecting garbage before a sample without paying for a full collection each time."""

from __future__ import annotations

import gc
import sys
from time import perf_counter

_AFFORDABLE = 25  # a full collection is worth it after this many times its own cost
_clear_type_cache = getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache


class _Full:
    seconds = 0.02
    last = perf_counter()


def full_is_cheap_beside(seconds: float) -> bool:
    return seconds > _AFFORDABLE * _Full.seconds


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


def collect_young() -> int:
    """What a run has just dropped.

    Our collections keep resetting the counters that would trigger a full one, so from time
    to time this makes that one instead.
    """
    if full_is_cheap_beside(perf_counter() - _Full.last):
        return collect_all()
    return collect(1)


def clear_caches() -> None:
    """The type cache holds on to attribute names, which looks like a slow leak."""
    _clear_type_cache()
