"""What the meters of CUDA and ROCm frameworks have in common."""

from __future__ import annotations

import glob
import os
import sys

from pytest_gpuleak.meters.base import Channel, Layer, Source
from pytest_gpuleak.meters.support import cuda_driver, imports, rocm


class GpuLibrary(Source):
    kind = "device"
    rocm_build: str | None = None  # a glob in site-packages that only its ROCm build matches

    def __init__(self) -> None:
        self.module = self.name
        self.waits_for = f"the tests did not use {self.name} on a GPU"
        self.api = "rocm" if self._is_built_for_rocm() else "cuda"
        self.groups = ("device", self.api)

    def _is_built_for_rocm(self) -> bool:
        """A machine may have both vendors' drivers, and the library is not imported yet."""
        if not self.rocm_build or not rocm.has_driver():
            return False
        return any(glob.glob(self.rocm_build, root_dir=folder or None) for folder in sys.path) or (
            not os.path.exists("/dev/nvidiactl")
        )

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
