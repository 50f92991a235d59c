"""--gpuleak-require, --gpuleak-strict, --gpuleak-report-only and a project's own meters."""

import needs
import pytest

from pytest_gpuleak.meters.support import requirements
from pytest_gpuleak.model import MeterStatus

METER = """
from pytest_gpuleak import Meter
import state
def pytest_gpuleak_meters(): return [Meter("own", "device", state.read)]
"""


@pytest.mark.parametrize("what", ["device", "cuda", "rocm", "nvml"])
@pytest.mark.parametrize("workers", [[], ["-pxdist.plugin", "-n2"]])
def test_require_with_no_gpu(pair, what, workers):
    needs.no_gpu()
    outcome = pair.check(f"--gpuleak-require={what}", *workers)
    assert outcome.status == 4
    assert "Tried:" in outcome.output
    assert ("no AMD GPU driver" if what == "rocm" else "no NVIDIA driver") in outcome.output


@pytest.mark.parametrize(
    ("body", "arguments", "status"),
    [("pass", ["--gpuleak"], 0), ("pytest.skip()", ["--gpuleak"], 1), ("pass", [], 1)],
)
def test_require_needs_a_measured_test(project, body, arguments, status):
    project.write(f"import pytest\ndef test_it(): {body}")
    outcome = project.plain("--gpuleak-require=host", *arguments)
    assert (outcome.status, "never measured" in outcome.output) == (status, bool(status))


@pytest.mark.parametrize("workers", [[], ["-pxdist.plugin", "-n1"]])
def test_a_meter_that_raises_is_dropped_and_missed(project, workers):
    project.write(METER, "conftest.py").write("size = 5\ndef read(): return 10 // size", "state.py")
    project.write("""
        import state
        def test_first(): pass
        def test_breaks_it(): state.size = 0
    """)
    outcome = project.check(*workers)
    assert (outcome.status, set(outcome.verdicts.values())) == (0, {"clean"})
    assert "ZeroDivisionError" in outcome.meters["own"]["reason"]
    assert "could not watch" in outcome["test_breaks_it"]["notes"][0]
    required = project.check("--gpuleak-require=own", *workers)
    assert (required.status, "lost midway" in required.output) == (1, True)


def test_a_meter_with_nothing_to_read_is_not_zero(project):
    project.write(METER, "conftest.py").write("def read(): return None", "state.py")
    outcome = project.write("def test_it(): pass").check("--gpuleak-require=device")
    assert (outcome.status, "never measured" in outcome.output) == (1, True)
    assert "own" not in [growth["meter"] for growth in outcome["test_it"]["growth"]]


@pytest.mark.parametrize(
    ("returned", "words"),
    [
        ("[3]", "not a pytest_gpuleak.Meter"),
        ("[Meter('rss', 'host', int)]", "is taken"),
        ("[Meter('a', 'gpu', int)]", "'gpu'"),
    ],
)
def test_a_bad_meter_is_a_usage_error(pair, returned, words):
    source = f"from pytest_gpuleak import Meter\ndef pytest_gpuleak_meters(): return {returned}"
    outcome = pair.write(source, "conftest.py").check()
    assert (outcome.status, words in outcome.output) == (4, True)


def test_strict(project):
    project.write("""
        import functools, itertools, pytest
        calls, keys = itertools.count(), itertools.count()
        cache = functools.lru_cache(8)(lambda key: bytes(1 << 16))
        def test_inconclusive(): assert next(calls) == 0
        def test_finding(): cache(next(keys))
        def test_clean(): pass
        def test_skipped(): pytest.skip()
        @pytest.mark.xfail
        def test_xfailed(): assert False
        @pytest.mark.no_leakcheck
        def test_opted_out(): pass
    """)
    assert project.run("--gpuleak").status == 0
    outcome = project.run("--gpuleak", "--gpuleak-strict")
    assert "2 failed, 2 passed, 1 skipped, 1 xfailed" in outcome.last_line
    assert [t["failed"] for t in outcome.report["tests"]][:3] == [True, True, False]
    unmeasured = project.plain("--gpuleak", "--gpuleak-strict", "-kclean", env={"PMI_SIZE": "2"})
    assert "Unmeasured: ranks hang" in unmeasured.output
    assert unmeasured.status == 1


def test_report_only_tells_the_whole_story(pair):
    outcome = pair.check("--gpuleak-report-only", "--gpuleak-strict")
    assert (outcome.status, outcome["test_leak"]["verdict"]) == (0, "leak")
    assert "Allocated at test_it.py:3" in outcome.output


def test_tensorflow_on_the_cpu_does_not_satisfy_cuda(project):
    needs.no_gpu()
    needs.python_of("frameworks", project)
    project.write("import tensorflow as tf\ndef test_it(): tf.ones(4)")
    outcome = project.check("--gpuleak-require=cuda", env={"TF_CPU_ALLOCATOR_USE_BFC": "true"})
    assert (outcome.status, "tensorflow: it has only a CPU" in outcome.output) == (4, True)


def test_figures_for_the_host_do_not_satisfy_a_gpus_group():
    meter = MeterStatus("it", "device", True, groups=["cuda"], measured=True, kinds=["host"])
    assert len(list(requirements.unmet(["cuda", "it"], [meter]))) == 1
