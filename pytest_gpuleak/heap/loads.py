"""Loads: the pieces of memory in a snapshot that are worth weighing by themselves."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from itertools import compress, count, repeat
from operator import ge
from typing import NamedTuple

from pytest_gpuleak.heap.roots import Roots
from pytest_gpuleak.heap.snapshot import Snapshot, positions_of
from pytest_gpuleak.meters.base import HEAP
from pytest_gpuleak.units import KIB

_LEAST_BYTES, _LEAST_ENTRIES = 16 * KIB, 256  # of an object or a container that is weighed
_NEGLIGIBLE = 1 / 500  # of all loads on the host

Sizes = Mapping[int, int]  # of each load, by its address


class Load(NamedTuple):
    """An array's memory, a large object, or a long container."""

    address: int  # the same for all that share this memory, such as views
    key: str  # HEAP, or the pool of a device
    size: int

    @property
    def place(self) -> str:
        return "host" if self.key == HEAP else "device"


Loads = dict[int, list[Load]]  # by the row that has them


def by_place(some: Iterable[Load]) -> Counter[str]:
    found: Counter[str] = Counter()
    for load in some:
        found[load.place] += load.size
    return found


def of(snapshot: Snapshot, roots: Roots) -> Loads:
    """Return all. A long container's includes its entries, but for their own loads."""
    table, retained = snapshot.table, snapshot.retained[HEAP]
    found: Loads = defaultdict(list)
    for buffer in snapshot.buffers:
        found[buffer.row].append(Load(buffer.address, buffer.key, buffer.size))
    heavy = compress(count(), map(ge, retained, repeat(_LEAST_BYTES)))
    heavy_rows = [row for row in heavy if row and not roots.is_namespace(table.addresses[row])]
    long = {row for row in heavy_rows if table.lengths[row] >= _LEAST_ENTRIES}
    weighed = long | {row for row in heavy_rows if table.sizes[row] >= _LEAST_BYTES}
    nearest = snapshot.handed_down({row: row for row in long})
    own = {row: retained[row] if row in long else table.sizes[row] for row in weighed}
    for row, size in list(own.items()):
        if above := nearest[table.parents[row]]:
            own[above] -= size
    on_host = {one.address: one for one in reversed(snapshot.buffers) if one.key == HEAP}
    for buffer in on_host.values():
        if above := nearest[buffer.row]:
            own[above] -= buffer.size
    for row, size in own.items():
        found[row].append(Load(table.addresses[row], HEAP, size))
    return found


def sizes(loads: Loads) -> Sizes:
    return {load.address: load.size for some in loads.values() for load in some}


def gained(loads: Loads, before: Sizes, place: str | None) -> Loads:
    """Return what is new or has grown since then, in one place or in both."""
    found = {}
    for row, some in loads.items():
        gains = (load._replace(size=load.size - before.get(load.address, 0)) for load in some)
        if larger := [load for load in gains if load.size > 0 and place in (None, load.place)]:
            found[row] = larger
    return found


def without_trifles(loads: Loads, snapshot: Snapshot) -> Loads:
    """Leave out the variables with next to nothing. Libraries have hundreds, each slow to name."""
    parents = snapshot.table.parents
    variables = positions_of(set(positions_of({0}, parents)) - {0}, parents)
    variable_of = snapshot.handed_down({row: row for row in variables})
    weights: Counter[int] = Counter()
    for row, some in loads.items():
        weights[variable_of[row]] += sum(load.size for load in some if load.key == HEAP)
    least = weights.total() * _NEGLIGIBLE
    return {
        row: some
        for row, some in loads.items()
        if weights[variable_of[row]] >= least or any(load.key != HEAP for load in some)
    }
