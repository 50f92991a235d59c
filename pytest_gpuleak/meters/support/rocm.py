"""AMD's kernel driver and runtimes, asked only about what the tests have already started."""

from __future__ import annotations

import ctypes
import functools
import glob
import os
from collections.abc import Sequence
from ctypes import byref, c_int, c_uint16

from pytest_gpuleak.meters.base import IdleError, UnavailableError
from pytest_gpuleak.meters.support import process, waiting

PROCESSES = "/sys/class/kfd/kfd/proc"
NOT_STARTED = "the tests did not start HIP"
_HOST_PID_NAMESPACE = "pid:[4026531836]"
_HSA_VERSION_MAJOR = 0
_TRY_INIT = """
import ctypes, sys
function, flags, *paths = sys.argv[1:]
for path in paths:
    try:
        library = ctypes.CDLL(path)
    except OSError:
        continue
    if not hasattr(library, function):
        sys.exit(f"{path} is of another version: it lacks {function}")
    status = getattr(library, function)(ctypes.c_uint64(int(flags)))
    if status:
        sys.exit(f"{function} returned status {status} (no device, or no permission)")
    print("\\n" + path, flush=True)
    break
else:
    sys.exit("not found; install ROCm or set ROCM_PATH")
"""
_START_ANY = """
import ctypes, os, sys
for path in sys.argv[1:]:
    try:
        status = ctypes.CDLL(path).hsa_init()
    except OSError:
        continue
    sys.exit(f"no AMD GPU driver, or no permission (hsa_init gave {status:#x})" if status else 0)
sys.exit(0 if os.path.exists("/dev/kfd") else "no AMD GPU driver")  # a wheel may bring the runtime
"""


def has_driver() -> bool:
    return os.path.isdir("/sys/class/kfd")


def require_driver() -> None:
    if not has_driver():
        raise UnavailableError("no AMD GPU driver")


def candidates(name: str, versions: Sequence[int]) -> list[str]:
    folders = [f"{root}/lib" for root in (*process.prefixes("ROCM_PATH"), "/opt/rocm*")]
    return process.library_candidates(name, folders, versions)


def require_runtime() -> bool:
    """Raise unless ROCr could start here. Another process tries."""
    process.try_in_child("ROCr", _START_ANY, *candidates("libhsa-runtime64", (1,)))
    return True


def open_smi(
    name: str, versions: Sequence[int], init: str, flags: int, needs: Sequence[str]
) -> ctypes.CDLL:
    """Load and initialise one of AMD's two management libraries."""
    require_driver()
    # Both know processes by their number on the host, where ours may be someone else's.
    if os.readlink("/proc/self/ns/pid") != _HOST_PID_NAMESPACE:
        raise UnavailableError(
            "this container has process ids of its own, and AMD's figures use the host's; "
            "the drm meter works here, or try --pid=host"
        )
    # Initialising can crash or print when the driver's files are not as it expects.
    path = process.try_in_child(name, _TRY_INIT, init, str(flags), *candidates(name, versions))
    with process.silenced():
        library = ctypes.CDLL(path)
        if missing := [symbol for symbol in needs if not hasattr(library, symbol)]:
            raise UnavailableError(f"{name} is of another version: it lacks {missing[0]}")
        status = getattr(library, init)(ctypes.c_uint64(flags))
    if status:
        raise UnavailableError(f"{init} returned status {status}")
    return library


def require_listed() -> None:
    """Some versions answer "success, 0 bytes" for a process that they cannot read."""
    files = glob.glob(f"{PROCESSES}/{os.getpid()}/vram_*")
    if not files:
        raise IdleError("the AMD driver does not list this process: it has not used a GPU")
    for file in files:
        try:
            int(process.read_file(file))
        except (OSError, ValueError) as error:
            raise UnavailableError(f"{file} cannot be read: {error}") from None


_load = functools.cache(ctypes.CDLL)


def runtime_is_started() -> bool:
    hsa = process.loaded_library("libhsa-runtime64")
    return bool(hsa and not _load(hsa).hsa_system_get_info(_HSA_VERSION_MAJOR, byref(c_uint16())))


def started_hip() -> ctypes.CDLL:
    """HIP, if it is running. Any call of its own would start it, so ROCr is asked instead."""
    hip = process.loaded_library("libamdhip64")
    if not hip or not runtime_is_started():
        raise IdleError(NOT_STARTED)
    return _load(hip)


def current_device(hip: ctypes.CDLL) -> int:
    device = c_int()
    if status := hip.hipGetDevice(byref(device)):
        raise IdleError(f"HIP has no device (error {status})")
    return device.value


@waiting.once_per_sample
def synchronise() -> str | None:
    try:
        hip = started_hip()
        device = current_device(hip)
    except IdleError:
        return None
    if not waiting.is_safe():
        return None
    finished = waiting.finishes(lambda: hip.hipSetDevice(device) or hip.hipDeviceSynchronize())
    return None if finished else "a ROCm device was still busy at a sample"
