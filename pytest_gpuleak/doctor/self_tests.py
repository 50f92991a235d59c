"""A small leak for each meter. Each function gets ready, then returns one that leaks."""

from __future__ import annotations

import atexit
import ctypes
import mmap
import os
import subprocess
import sys
import time
from collections.abc import Callable
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from functools import partial
from importlib import import_module
from multiprocessing.shared_memory import SharedMemory
from subprocess import PIPE
from typing import Any

from pytest_gpuleak.api import check
from pytest_gpuleak.meters.base import UnavailableError
from pytest_gpuleak.meters.support import opencl, process, rocm
from pytest_gpuleak.report import text
from pytest_gpuleak.units import KIB, MIB

Leak = Callable[[], object]
_RUNS = 20  # enough to convict on a resident set
_ANY_DEVICE, _READ_WRITE = c_uint64(0xFFFFFFFF), c_uint64(1)


def _checked(status: int, what: str) -> None:
    if status:
        raise UnavailableError(f"{what} returned {status}")


def _malloc() -> Leak:
    return partial(process.libc().malloc, 4 * KIB)


def _pymalloc() -> Leak:
    return lambda: tuple(bytes(200) for _ in range(20))


def _rss() -> Leak:
    def leak() -> object:
        block = mmap.mmap(-1, 256 * KIB)
        block.write(b"x" * len(block))
        return block

    return leak


def _shared_memory() -> Leak:
    def leak() -> None:
        block = SharedMemory(create=True, size=4 * KIB)
        block.close()
        atexit.register(block.unlink)

    return leak


def _children() -> Leak:
    program = "import sys; kept = [print(flush=True) or b'x' * (1 << 20) for _ in sys.stdin]"
    child = subprocess.Popen([sys.executable, "-c", program], stdin=PIPE, stdout=PIPE, bufsize=0)
    assert child.stdin and child.stdout
    ask, answer = child.stdin.write, child.stdout.read
    return lambda: [ask(b"\n"), answer(1), time.sleep(0.02)]  # type: ignore[func-returns-value]


def _tensorflow() -> Leak:
    os.environ["TF_CPU_ALLOCATOR_USE_BFC"] = "true"  # or it has no figures on a CPU
    return partial(import_module("tensorflow").ones, KIB)


def _locked() -> Leak:
    def leak() -> object:
        block = mmap.mmap(-1, mmap.PAGESIZE)
        address = ctypes.addressof(ctypes.c_char.from_buffer(block))
        _checked(process.libc().mlock(c_void_p(address), c_size_t(len(block))), "mlock")
        return block

    return leak


def _cuda(size: int) -> Leak:
    driver, context = (
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"),
        c_void_p(),
    )
    _checked(driver.cuInit(0), "cuInit")
    _checked(driver.cuDevicePrimaryCtxRetain(byref(context), 0), "cuDevicePrimaryCtxRetain")
    driver.cuCtxSetCurrent(context)
    return lambda: _checked(driver.cuMemAlloc_v2(byref(c_uint64()), c_size_t(size)), "cuMemAlloc")


def _hip(function: str = "hipMalloc", *stream: None) -> Leak:
    hip = process.load_first(rocm.candidates("libamdhip64", (7, 6, 5)), "HIP is not installed")
    return lambda: _checked(hip[function](byref(c_void_p()), c_size_t(4 * MIB), *stream), function)


def _opencl() -> Leak:
    opencl.request_layer()
    for path in opencl.loaders():
        try:
            loader = ctypes.CDLL(path)
        except OSError:
            continue
        platforms, device = (c_void_p * 16)(), c_void_p()
        loader.clGetPlatformIDs(len(platforms), platforms, None)
        loader.clCreateContext.restype = c_void_p
        for platform in filter(None, platforms):
            if not loader.clGetDeviceIDs(c_void_p(platform), _ANY_DEVICE, 1, byref(device), None):
                context = loader.clCreateContext(None, 1, byref(device), None, None, byref(c_int()))
                arguments = c_void_p(context), _READ_WRITE, c_size_t(4 * KIB), None, None
                return partial(loader.clCreateBuffer, *arguments)
    raise UnavailableError("OpenCL has no device")


def _pyopencl() -> Leak:
    cl, tools = import_module("pyopencl"), import_module("pyopencl.tools")
    queue = cl.CommandQueue(cl.create_some_context(interactive=False))
    pool = tools.MemoryPool(tools.ImmediateAllocator(queue))
    return lambda: pool.allocate(4 * KIB)


def _amgx() -> Leak:
    amgx: Any = import_module("pyamgx")
    amgx.initialize()
    return lambda: amgx.Config().create("config_version=2")


def _cupy() -> Leak:
    return partial(import_module("cupy").empty, KIB, "uint8")


def _torch() -> Leak:
    return partial(import_module("torch").empty, KIB // 4, device="cuda")


def _jax() -> Leak:
    return partial(import_module("jax.numpy").ones, KIB, "uint8")


def _numba() -> Leak:
    return partial(import_module("numba.cuda").device_array, KIB, "uint8")


def _rmm() -> Leak:
    return partial(import_module("rmm").DeviceBuffer, size=KIB)


def _nvml() -> Leak:
    return _cuda(4 * MIB)


def _cupti() -> Leak:
    return _cuda(4 * KIB)


def _hip_pool() -> Leak:
    return _hip("hipMallocAsync", None)


SELF_TESTS: dict[str, Callable[[], Leak]] = {
    "malloc": _malloc,
    "pymalloc": _pymalloc,
    "rss": _rss,
    "locked": _locked,
    "mimalloc": _pymalloc,
    "jemalloc": _malloc,
    "tcmalloc": _malloc,
    "os": lambda: partial(os.open, os.devnull, os.O_RDONLY),
    "shm": _shared_memory,
    "children": _children,
    "arrow": lambda: partial(import_module("pyarrow").allocate_buffer, 4 * KIB),
    "tensorflow": _tensorflow,
    "nvml": _nvml,
    "cupti": _cupti,
    "cupy": _cupy,
    "torch": _torch,
    "jax": _jax,
    "numba": _numba,
    "rmm": _rmm,
    "amgx": _amgx,
    "opencl-layer": _opencl,
    "pyopencl": _pyopencl,
    "rocr": _hip,
    "hip": _hip_pool,
    "rocm-smi": _hip,
    "amd-smi": _hip,
    "drm": _hip,
}


def run(name: str) -> None:
    """Print that the meter, on its own, saw its leak; or exit with why not."""
    kept: list[object] = []
    try:
        leak = SELF_TESTS[name]()
        result = check(lambda: kept.append(leak()), meters=name, runs=_RUNS)
    except Exception as error:
        sys.exit(f"no leak could be planted ({type(error).__name__}: {error})".replace("\n", " "))
    if not result.leaks:
        sys.exit(f"a planted leak was not seen: {' '.join([result.reason or '', *result.notes])}")
    print(f"saw a planted leak of {text.summary(result)}")
