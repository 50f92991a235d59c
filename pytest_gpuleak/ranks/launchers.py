"""Telling whether this process is one rank of several, which must all repeat alike."""

from __future__ import annotations

import os
from pathlib import Path

# (size, rank), as Open MPI, MPICH and Intel MPI, MVAPICH, torchrun and srun set them
_LAUNCHERS = (
    ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"),
    ("PMI_SIZE", "PMI_RANK"),
    ("MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_RANK"),
    ("WORLD_SIZE", "RANK"),
    ("SLURM_STEP_NUM_TASKS", "SLURM_PROCID"),
)


def place() -> tuple[int, int] | None:
    """This process's rank and the number of ranks, if there are others."""
    sizes = [(os.environ.get(size, ""), os.environ.get(own, "0")) for size, own in _LAUNCHERS]
    known = [(int(own), int(size)) for size, own in sizes if size.isdigit() and own.isdigit()]
    if known:
        return next((pair for pair in known if pair[1] > 1), None)
    own = os.environ.get("PMIX_RANK", "")
    return (int(own), 0) if own.isdigit() else None  # PMIx alone does not tell the size


def rank() -> int | None:
    return found[0] if (found := place()) else None


def own_file(path: Path | None) -> Path | None:
    """Ranks other than the first write beside its report, not over it."""
    own = rank()
    return path.with_name(f"{path.stem}.rank{own}{path.suffix}") if path and own else path
