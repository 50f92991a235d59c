"""An OpenMP offload library called from Python. It needs clang-19 and libomp-19-dev.

LD_LIBRARY_PATH must hold /usr/lib/llvm-19/lib, or Debian's OpenMP tells tools nothing of offload.
The device is the CPU, unless OFFLOAD_ARCH names a GPU, such as gfx906 or sm_90. The first leak is
the library's own, and shows on any device. The other two are in LLVM 19's plugin for AMD GPUs.

For an NVIDIA GPU, build with a CUDA 12 toolkit. CUDA 13's assembler writes a newer ELF ABI than
LLVM 19's runtime reads.
"""

import _ctypes
import ctypes
import itertools
import os
import shutil
import subprocess
from pathlib import Path

import pytest

ARCH = os.environ.get("OFFLOAD_ARCH")
on_amd = pytest.mark.skipif(not (ARCH or "").startswith("gfx"), reason="needs an AMD GPU")
sizes = itertools.count(500_000, 8)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    if not (clang := shutil.which("clang-19")):
        pytest.skip("needs clang-19")
    path = tmp_path_factory.mktemp("offload") / "libstencil.so"
    gpu = [f"--offload-arch={ARCH}", "-nogpulib", "-lomptarget.devicertl"]
    target = gpu if ARCH else [f"-fopenmp-targets={os.uname().machine}-pc-linux-gnu"]
    libraries = Path(clang).resolve().parents[1] / "lib"
    flags = "-shared", "-fPIC", "-O1", "-fopenmp", f"-Wl,-rpath,{libraries}"
    source = Path(__file__).with_name("stencil.c")
    subprocess.run([clang, *flags, *target, source, "-o", path], check=True)
    return path


@pytest.fixture(scope="module")
def stencil(built):
    return ctypes.CDLL(shutil.copy(built, built.with_name("libstencil_kept.so")))


@on_amd
def test_loaded_in_each_run(built):
    """The plugin gives each library that it loads a heap on the device, and never frees it.

    This comes first: while another offload library stays loaded, LLVM 19 can crash on a reload.
    """
    library = ctypes.CDLL(str(built))
    library.apply(4096)  # leaks device some
    _ctypes.dlclose(library._handle)


def test_loaded_once(stencil):
    stencil.apply(4096)


def test_forgotten_exit_data(stencil):
    stencil.apply_with_scratch(65536, False)  # leaks device 65536


def test_with_exit_data(stencil):
    stencil.apply_with_scratch(65536, True)


@on_amd
def test_ever_new_sizes(stencil):
    """The plugin keeps a pinned staging buffer for each size that it has copied."""
    stencil.apply(next(sizes))  # leaks pinned some


@on_amd
def test_sizes_rounded_up(stencil):
    stencil.apply(1 << next(sizes).bit_length())
