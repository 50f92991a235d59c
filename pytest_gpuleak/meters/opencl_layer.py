"""The ledger of OpenCL calls, kept by a loader layer: exact, on any vendor."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Mapping

from pytest_gpuleak.meters.base import (
    Advisor,
    Channel,
    IdleError,
    Layer,
    SuspendedError,
)
from pytest_gpuleak.meters.support import opencl, waiting
from pytest_gpuleak.meters.support.ledger_meter import LedgerMeter
from pytest_gpuleak.native.ledger import Ledger
from pytest_gpuleak.units import KIB, MIB, plural

_NAME = "opencl-layer"
# In the order of opencl_layer.h, each with the host bytes that it may account for.
_HANDLES = {
    "context": 16 * MIB,
    "queue": MIB,
    "program": 16 * MIB,
    "kernel": 64 * KIB,
    "event": 4 * KIB,
    "sampler": 4 * KIB,
    "sub-buffer": 4 * KIB,
    "sub-device": 64 * KIB,
    "mapping": 4 * KIB,
    "command-buffer": 64 * KIB,
}
# On a CPU or an integrated GPU, a buffer is host memory too.
_MEMORY = Channel(
    _NAME, "buffers, images and SVM", "device", Layer.ALLOCATOR, "opencl", host_cost=1.5
)
_CHANNELS = {1: _MEMORY} | {
    type_: Channel(_NAME, f"opencl.{name}", "handles", Layer.LIVE, "opencl", host_cost=cost)
    # A leaked child keeps its parents alive, so it comes first.
    for type_, (name, cost) in reversed(list(enumerate(_HANDLES.items(), start=2)))
}
_WAIT_BEHIND_UNSET_EVENT = 0.1


class OpenclLayer(LedgerMeter, Advisor):
    name = _NAME
    groups = ("device", "opencl")
    waits_for = opencl.NOT_STARTED

    def prepare(self) -> None:
        opencl.request_layer()

    def open(self) -> None:
        self.ledger = Ledger("opencl")
        self._drain = self.ledger.library.gpuleak_opencl_drain
        self._drain.argtypes = ctypes.c_double, ctypes.c_double, ctypes.POINTER(ctypes.c_int)
        self._parked = ctypes.c_int()
        self._watching = False
        self.prepare()

    def probe(self) -> bool:
        return opencl.require_device()

    def _require_layer(self) -> None:
        if opencl.layer_is_active():
            return
        if not opencl.is_started():
            raise IdleError(opencl.NOT_STARTED)
        raise SuspendedError(
            "OpenCL started before the layer was set, or its loader has no layers: only "
            "pyopencl's own objects and the vendor's figures are seen; use --gpuleak or set "
            "gpuleak_opencl_layer = true, with ocl-icd 2.3 or a Khronos loader from 2021 on"
        )

    def begin(self) -> None:
        super().begin()
        if not self._watching:
            self._parked.value = 0
        self._watch(True)

    def stop(self) -> None:
        self._watch(False)

    def _watch(self, watching: bool) -> None:
        self.ledger.library.gpuleak_opencl_watch(watching - self._watching)
        self._watching = watching

    def settle(self) -> str | None:
        self._require_layer()
        busy = self._drain(waiting.SECONDS, _WAIT_BEHIND_UNSET_EVENT, self._parked)
        return f"work was still waiting in {plural(busy, 'OpenCL queue')}" if busy else None

    def channels(self) -> Mapping[int, Mapping[int, Channel]]:
        self._require_layer()
        return {0: _CHANNELS}

    def blind_spot(self) -> str | None:
        loader = opencl.blind_loader() if opencl.layer_is_active() else None
        if loader:
            return (
                f"OpenCL calls made through {loader} are not counted, because that loader has no "
                "layers: put ocl-icd's libOpenCL.so.1 first in LD_LIBRARY_PATH"
            )
        if self._parked.value:
            return "work was still waiting in an OpenCL queue, for a user event that is not set"
        return None

    def advice(self, channel: Channel) -> str | None:
        caches = getattr(sys.modules.get("pyopencl.tools"), "_first_arg_dependent_caches", ())
        if channel.label == "opencl.context" and any(len(cache) > 2 for cache in caches):
            return (
                "pyopencl's caches hold every context that they have built a kernel for: share "
                "one context, or call pyopencl.tools.clear_first_arg_caches()"
            )
        return None


SOURCES = [OpenclLayer]
