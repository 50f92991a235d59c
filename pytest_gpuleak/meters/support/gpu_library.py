"""What the meters of CUDA and ROCm frameworks have in common."""

from __future__ import annotations

from pytest_gpuleak.meters.base import Channel, Layer, Source
from pytest_gpuleak.meters.support import cuda_driver, imports, rocm


class GpuLibrary(Source):
    kind = "device"
    runs_on_rocm = False

    def __init__(self) -> None:
        self.module = self.name
        self.waits_for = f"the tests did not use {self.name} on a GPU"
        self.api = "rocm" if self.runs_on_rocm and rocm.has_driver() else "cuda"
        self.groups = ("device", self.api)

    def probe(self) -> bool:
        imports.require_installed(self.name)
        if self.api == "cuda":
            cuda_driver.require_device()
        return True

    def settle(self) -> str | None:
        return rocm.synchronise() if self.api == "rocm" else cuda_driver.synchronise()

    def live(self, device: int | None, label: str = "live", in_allocator: bool = False) -> Channel:
        return Channel(
            self.name, label, "device", Layer.LIVE, self.api, device, in_allocator=in_allocator
        )

    def reserved(
        self, device: int | None, label: str = "reserved", in_allocator: bool = True
    ) -> Channel:
        return Channel(
            self.name, label, "device", Layer.RESERVED, self.api, device, in_allocator=in_allocator
        )

    def pinned(self) -> tuple[Channel, Channel]:
        """The live and the reserved bytes of a pool of pinned host memory."""
        return (
            Channel(self.name, "pinned", "pinned", Layer.LIVE, self.api, host_cost=1.5),
            Channel(self.name, "pinned", "pinned", Layer.RESERVED, self.api, None, 1, True, 1.5),
        )
