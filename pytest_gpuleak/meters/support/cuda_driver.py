"""The CUDA driver, asked only about what the tests have already started."""

from __future__ import annotations

import ctypes
import functools
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_int, c_size_t, c_uint, c_void_p

from pytest_gpuleak.meters.base import IdleError, UnavailableError
from pytest_gpuleak.meters.support import captures, process, waiting

NOT_STARTED = "the tests did not start CUDA"
_RELAXED_CAPTURE_MODE = 2
_IMPLICIT_CAPTURE_ERROR = 906
_COUNT_DEVICES = """
import ctypes, sys
try:
    driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
except OSError:
    sys.exit("no NVIDIA driver")
status = driver.cuInit(0)
if status:
    sys.exit("no CUDA device is visible" if status == 100 else f"cuInit returned {status}")
"""


@functools.cache
def _missing() -> str | None:
    try:
        process.try_in_child("CUDA", _COUNT_DEVICES)
    except UnavailableError as error:
        return str(error)
    return None


def require_device() -> None:
    """Raise unless CUDA could start here. Another process tries, so this one can still fork."""
    if reason := _missing():
        raise UnavailableError(reason)


@functools.cache
def _load(path: str) -> ctypes.CDLL:
    return ctypes.CDLL(path)


def started() -> ctypes.CDLL:
    """The driver, if something has loaded and initialised it."""
    path = process.loaded_library(r"libcuda\.so")
    if not path or _load(path).cuDeviceGetCount(byref(c_int())):
        raise IdleError(NOT_STARTED)
    return _load(path)


def is_started() -> bool:
    try:
        started()
    except IdleError:
        return False
    return True


@contextmanager
def sparing_captures() -> Iterator[None]:
    """Keep this thread's calls, such as a finalizer's frees, from ending another's capture."""
    if not is_started():
        yield
        return
    exchange_mode = started().cuThreadExchangeStreamCaptureMode
    mode = c_int(_RELAXED_CAPTURE_MODE)
    exchange_mode(byref(mode))
    try:
        yield
    finally:
        exchange_mode(byref(mode))


def _devices(driver: ctypes.CDLL) -> range:
    count = c_int()
    driver.cuDeviceGetCount(byref(count))
    return range(count.value)


def active_devices() -> list[int]:
    """Devices whose primary context exists."""
    driver = started()
    active = c_int()
    return [
        device
        for device in _devices(driver)
        if not driver.cuDevicePrimaryCtxGetState(device, byref(c_uint()), byref(active)) and active
    ]


def ordinals() -> dict[str, int]:
    """CUDA's device numbers by UUID. NVML numbers them differently, and hides none."""
    return _ordinals(started()) if is_started() else {}


@functools.cache
def _ordinals(driver: ctypes.CDLL) -> dict[str, int]:
    raw, found = ctypes.create_string_buffer(16), {}
    for device in _devices(driver):
        if not driver.cuDeviceGetUuid(raw, device):
            found[f"GPU-{uuid.UUID(bytes=raw.raw)}"] = device
    return found


@contextmanager
def _current(driver: ctypes.CDLL, context: c_void_p) -> Iterator[None]:
    pushed = not driver.cuCtxPushCurrent_v2(context)
    try:
        yield
    finally:
        if pushed:
            driver.cuCtxPopCurrent_v2(byref(c_void_p()))


@contextmanager
def on_device(device: int) -> Iterator[None]:
    """Make current the primary context of one of `active_devices()`."""
    driver, context = started(), c_void_p()
    if status := driver.cuDevicePrimaryCtxRetain(byref(context), device):
        raise IdleError(f"device {device} cannot be used (CUDA error {status})")
    try:
        with _current(driver, context):
            yield
    finally:
        driver.cuDevicePrimaryCtxRelease_v2(device)


def free_memory() -> int | None:
    """The least on any device in use. Under MIG, that is of this process's own instance."""
    sizes, free = [], c_size_t()
    for device in active_devices() if is_started() else ():
        with sparing_captures(), on_device(device):
            if not started().cuMemGetInfo_v2(byref(free), byref(c_size_t())):
                sizes.append(free.value)
    return min(sizes, default=None)


@waiting.once_per_sample
def synchronise() -> str | None:
    """Wait for every context in use; say so if one is still busy."""
    if not is_started() or not waiting.is_safe():
        return None
    driver, own = started(), c_void_p()
    # The legacy stream is unusable while any blocking stream is being captured.
    if driver.cuStreamIsCapturing(None, byref(c_int())) == _IMPLICIT_CAPTURE_ERROR:
        return captures.UNDER_WAY
    driver.cuCtxGetCurrent(byref(own))

    def wait() -> None:
        for device in active_devices():
            with on_device(device):
                driver.cuCtxSynchronize()
        if own:
            with _current(driver, own):
                driver.cuCtxSynchronize()

    return None if waiting.finishes(wait) else "a CUDA device was still busy at a sample"
