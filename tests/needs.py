"""What some tests need of the machine. They are skipped, with the reason, where it is missing."""

import functools
import glob
import importlib.util
import os
import shutil
from pathlib import Path

import pytest

from pytest_gpuleak.meters.base import UnavailableError
from pytest_gpuleak.meters.support import cuda_driver, opencl

ROOT = Path(__file__).parent.parent


def tool(present, what):
    """Something that `scripts/test --all` installs, so CI must not go without."""
    if not present:
        if os.environ.get("GPULEAK_TESTS_REQUIRE_TOOLS"):
            pytest.fail(f"needs {what}")
        pytest.skip(f"needs {what}; scripts/test --all installs it", allow_module_level=True)
    return present


def packages(*names):
    for name in names:
        tool(importlib.util.find_spec(name), f"the package {name}")


def module(name):
    packages(name.partition(".")[0])
    return importlib.import_module(name)


def program(name):
    return tool(shutil.which(name), name)


def header(path):
    return tool(os.path.exists(f"/usr/include/{path}"), f"the header {path}")


def toolchain(name):
    folder = ROOT / ".toolchains" / name
    tool((folder / ".complete").exists(), f"the toolchain {name}")
    return folder


def python_of(name, project):
    """Has the project run on a toolchain's Python, with the plugin from this checkout."""
    folder = toolchain(name)
    project.executable, project.env["PYTHONPATH"] = folder / "bin" / "python", str(ROOT)
    return folder


def cuda_headers():
    (header,) = toolchain("cuda-headers").glob("lib/*/site-packages/nvidia/*/include/cuda.h")
    return header.parent


def mpi(project):
    """Debian's MPICH lacks the name by which mpi4py's wheels ask for it."""
    packages("mpi4py")
    library = tool(glob.glob("/usr/lib/*/libmpich.so.12"), "MPICH")[0]
    if not (link := project.path / "libmpi.so.12").exists():
        link.symlink_to(library)
    project.env["LD_LIBRARY_PATH"] = str(project.path)


def _works(probe):
    try:
        return probe() or "yes"
    except UnavailableError:
        return None


@functools.cache
def has_cuda():
    return bool(_works(cuda_driver.require_device))


def opencl_device():
    packages("pyopencl")
    tool(_works(opencl.require_device), "an OpenCL device, such as PoCL's")


def no_gpu():
    if has_cuda() or os.path.exists("/dev/dri") or _works(opencl.require_device) is True:
        pytest.skip("needs a machine with no GPU")
