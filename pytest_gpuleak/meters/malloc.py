"""glibc's count of the bytes that malloc has handed out."""

from __future__ import annotations

import ctypes
import os
import re
import sys
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager

from pytest_gpuleak.meters.base import (
    HEAP,
    Channel,
    Layer,
    Peaks,
    Reading,
    UnavailableError,
)
from pytest_gpuleak.meters.support import host_helper, process
from pytest_gpuleak.meters.support.printout import Printout

_IN_USE = Channel("malloc", "heap", "host", Layer.LIVE, HEAP, native_heap=True)
_RESERVED = Channel("malloc", "heap", "host", Layer.RESERVED, HEAP, in_allocator=True)
_FIELDS = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
_WRITABLE = re.compile(rb'<aspace type="mprotect" size="(\d+)"/>\s*</malloc>')
_HOLES = re.compile(rb'<size from="(\d+)" to="\d+" total="\d+" count="(\d+)"/>')
_TESTS_PER_TIDYING, _MANY_HOLES, _PLUGGED_PER_TEST = 250, 100, 2048


class _Info2(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_size_t) for name in _FIELDS.split())


class _Info(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_uint32) for name in _FIELDS.split())


class Malloc(Peaks):
    name = "malloc"
    kind = "host"
    groups = ("host",)

    def open(self) -> None:
        if sys.platform != "linux" or "CS_GNU_LIBC_VERSION" not in os.confstr_names:
            raise UnavailableError("only glibc's malloc counts its bytes")
        libc = process.libc_with_the_gil()  # or other threads would allocate meanwhile
        self._wide = hasattr(libc, "mallinfo2")  # glibc 2.33 and later
        if not self._wide and not hasattr(libc, "mallinfo"):
            raise UnavailableError("only glibc's malloc counts its bytes")
        self._info = libc.mallinfo2 if self._wide else libc.mallinfo
        self._info.restype = _Info2 if self._wide else _Info
        self._last = {_IN_USE: 0, _RESERVED: 0}
        self._peak, self._caches = 0, host_helper.ThreadCaches()
        self._print, self._printout = libc.malloc_info, Printout(1 << 19)
        self._sizes, self._trimmed = (0, 0), 0
        self._tests, self._malloc, self._free = 0, libc.malloc, libc.free
        self._plugs, self._can_poll = 0, host_helper.can_poll_heap()
        libc.malloc.restype = ctypes.c_void_p
        # A preloaded allocator leaves glibc's counters still, or fills them its own way.
        size = 1 << 20
        before = dict(self.read())[_IN_USE]
        block = ctypes.c_void_p(libc.malloc(ctypes.c_size_t(size)))
        seen = dict(self.read())[_IN_USE] - before
        libc.free(block)
        if seen < size // 2 or process.loaded_library("libtcmalloc"):
            self.close()
            raise UnavailableError("another malloc has replaced glibc's")

    def close(self) -> None:
        while plug := self._plugs:
            self._plugs = ctypes.c_size_t.from_address(plug).value
            self._free(ctypes.c_void_p(plug))
        self._printout.close()

    def stop(self) -> None:
        self._tests += 1
        if not self._tests % _TESTS_PER_TIDYING:
            self._plug_holes(_TESTS_PER_TIDYING * _PLUGGED_PER_TEST)

    def _plug_holes(self, most_bytes: int) -> None:
        """Allocate the small free chunks of the main heap, until `close`. Each points to the last.

        A reading walks every free chunk. What pytest keeps of each test leaves two or three that
        nothing reuses, so without this each test would cost more than the one before.
        """
        report = self._printout.of(lambda stream: self._print(0, stream))
        rows = _HOLES.findall(report.partition(b"</sizes>")[0])
        for size, count in sorted((int(size) & ~15, int(count)) for size, count in rows):
            for _ in range(min(count, most_bytes // size) if count > _MANY_HOLES else 0):
                plug = self._malloc(ctypes.c_size_t(size - 8))  # a chunk has a header of 8 bytes
                ctypes.c_size_t.from_address(plug).value, self._plugs = self._plugs, plug
                most_bytes -= size

    def _still_mapped(self, arenas: int) -> int:
        """Bytes that threads' heaps have handed back to the system, but keep mapped."""
        try:
            sizes = arenas, process.page_counts().data
        except OSError:  # without /proc, no meter sees the maps either
            return 0
        if sizes != self._sizes:
            report = self._printout.of(lambda stream: self._print(0, stream))
            match = _WRITABLE.search(report[-200:])
            self._sizes, self._trimmed = sizes, max(int(match[1]) - arenas, 0) if match else 0
        return self._trimmed

    def read(self) -> Iterable[Reading]:
        self._caches.settle()
        info = self._info()
        in_use = info.uordblks + info.hblkhd - self._caches.size
        now = {_IN_USE: in_use, _RESERVED: info.arena + info.hblkhd}
        if self._wide:
            now[_RESERVED] += self._still_mapped(info.arena)
        else:  # these counters wrap at 4 GiB: take the nearest value
            for channel, last in self._last.items():
                now[channel] = last + (now[channel] - last + (1 << 31)) % (1 << 32) - (1 << 31)
            self._last = now
        return now.items()

    def begin(self) -> None:
        self._peak = 0

    def _note(self, peaks: host_helper.Peaks) -> None:
        self._peak = max(self._peak, peaks.heap - self._caches.size)

    def observe(self) -> AbstractContextManager[None]:
        return host_helper.poller.polling(self._note)

    def peaks(self) -> Mapping[Channel, int]:
        return {_IN_USE: self._peak} if self._can_poll else {}


SOURCES = [Malloc]
