"""Telling a process's rank from its launcher's variables, and reaching the other ranks."""

import os

import needs
import pytest

from pytest_gpuleak.ranks import launchers

SRUN = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "0", "PMI_SIZE": "4", "PMI_RANK": "0"}
SHELL = SRUN | {"SLURM_PTY_PORT": "1", "SLURM_TASK_PID": "1"}
TORCHRUN = {"TORCHELASTIC_RUN_ID": "job", "WORLD_SIZE": "8", "RANK": "5"}
OPEN_MPI = {"OMPI_COMM_WORLD_SIZE": "2", "OMPI_COMM_WORLD_RANK": "1"}
AGENT = """
    import os, socket, subprocess, sys
    from torch.distributed import TCPStore
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    keywords = dict(is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    store = TCPStore("127.0.0.1", port, **keywords)
    def start(rank, restarts):
        env = dict(os.environ, MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), WORLD_SIZE="2")
        env |= dict(RANK=str(rank), TORCHELASTIC_USE_AGENT_STORE="True")
        env |= dict(TORCHELASTIC_RESTART_COUNT=str(restarts))
        command = ["-m", "pytest_gpuleak", "run", "--step=__main__.step", "--max-runs=20", "job.py"]
        return subprocess.Popen([sys.executable, *command], env=env)
    survivor = start(0, restarts=0)
    store.wait(["gpuleak/1/0/0"])
    survivor.kill()
    print([rank.wait() for rank in [start(0, restarts=1), start(1, restarts=1)]])
"""


@pytest.mark.parametrize(
    ("variables", "place"),
    [
        (SRUN, (0, 4)),
        (SRUN | TORCHRUN, (5, 8)),
        (OPEN_MPI | TORCHRUN, (5, 8)),
        (SRUN | TORCHRUN | {"WORLD_SIZE": "1", "RANK": "0"}, None),
        (SHELL, None),
        ({"SLURM_PTY_PORT": "1", "PMIX_RANK": "0"}, None),
        (SHELL | {"SLURM_TASK_PID": "own"}, (0, 4)),
        (SHELL | TORCHRUN, (5, 8)),
        (SHELL | OPEN_MPI, (1, 2)),
        (SHELL | {"MPI_LOCALNRANKS": "2", "PMI_SIZE": "2", "PMI_RANK": "1"}, (1, 2)),
    ],
)
def test_the_innermost_launcher_numbers_the_ranks(monkeypatch, variables, place):
    own = {name: value.replace("own", str(os.getpid())) for name, value in variables.items()}
    monkeypatch.setattr(os, "environ", own)
    assert launchers.place() == place


def test_a_restart_of_ranks_that_never_import_torch(project):
    needs.python_of("frameworks", project)
    project.write(AGENT, "agent.py").write(
        """
        import os, time
        KEPT = []
        def step():
            if (os.environ["TORCHELASTIC_RESTART_COUNT"], os.environ["RANK"]) == ("1", "0"):
                KEPT.append(bytes(20_000))
        for _ in range(1000): step(), time.sleep(0.005)
    """,
        "job.py",
    )
    outcome = project.execute([project.executable, "agent.py"])
    assert outcome.last_line == "[1, 1]"
    assert "for this rank alone" not in outcome.output
