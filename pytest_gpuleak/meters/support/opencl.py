"""The OpenCL loader: asking it for our layer, and telling whether it has started."""

from __future__ import annotations

import functools
import glob
import importlib.util
import os
import re

from pytest_gpuleak import native
from pytest_gpuleak.meters.base import UnavailableError
from pytest_gpuleak.meters.support import process

NOT_STARTED = "the tests did not start OpenCL"
_LOADER = r"libOpenCL[-.]"
_VARIABLE = "OPENCL_LAYERS"
# A loader opens its vendors' libraries when it starts, and reads the variable only then.
_VENDORS = (
    r"lib(pocl|nvidia-opencl|amdocl|igdrcl|intelocl|RusticlOpenCL|MesaOpenCL|oclgrind|clvk|mali)"
)
_LIST_DEVICES = """
import ctypes as c, sys
loaded, kinds = False, set()
for path in sys.argv[1:]:
    try:
        loader = c.CDLL(path)
    except OSError:
        continue
    loaded, platforms, count = True, (c.c_void_p * 64)(), c.c_uint()
    if loader.clGetPlatformIDs(64, platforms, c.byref(count)):
        continue
    for platform in platforms[: count.value]:
        for kind, mask in (("cpu", 2), ("gpu", 4 | 8)):
            if not loader.clGetDeviceIDs(
                c.c_void_p(platform), c.c_uint64(mask), 0, None, c.byref(count)
            ) and count.value:
                kinds.add(kind)
if not kinds:
    sys.exit("no platform has a device" if loaded else "no loader (libOpenCL) is installed")
print(*kinds)
"""


def request_layer() -> None:
    """Put our layer nearest the application, after any that the user has named."""
    if (path := native.library_path("opencl")).exists():
        process.append_to_paths(_VARIABLE, str(path))


def layer_is_active() -> bool:
    try:
        return bool(native.load("opencl").gpuleak_opencl_started())
    except native.NotBuiltError:
        return False


def is_started() -> bool:
    # CUDA opens NVIDIA's OpenCL library too, for its compiler.
    return layer_is_active() or all(map(process.loaded_library, (_LOADER, _VENDORS)))


@functools.cache
def has_layers(loader: str) -> bool:
    return _VARIABLE.encode() in process.read_file(loader)


def blind_loader() -> str | None:
    """A loaded loader that ignores layers, such as the one in NVIDIA's toolkit."""
    loaded = (p for p in process.loaded_libraries() if re.match(_LOADER, os.path.basename(p)))
    return next((path for path in loaded if not has_layers(path)), None)


def loaders() -> list[str]:
    """Those with layers first. The bare name is whichever the linker would take."""
    folders = [
        "/usr/lib/*-linux-gnu",
        "/usr/lib64",
        *(f"{root}/lib" for root in process.prefixes()),
    ]
    found = [path for folder in folders for path in glob.glob(f"{folder}/libOpenCL.so.1")]
    spec = importlib.util.find_spec("pyopencl")
    for folder in (spec and spec.submodule_search_locations) or ():
        for bundled in ("/.libs", ".libs"):
            found += glob.glob(f"{glob.escape(folder)}{bundled}/libOpenCL*")
    return [*sorted(found, key=has_layers, reverse=True), "libOpenCL.so.1"]


@functools.cache
def _devices() -> str | UnavailableError:
    try:
        return process.try_in_child("OpenCL", _LIST_DEVICES, "OpenCL.dll", *loaders())
    except UnavailableError as error:
        return error


def require_device() -> bool:
    """Raise unless OpenCL has a device here; return whether one is more than a CPU."""
    devices = _devices()
    if isinstance(devices, UnavailableError):
        raise UnavailableError(str(devices))
    return "gpu" in devices
