"""The C code: under sanitizers, and against the vendors' own headers."""

import re
import subprocess
from pathlib import Path

import needs
import pytest

from pytest_gpuleak.meters import hip, rocm_smi

HERE = Path(__file__).with_name("native")
SOURCES = Path(__file__).parent.parent / "pytest_gpuleak" / "native"


def cc(*arguments, source=None):
    command = [needs.program("cc"), "-std=gnu11", f"-I{SOURCES}", *map(str, arguments)]
    done = subprocess.run(command, input=source, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_it_compiles_against_musl():
    flags = "-std=gnu11", "-fsyntax-only", "-Wall", "-Werror"
    subprocess.run([needs.program("musl-gcc"), *flags, *SOURCES.glob("*.c")], check=True)


def test_no_warnings():
    cc("-fsyntax-only", "-Wall", "-Wextra", "-Werror", *SOURCES.glob("*.c"))


@pytest.mark.parametrize("sanitizer", ["address,undefined", "thread", "undefined"])
@pytest.mark.parametrize("api", ["cuda", "opencl"])
def test_the_ledgers_from_many_threads(tmp_path, api, sanitizer):
    sources = HERE / f"{api}_stress.c", *SOURCES.glob(f"{api}_*.c"), SOURCES / "ledger.c"
    flags = f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all", "-g", "-O1", "-pthread"
    cc(*flags, *sources, "-o", tmp_path / "stress")
    # Older sanitizers cannot cope with how widely newer kernels randomise addresses.
    done = subprocess.run(["setarch", "-R", tmp_path / "stress"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("sanitizer", ["address,undefined", "thread"])
def test_the_hosts_ledger_from_many_threads(tmp_path, sanitizer):
    flags = f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all", "-g", "-O1", "-pthread"
    library, sources = tmp_path / "libheap.so", [*SOURCES.glob("heap_*.c"), SOURCES / "ledger.c"]
    cc(*flags, "-shared", "-fPIC", *sources, "-o", library)
    cc(*flags, HERE / "heap_stress.c", library, "-o", tmp_path / "stress")
    command = "setarch", "-R", tmp_path / "stress"  # a sanitizer's report can deadlock with a fork
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stderr) == (0, "")


def test_cuda_declarations():
    cc("-fsyntax-only", f"-I{needs.cuda_headers()}", HERE / "cuda_abi_check.c")


@pytest.mark.parametrize("version", ["6.0.2", "6.3.3"])
def test_rocr_declarations(version):
    include = needs.toolchain(f"rocm-{version}") / "include"
    flags = "-fsyntax-only", f"-I{SOURCES}", f"-I{include}", f"-I{include / 'hsa'}"
    subprocess.run([needs.program("c++"), *flags, HERE / "rocr_abi_check.cpp"], check=True)


def test_openmp_declarations():
    flags = "-fsyntax-only", f"-I{SOURCES}"
    subprocess.run([needs.program("clang-19"), *flags, HERE / "openmp_abi_check.c"], check=True)


def test_opencl_declarations():
    needs.header("CL/cl_layer.h")
    cc("-fsyntax-only", HERE / "opencl_abi_check.c")


def test_opencl_hooks_take_what_the_real_functions_do():
    needs.header("CL/opencl.h")
    found = r"\b(cl[A-Z]\w+)\s*\(((?:[^()]|\([^()]*\))*)\)"
    ours = dict(re.findall(rf"static \w+ {found}", cc("-E", "-P", SOURCES / "opencl_layer.c")))
    real = dict(re.findall(found, cc("-E", "-P", "-xc", "-", source="#include <CL/opencl.h>")))
    checks = ["#include <CL/opencl.h>"]
    for name, parameters in ours.items():
        theirs = re.sub(r"\([^()]*\)\s*\([^()]*\)", "* callback", real[name]).split(",")
        for mine, their in zip(parameters.split(","), theirs, strict=True):
            size = 4 if re.fullmatch(r"\s*(uint32_t|status) \w+\s*", mine) else 8
            kind = "void *" if re.search(r"[*\[]", their) else their.rsplit(maxsplit=1)[0]
            checks.append(f'_Static_assert(sizeof({kind}) == {size}, "{name}: {mine.strip()}");')
    assert len(ours) > 70
    cc("-fsyntax-only", "-xc", "-", source="\n".join(checks))


def test_amd_declarations():
    needs.header("rocm_smi/rocm_smi.h")
    needs.header("hip/hip_runtime_api.h")
    same = {
        "offsetof(rsmi_process_info_t, vram_usage)": rocm_smi.ProcessInfo.vram_usage.offset,
        "RSMI_MEM_TYPE_VRAM": rocm_smi.VRAM,
        "RSMI_MEM_TYPE_GTT": rocm_smi.GTT,
        "hipMemPoolAttrUsedMemCurrent": hip.POOL_USED_NOW,
        "hipMemPoolAttrReservedMemCurrent": hip.POOL_RESERVED_NOW,
    }
    lines = [
        "#include <stddef.h>",
        "#include <rocm_smi/rocm_smi.h>",
        "#include <hip/hip_runtime_api.h>",
    ]
    lines += [f'_Static_assert({theirs} == {ours}, "{theirs}");' for theirs, ours in same.items()]
    cc("-fsyntax-only", "-D__HIP_PLATFORM_AMD__", "-xc", "-", source="\n".join(lines))
