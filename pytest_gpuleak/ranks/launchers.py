"""Telling whether this process is one rank of several, which must all repeat alike."""

from __future__ import annotations

import os
from pathlib import Path

# The variables for (size, rank), as each launcher sets them.
_TORCHRUN = "WORLD_SIZE", "RANK"
_OPEN_MPI = "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"
_PMI = "PMI_SIZE", "PMI_RANK"  # MPICH and Intel MPI, and srun too
_MVAPICH = "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_RANK"
_SRUN = "SLURM_STEP_NUM_TASKS", "SLURM_PROCID"


def _is_in_a_slurm_shell() -> bool:
    """Under `srun --pty bash` only the first task lives, and this process is not that task."""
    return "SLURM_PTY_PORT" in os.environ and os.environ.get("SLURM_TASK_PID") != str(os.getpid())


def _launchers() -> list[tuple[str, str]]:
    """Return the variables that can describe this process, and not merely an ancestor of it."""
    if os.environ.keys() & {"TORCHELASTIC_RUN_ID", "TORCHELASTIC_USE_AGENT_STORE"}:
        return [_TORCHRUN]  # srun or mpirun may have started one torchrun on each node
    if not _is_in_a_slurm_shell():
        return [_OPEN_MPI, _PMI, _MVAPICH, _TORCHRUN, _SRUN]
    if "MPI_LOCALNRANKS" in os.environ:  # mpiexec was started in that shell
        return [_PMI]
    return [_OPEN_MPI, _MVAPICH, _TORCHRUN]


def place() -> tuple[int, int] | None:
    """This process's rank and the number of ranks, if there are others."""
    sizes = [(os.environ.get(size, ""), os.environ.get(own, "0")) for size, own in _launchers()]
    known = [(int(own), int(size)) for size, own in sizes if size.isdigit() and own.isdigit()]
    if known or _is_in_a_slurm_shell():
        return next((pair for pair in known if pair[1] > 1), None)
    own = os.environ.get("PMIX_RANK", "")
    return (int(own), 0) if own.isdigit() else None  # PMIx alone does not tell the size


def rank() -> int | None:
    return found[0] if (found := place()) else None


def command() -> list[str]:
    """Return the words that start as many ranks of a Python module; none if there are no ranks."""
    if not (found := place()):
        return []
    size = str(found[1] or 2)
    if _launchers() == [_TORCHRUN]:
        return ["torchrun", f"--nproc-per-node={size}", "-m"]
    is_srun = (
        _SRUN[0] in os.environ
        and _OPEN_MPI[0] not in os.environ
        and "MPI_LOCALNRANKS" not in os.environ
    )
    return ["srun" if is_srun else "mpiexec", "-n", size, "python", "-m"]


def own_file(path: Path | None) -> Path | None:
    """Ranks other than the first write beside its report, not over it."""
    own = rank()
    return path.with_name(f"{path.stem}.rank{own}{path.suffix}") if path and own else path
