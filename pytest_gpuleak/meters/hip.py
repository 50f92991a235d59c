"""The HIP runtime's own figures, once the tests have started it."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable
from ctypes import byref, c_size_t, c_uint64, c_void_p

from pytest_gpuleak.meters.base import Capacity, Channel, Layer, Reading, UnavailableError
from pytest_gpuleak.meters.support import rocm
from pytest_gpuleak.units import MIB

POOL_RESERVED_NOW, POOL_USED_NOW = 5, 7  # hipMemPoolAttr


def _free_and_total(hip: ctypes.CDLL) -> tuple[int, int]:
    free, total = c_size_t(), c_size_t()
    if status := hip.hipMemGetInfo(byref(free), byref(total)):
        raise UnavailableError(f"hipMemGetInfo returned error {status}")
    return free.value, total.value


class Hip(Capacity):
    """It sees only the stream-ordered pool as ours, so it satisfies no --gpuleak-require group."""

    name = "hip"
    kind = "device"
    waits_for = rocm.NOT_STARTED

    def probe(self) -> bool:
        return rocm.require_runtime()

    def settle(self) -> str | None:
        return rocm.synchronise()

    def read(self) -> Iterable[Reading]:
        hip = rocm.started_hip()
        device = rocm.current_device(hip)
        free, total = _free_and_total(hip)
        whole = Channel("hip", "all processes", "device", Layer.SHARED, "rocm", device, 2 * MIB)
        readings = [(whole, total - free)]
        pool, size = c_void_p(), c_uint64()
        if hasattr(hip, "hipDeviceGetMemPool") and not hip.hipDeviceGetMemPool(byref(pool), device):
            for layer, attribute in (
                (Layer.LIVE, POOL_USED_NOW),
                (Layer.RESERVED, POOL_RESERVED_NOW),
            ):
                if not hip.hipMemPoolGetAttribute(pool, attribute, byref(size)):
                    channel = Channel("hip", "stream-ordered", "device", layer, "rocm", device)
                    readings.append(
                        (channel._replace(in_allocator=layer is Layer.RESERVED), size.value)
                    )
        return readings

    def free(self, resource: str) -> int | None:
        return _free_and_total(rocm.started_hip())[0] if resource == "device" else None


SOURCES = [Hip]
