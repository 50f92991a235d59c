"""On a real NVIDIA GPU: python -m pytest -m gpu"""

import importlib.util
import subprocess
import sys
from pathlib import Path

import needs
import pytest
from expectations import CASES, expected_leaks, mismatches, name_of

pytestmark = pytest.mark.gpu
MIB = 1 << 20
STORY_1 = Path(__file__).parent.parent / "examples" / "test_1_solver_handles.py"
SUITES = {
    "cuda": "cuda.bindings",
    "cupy": "cupy",
    "torch": "torch",
    "jax": "jax",
    "numba": "numba_cuda",
    "rmm": "rmm",
    "amgx": "pyamgx",
}
NEIGHBOUR = """
import cupy, itertools, time
kept = []
for step in itertools.count():
    kept.append(cupy.cuda.Memory(8 << 20))
    if step % 500 == 499: kept.clear()
    if step == 0: print(flush=True)
    time.sleep(0.01)
"""


def need(*modules):
    if not needs.has_cuda():
        pytest.skip("needs an NVIDIA GPU")
    for module in modules:
        if not all(map(importlib.util.find_spec, (module.partition(".")[0], module))):
            pytest.skip(f"needs {module}")


@pytest.fixture(autouse=True)
def share_the_gpu(project):
    project.env["XLA_PYTHON_CLIENT_MEM_FRACTION"] = ".05"


def checked(project, path, *arguments):
    outcome = project.run("--gpuleak", "--gpuleak-require=cuda", path, *arguments)
    assert outcome.report["tests"]
    assert list(mismatches(path, outcome.report["tests"])) == []
    assert outcome.report["problems"] == []
    return outcome


@pytest.mark.parametrize("suite", SUITES)
def test_cases(project, suite):
    need(SUITES[suite])
    outcome = checked(project, CASES / f"test_{suite}.py")
    if suite == "cuda":
        assert "lose_device_block" in outcome["test_worker_thread"]["origins"][0]["native"]
    if suite in ("cupy", "torch"):
        assert outcome["test_large_temporary"]["peak"]["device"]["live"] >= 256 * MIB
    if suite == "torch":
        large, smaller = (
            outcome[f"test_{n}_temporary"]["peak"]["device"] for n in ("large", "smaller")
        )
        assert large["live"] - smaller["live"] == pytest.approx(192 * MIB, rel=0.02)
    if suite == "amgx":
        assert "amgx.Vector" in outcome.findings("test_forgotten_vector")["live-handles"]


@pytest.mark.parametrize("suite", SUITES)
def test_fast(project, suite):
    need(SUITES[suite])
    path = CASES / f"test_{suite}.py"
    leaks = expected_leaks(path)
    outcome = project.check("--gpuleak-fast", path, "-k", " or ".join(leaks))
    convicted = {name_of(t["nodeid"]) for t in outcome.report["tests"] if t["verdict"] == "leak"}
    assert convicted == leaks.keys()


def test_nvml_and_cupy_alone_beside_another_process(project):
    need("cupy")
    with subprocess.Popen([sys.executable, "-c", NEIGHBOUR], stdout=subprocess.PIPE) as neighbour:
        try:
            neighbour.stdout.readline()
            checked(project, CASES / "test_cupy.py", "--gpuleak-meters=-cupti", "-k", "not cublas")
        finally:
            neighbour.kill()


def test_four_workers_on_one_gpu(project):
    need("cupy", "xdist")
    checked(project, CASES / "test_cupy.py", "-pxdist.plugin", "-n4")


def test_no_context_is_created_by_us(project):
    need("cupy", "torch")
    outcome = project.write("""
        import ctypes, cupy, torch
        def test_first(): pass
        def test_cuda_never_started():
            assert ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 3
    """).check("--gpuleak-require=cuda")
    assert "2 passed" in outcome.last_line
    assert (outcome.status, "never measured" in outcome.output) == (1, True)


@pytest.mark.parametrize("mode", [[], ["--gpuleak-fast"]])
def test_the_profiler_works_wherever_it_stands(project, mode):
    need("torch", "cuda.bindings")
    outcome = checked(project, CASES / "test_profiler.py", *mode)
    assert "still holds CUPTI" in outcome["test_after"]["notes"][0]
    assert "lost midway: cupti" in outcome.output


def test_findings_on_cupy(project):
    need("cupy")
    outcome = project.write("""
        import cupy, itertools
        steps = itertools.count(1)
        class Field:
            def __init__(self):
                self.values, self.me = cupy.empty(1 << 20, "uint8"), self
        def test_cycle(): Field()
        def test_pool(): cupy.empty((1 << 20) + 4096 * next(steps), "uint8")
        def test_fixed():
            cupy.empty((1 << 20) + 4096 * next(steps), "uint8")
            cupy.get_default_memory_pool().free_all_blocks()
    """).run("--gpuleak")
    assert set(outcome.verdicts.values()) == {"clean"}
    assert "1.0 MiB of cupy live" in outcome.findings("test_cycle")["gc-dependent"]
    assert "Field -> .me -> Field" in outcome.findings("test_cycle")["gc-dependent"]
    assert list(outcome.findings("test_pool")) == ["pool-growth"]
    assert outcome.findings("test_fixed") == {}


def test_a_huge_device_leak_stops_in_time(project):
    need("cupy")
    source = "import cupy\ndef test_it(): cupy.cuda.runtime.malloc(1 << 30)"
    outcome = project.write(source).run("--gpuleak")
    assert outcome["test_it"]["growth"][0]["per_run"] == 1 << 30
    assert "memory-safety stop" in outcome.output


def test_workspaces_of_a_slow_test_are_no_leak(project):
    need("torch")
    outcome = project.write("""
        import time, torch
        def test_it():
            time.sleep(0.3)
            with torch.cuda.stream(torch.cuda.Stream()):
                torch.ones(64, 64, device="cuda") @ torch.ones(64, 64, device="cuda")
    """).run("--gpuleak", "--gpuleak-max-time=2")
    assert outcome["test_it"]["verdict"] == "inconclusive"


def test_fipy_solver_handles(project):
    need("pyamgx", "fipy")
    outcome = checked(project, STORY_1)
    assert "amgx.Resources" in outcome.findings("test_fixed")["live-handles"]
    assert "amgx.Vector" not in outcome.findings("test_fixed")["live-handles"]


def test_the_abort_is_put_on_its_test(project):
    need("pyamgx", "fipy")
    outcome = project.check("--gpuleak-isolate", STORY_1)
    assert "exit-crash" in outcome.findings("test_leaking")
    assert "exit-crash" not in outcome.findings("test_fixed")
    assert "1 failed, 1 passed" in outcome.output
