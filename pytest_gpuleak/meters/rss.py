"""Resident memory and anonymous maps: coarse, but there on every system."""

from __future__ import annotations

import mmap
import re
import sys
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager

import psutil

from pytest_gpuleak.meters.base import HEAP, Channel, Layer, Peaks, Reading
from pytest_gpuleak.meters.support import host_helper, process

_RESIDENT = Channel("rss", "resident", "host", Layer.SYSTEM, HEAP, resolution=mmap.PAGESIZE)
_MAPPED = Channel("rss", "mapped", "host", Layer.ALLOCATOR, HEAP, resolution=mmap.PAGESIZE)
# Shared maps with no file behind them, which is what Python's mmap.mmap(-1, n) makes.
_SHARED = re.compile(
    rb"^(\w+)-(\w+) r..s \S+ \S+ \S+ +(?:/dev/zero|/memfd:|/SYSV|/dev/shm/|\[anon_shmem)", re.M
)
_LINUX = sys.platform == "linux"


class Rss(Peaks):
    name = "rss"
    kind = "host"
    groups = ("host",)
    resolution = mmap.PAGESIZE

    def open(self) -> None:
        self._process = psutil.Process()
        self._shared = (-1, 0)
        self._peak = self._high_water = self._mark_at_start = 0
        self.read()

    def read(self) -> Iterable[Reading]:
        if not _LINUX:
            return [(_RESIDENT, self._process.memory_info().rss)]
        # psutil opens files through builtins.open, which a wider fixture may have mocked.
        size, resident, data = process.page_counts()
        # `data` covers private maps. The rest is slow to list, and seldom changes size.
        if self._shared[0] != size - data:
            spans = _SHARED.findall(process.read_file("/proc/self/maps"))
            self._shared = size - data, sum(int(end, 16) - int(start, 16) for start, end in spans)
        return [
            (_RESIDENT, resident * mmap.PAGESIZE),
            (_MAPPED, data * mmap.PAGESIZE + self._shared[1]),
        ]

    def _process_peak(self) -> int:
        if sys.platform != "linux":
            return 0
        import resource

        # This figure is quick to get, but starts from that of the program that ran ours.
        mark = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
        if mark > self._mark_at_start > 0:
            return mark
        own = process.status_bytes("VmHWM")[0] or 0
        self._mark_at_start = mark
        return own

    def begin(self) -> None:
        self._peak, self._high_water = 0, self._process_peak()

    def _note(self, peaks: host_helper.Peaks) -> None:
        self._peak = max(self._peak, peaks.resident)

    def observe(self) -> AbstractContextManager[None]:
        return host_helper.poller.polling(self._note)

    def peaks(self) -> Mapping[Channel, int]:
        # The kernel's mark is never reset, so it is this test's only if this test moved it.
        high_water = self._process_peak()
        return {_RESIDENT: high_water if high_water > self._high_water else self._peak}


SOURCES = [Rss]
