"""Real OpenCL: PoCL where there is no GPU."""

import os

import needs
import pytest
from expectations import CASES, mismatches

START = "import pyopencl\npyopencl.get_platforms()"
BUFFERS = """
import pyopencl as cl, pytest
{start}
KEPT = []
@pytest.fixture(scope="module")
def context(): return cl.Context(cl.get_platforms()[0].get_devices()[:1])
@pytest.mark.leakcheck(max_runs=16)
def test_leak(context): KEPT.append(cl.Buffer(context, cl.mem_flags.READ_WRITE, 4096))
@pytest.mark.leakcheck
def test_clean(context): cl.Buffer(context, cl.mem_flags.READ_WRITE, 4096)
"""


@pytest.fixture(autouse=True)
def device():
    needs.opencl_device()


def convicting(outcome):
    assert outcome.verdicts == {"test_leak": "leak", "test_clean": "clean"}
    return [(g["meter"], g["per_run"]) for g in outcome["test_leak"]["growth"] if g["exceeded"]]


def test_cases(project):
    needs.header("CL/cl.h")  # for the suite's own C library
    path = CASES / "test_opencl.py"
    outcome = project.run("--gpuleak", "--gpuleak-max-runs=1000", "--gpuleak-require=opencl", path)
    assert len(outcome.report["tests"]) > 20
    assert list(mismatches(path, outcome.report["tests"])) == []
    assert "clear_first_arg_caches" in outcome.output
    assert outcome["test_c_library"]["origins"][0]["native"] == "use_buffer (libcllib.so)"
    assert "still waiting" in outcome["test_blocked_queue"]["notes"][0]


def test_a_blocked_queue_hides_no_leak_and_shortens_no_other_wait(project):
    outcome = project.write("""
        import pyopencl as cl, pytest
        KEPT, MARKERS = [], []
        SLOW = "kernel void k(global int *a) { for (volatile int i = 0; i < 1 << 28; i++); }"
        @pytest.fixture(scope="module")
        def context():
            context = cl.Context(cl.get_platforms()[0].get_devices()[:1])
            first, second = cl.CommandQueue(context), cl.CommandQueue(context)
            gate = cl.UserEvent(context)
            cl.enqueue_marker(second, wait_for=[cl.enqueue_marker(first, wait_for=[gate])])
            yield context
            gate.set_status(cl.command_execution_status.COMPLETE)
            second.finish()
        @pytest.fixture(scope="module")
        def slow(context):
            kernel, queue = cl.Program(context, SLOW).build().k, cl.CommandQueue(context)
            return lambda: kernel(queue, (1,), None, None)
        def test_leak(context): KEPT.append(bytes(4096))
        def test_slow(slow):
            assert all(event.command_execution_status == 0 for event in MARKERS)
            MARKERS[:] = [slow()]
    """).check()
    assert outcome.verdicts == {"test_leak": "leak", "test_slow": "clean"}
    assert not any("waiting" in note for note in outcome["test_slow"]["notes"])


@pytest.mark.parametrize(
    ("conftest", "arguments"),
    [
        ("", []),
        (START, ["-o", "gpuleak_opencl_layer=true"]),
        (START, ["--gpuleak", "--gpuleak-fast"]),
    ],
    ids=["marker", "ini", "flag"],
)
def test_the_layer_loads_in_time(project, conftest, arguments):
    outcome = project.write(conftest, "conftest.py").write(BUFFERS.format(start="")).run(*arguments)
    assert convicting(outcome) == [("opencl-layer", 4096)]


def test_started_before_us_falls_back_and_says_so(project):
    outcome = project.write(START, "conftest.py").write(BUFFERS.format(start="")).run()
    assert convicting(outcome) == [("pyopencl", 1)]
    assert "started before the layer" in outcome.meters["opencl-layer"]["reason"]


def test_the_users_own_layers_are_kept(project):
    project.write(BUFFERS.format(start="import os; print('layers', os.environ['OPENCL_LAYERS'])"))
    outcome = project.run("--gpuleak", "-s", env={"OPENCL_LAYERS": "libtheirs.so"})
    assert f"layers libtheirs.so{os.pathsep}" in outcome.output
    assert convicting(outcome) == [("opencl-layer", 4096)]


