"""A snapshot of Python's heap: for each object its address, its size, and what first led to it.

The objects form a tree, and an object *retains* all that lies below it. The order of the roots
decides who retains an object that several refer to. A snapshot holds numbers only, so it keeps no
object alive.
"""

from __future__ import annotations

from array import array
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cached_property
from itertools import compress, count
from math import inf
from typing import Any

from pytest_gpuleak import garbage
from pytest_gpuleak.heap import arrays, kinds, names, references, sizes, walk_in_python
from pytest_gpuleak.heap.roots import Roots
from pytest_gpuleak.meters.base import HEAP
from pytest_gpuleak.native import walk as walk_in_c

_ENTRIES_COMPARED = 4  # at each end of a container, to show a typical one


def positions_of(wanted: Collection[int], column: Iterable[int]) -> Iterator[int]:
    """Yield the positions in a column that have one of these values. The loop runs in C."""
    return compress(count(), map(wanted.__contains__, column))


class Snapshot(kinds.Unseen):
    """Creating it walks the heap.

    Attributes:
        table: one row for each object.
        first_unnamed_row: no root leads to the rows from here on. Native code holds them.
        buffers: the memory behind the arrays of GPU libraries, once for each array that keeps it.
    """

    def __init__(self, roots: Roots, most_nodes: float = inf) -> None:
        """Autograd graphs are followed until `most_nodes` have been seen in all."""
        self._walker = walk_in_c if walk_in_c.library() else walk_in_python
        handed_back: list[Any] = []
        self.table, self.first_unnamed_row = self._walker.walk(
            roots.start(), kinds.current(), handed_back
        )
        items = list(zip(self.table.handed_back_rows, handed_back, strict=True))
        named = bisect_left(self.table.handed_back_rows, self.first_unnamed_row)
        self.buffers = arrays.buffers([items[:named], items[named:]], most_nodes)
        for row, item in items:
            if sizes.is_native_cache(type(item)):
                self.table.lengths[row] = sizes.length(item) or 0

    def __len__(self) -> int:
        return len(self.table.addresses)

    @cached_property
    def retained(self) -> dict[str, array[int]]:
        """The bytes that each row retains: on the heap, and in each pool of a device."""
        found = {HEAP: self.table.sizes[:]}
        counted = set()
        for buffer in self.buffers:
            if buffer.address not in counted:
                counted.add(buffer.address)
                if buffer.key not in found:
                    found[buffer.key] = array("q", [0]) * len(self)
                found[buffer.key][buffer.row] += buffer.size
        for amounts in found.values():
            self._walker.sum_up(self.table.parents, amounts)
        return found

    def handed_down(self, given: Mapping[int, int]) -> array[int]:
        """Return a label for each row: its own among those given, or else its parent's."""
        labels = array("I", [0]) * len(self)
        for row, label in given.items():
            labels[row] = label
        self._walker.hand_down(self.table.parents, labels)
        return labels

    def rows_at(self, addresses: Collection[int]) -> dict[int, int]:
        """Return the row of each of these addresses that has one."""
        column = self.table.addresses
        return {column[row]: row for row in positions_of(addresses, column)} if addresses else {}

    def referrers(self, rows: Collection[int]) -> dict[int, list[int]]:
        """Return, for each of these rows, all the rows that refer to it."""
        table = self.table
        found = {row: [table.parents[row]] if table.parents[row] else [] for row in rows}
        for edge in positions_of(found, table.referred):
            found[table.referred[edge]].append(table.referrers[edge])
        return found

    def typical_entries(self, rows: Iterable[int]) -> dict[int, int]:
        """Return, for each container, the heaviest of its first and its last few entries."""
        parents, retained = self.table.parents, self.retained.values()
        children: dict[int, list[int]] = defaultdict(list)
        for child in positions_of(set(rows), parents):
            children[parents[child]].append(child)
        return {
            row: max(
                some[:_ENTRIES_COMPARED] + some[-_ENTRIES_COMPARED:],
                key=lambda child: sum(amounts[child] for amounts in retained),
            )
            for row, some in children.items()
        }

    def objects(self, rows: Iterable[int], roots: Roots) -> dict[int, Any]:
        """Return the objects of these rows and of the rows above them, unless they have gone.

        An address is never trusted: each object is found again among its parent's references.
        """
        children: dict[int, dict[int, int]] = defaultdict(dict)  # rows, by parent and address
        for row in rows:
            while row and self.table.addresses[row] not in children[self.table.parents[row]]:
                children[self.table.parents[row]][self.table.addresses[row]] = row
                row = self.table.parents[row]
        found: dict[int, Any] = {}
        for parent, wanted in sorted(children.items()):
            if not parent:
                items = roots.among(wanted)
                if len(items) < len(wanted):
                    items += garbage.listed(wanted)
            elif parent not in found:
                continue
            elif roots.is_running_frame(found[parent]):
                items = list(names.variables_at(found[parent], wanted).values())
            else:
                items = references.among(found[parent], wanted)
            found.update((wanted[id(item)], item) for item in items)
        return found
