"""The RAPIDS memory manager's current resource."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from pytest_gpuleak.meters.base import Channel, IdleError, Peaks, Reading
from pytest_gpuleak.meters.support import cuda_driver, imports
from pytest_gpuleak.meters.support.gpu_library import GpuLibrary


def _pool_size(resource: Any) -> int | None:
    while resource is not None and not hasattr(resource, "pool_size"):
        resource = getattr(resource, "upstream_mr", None)
    return None if resource is None else int(resource.pool_size())


class Rmm(GpuLibrary, Peaks):
    """A resource counts nothing, so a counting adaptor wraps it while runs are watched."""

    name = "rmm"

    def open(self) -> None:
        self._adaptors: dict[int, Any] = {}

    def start(self) -> None:
        resources = imports.imported("rmm").mr
        for device in set(cuda_driver.active_devices()) - set(self._adaptors):
            with cuda_driver.on_device(device):
                current = resources.get_per_device_resource(device)
                self._adaptors[device] = resources.StatisticsResourceAdaptor(current)
                resources.set_per_device_resource(device, self._adaptors[device])

    def stop(self) -> None:
        while self._adaptors:
            device, adaptor = self._adaptors.popitem()
            resources = imports.imported("rmm").mr
            if resources.get_per_device_resource(device) is adaptor:
                resources.set_per_device_resource(device, adaptor.upstream_mr)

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

    def peaks(self) -> Mapping[Channel, int]:
        return self._figures("peak_bytes")


SOURCES = [Rmm]
