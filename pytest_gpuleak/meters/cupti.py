"""The ledger of CUDA driver calls: exact, for any library."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Mapping

from pytest_gpuleak.meters.base import (
    Advisor,
    Capacity,
    Channel,
    IdleError,
    Layer,
    SuspendedError,
    UnavailableError,
)
from pytest_gpuleak.meters.support import cuda_driver, cupti_subscription, process
from pytest_gpuleak.meters.support.ledger_meter import LedgerMeter
from pytest_gpuleak.units import KIB, MIB


def _handles(label: str, device: int | None, host_cost: int) -> Channel:
    return Channel("cupti", label, "handles", Layer.LIVE, "cuda", device, host_cost=host_cost)


# Once it is loaded, CUPTI itself loses about 14 MB of heap with every context that is created.
_CONTEXTS_EVER = _handles("contexts created", None, 64 * MIB)._replace(accepted=True)
_CONTEXTS_EVER_TYPE = 8


@functools.cache
def _channels(device: int) -> dict[int, Channel]:
    """By the types of cuda_ledger.h."""
    channels = {
        1: Channel("cupti", "driver calls", "device", Layer.ALLOCATOR, "cuda", device),
        3: _handles("cuda.stream", device, 64 * KIB),
        4: _handles("cuda.event", device, 4 * KIB)._replace(incidental=True),
        5: _handles("cuda.module", device, MIB),
        6: _handles("cuda.graph", device, 256 * KIB),
        9: _handles("cuda.texture", device, 4 * KIB),
        10: _handles("cuda.surface", device, 4 * KIB),
        11: _handles("cuda.pool", device, MIB),
        12: _handles("cuda.address-range", device, 64 * KIB)._replace(incidental=True),
        13: _handles("cuda.link-state", device, MIB),
        14: _handles("cuda.import", device, 64 * KIB),
        15: _handles("cuda.multicast", device, 64 * KIB),
        16: _handles("cuda.green-context", device, 16 * MIB),
    }
    if device == 0:  # where the ledger files what is on no device
        channels[2] = Channel("cupti", "pinned", "pinned", Layer.ALLOCATOR, "cuda", host_cost=1.5)
        channels[7] = _handles("cuda.context", None, 256 * MIB)
        channels[_CONTEXTS_EVER_TYPE] = _CONTEXTS_EVER
    return channels


class Cupti(LedgerMeter, Advisor, Capacity):
    name = "cupti"
    groups = ("device", "cuda")
    is_intrusive = True  # it takes the one subscription that a profiler needs
    waits_for = cuda_driver.NOT_STARTED

    def open(self) -> None:
        try:
            ctypes.CDLL("libcuda.so.1")
        except OSError:
            raise UnavailableError("no NVIDIA driver for Linux") from None
        self._subscription = cupti_subscription.subscription()
        self.ledger = self._subscription.ledger
        self._subscribed = False
        self._profiler_starts = 0

    def probe(self) -> bool:
        cuda_driver.require_device()
        try:
            process.try_in_child("libcupti", _LOAD_ANY, *cupti_subscription.candidates())
        except UnavailableError:
            raise UnavailableError(cupti_subscription.NO_CUPTI) from None
        return True

    def begin(self) -> None:
        self._profiler_starts = self._subscription.profiler_starts
        super().begin()

    def _stand_aside_for_profiler(self) -> None:
        if self._subscription.profiler_starts != self._profiler_starts:
            raise SuspendedError(f"a test uses {self._subscription.profiler}, which needs CUPTI")

    def start(self) -> None:
        self._stand_aside_for_profiler()
        if not self._subscribed:
            self._subscription.acquire()
            self._subscribed = True
            super().begin()

    def stop(self) -> None:
        if self._subscribed:
            self._subscribed = False
            self._subscription.release()

    def settle(self) -> str | None:
        return cuda_driver.synchronise()

    def channels(self) -> Mapping[int, Mapping[int, Channel]]:
        self._stand_aside_for_profiler()
        if not self._subscribed:
            raise IdleError(cuda_driver.NOT_STARTED)
        devices = sorted({0, *self.ledger.devices(), *cuda_driver.active_devices()})
        return {device: _channels(device) for device in devices}

    def peaks(self) -> Mapping[Channel, int]:
        return super().peaks() if self._subscribed else {}

    def free(self, resource: str) -> int | None:
        return cuda_driver.free_memory() if resource == "device" else None

    def blind_spot(self) -> str | None:
        if self._subscribed and self.ledger.totals()[_CONTEXTS_EVER_TYPE]:
            return (
                "CUPTI's records of new CUDA contexts hide host leaks: try --gpuleak-meters=-cupti"
            )
        return None


_LOAD_ANY = """
import ctypes, sys
for path in sys.argv[1:]:
    try:
        ctypes.CDLL(path).cuptiSubscribe
        sys.exit()
    except (OSError, AttributeError):
        pass
sys.exit(1)
"""

SOURCES = [Cupti]
