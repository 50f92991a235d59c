"""Python's view of libgpuleak_host. Without it readings are noisier and peaks coarser."""

from __future__ import annotations

import ctypes
import functools
import os
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from pytest_gpuleak import native


class Peaks(NamedTuple):
    """In bytes; 0 if there was no time to look."""

    heap: int
    resident: int


@functools.cache
def _library() -> ctypes.CDLL | None:
    try:
        library = native.load("host")
    except native.NotBuiltError:
        return None
    with_the_gil = ctypes.PyDLL(library._name)  # for a reading of the heap, as in its meter
    for name in ("gpuleak_thread_cache_fill", "gpuleak_thread_caches_bytes"):
        setattr(library, name, with_the_gil[name])
    library.gpuleak_thread_caches_bytes.restype = ctypes.c_int64
    library.gpuleak_poller_start.restype = ctypes.c_void_p
    library.gpuleak_poller_watch.argtypes = ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p
    library.gpuleak_poller_end.argtypes = (ctypes.c_void_p,)
    # glibc keeps a thread's stack for the next one: pay for it before any sample.
    library.gpuleak_poller_end(library.gpuleak_poller_start(None))
    return library


class ThreadCaches:
    """Freed chunks that glibc keeps for each thread, and counts as in use.

    Attributes:
        size: the bytes in them all at the latest `settle`; 0 if they cannot be measured.
    """

    def __init__(self) -> None:
        version = tuple(map(int, filter(None, platform.libc_ver()[1].split(".")[:2])))
        # Two more than a bin takes: 7 chunks, or 16 in newer and in tuned ones.
        self._depth = 9 if version < (2, 42) and "GLIBC_TUNABLES" not in os.environ else 18
        library = _library()
        self._can_measure = bool(library and library.gpuleak_thread_caches_find())
        self.size = 0

    def settle(self) -> None:
        """Fill this thread's cache, and measure them all."""
        if library := _library():
            library.gpuleak_thread_cache_fill(self._depth)
            size = library.gpuleak_thread_caches_bytes(self._depth) if self._can_measure else 0
            if size >= 0:
                self.size = size


def can_poll_heap() -> bool:
    return bool(_library()) and hasattr(ctypes.CDLL(None), "mallinfo2")  # glibc 2.33 and later


def library_changes() -> int | None:
    """A number that changes whenever a shared library is loaded or unloaded."""
    library = _library()
    return library.gpuleak_library_changes() if library else None


class _Poller:
    """The one thread that polls for all host meters, and for checks inside checks.

    It lives only during a repeat, so that a test's own run finds no thread of ours.
    """

    def __init__(self) -> None:
        self.was_cut_short = False  # in the latest run that was polled
        self._thread: int | None = None
        self._reports: list[Callable[[Peaks], None]] = []
        self._peaks = (ctypes.c_int64 * 2)()

    def _update(self, library: ctypes.CDLL, watching: bool) -> None:
        is_whole = library.gpuleak_poller_watch(self._thread, watching, self._peaks)
        self.was_cut_short = not is_whole
        peaks = Peaks(*self._peaks)
        for report in self._reports:
            report(peaks)

    def _start(self) -> None:
        if (library := _library()) and not self._thread:
            mallinfo2 = getattr(ctypes.CDLL(None), "mallinfo2", None)
            self._thread = library.gpuleak_poller_start(mallinfo2)

    def _end(self) -> None:
        if (library := _library()) and not self._reports:
            library.gpuleak_poller_end(self._thread)
            self._thread = None

    @contextmanager
    def polling(self, report: Callable[[Peaks], None]) -> Iterator[None]:
        """`report` gets the peaks of one stretch after another, the last on leaving."""
        if not (library := _library()):
            yield
            return
        self._start()
        self._update(library, watching=True)
        self._reports.append(report)
        try:
            yield
        finally:
            self._update(library, watching=len(self._reports) > 1)
            self._reports.remove(report)
            self._end()


poller = _Poller()
