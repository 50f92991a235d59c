"""Numba's CUDA allocations, whose frees it defers."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from pytest_gpuleak.meters.base import Block, Channel, IdleError, Reading, Trace, Tracer
from pytest_gpuleak.meters.support import cuda_driver, imports
from pytest_gpuleak.meters.support.gpu_library import GpuLibrary


class Numba(GpuLibrary, Tracer):
    name = "numba"

    def _contexts(self) -> dict[int, Any]:
        imports.imported("numba")
        driver = imports.imported("numba.cuda.cudadrv.driver").driver
        devices = getattr(driver, "devices", {})  # Numba's simulator has none
        contexts = {
            int(device.id): device.primary_context
            for device in devices.values()
            if device.primary_context is not None
        }
        if not contexts:
            raise IdleError(self.waits_for)
        active = cuda_driver.active_devices()
        return {device: context for device, context in contexts.items() if device in active}

    def settle(self) -> str | None:
        contexts = self._contexts()
        if busy := super().settle():
            return busy  # freeing would wait for the device, with no bound
        for device, context in contexts.items():
            with cuda_driver.on_device(device):
                # Both leave alone what the tests have deferred on purpose.
                context.deallocations.clear()
                if hasattr(context.memory_manager, "deallocations"):
                    context.memory_manager.deallocations.clear()
        return None

    def read(self) -> Iterable[Reading]:
        return [
            (self.live(device, in_allocator=True), sum(block.size for block in _blocks(context)))
            for device, context in self._contexts().items()
        ]

    @contextmanager
    def trace(self, channel: Channel) -> Iterator[Trace]:
        context = self._contexts()[channel.device]  # type: ignore[index]
        yield Trace(lambda: [Block((), block.size, owner=id(block)) for block in _blocks(context)])


def _blocks(context: Any) -> list[Any]:
    """Mapped host memory is in the same table; the ledger counts it as pinned."""
    blocks = list(getattr(context.memory_manager, "allocations", {}).values())
    return [block for block in blocks if not hasattr(block, "host_pointer")]


SOURCES = [Numba]
