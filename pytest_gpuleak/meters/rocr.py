"""The ledger of calls to ROCr, the runtime beneath HIP and OpenMP offload on AMD."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping

from pytest_gpuleak.meters.base import Channel, IdleError, Layer, SuspendedError, UnavailableError
from pytest_gpuleak.meters.support import process, rocm
from pytest_gpuleak.meters.support.ledger_meter import LedgerMeter
from pytest_gpuleak.native.ledger import Ledger
from pytest_gpuleak.units import KIB, MIB

_NOT_STARTED = "the tests did not start ROCm's runtime"
_WATCHING, _UNKNOWN_TABLE, _SECOND_RUNTIME = 1, 2, 3  # gpuleak_rocr_state


def _device(gpu: int) -> int | str:
    """HIP's number for a GPU, which the frameworks use too. A name where HIP gives it none."""
    visible = os.environ.get("HIP_VISIBLE_DEVICES") or os.environ.get("CUDA_VISIBLE_DEVICES")
    if not visible:
        return gpu
    numbers = [word.strip() for word in visible.split(",")]
    return numbers.index(str(gpu)) if str(gpu) in numbers else f"GPU {gpu}"


@functools.cache
def _channels(gpu: int) -> dict[int, Channel]:
    """By the types of rocr_ledger.c."""
    channels = {
        1: Channel("rocr", "runtime calls", "device", Layer.ALLOCATOR, "rocm", _device(gpu))
    }
    if gpu == 0:  # where the ledger files what is on no GPU
        for type_, label in ((2, "pinned"), (3, "registered")):
            channels[type_] = Channel(
                "rocr", label, "pinned", Layer.ALLOCATOR, "rocm", host_cost=1.5
            )
        for type_, label, cost in ((4, "rocm.queue", 16 * MIB), (5, "rocm.import", 64 * KIB)):
            channels[type_] = Channel("rocr", label, "handles", Layer.LIVE, "rocm", host_cost=cost)
    return channels


class Rocr(LedgerMeter):
    """The runtime finds the ledger among the loaded libraries when it starts."""

    name = "rocr"
    groups = ("device", "rocm")
    waits_for = _NOT_STARTED

    def prepare(self) -> None:
        self.ledger = Ledger("rocr")
        if rocm.has_driver():  # PyTorch's wheels bring a rocprofiler tool, which keeps others out
            os.environ.setdefault("HSA_TOOLS_ROCPROFILER_V1_TOOLS", "1")

    def open(self) -> None:
        self.prepare()
        self._state = self.ledger.number("gpuleak_rocr_state")
        self._gpus = self.ledger.number("gpuleak_rocr_gpus")

    def probe(self) -> bool:
        return rocm.require_runtime()

    def settle(self) -> str | None:
        return rocm.synchronise() if self._state.value == _WATCHING else None

    def channels(self) -> Mapping[int, Mapping[int, Channel]]:
        if self._state.value == _WATCHING and self._gpus.value:
            return {gpu: _channels(gpu) for gpu in range(self._gpus.value)}
        if self._state.value == _SECOND_RUNTIME:
            raise UnavailableError("two copies of ROCm's runtime have started, and it sees one")
        if self._state.value == _UNKNOWN_TABLE:
            version = self.ledger.number("gpuleak_rocr_version").value
            raise UnavailableError(f"this ROCr's tool table (version {version}) is not a known one")
        if self._state.value == _WATCHING or not rocm.runtime_is_started():
            raise IdleError(_NOT_STARTED)
        if process.loaded_library("librocprofiler-sdk"):
            raise SuspendedError(
                "a rocprofiler tool keeps other tools out: set HSA_TOOLS_ROCPROFILER_V1_TOOLS=1"
            )
        raise SuspendedError(
            "ROCm's runtime started before the ledger was loaded, or takes no tools: "
            "use --gpuleak or set gpuleak_opencl_layer = true"
        )


SOURCES = [Rocr]
