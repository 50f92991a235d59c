"""Several ranks on this machine, under each launcher."""

import json
import os
import subprocess

import needs
import pytest
from test_run import result, run

COLLECTIVES = {
    "mpich": """
        from mpi4py import MPI
        RANK = MPI.COMM_WORLD.rank
        def together(): assert MPI.COMM_WORLD.allreduce(1) == MPI.COMM_WORLD.size
    """,
    "gloo": """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        RANK = dist.get_rank()
        def together(): dist.all_reduce(torch.ones(8))
    """,
}
SUITE = """
    from job import RANK, together
    KEPT = []
    def test_clean(): together()
    def test_leak():
        together()
        if RANK == 1: KEPT.append(bytes(65536))
    def test_after(): together()
"""
VERDICTS = {"test_clean": "clean", "test_leak": "leak", "test_after": "clean"}


def launcher(project, kind, size):
    """What to put before `-m module`."""
    project.write(COLLECTIVES[kind], "job.py")
    if kind == "mpich":
        needs.mpi(project)
        start = [needs.program("mpiexec"), "-n", size, project.executable]
    else:
        needs.python_of("frameworks", project)
        project.env["GLOO_SOCKET_IFNAME"] = "lo"
        start = [project.executable, "-m", "torch.distributed.run", f"--nproc-per-node={size}"]
        start += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return ["timeout", "-sKILL", "200", *start]


def check(project, kind, size, *arguments):
    python = project.executable
    *prefix, project.executable = launcher(project, kind, size)
    outcome = project.run("--gpuleak", "-pno:cacheprovider", *arguments, prefix=prefix)
    project.executable = python
    return outcome


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("kind", COLLECTIVES)
def test_a_leak_on_one_rank_fails_all(project, kind, size):
    outcome = check(project.write(SUITE), kind, size, "--gpuleak-max-runs=40")
    other = json.loads((project.path / f"report.rank{size - 1}.json").read_text())
    assert outcome.verdicts == outcome._replace(report=other).verdicts == VERDICTS
    (cause,) = outcome.report["causes"]
    assert (cause["id"], cause["ranks"], cause["origins"][0]["line"]) == ("test_it.KEPT", [1], 7)
    assert outcome.output.count("Held by test_it.KEPT") == 1
    assert "from test_it.KEPT, on rank 1" in outcome.output
    launched = {"mpich": f"mpiexec -n {size} python", "gloo": f"torchrun --nproc-per-node={size}"}
    assert cause["command"].startswith(f"{launched[kind]} -m pytest --gpuleak")


def test_a_baseline_holds_for_any_number_of_ranks_and_x_stops_all(project):
    few, known = "--gpuleak-runs=8", "--gpuleak-baseline=known.json"
    project.write(SUITE.replace("RANK == 1", "RANK"))
    assert check(project, "mpich", 2, few, "-x").output.count("1 failed, 1 passed") == 2
    assert check(project, "mpich", 2, few, known, "--gpuleak-update-baseline").status == 0
    assert check(project, "mpich", 4, few, known).status == 0


@pytest.mark.parametrize(
    ("kind", "mishap"),
    [
        ("mpich", "assert False"),
        ("mpich", "pytest.skip()"),
        ("mpich", "time.sleep(1000)"),
        ("mpich", "os.kill(os.getpid(), 9)"),
        ("gloo", "assert False"),
    ],
)
def test_a_mishap_in_a_repeat_ends_the_run(project, kind, mishap):
    project.write(f"""
        import itertools, os, pytest, time
        from job import RANK, together
        calls = itertools.count()
        def test_it():
            if next(calls) and RANK == 1: {mishap}
            together()
        def test_after(): together()
    """)
    outcome = check(project, kind, 2, "--gpuleak-max-time=1")
    assert outcome.status not in (0, 137, -9)
    assert "test_it.py::test_it" in outcome.output or "Killed" in outcome.output


def test_a_failure_that_blocks_no_other_rank_only_ends_the_repeats(project):
    project.write("""
        import itertools
        from job import RANK, together
        calls = itertools.count()
        def test_repeat(): together(); assert not (next(calls) and RANK)
        def test_own_run(): together(); assert not RANK
        def test_after(): together()
    """)
    outcome = check(project, "mpich", 2)
    assert list(outcome.verdicts.values()) == ["inconclusive", "unmeasured", "clean"]
    assert "on rank 1" in outcome["test_repeat"]["reason"]
    assert outcome["test_own_run"]["reason"] == "it failed on rank 1"


def test_the_variables_of_srun_on_one_machine(project):
    project.write(SUITE).write(
        "import os\nRANK = int(os.environ['SLURM_PROCID'])\ntogether = int", "job.py"
    )
    job = {"SLURM_JOB_ID": os.getpid(), "SLURM_STEP_ID": 0, "SLURM_STEP_NUM_NODES": 1}
    project.env |= {name: str(value) for name, value in job.items()} | {"SLURM_STEP_NUM_TASKS": "2"}
    command = project.command("--gpuleak", "--gpuleak-max-runs=16", "-pno:cacheprovider")
    with subprocess.Popen(
        command, cwd=project.path, env=project.env | {"SLURM_PROCID": "1"}
    ) as other:
        outcome = project.check("-pno:cacheprovider", env={"SLURM_PROCID": "0"})
    assert (outcome.verdicts, outcome.status, other.returncode) == (VERDICTS, 1, 1)


def test_with_no_channel_only_a_fixed_count_is_safe(pair):
    env = {"WORLD_SIZE": "2", "RANK": "0"}
    assert set(pair.run("--gpuleak", env=env).verdicts.values()) == {"unmeasured"}
    fixed = pair.run("--gpuleak", "--gpuleak-runs=6", env=env)
    assert fixed.verdicts == {"test_leak": "leak", "test_clean": "clean"}


@pytest.mark.parametrize("kind", COLLECTIVES)
def test_a_programs_ranks(project, kind):
    source = "import steps, time\nfor _ in range(1500): steps.test_leak(), time.sleep(0.004)"
    project.write(SUITE, "steps.py").write(source, "main.py")
    outcome = run(project, "--step=steps.test_leak", "main.py", prefix=launcher(project, kind, 2))
    assert (result(outcome), outcome.report["causes"][0]["ranks"]) == (
        ("leak", ["steps.KEPT"]),
        [1],
    )
    assert outcome.status
