from pathlib import Path

import needs
from expectations import mismatches

EXAMPLES = Path(__file__).parent.parent / "examples"


def checked(project, name, *arguments):
    outcome = project.run("--gpuleak", EXAMPLES / name, *arguments)
    assert list(mismatches(EXAMPLES / name, outcome.report["tests"])) == []
    assert (outcome["test_fixed"]["verdict"], outcome["test_fixed"]["findings"]) == ("clean", [])
    return outcome


def test_held_until_a_collection(project):
    needs.opencl_device()
    outcome = checked(project, "test_2_held_until_a_collection.py", "--gpuleak-max-runs=100")
    message = outcome.findings("test_released_by_a_collection")["gc-dependent"]
    assert "1 of opencl.kernel per run" in message
    assert "Operation -> .on_done (method Operation.report) -> .__self__ -> Operation" in message


def test_pinned_host_memory(project):
    outcome = checked(project, "test_3_pinned_host_memory.py")
    assert outcome["test_leaking"]["runs"] <= 12
    assert "64.0 MiB of mapped host memory" in outcome.output
    assert "64.0 KiB of locked host memory" in outcome.output


def test_growing_pool(project):
    needs.opencl_device()
    outcome = checked(project, "test_4_growing_pool.py")
    waiting = "test_dead_arrays_wait_for_the_collector"
    assert "8.0 MiB of pyopencl pool" in outcome.findings(waiting)["gc-dependent"]
    assert outcome[waiting]["peak"]["device"]["live"] == 8 << 20
    assert list(outcome.findings("test_no_block_is_ever_reused")) == ["pool-growth"]
    peak = outcome["test_no_block_is_ever_reused"]["peak"]["device"]
    assert peak["reserved"] > 100 * peak["live"]


def test_growing_pool_passes_a_peak_limit_only_when_fixed(project):
    needs.opencl_device()
    arguments = "--gpuleak-max-device-peak=4M", "-k", "dead_arrays"
    outcome = project.run("--gpuleak", EXAMPLES / "test_4_growing_pool.py", *arguments)
    assert [test["failed"] for test in outcome.report["tests"]] == [True, False]
    assert "8.0 MiB of GPU" in outcome.findings("test_dead_arrays_wait_for_the_collector")["peak"]


def test_load_and_unload(project):
    outcome = checked(project, "test_5_load_and_unload.py", "--gpuleak-max-runs=100")
    per_run = outcome["test_leaking"]["growth"][0]["per_run"]
    assert abs(per_run - 16128) < 16  # with malloc's header, and to within its smallest step


def test_own_meter(project):
    outcome = project.run("--gpuleak", EXAMPLES / "own_meter")
    assert outcome.verdicts == {"test_leaking": "leak", "test_fixed": "clean"}
    assert outcome["test_leaking"]["origins"][0]["source"] == "live.add(plan)"
    assert outcome["test_leaking"]["holders"] == ["plans.live (set) -> object"]


def test_check_on_fipy(project):
    needs.mpi(project)  # FiPy starts MPI wherever mpi4py is installed
    outcome = project.python(EXAMPLES / "check_fipy.py", env={"FIPY_SOLVERS": "scipy"})
    assert outcome.status == 0
    # The resident set may drift, and the verdict then adds how small a leak it rules out.
    assert outcome.output.startswith("Clean")
    assert "history.append(solve().value.copy())" in outcome.output
