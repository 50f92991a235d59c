"""The ledger of CUDA driver calls: exact, for any library."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager

from pytest_gpuleak.meters.base import (
    Advisor,
    Channel,
    IdleError,
    Layer,
    Peaks,
    Reading,
    SuspendedError,
    Trace,
    Tracer,
    UnavailableError,
)
from pytest_gpuleak.meters.support import cuda_driver, cupti_subscription, process
from pytest_gpuleak.meters.support.ledger_trace import ledger_trace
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
    }
    if device == 0:  # where the ledger files what is on no device
        channels[2] = Channel("cupti", "pinned", "pinned", Layer.ALLOCATOR, "cuda", host_cost=1.5)
        channels[7] = _handles("cuda.context", None, 256 * MIB)
        channels[_CONTEXTS_EVER_TYPE] = _CONTEXTS_EVER
    return channels


class Cupti(Peaks, Tracer, Advisor):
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
        self._ledger.library.gpuleak_reset_peaks()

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

    def blind_spot(self) -> str | None:
        if self._subscribed and self._ledger.totals()[_CONTEXTS_EVER_TYPE]:
            return (
                "CUPTI's records of new CUDA contexts hide host leaks: try --gpuleak-meters=-cupti"
            )
        return None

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
