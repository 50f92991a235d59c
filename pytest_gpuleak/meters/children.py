"""The host memory of child processes that live on, such as the workers of a pool."""

from __future__ import annotations

import mmap
from collections.abc import Iterable
from contextlib import suppress

import psutil

from pytest_gpuleak.meters.base import CHILDREN, Channel, Layer, Reading, Source
from pytest_gpuleak.meters.support import children
from pytest_gpuleak.units import KIB

_RESIDENT = Channel(
    "children",
    "child processes",
    "host",
    Layer.SYSTEM,
    CHILDREN,
    resolution=mmap.PAGESIZE,
    wander=16 * KIB,
    held_by=children.HOLDER,
)


class Children(Source):
    name = "children"
    kind = "host"
    resolution = mmap.PAGESIZE
    waits_for = "no child process outlived a test"

    def open(self) -> None:
        self._growth = children.Growth()

    def read(self) -> Iterable[Reading]:
        sizes = {}
        for pid in children.descendants():
            with suppress(psutil.Error):
                memory = psutil.Process(pid).memory_info()
                if memory.rss:  # else it has ended
                    sizes[pid] = memory.rss - getattr(memory, "shared", 0)
        return [(_RESIDENT, self._growth.add(sizes))] if sizes else []


SOURCES = [Children]
