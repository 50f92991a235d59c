"""Apache Arrow's default memory pool, which has an allocator of its own."""

from __future__ import annotations

from collections.abc import Iterable

from pytest_gpuleak.meters.base import Channel, IdleError, Layer, Reading, Source
from pytest_gpuleak.meters.support import imports

_LIVE = Channel("arrow", "pool", "host", Layer.LIVE, "arrow")


class Arrow(Source):
    name = "arrow"
    kind = "host"
    groups = ("host",)
    module = "pyarrow"
    waits_for = "the tests did not import pyarrow"

    def probe(self) -> bool:
        imports.require_installed("pyarrow")
        return False

    def read(self) -> Iterable[Reading]:
        pool = imports.imported("pyarrow.lib").default_memory_pool()
        if pool.backend_name == "system":
            raise IdleError("Arrow allocates through malloc, which has its own meter")
        return [(_LIVE, pool.bytes_allocated())]


SOURCES = [Arrow]
