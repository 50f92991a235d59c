"""ROCm SMI's figure for this process's VRAM, summed over AMD GPUs."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Iterable
from ctypes import byref, c_uint32, c_uint64

from pytest_gpuleak.meters.base import Capacity, Channel, Layer, Reading, UnavailableError
from pytest_gpuleak.meters.support import rocm
from pytest_gpuleak.units import MIB

VRAM, GTT = 0, 2  # rsmi_memory_type_t
_PROCESS = Channel("rocm-smi", "VRAM", "device", Layer.SYSTEM, "rocm", resolution=2 * MIB)
_NEEDS = (
    "rsmi_num_monitor_devices",
    "rsmi_compute_process_info_by_pid_get",
    "rsmi_dev_memory_usage_get",
    "rsmi_dev_memory_total_get",
    "rsmi_shut_down",
)


class ProcessInfo(ctypes.Structure):
    _fields_ = (
        ("process_id", c_uint32),
        ("pasid", c_uint32),
        ("vram_usage", c_uint64),
        ("room_to_grow", ctypes.c_char * 240),
    )


class RocmSmi(Capacity):
    name = "rocm-smi"
    kind = "device"
    groups = ("device", "rocm")
    resolution = 2 * MIB

    def open(self) -> None:
        self._smi = rocm.open_smi("librocm_smi64", (1, 7, 6, 5), "rsmi_init", 0, _NEEDS)
        count = c_uint32()
        if self._smi.rsmi_num_monitor_devices(byref(count)) or not count.value:
            self.close()
            raise UnavailableError("ROCm SMI found no AMD GPU")
        self._devices = range(count.value)

    def close(self) -> None:
        self._smi.rsmi_shut_down()

    def settle(self) -> str | None:
        return rocm.synchronise()

    def _whole(self, device: int, region: int, figure: str) -> int | None:
        size = c_uint64()
        failed = self._smi[f"rsmi_dev_memory_{figure}_get"](device, region, byref(size))
        return None if failed or not size.value else size.value  # 0 can mean "file missing"

    def read(self) -> Iterable[Reading]:
        rocm.require_listed()
        info = ProcessInfo()
        if status := self._smi.rsmi_compute_process_info_by_pid_get(os.getpid(), byref(info)):
            raise UnavailableError(f"ROCm SMI cannot read this process (status {status})")
        readings = [(_PROCESS, info.vram_usage)]
        for device in self._devices:
            if used := self._whole(device, GTT, "usage"):
                gtt = Channel(
                    "rocm-smi", "GTT, all processes", "device", Layer.SHARED, "rocm", device
                )
                readings.append((gtt, used))
        return readings

    def _is_used(self, device: int) -> bool:
        """By this process. Old versions cannot tell."""
        info = ProcessInfo()
        ask = getattr(self._smi, "rsmi_compute_process_info_by_device_get", None)
        return not ask or (not ask(os.getpid(), device, byref(info)) and info.vram_usage > 0)

    def free(self, resource: str) -> int | None:
        if resource != "device":
            return None
        used = filter(self._is_used, self._devices)
        sizes = [[self._whole(d, VRAM, figure) for figure in ("total", "usage")] for d in used]
        return min((total - used for total, used in sizes if total and used), default=None)


SOURCES = [RocmSmi]
