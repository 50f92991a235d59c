"""Host pages that cannot be swapped, as the kernel counts them."""

from __future__ import annotations

import mmap
import sys
from collections.abc import Iterable

from pytest_gpuleak.meters.base import Channel, Layer, Reading, Source, UnavailableError
from pytest_gpuleak.meters.support import process

_CHANNELS = [
    Channel("locked", label, "pinned", Layer.SYSTEM, resolution=mmap.PAGESIZE, host_cost=1.5)
    for label in ("locked pages", "pinned pages")
]


class Locked(Source):
    name = "locked"
    kind = "pinned"
    resolution = mmap.PAGESIZE
    on_device = False

    def open(self) -> None:
        if sys.platform != "linux" or not self.read():
            raise UnavailableError("only Linux counts a process's locked and pinned pages")

    def read(self) -> Iterable[Reading]:
        sizes = zip(_CHANNELS, process.status_bytes("VmLck", "VmPin"), strict=True)
        return [(channel, size) for channel, size in sizes if size is not None]


SOURCES = [Locked]