def test_no_platform_is_refused_when_required(pair):
    needs.no_gpu()  # not every loader heeds the variable
    (pair.path / "none").mkdir()
    outcome = pair.check(
        "--gpuleak-require=opencl", env={"OCL_ICD_VENDORS": str(pair.path / "none")}
    )
    assert (outcome.status, "no platform has a device" in outcome.output) == (4, True)


def test_mappings_and_sub_devices(project):
    outcome = project.write("""
        import pyopencl as cl
        from ctypes import CDLL, c_ssize_t, c_void_p
        from pytest_gpuleak.meters.support.process import loaded_library
        DEVICE, LOADER = cl.get_platforms()[0].get_devices()[0], CDLL(loaded_library("libOpenCL"))
        CONTEXT, KEPT = cl.Context([DEVICE]), []
        QUEUE, BUFFER = cl.CommandQueue(CONTEXT), cl.Buffer(CONTEXT, cl.mem_flags.READ_WRITE, 64)
        ONE_UNIT = (c_ssize_t * 4)(cl.device_partition_property.BY_COUNTS, 1)
        def mapped(): return cl.enqueue_map_buffer(QUEUE, BUFFER, cl.map_flags.READ, 0, 64, "B")[0]
        def part():
            made = (c_void_p * 1)()
            assert not LOADER.clCreateSubDevices(c_void_p(DEVICE.int_ptr), ONE_UNIT, 1, made, None)
            return c_void_p(made[0])
        def test_mapping(): KEPT.append(mapped())
        def test_sub_device(): part()
        def test_both_released(): mapped(), LOADER.clReleaseDevice(part())
    """).check("--gpuleak-host-threshold=1M")
    amounts = [[share["amounts"] for share in test["shares"]] for test in outcome.report["tests"]]
    assert amounts == [[{"opencl.mapping": 1}], [{"opencl.sub-device": 1}], []]


def test_intels_unified_shared_memory(project):
    folder = needs.python_of("intel", project)
    project.write(str(folder / "lib" / "libintelocl.so"), "vendors/intel.icd")
    project.env["OCL_ICD_VENDORS"] = str(project.path / "vendors")
    project.env["LD_LIBRARY_PATH"] = str(folder / "lib")
    outcome = project.write("""
        import dpctl, dpctl.memory, pytest
        QUEUE, KEPT = dpctl.SyclQueue("opencl:cpu"), []
        @pytest.fixture(params=["Device", "Shared", "Host"])
        def memory(request): return getattr(dpctl.memory, f"MemoryUSM{request.param}")
        def test_leak(memory): KEPT.append(memory(4096, queue=QUEUE))
        def test_clean(memory): memory(4096, queue=QUEUE)
    """).check()
    found = [
        [(g["meter"], g["per_run"]) for g in test["growth"] if g["exceeded"]]
        for test in outcome.report["tests"]
    ]
    assert found == [[("opencl-layer", 4096)]] * 3 + [[]] * 3


def test_a_device_leak_beside_a_known_cache(project):
    outcome = project.write("""
        import collections, pyopencl as cl
        CONTEXT = cl.Context(cl.get_platforms()[0].get_devices()[:1])
        KEPT, RECENT = [], collections.deque(maxlen=2000)
        def test_cache(): RECENT.append(cl.Buffer(CONTEXT, cl.mem_flags.READ_WRITE, 16384))
        def test_leak():
            test_cache()
            KEPT.append(cl.Buffer(CONTEXT, cl.mem_flags.READ_WRITE, 4096))
    """).check()
    assert [test["causes"] for test in outcome.report["tests"]] == [[], ["test_it.KEPT"]]
    assert outcome["test_leak"]["growth"][0]["per_run"] == 4096


def test_a_lost_object_is_named_after_the_function_that_made_its_device_memory(project):
    outcome = project.write("""
        import ctypes, pyopencl as cl, pytest
        @pytest.fixture(scope="module")
        def context(): return cl.Context(cl.get_platforms()[0].get_devices()[:1])
        def describe(): return bytearray(12_000)
        def upload(context): return cl.Buffer(context, cl.mem_flags.READ_WRITE, 4096)
        def test_it(context):
            ctypes.pythonapi.Py_IncRef(ctypes.py_object([describe(), upload(context)]))
    """).check()
    assert outcome["test_it"]["causes"] == ["test_it.upload"]
