"""The ledger of what OpenMP has mapped to offload devices, kept by an OMPT tool."""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Mapping

from pytest_gpuleak import native
from pytest_gpuleak.meters.base import Channel, IdleError, Layer, SuspendedError
from pytest_gpuleak.meters.support import process, rocm
from pytest_gpuleak.meters.support.ledger_meter import LedgerMeter
from pytest_gpuleak.native.ledger import Ledger

_NOT_STARTED = "the tests did not use OpenMP offload"
_WATCHING, _NO_CALLBACK = 1, 2  # gpuleak_openmp_state
_VARIABLE = "OMP_TOOL_LIBRARIES"


@functools.cache
def _finds_libomp() -> bool:
    try:
        return bool(ctypes.CDLL("libomp.so", os.RTLD_NOLOAD))
    except OSError:
        return False


class Openmp(LedgerMeter):
    """A device may be the CPU, so this satisfies no --gpuleak-require group."""

    name = "openmp"
    waits_for = _NOT_STARTED

    def prepare(self) -> None:
        """OpenMP runs only the first tool that it finds, so the user's own come first."""
        self.ledger = Ledger("openmp")
        process.append_to_paths(_VARIABLE, str(native.library_path("openmp")))

    def open(self) -> None:
        self.prepare()
        self._state = self.ledger.number("gpuleak_openmp_state")
        self._api: str | None = None

    def probe(self) -> bool:
        return False

    def _why_not_watching(self) -> Exception:
        if process.loaded_library("libgomp-plugin"):
            return SuspendedError("GCC's OpenMP runtime has no tool interface")
        if not process.loaded_library("libomptarget"):
            return IdleError(_NOT_STARTED)
        if not _finds_libomp():
            libomp = process.loaded_library("libomptarget") or ""
            return SuspendedError(
                "libomptarget reports to tools only if it finds libomp.so by that name: "
                f"add {os.path.dirname(libomp)} to LD_LIBRARY_PATH"
            )
        if self._state.value == _NO_CALLBACK:
            return SuspendedError("this OpenMP runtime does not report data mapping to tools")
        if os.environ.get("OMP_TOOL", "").lower() == "disabled":
            return SuspendedError("OMP_TOOL=disabled keeps tools out")
        return SuspendedError(
            "another OpenMP tool is running, and only one can, or OpenMP started before the "
            "ledger was set: use --gpuleak or set gpuleak_opencl_layer = true"
        )

    def channels(self) -> Mapping[int, Mapping[int, Channel]]:
        if self._state.value != _WATCHING:
            raise self._why_not_watching()
        if not (devices := self.ledger.devices()):
            is_cut_off = process.loaded_library("libomptarget") and not _finds_libomp()
            raise self._why_not_watching() if is_cut_off else IdleError(_NOT_STARTED)
        # The vendor's ledger counts the same bytes. On a CPU device they are host memory too.
        self._api = self._api or ("rocm" if rocm.runtime_is_started() else "cuda")
        mapped = Channel("openmp", "mapped", "device", Layer.LIVE, self._api, in_allocator=True)
        return {device: {1: mapped._replace(device=device, host_cost=1.5)} for device in devices}


SOURCES = [Openmp]
