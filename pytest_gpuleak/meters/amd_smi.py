"""AMD SMI's figures for this process's VRAM and GTT on each GPU."""

from __future__ import annotations

import ctypes
import os
import struct
import time
from collections.abc import Callable, Iterable
from ctypes import byref, c_uint32, c_void_p
from functools import partial

from pytest_gpuleak.meters.base import (
    Channel,
    IdleError,
    Layer,
    Reading,
    Source,
    UnavailableError,
)
from pytest_gpuleak.meters.support import rocm
from pytest_gpuleak.units import MIB

_INIT_GPUS = 1 << 1
_OLDEST = (24, 6)  # ROCm 6.2. Before it, the process list may hold handles instead.
_NEEDS = (
    "amdsmi_get_lib_version",
    "amdsmi_get_socket_handles",
    "amdsmi_get_processor_handles",
    "amdsmi_get_gpu_process_list",
    "amdsmi_shut_down",
)
# amdsmi_proc_info_t as (length of its leading name, size). Its version does not tell which.
_LAYOUTS = ((32, 224), (256, 704), (256, 672))
_AFTER_NAME = struct.Struct("=I4xQ64xQ8xQ")  # pid, the compute driver's VRAM, GTT, fdinfo's VRAM
_CACHED_MILLISECONDS = 2  # for which the library repeats its last answer, unless set otherwise
_MOST_PROCESSES = 256


def parse_processes(raw: bytes, count: int, known: set[int]) -> dict[int, tuple[int, int]]:
    """(GTT, VRAM) by pid, in the layout under which every entry is a process that we know of."""
    for name, size in _LAYOUTS:
        entries = [_AFTER_NAME.unpack_from(raw, index * size + name) for index in range(count)]
        if all(pid in known for pid, *_ in entries):
            return {pid: (gtt, compute or vram) for pid, compute, gtt, vram in entries}
    raise IdleError("AMD SMI's process list has a layout that this version does not know")


def _handles(get: Callable[..., int]) -> list[c_void_p]:
    count = c_uint32()
    get(byref(count), None)
    handles = (c_void_p * count.value)()
    return [] if get(byref(count), handles) else [c_void_p(h) for h in handles[: count.value]]


def cached_seconds() -> float:
    """Return how long to wait for a fresh process list. The library counts whole milliseconds."""
    given = os.environ.get("AMDSMI_PROCESS_INFO_CACHE_MS", "").strip()
    milliseconds = int(given) if given.isdecimal() else _CACHED_MILLISECONDS
    return (milliseconds + 1) / 1000


def _driver_pids() -> set[int]:
    return {int(name) for name in os.listdir(rocm.PROCESSES) if name.isdigit()}


class AmdSmi(Source):
    name = "amd-smi"
    kind = "device"
    groups = ("device", "rocm")
    resolution = 2 * MIB

    def open(self) -> None:
        smi = self._smi = rocm.open_smi(
            "libamd_smi", (27, 26, 25, 24), "amdsmi_init", _INIT_GPUS, _NEEDS
        )
        version = (c_uint32 * 16)()
        smi.amdsmi_get_lib_version(version)
        if (version[0], version[1]) < _OLDEST:
            self.close()
            raise UnavailableError(f"AMD SMI {version[0]}.{version[1]} is older than ROCm 6.2's")
        self._gpus = [
            gpu
            for socket in _handles(smi.amdsmi_get_socket_handles)
            for gpu in _handles(partial(smi.amdsmi_get_processor_handles, socket))
        ]
        if not self._gpus:
            self.close()
            raise UnavailableError("AMD SMI found no AMD GPU")

    def close(self) -> None:
        self._smi.amdsmi_shut_down()

    def settle(self) -> str | None:
        return rocm.synchronise()

    def read(self) -> Iterable[Reading]:
        rocm.require_listed()
        time.sleep(cached_seconds())
        readings = []
        for index, gpu in enumerate(self._gpus):
            known = _driver_pids()
            count, raw = (
                c_uint32(_MOST_PROCESSES),
                ctypes.create_string_buffer(_MOST_PROCESSES << 11),
            )
            if status := self._smi.amdsmi_get_gpu_process_list(gpu, byref(count), raw):
                raise UnavailableError(f"AMD SMI cannot list processes (status {status})")
            sizes = parse_processes(raw.raw, count.value, known | _driver_pids()).get(os.getpid())
            for label, size in zip(("GTT", "VRAM"), sizes or (), strict=False):
                channel = Channel("amd-smi", label, "device", Layer.SYSTEM, "rocm", f"GPU {index}")
                readings.append((channel._replace(resolution=2 * MIB), size))
        if not any(size for _, size in readings):
            raise IdleError("AMD SMI shows no memory for this process")
        return readings


SOURCES = [AmdSmi]
