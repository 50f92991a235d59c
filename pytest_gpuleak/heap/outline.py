"""An outline of a snapshot: only the rows that retain much, which is cheap to keep and compare."""

from __future__ import annotations

from array import array
from itertools import compress, count, repeat
from operator import ge

from pytest_gpuleak.heap.snapshot import Snapshot
from pytest_gpuleak.native.walk import Table

_LEAST_BYTES, _MOST_ROWS = 2048, 50_000
_COLUMNS = ("addresses", "places", "sizes", "parents", "lengths", "depths")


def _heavy_rows(snapshot: Snapshot) -> list[int]:
    """Return them in order. Their parents are among them, since a parent retains no less."""
    least, rows = _LEAST_BYTES, {0}
    every = snapshot.retained.values()
    for amounts in every:
        rows.update(compress(count(), map(ge, amounts, repeat(least))))
    while len(rows) > _MOST_ROWS:
        least *= 2
        kept = (compress(rows, map(ge, map(n.__getitem__, rows), repeat(least))) for n in every)
        rows = {0}.union(*kept)
    return sorted(rows)


class Outline(Snapshot):
    """It serves `growth.growing` as a snapshot does, and nothing else.

    Attributes:
        rows: for each of its rows, that of the whole snapshot.
    """

    def __init__(self, whole: Snapshot) -> None:
        self.rows = array("I", _heavy_rows(whole))

        def picked(column: array[int]) -> array[int]:
            return array(column.typecode, map(column.__getitem__, self.rows))

        columns = {name: picked(getattr(whole.table, name)) for name in _COLUMNS}
        own_rows = dict(zip(self.rows, count()))
        columns["parents"] = array("I", map(own_rows.__getitem__, columns["parents"]))
        self.table = Table.empty()._replace(**columns)
        self.retained = {key: picked(amounts) for key, amounts in whole.retained.items()}

    @property
    def own_bytes(self) -> int:
        return sum(n.__sizeof__() for n in (self.rows, *self.table, *self.retained.values()))
