"""Python's view of host.c. Without it readings are noisier and peaks coarser, nothing more."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from pytest_gpuleak import native


@functools.cache
def _library() -> ctypes.CDLL | None:
    try:
        library = native.load("host")
    except native.NotBuiltError:
        return None
    library.gpuleak_watch_start.restype = ctypes.c_void_p
    library.gpuleak_watch_stop.argtypes = (ctypes.c_void_p,)
    library.gpuleak_watch_stop.restype = ctypes.c_int64
    library.gpuleak_fill_tcache.restype = None
    # glibc keeps the threads' stacks for later ones: pay for them before any sample.
    for watch in [library.gpuleak_watch_start(None) for _ in range(2)]:
        library.gpuleak_watch_stop(watch)
    return library


def fill_tcache() -> None:
    if library := _library():
        library.gpuleak_fill_tcache()


@contextmanager
def polling(mallinfo2: object, report: Callable[[int], None]) -> Iterator[None]:
    """Report the peak of malloc's bytes in use, or with None of the resident set."""
    library = _library()
    watch = library.gpuleak_watch_start(mallinfo2) if library else None
    try:
        yield
    finally:
        if library:
            report(library.gpuleak_watch_stop(watch))
