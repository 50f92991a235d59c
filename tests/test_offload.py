"""AMD's real runtime over a simulated driver, and LLVM's real OpenMP offload plugins."""

import subprocess

import needs
import pytest
from amd import simulation
from expectations import CASES, mismatches

MIB = 1 << 20
EXAMPLE = needs.ROOT / "examples" / "test_6_openmp_offload.py"
ONLY_AMD_CONVICTS = "--gpuleak-host-threshold=1G"
START = """
import ctypes, os
hip = ctypes.CDLL(f"{os.environ['ROCM_PATH']}/lib/libamdhip64.so")
assert hip.hipInit(0) == 0
"""
MARKED = """
import ctypes, pytest
from conftest import hip
@pytest.mark.leakcheck(max_runs=16, host_threshold="1G")
def test_leak(): hip.hipMalloc(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(4096))
"""


@pytest.fixture(params=["6.0.2", "6.3.3"])
def on_rocm(project, request, tmp_path_factory):
    needs.tool(simulation.LIBDRM.exists(), "libdrm's headers")
    rocm = needs.toolchain(f"rocm-{request.param}")
    project.env |= simulation.environment(tmp_path_factory.mktemp("simulation"), rocm)
    return project


@pytest.fixture
def on_the_cpu(project):
    needs.program("clang-19")
    project.env["LD_LIBRARY_PATH"] = str(simulation.LLVM / "lib")
    return project


def convicting(test):
    return [(g["meter"], g["device"]) for g in test["growth"] if g["exceeded"]]


def test_hip_cases(on_rocm):
    path = CASES / "test_hip.py"
    arguments = "--gpuleak-require=rocr", "--gpuleak-max-runs=40", ONLY_AMD_CONVICTS
    outcome = on_rocm.run("--gpuleak", *arguments, path)
    assert (len(outcome.report["tests"]), outcome.report["problems"]) == (8, [])
    assert list(mismatches(path, outcome.report["tests"])) == []
    assert convicting(outcome["test_on_the_second_gpu"]) == [("rocr", 1)]


def test_a_runtime_that_started_first(on_rocm):
    on_rocm.write(START, "conftest.py").write(MARKED)
    assert "started before the ledger" in on_rocm.run().meters["rocr"]["reason"]
    assert convicting(on_rocm.run("-o", "gpuleak_opencl_layer=true")["test_leak"]) == [("rocr", 0)]


def test_the_doctor_plants_a_leak_on_rocm(on_rocm):
    rows = on_rocm.python("-m", "pytest_gpuleak").output.splitlines()
    assert "saw a planted leak" in next(row for row in rows if row.startswith("rocr"))


def test_a_table_of_an_unknown_version_is_left_alone(project):
    outcome = project.write("""
        import ctypes
        from pytest_gpuleak.native.ledger import Ledger
        def test_it():
            version, slot = 99 | 4096 << 32, 0xDEAD
            table = (ctypes.c_uint64 * 512)(version, 0, *[slot] * 510)
            tables = (ctypes.c_uint64 * 4)(version, 0, *[ctypes.addressof(table)] * 2)
            assert not Ledger("rocr").library.OnLoad(tables, 0, 0, None) & 0xFF
            assert set(table[2:]) == {slot}
    """).check()
    assert "1 passed" in outcome.last_line
    assert "(version 99) is not a known one" in outcome.meters["rocr"]["reason"]


def test_llvms_amd_plugin(on_rocm):
    needs.program("clang-19")
    on_rocm.env |= {"OFFLOAD_ARCH": "gfx906", "OMP_TARGET_OFFLOAD": "mandatory"}
    outcome = on_rocm.run("--gpuleak", "--gpuleak-max-runs=40", ONLY_AMD_CONVICTS, EXAMPLE)
    assert "3 failed, 3 passed" in outcome.last_line
    assert list(mismatches(EXAMPLE, outcome.report["tests"])) == []
    per_load = outcome["test_loaded_in_each_run"]["growth"][0]["per_run"]
    assert per_load == pytest.approx(512 * MIB, rel=0.01)


def test_a_forgotten_exit_data_on_the_cpu_plugin(on_the_cpu):
    outcome = on_the_cpu.check(EXAMPLE, "-k", "exit_data or once")
    assert list(mismatches(EXAMPLE, outcome.report["tests"])) == []
    leak = outcome["test_forgotten_exit_data"]
    assert convicting(leak) == [("openmp", 0)]
    assert leak["origins"][0]["native"].startswith("apply_with_scratch")


def test_the_users_own_openmp_tool_is_kept(on_the_cpu):
    source = """
        #include <stdio.h>
        static int start(void) { return puts("their tool runs") >= 0; }
        static void end(void) {}
        void *ompt_start_tool(void) { static void *tool[3] = {start, end}; return tool; }
    """
    tool = on_the_cpu.write(source, "tool.c").path / "libtool.so"
    subprocess.run(["cc", "-shared", "-fPIC", tool.with_name("tool.c"), "-o", tool], check=True)
    on_the_cpu.env["OMP_TOOL_LIBRARIES"] = str(tool)
    outcome = on_the_cpu.check(EXAMPLE, "-s", "-k", "with_exit_data")
    assert "their tool runs" in outcome.output
    assert "another OpenMP tool is running" in outcome.meters["openmp"]["reason"]


@pytest.mark.parametrize("on_rocm", ["6.3.3"], indirect=True)
def test_a_second_copy_of_the_runtime_is_left_alone(on_rocm):
    outcome = on_rocm.write("""
        import ctypes, os, shutil
        path = f"{os.environ['ROCM_PATH']}/lib/libhsa-runtime64.so"
        first, second = ctypes.CDLL(path), ctypes.CDLL(shutil.copy(path, "./libbundled.so"))
        assert first.hsa_init() == 0
        second.hsa_init()
        def test_it(): pass
    """).check()
    assert "two copies of ROCm's runtime" in outcome.meters["rocr"]["reason"]
    assert outcome.status == 0
