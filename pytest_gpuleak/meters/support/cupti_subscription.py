"""The process's one CUPTI subscription, held only while runs are watched."""

from __future__ import annotations

import ctypes
import functools
import glob
import itertools
import re
import sys
from collections.abc import Callable
from ctypes import byref, c_int, c_uint32, c_uint64, c_void_p
from typing import Any

from pytest_gpuleak.meters.base import SuspendedError, UnavailableError
from pytest_gpuleak.meters.support import cuda_driver, imports, process
from pytest_gpuleak.native.ledger import Ledger

_DRIVER_DOMAIN, _RESOURCE_DOMAIN = 1, 3
_CONTEXT_CALLBACKS = (1, 2)
_ANOTHER_SUBSCRIBER = 39
_VERSIONS = (13, 12)
_QUERIES = (  # in the order of gl_driver, in cuda_ledger.h
    "cuCtxGetDevice",
    "cuMemGetAddressRange_v2",
    "cuStreamGetCaptureInfo_v2",
    "cuPointerGetAttributes",
)
NO_CUPTI = "libcupti was not found: install this plugin with its cuda13 or cuda12 extra"

# A profiler that finds CUPTI taken stays broken, so we let go just before one starts.
_PROFILERS = (  # its public module, and the module and name of what starts it
    ("torch.profiler", "torch.autograd.profiler", "_prepare_profiler"),
    ("jax.profiler", "jax._src.profiler", "start_trace"),
    ("jax.profiler", "jax._src.profiler", "trace"),
    ("jax.experimental.mosaic.gpu", "jax.experimental.mosaic.gpu.profiler", "Cupti.measure"),
    ("tensorflow.profiler.experimental", "tensorflow.python.profiler.profiler_v2", "start"),
)


def candidates() -> list[str]:
    """Where libcupti may be: already loaded, in wheels, in conda or a toolkit."""
    if loaded := process.loaded_library(r"libcupti[-.]"):
        return [loaded]
    folders = [f"{glob.escape(entry)}/nvidia/*/lib" for entry in sys.path if entry]
    for root in (*process.prefixes("CUDA_HOME", "CUDA_PATH"), "/usr/local/cuda*", "/opt/cuda"):
        folders += [f"{root}/{lib}" for lib in ("lib", "lib64", "extras/CUPTI/lib64")]
        folders.append(f"{root}/targets/*/lib")
    return process.library_candidates("libcupti", folders, _VERSIONS)


def _major(path: str) -> int | None:
    match = re.search(r"\.so\.(\d+)", path)
    return int(match[1]) if match and int(match[1]) < 2000 else None  # not a year


def _load_cupti(driver: ctypes.CDLL) -> ctypes.CDLL:
    version = c_int()
    driver.cuDriverGetVersion(byref(version))
    newest = version.value // 1000
    wanted = _major(process.loaded_library(r"libcudart[-.]") or "") or newest
    usable = [path for path in candidates() if (_major(path) or 0) <= newest]
    return process.load_first(sorted(usable, key=lambda path: _major(path) != wanted), NO_CUPTI)


class Subscription:
    def __init__(self) -> None:
        self.ledger = Ledger("cuda")
        self.profiler: str | None = None  # the last one that started
        self.profiler_starts = 0
        self._cupti: ctypes.CDLL | None = None
        self._handle = c_void_p()
        self._users = 0
        for profiler, module, function in _PROFILERS:
            imports.AfterImport(module, functools.partial(self._guard, profiler, function))

    @property
    def active(self) -> bool:
        return bool(self._handle)

    def _guard(self, profiler: str, name: str, module: Any) -> None:
        *classes, name = name.split(".")
        owner = getattr(module, classes[0], None) if classes else module
        original: Callable[..., object] | None = getattr(owner, name, None)
        if original is None:
            return

        @functools.wraps(original)
        def let_go_first(*args: object, **kwargs: object) -> object:
            self.profiler = profiler
            self.profiler_starts += 1
            self._unsubscribe()
            return original(*args, **kwargs)

        for home in (owner, sys.modules.get(profiler)):
            if getattr(home, name, None) is original:
                setattr(home, name, let_go_first)

    def acquire(self) -> None:
        if not self.active:
            self._subscribe(cuda_driver.started())
        self._users += 1

    def release(self) -> None:
        self._users -= 1
        if not self._users:
            self._unsubscribe()

    def _subscribe(self, driver: ctypes.CDLL) -> None:
        library = self.ledger.library
        if self._cupti is None:
            self._cupti = _load_cupti(driver)
            library.gpuleak_cuda_calls.restype = ctypes.POINTER(c_uint32)
        queries = [ctypes.cast(getattr(driver, name), c_void_p) for name in _QUERIES]
        library.gpuleak_cuda_begin((c_void_p * len(queries))(*queries))
        handle = c_void_p()
        status = self._cupti.cuptiSubscribe(byref(handle), library.gpuleak_cuda_callback, None)
        if status == _ANOTHER_SUBSCRIBER:
            raise SuspendedError(self._taken())
        if status:
            raise UnavailableError(f"cuptiSubscribe returned error {status}")
        self._handle = handle
        # An older CUPTI refuses the ids of calls that it does not know, which is as it should be.
        for call in itertools.takewhile(bool, library.gpuleak_cuda_calls()):
            self._cupti.cuptiEnableCallback(1, handle, _DRIVER_DOMAIN, call)
        for call in _CONTEXT_CALLBACKS:
            self._cupti.cuptiEnableCallback(1, handle, _RESOURCE_DOMAIN, call)
        pings = c_uint64.in_dll(library, "gpuleak_cuda_pings")
        before = pings.value
        with cuda_driver.sparing_captures():
            driver.cuMemFree_v2(c_uint64(0))
        if pings.value == before:
            self._unsubscribe()
            raise UnavailableError("CUPTI delivers no callbacks: it may not match the driver")

    def _taken(self) -> str:
        loss = "raw CUDA allocations under 2 MiB and CUDA handles go unseen"
        if self.profiler is None:
            return f"another profiler or tool holds CUPTI, so {loss}"
        return (
            f"{self.profiler} has run and still holds CUPTI, so {loss}; "
            "run profiling tests last, use --gpuleak-isolate, or set TEARDOWN_CUPTI=1"
        )

    def _unsubscribe(self) -> None:
        if self._cupti and self._handle:
            self._cupti.cuptiUnsubscribe(self._handle)
            self._handle = c_void_p()


subscription = functools.cache(Subscription)
