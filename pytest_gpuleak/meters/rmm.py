"""The RAPIDS memory manager's current resource."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import product
from typing import Any

from pytest_gpuleak import garbage
from pytest_gpuleak.meters.base import (
    Block,
    Channel,
    IdleError,
    Peaks,
    Pools,
    Reading,
    Trace,
    Tracer,
)
from pytest_gpuleak.meters.support import cuda_driver, imports
from pytest_gpuleak.meters.support.gpu_library import GpuLibrary

_ACCESSORS = [
    f"{verb}_{which}_device_resource" for verb in ("get", "set") for which in ("current", "per")
]


_LOGGING = ("enable_logging", "disable_logging", "get_log_filenames", "_flush_logs")


def _pool_size(resource: Any) -> int | None:
    while resource is not None and not hasattr(resource, "pool_size"):
        resource = getattr(resource, "upstream_mr", None)
    return None if resource is None else int(resource.pool_size())


class Rmm(GpuLibrary, Peaks, Pools, Tracer):
    """A resource counts nothing, so a counting adaptor wraps it while a test is checked.

    Meanwhile RMM's functions that get and set a resource are patched, so that a test sees its own
    resource, and one that it sets is wrapped too. A buffer is freed through the adaptor that made
    it, so a resource keeps its adaptor from test to test.
    """

    name = "rmm"
    is_intrusive = True

    def open(self) -> None:
        self._adaptors: dict[int, Any] = {}  # in place now, by device
        self._marks: dict[Channel, int] = {}
        self._made: list[Any] = []
        self._patches = ExitStack()
        self._real: dict[str, Any] = {}

    def _wrap(self) -> None:
        for device in cuda_driver.active_devices() if self._real else ():
            with cuda_driver.on_device(device):
                current = self._real["get_per_device_resource"](device)
                # Python's default may hide a pool that C++ has set, which could not be put back.
                if type(current).__name__ == "CudaMemoryResource" and not self.is_named:
                    self._adaptors.pop(device, None)
                elif current is not self._adaptors.get(device):
                    self._adaptors[device] = self._adaptor_of(current)
                    self._real["set_per_device_resource"](device, self._adaptors[device])

    def _unwrap(self) -> None:
        while self._adaptors:
            device, adaptor = self._adaptors.popitem()
            if self._real["get_per_device_resource"](device) is adaptor:
                self._real["set_per_device_resource"](device, adaptor.upstream_mr)

    def _unwrapped(self, real: Any, *arguments: object, **keywords: object) -> Any:
        self._unwrap()
        try:
            return real(*arguments, **keywords)
        finally:
            self._wrap()

    def _adaptor_of(self, resource: Any) -> Any:
        for adaptor in self._made:
            if resource is adaptor or resource is adaptor.upstream_mr:
                return adaptor
        self._made.append(imports.imported("rmm").mr.StatisticsResourceAdaptor(resource))
        return self._made[-1]

    def _see_through(self, name: str, real: Any, *arguments: object, **keywords: object) -> Any:
        found = real(*arguments, **keywords)
        if name.startswith("set"):
            self._wrap()
        if any(found is adaptor for adaptor in self._made):
            return found.upstream_mr
        return found

    def start(self) -> None:
        resources = imports.imported("rmm").mr
        if not self._real:
            self._real = {name: getattr(resources, name) for name in _ACCESSORS}
            for name, real in self._real.items():
                setattr(resources, name, partial(self._see_through, name, real))
                self._patches.callback(setattr, resources, name, real)
            for home, name in product((resources, imports.imported("rmm")), _LOGGING):
                if real := getattr(home, name, None):
                    setattr(home, name, partial(self._unwrapped, real))
                    self._patches.callback(setattr, home, name, real)
        self._wrap()

    def begin(self) -> None:
        self._marks = {}
        self.start()
        self._marks = self._figures("peak_bytes")

    def stop(self) -> None:
        self._patches.close()
        self._unwrap()
        self._real = {}

    def idle(self) -> None:
        """An adaptor with no live bytes must not keep its resource alive."""
        in_place = self._adaptors.values()
        self._made = [m for m in self._made if m.allocation_counts.current_bytes or m in in_place]

    def settle(self) -> str | None:
        self._wrap()  # a test may have set a resource through a name that it imported earlier
        self.idle()
        return super().settle()

    def _figures(self, which: str) -> dict[Channel, int]:
        imports.imported("rmm")
        if not self._adaptors:
            raise IdleError(self.waits_for)
        figures = {}
        for device, adaptor in self._adaptors.items():
            reserved = _pool_size(adaptor)
            live = self.live(device, in_allocator=reserved is None)
            figures[live] = getattr(adaptor.allocation_counts, which)
            if reserved is not None:
                figures[self.reserved(device)] = reserved
        return figures

    def read(self) -> Iterable[Reading]:
        return self._figures("current_bytes").items()

    @contextmanager
    def trace(self, channel: Channel) -> Iterator[Trace]:
        """A resource lists no blocks, so its Python buffers stand for them."""
        kind = imports.imported("rmm").DeviceBuffer

        def survivors() -> list[Block]:
            buffers: list[Any] = [found for found in garbage.recent() if type(found) is kind]
            return [Block((), b.capacity(), address=b.ptr, owner=id(b)) for b in buffers]

        yield Trace(survivors)

    def peaks(self) -> Mapping[Channel, int]:
        """An adaptor's mark cannot be reset, so it is this test's only if this test moved it."""
        marks = self._figures("peak_bytes")
        return {c: mark for c, mark in marks.items() if mark > self._marks.get(c, 0)}

    def ceilings(self) -> Mapping[Channel, int]:
        return self._marks


SOURCES = [Rmm]
