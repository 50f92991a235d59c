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


def rank() -> int | None:
    """This process's rank, if there are others."""
    sizes = [(os.environ.get(size, ""), os.environ.get(own, "0")) for size, own in _LAUNCHERS]
    known = [(int(size), int(own)) for size, own in sizes if size.isdigit() and own.isdigit()]
    if known:
        return next((own for size, own in known if size > 1), None)
    own = os.environ.get("PMIX_RANK", "")  # PMIx alone does not tell the size
    return int(own) if own.isdigit() else None


def own_file(path: Path | None) -> Path | None:
    """Ranks other than the first write beside its report, not over it."""
    own = rank()
    return path.with_name(f"{path.stem}.rank{own}{path.suffix}") if path and own else path
