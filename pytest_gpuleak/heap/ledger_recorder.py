"""Recording the host's allocations with the ledger."""

from __future__ import annotations

from array import array
from bisect import bisect_left
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cache
from itertools import compress, repeat
from operator import gt

from pytest_gpuleak.heap import arrays, frames
from pytest_gpuleak.heap.blocks import (
    ROOTED,
    UNHELD,
    Allocation,
    LedgerBlock,
    MeterBlock,
    Recorder,
    allocation_of,
    rows_of_meters,
)
from pytest_gpuleak.heap.holder import MAPPED
from pytest_gpuleak.heap.snapshot import Snapshot, positions_of
from pytest_gpuleak.meters.base import HEAP, Frame, Stack
from pytest_gpuleak.native import heap, walk
from pytest_gpuleak.native.ledger import Callers

_ALIGNMENT = 16


def _rounded(size: int) -> int:
    """As the heap's counters see it."""
    return size if size <= _ALIGNMENT // 2 else -(-size // _ALIGNMENT) * _ALIGNMENT


def _column(records: array[int], name: str) -> array[int]:
    return records[heap.Record._fields.index(name) :: len(heap.Record._fields)]


class LedgerRecorder(Recorder):
    """Every block that malloc, mmap and Python's allocators gave out."""

    def __init__(self, ledger: heap.HostLedger, is_live: bool = True) -> None:
        super().__init__()
        self._ledger, self._is_live = ledger, is_live
        self._stack = cache(lambda n: tuple(map(Frame._make, ledger.stack(n))))
        self._callers = Callers()
        self._lines: list[Frame] | None = None

    def recording(self) -> AbstractContextManager[None]:
        return self._ledger.recording(is_a_repeat=not self._is_live)

    def _column(self, name: str) -> array[int]:
        return _column(self._records, name)

    def _first_round(self) -> Counter[tuple[int, int, int]]:
        """Return how many of its blocks are alive, by site, type and size."""
        is_early = map(gt, repeat(self._halfway + 1), self._column("serial"))
        alike = zip(*map(self._column, ("site", "type", "size")), strict=True)
        return Counter(compress(alike, is_early))

    def end_round(self, round_: int) -> None:
        self._records = self._ledger.blocks()
        if round_ == 0:
            self._halfway, self._earlier_frees = (
                self._ledger.serial.value,
                self._ledger.older_frees(),
            )
            self._after_first_round = self._first_round()
            return
        self.freed = self._ledger.older_frees() - self._earlier_frees
        for (site, type_, size), count in (self._after_first_round - self._first_round()).items():
            self.replaced[self._stack(site), _key(type_)] += _rounded(size) * count
            if type_ == heap.NATIVE:
                self.freed[heap.size_class(size)] += count

    def find_owners(self, snapshot: Snapshot, of_meters: list[MeterBlock]) -> None:
        table, self._of_meters = snapshot.table, of_meters
        self._count = len(self._records) // len(heap.Record._fields)
        self._handles = array("Q", sorted({one.block.address for one in of_meters} - {0}))
        self._ownership = walk.Ownership(self._records, self._count, self._handles)
        known = [*self._column("address")[:1], *self._column("address")[-1:], *self._handles]
        nearby = range(min(known, default=0), max(known, default=0) + 1)
        numbers = positions_of(nearby, table.pointers)
        pointers = [(table.pointer_rows[index], table.pointers[index]) for index in numbers]
        pointers += ((one.row, one.record or one.address) for one in snapshot.buffers)
        pointers.sort(key=lambda pair: pair[0])
        first_unnamed = snapshot.first_unnamed_row
        for rows in (range(1, first_unnamed), range(first_unnamed, len(snapshot))):
            self._ownership.give_to(table, rows, pointers)
        self._ownership.find_makers(*arrays.storage_signature(snapshot.buffers))
        self._rows_of_meters = rows_of_meters(snapshot, of_meters)
        self._freed_since = self._stop_the_ledger()

    def _stop_the_ledger(self) -> list[int]:
        """Return the blocks that other threads have freed since the last round ended.

        The snapshot may show no owner for such a block, though it had one.
        """
        alive = _column(self._ledger.blocks(), "serial")
        self._ledger.stop()
        if not self._ledger.is_intact:
            raise RuntimeError("another tool replaced Python's allocator meanwhile")
        if len(alive) == self._count:
            return []
        listed = _column(self._records, "serial")
        return list(positions_of(set(listed).difference(alive), listed))

    def row_owning(self, address: int) -> int:
        block = self._ownership.block_at(address)
        return 0 if block is None else self._ownership.owners[block]

    def lines_that_ran(self) -> Collection[Frame]:
        if self._lines is None:
            self._lines = list(map(Frame._make, self._ledger.lines()))
        return self._lines

    def stack_at(self, address: int) -> Stack:
        """Return where the block at this address was allocated, if that was recorded."""
        block = self._ownership.block_at(address)
        return () if block is None else self._stack(self._record(block).site)

    def _of_a_meter(self, one: MeterBlock, labels: Sequence[int]) -> Allocation:
        """It was made where the object that stands for it was, or the record that points to it."""
        block, ownership = one.block, self._ownership
        row = self._rows_of_meters.get(block) or self.row_owning(block.owner)
        makers = [ownership.block_at(block.owner)]
        if block.address:
            handle = self._count + bisect_left(self._handles, block.address)
            row = row or ownership.owners[handle]
            makers.append(ownership.block_at(block.address))
            makers.append(n - 1 if (n := ownership.pointed_from[handle]) else None)
        sites = (self._record(maker).site for maker in makers if maker is not None)
        stack = block.stack or self._stack(block.site or next(filter(None, sites), 0))
        return allocation_of(one, labels[row], stack)

    def _record(self, block: int) -> heap.Record:
        width = len(heap.Record._fields)
        return heap.Record._make(self._records[block * width : (block + 1) * width])

    def _labels_of_blocks(self, labels: Sequence[int]) -> list[int]:
        found = list(map(labels.__getitem__, self._ownership.owners[: self._count]))
        for block in self._freed_since:
            if found[block] == UNHELD:
                found[block] = ROOTED
        return found

    def allocations(self, labels: Sequence[int]) -> list[Allocation]:
        is_late = map(gt, self._column("serial"), repeat(self._halfway))
        columns = map(self._column, ("site", "caller", "type", "size"))
        alike = Counter(zip(self._labels_of_blocks(labels), is_late, *columns, strict=True))
        found = []
        for (label, round_, site, caller, type_, size), count in alike.items():
            if not frames.made_by_us(stack := self._stack(site)):
                native = None if type_ == heap.PYTHON else self._callers[caller,]
                key, size = _key(type_), _rounded(size)
                found.append(Allocation(label, round_, key, stack, native, type_, size, count))
        return found + [self._of_a_meter(one, labels) for one in self._of_meters]

    def labelled(self, labels: Sequence[int], wanted: Collection[int]) -> Iterator[LedgerBlock]:
        of_blocks = self._labels_of_blocks(labels)
        for block in positions_of(wanted, of_blocks):
            record = self._record(block)
            yield LedgerBlock(record, self._stack(record.site), of_blocks[block])

    def close(self) -> None:
        self._ledger.close()


def _key(type_: int) -> str:
    return MAPPED if type_ == heap.MAPPED else HEAP
