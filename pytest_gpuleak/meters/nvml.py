"""NVIDIA's figure for this process on each GPU."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from pytest_gpuleak.meters.base import (
    CHILDREN,
    Capacity,
    Channel,
    IdleError,
    Layer,
    Neighbours,
    Reading,
    UnavailableError,
)
from pytest_gpuleak.meters.support import children, cuda_driver, process
from pytest_gpuleak.units import MIB

_NOT_LISTED = (
    "NVML does not list this process: it has not used a GPU, or it runs in a container "
    "with process ids of its own (try --pid=host)"
)
_GRANULE = 32 * MIB  # by which the driver's pools grow, however little a graph allocates
_CHILDREN = Channel(
    "nvml",
    "child processes",
    "device",
    Layer.SYSTEM,
    CHILDREN,
    None,
    2 * MIB,
    held_by=children.HOLDER,
)


class Nvml(Capacity, Neighbours):
    name = "nvml"
    kind = "device"
    groups = ("device", "cuda")
    resolution = 2 * MIB

    def open(self) -> None:
        try:
            import pynvml
        except ImportError:
            raise UnavailableError("nvidia-ml-py is not installed") from None
        self._nvml = pynvml
        try:
            pynvml.nvmlInit()
        except pynvml.NVMLError as error:
            absent = (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
            reason = "no NVIDIA driver" if error.value in absent else f"NVML: {error}"
            raise UnavailableError(reason) from None
        self._gpus: dict[str, Any] = {}
        self._in_use: list[Any] = []
        self._children = children.Growth()
        problem = "no NVIDIA GPU"
        for index in range(pynvml.nvmlDeviceGetCount()):
            try:
                for gpu in self._instances(pynvml.nvmlDeviceGetHandleByIndex(index)):
                    pynvml.nvmlDeviceGetComputeRunningProcesses(gpu)
                    self._gpus[os.fsdecode(pynvml.nvmlDeviceGetUUID(gpu))] = gpu  # may be bytes
            except pynvml.NVMLError as error:  # one GPU that we may not read spoils no other
                problem = f"NVML cannot list the processes of GPU {index}: {error}"
        if not self._gpus:
            self.close()
            raise UnavailableError(problem)

    def _instances(self, gpu: Any) -> list[Any]:
        """A GPU that MIG has split refuses questions, so its instances are asked instead."""
        nvml, instances = self._nvml, []
        with suppress(nvml.NVMLError):
            for index in range(nvml.nvmlDeviceGetMaxMigDeviceCount(gpu)):
                with suppress(nvml.NVMLError):  # an empty slot
                    instances.append(nvml.nvmlDeviceGetMigDeviceHandleByIndex(gpu, index))
        return instances or [gpu]

    def close(self) -> None:
        self._nvml.nvmlShutdown()

    def settle(self) -> str | None:
        return cuda_driver.synchronise()

    def read(self) -> Iterable[Reading]:
        # In a container our number can be another process's on the host. One that never
        # loaded the driver has no memory on a GPU, whatever NVML lists.
        loaded = not process.loaded_libraries() or process.loaded_library(
            r"libcuda\.|libnvidia-opencl"
        )
        descendants = children.descendants()
        if not loaded and not descendants:
            raise IdleError("the tests did not use an NVIDIA GPU")
        readings, self._in_use = [], []
        theirs: Counter[int] = Counter()
        ordinals = cuda_driver.ordinals()
        active = cuda_driver.active_devices() if ordinals else []
        for uuid, gpu in self._gpus.items():
            listed = self._nvml.nvmlDeviceGetComputeRunningProcesses(gpu)
            sizes = [entry.usedGpuMemory for entry in listed if loaded and entry.pid == os.getpid()]
            for entry in listed:
                if entry.pid in descendants:
                    theirs[entry.pid] += entry.usedGpuMemory or 0
            if sizes or ordinals.get(uuid) in active:
                self._in_use.append(gpu)
            if None in sizes:
                raise UnavailableError("this driver (WDDM or WSL) has no figure for a process")
            if sizes:
                device = ordinals.get(uuid, uuid)
                channel = Channel(
                    "nvml",
                    "process",
                    "device",
                    Layer.SYSTEM,
                    "cuda",
                    device,
                    2 * MIB,
                    granule=_GRANULE,
                )
                readings.append((channel, sum(sizes)))
        if theirs:
            readings.append((_CHILDREN, self._children.add(theirs)))
        if not readings:
            raise IdleError(_NOT_LISTED)
        return readings

    def of_other_processes(self) -> dict[int | str, int]:
        ordinals, found = cuda_driver.ordinals(), {}
        for uuid, gpu in self._gpus.items():
            listed = self._nvml.nvmlDeviceGetComputeRunningProcesses(gpu)
            sizes = (entry.usedGpuMemory or 0 for entry in listed if entry.pid != os.getpid())
            found[ordinals.get(uuid, uuid)] = sum(sizes)
        return found

    def free(self, resource: str) -> int | None:
        if resource != "device":
            return None
        try:
            free = [self._nvml.nvmlDeviceGetMemoryInfo(gpu).free for gpu in self._in_use]
        except self._nvml.NVMLError:  # under MIG, or where the GPU shares the host's memory
            return cuda_driver.free_memory()
        return min(free) if free else cuda_driver.free_memory()


SOURCES = [Nvml]
