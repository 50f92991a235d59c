"""Naming what holds the memory that a program took once, and kept to its end."""

from __future__ import annotations

from collections import Counter

from pytest_gpuleak.heap import frames, roots
from pytest_gpuleak.heap.roots import Roots
from pytest_gpuleak.heap.snapshot import Snapshot, positions_of
from pytest_gpuleak.meters.base import HEAP


def heaviest_variables() -> dict[str, tuple[str, int]]:
    """Return, for host and device, the global of the user's modules that retains most, and that."""
    every = Roots()
    snapshot = Snapshot(every)
    table = snapshot.table
    own = [id(found) for name, found in roots.modules() if frames.is_users_module(name)]
    variables = list(positions_of(set(snapshot.rows_at(own).values()), table.parents))
    sizes: dict[str, Counter[int]] = {"host": Counter(), "device": Counter()}
    for key, retained in snapshot.retained.items():
        sizes["host" if key == HEAP else "device"].update({row: retained[row] for row in variables})
    return {
        place: (variable.id, size)
        for place, by_row in sizes.items()
        for row, size in by_row.most_common(1)
        for variable in every.variables_in(
            table.addresses[table.parents[row]], [table.addresses[row]]
        )
    }
