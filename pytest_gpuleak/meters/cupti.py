"""The ledger of CUDA driver calls: exact, for any library."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager

from pytest_gpuleak.meters.base import (
    Channel,
    IdleError,
    Layer,
    Reading,
    Source,
    SuspendedError,
    Trace,
    UnavailableError,
)
from pytest_gpuleak.meters.support import cuda_driver, cupti_subscription, process
from pytest_gpuleak.meters.support.ledger_trace import ledger_trace
from pytest_gpuleak.units import KIB, MIB

# Types as cuda_ledger.h numbers them; each handle with the host bytes that it may account for.
_DEVICE_BYTES, _PINNED_BYTES = 1, 2
_HANDLES = {
    3: ("cuda.stream", 64 * KIB),
    4: ("cuda.event", 4 * KIB),
    5: ("cuda.module", MIB),
    6: ("cuda.graph", 256 * KIB),
    7: ("cuda.context", 256 * MIB),
}


@functools.cache
def _channels(device: int) -> dict[int, Channel]:
    channels = {
        _DEVICE_BYTES: Channel("cupti", "driver calls", "device", Layer.ALLOCATOR, "cuda", device)
    }
    if device == 0:  # where the ledger files what is on no device
        channels[_PINNED_BYTES] = Channel(
            "cupti", "pinned", "pinned", Layer.ALLOCATOR, "cuda", host_cost=1.5
        )
    for type_, (label, cost) in _HANDLES.items():
        on = None if label == "cuda.context" else device
        if on is not None or device == 0:
            channels[type_] = Channel(
                "cupti", label, "handles", Layer.LIVE, "cuda", on, 1, False, cost
            )
    return channels


class Cupti(Source):
    name = "cupti"
    kind = "device"
    groups = ("device", "cuda")
    waits_for = cuda_driver.NOT_STARTED

    def open(self) -> None:
        try:
            ctypes.CDLL("libcuda.so.1")
        except OSError:
            raise UnavailableError("no NVIDIA driver for Linux") from None
        self._subscription = cupti_subscription.subscription()
        self._ledger = self._subscription.ledger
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

    def _stand_aside_for_profiler(self) -> None:
        if self._subscription.profiler_starts != self._profiler_starts:
            raise SuspendedError(f"a test uses {self._subscription.profiler}, which needs CUPTI")

    def start(self) -> None:
        self._stand_aside_for_profiler()
        if not self._subscribed:
            self._subscription.acquire()
            self._subscribed = True
            self._ledger.library.gpuleak_reset_peaks()

    def stop(self) -> None:
        if self._subscribed:
            self._subscribed = False
            self._subscription.release()

    def settle(self) -> str | None:
        return cuda_driver.synchronise()

    def _figures(self, by_type: Callable[[int], list[int]]) -> Iterator[Reading]:
        for device in sorted({0, *self._ledger.devices(), *cuda_driver.active_devices()}):
            figures = by_type(device)
            yield from ((channel, figures[type_]) for type_, channel in _channels(device).items())

    def read(self) -> Iterable[Reading]:
        self._stand_aside_for_profiler()
        if not self._subscribed:
            raise IdleError(cuda_driver.NOT_STARTED)
        return list(self._figures(self._ledger.totals))

    def peaks(self) -> Mapping[Channel, int]:
        return dict(self._figures(self._ledger.peaks)) if self._subscribed else {}

    @contextmanager
    def trace(self, channel: Channel) -> Iterator[Trace]:
        device = channel.device if isinstance(channel.device, int) else 0
        (type_,) = (type_ for type_, known in _channels(device).items() if known == channel)
        with ledger_trace(self._ledger, type_, device) as trace:
            yield trace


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
