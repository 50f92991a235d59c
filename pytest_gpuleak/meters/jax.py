"""The allocator of JAX's GPU backend."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from pytest_gpuleak.meters.base import (
    HEAP,
    Block,
    Caches,
    Channel,
    IdleError,
    NativeCache,
    Peaks,
    Reading,
    Trace,
    Tracer,
)
from pytest_gpuleak.meters.support import imports
from pytest_gpuleak.meters.support.gpu_library import GpuLibrary

_DISPATCH_ENTRY_BYTES = 8192  # for one signature of a jitted function; 1,600 are usual
_CALLBACK_BYTES_PER_ALLOCATION = 512  # records of 80 bytes; two or three are usual
_ALIGNMENT = 256


class Jax(GpuLibrary, Peaks, Caches, Tracer):
    name = "jax"
    rocm_build = "jax_plugins/xla_rocm*"

    def open(self) -> None:
        self._marks: dict[Channel, int] = {}

    def _stats(self) -> dict[int, dict[str, Any]]:
        imports.imported("jax")
        # jax.devices() would start the backends.
        backends = list(imports.imported("jax._src.xla_bridge")._backends.values())
        devices = [
            d for backend in backends for d in backend.local_devices() if d.platform == "gpu"
        ]
        stats = {d.local_hardware_id: found for d in devices if (found := d.memory_stats())}
        if not stats:
            raise IdleError(self.waits_for)
        return stats

    def _live(self, device: int, stats: dict[str, Any]) -> Channel:
        return self.live(device, in_allocator="pool_bytes" not in stats)

    def settle(self) -> str | None:
        self._stats()
        return super().settle()

    def glance(self) -> Iterable[Reading]:
        readings = []
        for device, stats in self._stats().items():
            readings.append((self._live(device, stats), stats["bytes_in_use"]))
            if "pool_bytes" in stats:
                readings.append((self.reserved(device), stats["pool_bytes"]))
        return readings

    def read(self) -> Iterable[Reading]:
        readings = self.glance()
        # The pinned pool has no statistics, so its arrays are counted.
        pinned = sum(a.nbytes for a in self._arrays() if a.sharding.memory_kind == "pinned_host")
        return [*readings, (self.pinned()[0], pinned)]

    def _arrays(self) -> list[Any]:
        backends = imports.imported("jax._src.xla_bridge")._backends.values()
        return [
            a for backend in backends if backend.platform == "gpu" for a in backend.live_arrays()
        ]

    @contextmanager
    def trace(self, channel: Channel) -> Iterator[Trace]:
        def survivors() -> Iterable[Block]:
            blocks = {}  # several arrays may share a buffer
            for array in self._arrays():
                with suppress(RuntimeError, ValueError):  # it is deleted, or on several devices
                    (device,) = array.sharding.device_set
                    is_pinned = array.sharding.memory_kind == "pinned_host"
                    if channel.device == (None if is_pinned else device.local_hardware_id):
                        size = -(-array.on_device_size_in_bytes() // _ALIGNMENT) * _ALIGNMENT
                        address = array.unsafe_buffer_pointer()
                        blocks[address] = Block((), size, address=address, owner=id(array))
            return blocks.values()

        yield Trace(survivors)

    def _high_water(self) -> dict[Channel, int]:
        return {self._live(d, s): s.get("peak_bytes_in_use", 0) for d, s in self._stats().items()}

    def begin(self) -> None:
        self._marks = {}
        self._marks = self._high_water()

    def peaks(self) -> Mapping[Channel, int]:
        return {c: mark for c, mark in self._high_water().items() if mark > self._marks.get(c, 0)}

    def ceilings(self) -> Mapping[Channel, int]:
        return self._marks

    def caches(self) -> Iterator[NativeCache]:
        def allocations() -> int:
            return sum(stats.get("num_allocs", 0) for stats in self._stats().values())

        for name, cache in vars(imports.imported("jax._src.pjit")).items():
            if type(cache).__name__ == "PjitFunctionCache":
                yield NativeCache(
                    f"jax._src.pjit.{name}",
                    cache.size,
                    cache.capacity(),
                    lambda channel: channel.api == HEAP,
                    "jax.clear_caches()",
                    _DISPATCH_ENTRY_BYTES,
                )
        # XLA keeps a record of each callback on a stream, and drops the spent ones every few
        # seconds. It does not count them, but they come with allocations.
        yield NativeCache(
            "jaxlib.stream_callbacks",
            allocations,
            None,
            lambda channel: channel.api == HEAP,
            largest_entry=_CALLBACK_BYTES_PER_ALLOCATION,
        )


SOURCES = [Jax]
