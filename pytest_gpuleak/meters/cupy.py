"""CuPy's pools: the default ones, a test's own, the stream-ordered and the pinned."""

from __future__ import annotations

import ctypes
import gc
import itertools
import sys
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any

from pytest_gpuleak.meters.base import (
    Block,
    Caches,
    Channel,
    IdleError,
    NativeCache,
    Peaks,
    Pools,
    Reading,
    Trace,
    Tracer,
)
from pytest_gpuleak.meters.support import cuda_driver, imports
from pytest_gpuleak.meters.support.gpu_library import GpuLibrary
from pytest_gpuleak.meters.support.high_water import HighWater
from pytest_gpuleak.meters.support.stacks import current_stack

_FINISHED_EVENT = SimpleNamespace(done=True)


def _containers(owner: object) -> list[Any]:
    """A Cython object's private lists, sets and dicts."""
    return [part for part in gc.get_referents(owner) if isinstance(part, (tuple, list, set, dict))]


class Cupy(GpuLibrary, Peaks, Pools, Tracer, Caches):
    name = "cupy"
    rocm_build = "*[cC]u[pP]y*rocm*-info"
    is_intrusive = is_per_thread = True

    def open(self) -> None:
        # One pool per device. Their owner's own methods would start CUDA, and see one device.
        self._pools: weakref.WeakSet[Any] = weakref.WeakSet()
        self._pinned_pools: weakref.WeakSet[Any] = weakref.WeakSet()
        self._stream_ordered = False
        self._hooked: ExitStack | None = None
        self._peaks = HighWater()
        self._traced: dict[int, tuple[int, Block]] | None = None
        self._serials = itertools.count()

    def begin(self) -> None:
        self._peaks.reset()

    def start(self) -> None:
        cupy = imports.imported("cupy")
        if self._hooked is None:
            self._hooked = ExitStack()
            self._hooked.enter_context(self._hook(cupy))

    def stop(self) -> None:
        if self._hooked is not None:
            self._hooked.close()
            self._hooked = None

    def _hook(self, cupy: Any) -> Any:
        """Shows us whichever pool the test allocates from."""
        if not hasattr(self, "_hook_object"):
            self._hook_object = type(
                "Hook",
                (cupy.cuda.MemoryHook,),
                {
                    "name": f"pytest-gpuleak-{id(self)}",
                    "malloc_postprocess": staticmethod(self._allocated),
                    "free_postprocess": staticmethod(self._freed),
                },
            )()
        return self._hook_object

    def _allocated(self, *, device_id: int, mem_size: int, pmem_id: int, **_: int) -> None:
        # CuPy passes only the id of the block, which it keeps alive during this call.
        block = ctypes.cast(pmem_id, ctypes.py_object).value if pmem_id else None
        pool = block.pool() if hasattr(block, "pool") else None  # type: ignore[union-attr]
        if pool is None:
            return
        self._pools.add(pool)
        self._peaks.note(self._pool_sizes())
        if self._traced is not None:
            stack, serial = current_stack(sys._getframe(1)), next(self._serials)
            self._traced[pmem_id] = device_id, Block(stack, mem_size, serial=serial, owner=pmem_id)

    def _freed(self, *, pmem_id: int, **_: int) -> None:
        if self._traced is not None:
            self._traced.pop(pmem_id, None)

    def rescan(self, objects: Sequence[Any]) -> None:
        cuda = imports.imported("cupy").cuda
        for found in objects:
            if type(found) is cuda.memory.SingleDeviceMemoryPool:
                self._pools.add(found)
            elif type(found) is cuda.PinnedMemoryPool:
                self._pinned_pools.add(found)
            elif type(found) is cuda.MemoryAsyncPool or (
                type(found) is cuda.MemoryPointer and type(found.mem) is cuda.MemoryAsync
            ):
                self._stream_ordered = True

    def settle(self) -> str | None:
        cupy = imports.imported("cupy")
        busy = super().settle()
        # CuPy keeps a transfer's pinned buffer until the next transfer looks at its event.
        cupy.cuda.pinned_memory._add_to_watch_list(_FINISHED_EVENT, None)
        return busy

    def _pool_sizes(self) -> Counter[Channel]:
        sizes: Counter[Channel] = Counter()
        for pool in self._pools:
            if reserved := pool.total_bytes():
                sizes[self.live(pool._device_id)] += pool.used_bytes()
                sizes[self.reserved(pool._device_id)] += reserved
        return sizes

    def read(self) -> Iterable[Reading]:
        cupy = imports.imported("cupy")
        installed = getattr(cupy.cuda.get_allocator(), "__self__", None)
        found = [cupy.get_default_pinned_memory_pool(), installed]
        for owner in (cupy.get_default_memory_pool(), installed):
            for part in _containers(owner) if isinstance(owner, cupy.cuda.MemoryPool) else ():
                found += part.values() if isinstance(part, dict) else part
        self.rescan(found)
        devices = {pool._device_id for pool in self._pools if self.api == "rocm"}
        if self.api == "cuda" and cuda_driver.is_started():
            devices.update(cuda_driver.active_devices())
        sizes = self._pool_sizes()
        if not devices and not sizes:
            raise IdleError(self.waits_for)
        for device in devices:
            sizes.update({self.live(device): 0, self.reserved(device): 0})
            if self._stream_ordered and self.api == "cuda":
                sizes.update(self._stream_ordered_sizes(cupy.cuda.runtime, device))
        sizes.update(self._pinned_sizes())
        return sizes.items()

    def _stream_ordered_sizes(self, runtime: Any, device: int) -> dict[Channel, int]:
        pool = runtime.deviceGetMemPool(device)
        live = self.live(device, "stream-ordered", in_allocator=True)
        reserved = self.reserved(device, "stream-ordered", in_allocator=False)
        return {
            live: runtime.memPoolGetAttribute(pool, runtime.cudaMemPoolAttrUsedMemCurrent),
            reserved: runtime.memPoolGetAttribute(pool, runtime.cudaMemPoolAttrReservedMemCurrent),
        }

    def _pinned_sizes(self) -> dict[Channel, int]:
        """The pool has no byte counter. It keeps free blocks in lists, and used ones bare."""
        used = free = 0
        for pool in self._pinned_pools:
            for part in _containers(pool):
                for entry in list(part.values() if isinstance(part, dict) else part):
                    if isinstance(entry, list):
                        free += sum(block.size for block in entry)
                    else:
                        used += entry.size
        return dict(zip(self.pinned(), (used, used + free), strict=True))

    def caches(self) -> Iterator[NativeCache]:
        if self._pools:  # else asking for the cache would start the device
            plans = imports.imported("cupy.fft._cache").get_plan_cache()
            if plans.get_size() > 0:  # -1 is no limit
                yield NativeCache(
                    "cupy.fft.config.plan_cache",
                    plans.get_curr_size,
                    plans.get_size(),
                    lambda channel: channel.kind != "pinned",
                    "cupy.fft.config.get_plan_cache().set_size()",
                    holder=plans,
                )

    def peaks(self) -> Mapping[Channel, int]:
        return self._peaks.marks()

    @contextmanager
    def trace(self, channel: Channel) -> Iterator[Trace | None]:
        if channel != self.live(channel.device):  # type: ignore[arg-type]
            yield None
            return
        blocks = self._traced = {} if self._traced is None else self._traced
        try:
            yield Trace(lambda: [b for at, b in list(blocks.values()) if at == channel.device])
        finally:
            self._traced = None


SOURCES = [Cupy]
