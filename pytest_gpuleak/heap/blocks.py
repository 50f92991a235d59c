"""The blocks that two rounds of traced runs allocated, that are still alive, and who owns each.

On the host they come from the ledger, or else from tracemalloc. Meters add their own.
"""

from __future__ import annotations

import tracemalloc
from array import array
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from itertools import compress, repeat
from operator import gt
from typing import Any, NamedTuple

from pytest_gpuleak.heap import frames, kinds
from pytest_gpuleak.heap.holder import MAPPED
from pytest_gpuleak.heap.roots import Roots
from pytest_gpuleak.heap.snapshot import Snapshot, positions_of
from pytest_gpuleak.meters.base import HEAP, Block, Frame, Stack
from pytest_gpuleak.meters.support.stacks import DEPTH
from pytest_gpuleak.native import heap, walk
from pytest_gpuleak.native.ledger import Callers

_ALIGNMENT = 16
_MOST_OBJECTS_ASKED = 200_000  # for their lines, where there is no ledger
_LEAST_UNREACHED = 512  # bytes: objects' own sizes are known only so well
FROM_A_METER = 0  # beside the ledger's own types of block
# An owner's label is the row of a growing object, or one of these:
ROOTED = 0xFFFF_FFFF  # a root leads to the block, through objects that do not grow
UNHELD = 0xFFFF_FFFE  # no root does


class Allocation(NamedTuple):
    """Live blocks that are alike."""

    owner: int  # a label
    round: int  # 0 or 1
    key: str  # of the channel that counts them
    stack: Stack
    native: str | None  # the native code that asked for them
    type: int
    size: float  # of one
    number: int = 1

    @property
    def total(self) -> float:
        return self.size * self.number


class LedgerBlock(NamedTuple):
    record: heap.Record
    stack: Stack
    owner: int  # a label


class MeterBlock(NamedTuple):
    key: str
    round: int
    block: Block


def new_in_meter(key: str, lists: Sequence[Iterable[Block]]) -> Iterator[MeterBlock]:
    """Yield a meter's new live blocks, given its blocks before the first round and after each."""
    before, first, second = ({(b.address, b.serial, b.owner): b for b in some} for some in lists)
    for name, block in second.items():
        if name not in before:
            yield MeterBlock(key, int(name not in first), block)


def _rounded(size: int) -> int:
    """As the heap's counters see it."""
    return size if size <= _ALIGNMENT // 2 else -(-size // _ALIGNMENT) * _ALIGNMENT


class Recorder(kinds.Unseen):
    """Records the host's allocations during traced runs.

    Attributes:
        replaced: the bytes that outlived the first round and not the second, by stack and key.
        freed: the native blocks from before the second round that died in it, by size class.
    """

    def __init__(self) -> None:
        self.replaced: Counter[tuple[Stack, str]] = Counter()
        self.freed: Counter[int] = Counter()

    def recording(self) -> AbstractContextManager[None]:
        """Surrounds each run."""
        return nullcontext()

    def end_round(self, round_: int) -> None:
        raise NotImplementedError

    def find_owners(self, snapshot: Snapshot, of_meters: list[MeterBlock], roots: Roots) -> None:
        """Call it once, with the snapshot that follows the last round."""
        raise NotImplementedError

    def row_owning(self, address: int) -> int:
        """Return the row that owns the block at this address; 0 if none is known to."""
        return 0

    def allocations(self, labels: Sequence[int]) -> list[Allocation]:
        """Return the live blocks. Each has the label that its owner's row has in `labels`."""
        raise NotImplementedError

    def labelled(self, labels: Sequence[int], wanted: Collection[int]) -> Iterator[LedgerBlock]:
        """Yield each block of the ledger that has one of the wanted labels."""
        return iter(())

    def close(self) -> None:
        raise NotImplementedError


class _Ledger(Recorder):
    """Every block that malloc, mmap and Python's allocators gave out."""

    def __init__(self, ledger: heap.HostLedger) -> None:
        super().__init__()
        self._ledger = ledger
        self._stack = cache(lambda n: frames.past_our_hooks(map(Frame._make, ledger.stack(n))))
        self._callers = Callers()

    def recording(self) -> AbstractContextManager[None]:
        return self._ledger.recording()

    def _column(self, name: str) -> array[int]:
        return self._records[heap.Record._fields.index(name) :: len(heap.Record._fields)]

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
        self._ledger.stop()
        if not self._ledger.is_intact:
            raise RuntimeError("another tool replaced Python's allocator meanwhile")
        self.freed = self._ledger.older_frees() - self._earlier_frees
        for (site, type_, size), count in (self._after_first_round - self._first_round()).items():
            self.replaced[self._stack(site), _key(type_)] += _rounded(size) * count
            if type_ == heap.NATIVE:
                self.freed[heap.size_class(size)] += count

    def find_owners(self, snapshot: Snapshot, of_meters: list[MeterBlock], roots: Roots) -> None:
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
        self._rows_of_meters = _rows_of_meters(snapshot, of_meters)

    def row_owning(self, address: int) -> int:
        block = self._ownership.block_at(address)
        return 0 if block is None else self._ownership.owners[block]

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
        return _allocation_of(one, labels[row], stack)

    def _record(self, block: int) -> heap.Record:
        width = len(heap.Record._fields)
        return heap.Record._make(self._records[block * width : (block + 1) * width])

    def _labels_of_blocks(self, labels: Sequence[int]) -> Iterator[int]:
        return map(labels.__getitem__, self._ownership.owners[: self._count])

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
        for block in positions_of(wanted, self._labels_of_blocks(labels)):
            record, label = self._record(block), labels[self._ownership.owners[block]]
            yield LedgerBlock(record, self._stack(record.site), label)

    def close(self) -> None:
        self._ledger.close()


def _key(type_: int) -> str:
    return MAPPED if type_ == heap.MAPPED else HEAP


def _allocation_of(one: MeterBlock, label: int, stack: Stack) -> Allocation:
    block = one.block
    facts = stack, block.native, FROM_A_METER, block.amount
    return Allocation(label, one.round, one.key, *facts)


def _rows_of_meters(snapshot: Snapshot, of_meters: list[MeterBlock]) -> dict[Block, int]:
    """Return the row of each block that an array has, or that a Python object stands for."""
    by_owner = snapshot.rows_at({one.block.owner for one in of_meters} - {0})
    by_address = {buffer.address: buffer.row for buffer in reversed(snapshot.buffers)}
    blocks = (one.block for one in of_meters)
    return {b: by_owner.get(b.owner) or by_address.get(b.address, 0) for b in blocks}


class _Tracemalloc(Recorder):
    """Where there is no ledger: what Python's own allocators gave out."""

    def __init__(self, first: Snapshot) -> None:
        super().__init__()
        if tracemalloc.is_tracing():
            raise RuntimeError("tracemalloc is in use, and there is no ledger for the host")
        self._first = first
        self._totals: list[Counter[Any]] = []  # the live bytes by stack, after each round
        self._stack: Callable[[Any], Stack] = cache(lambda raw: tuple(map(Frame._make, raw)))
        tracemalloc.start(DEPTH)

    def end_round(self, round_: int) -> None:
        if not tracemalloc.is_tracing():
            raise RuntimeError("the test stopped tracemalloc")
        self._totals.append(Counter())
        for _, size, stack, _ in tracemalloc._get_traces():  # type: ignore[attr-defined]
            self._totals[-1][stack] += size

    def find_owners(self, snapshot: Snapshot, of_meters: list[MeterBlock], roots: Roots) -> None:
        self._of_meters, self._rows_of_meters = of_meters, _rows_of_meters(snapshot, of_meters)
        addresses = snapshot.table.addresses[: snapshot.first_unnamed_row]
        new = list(positions_of(set(addresses).difference(self._first.table.addresses), addresses))
        self._births: dict[int, tuple[Any, int]] = {}  # the stack and size of each new row
        buffers = {one.row: one.size for one in snapshot.buffers if one.key == HEAP}
        for row, item in snapshot.objects(new[:_MOST_OBJECTS_ASKED], roots).items():
            if birth := tracemalloc._get_object_traceback(item):  # type: ignore[attr-defined]
                self._births[row] = birth, snapshot.table.sizes[row] + buffers.get(row, 0)
        tracemalloc.stop()

    def allocations(self, labels: Sequence[int]) -> list[Allocation]:
        """tracemalloc does not tell the rounds apart, so each gets half of what a line keeps."""
        kept: Counter[tuple[int, Any]] = Counter()
        first, second = self._totals
        growth = Counter({raw: 2 * min(n, second[raw] - n) for raw, n in first.items()})
        for row, (birth, size) in self._births.items():
            kept[labels[row], birth] += size
            growth[birth] -= size
        kept.update(
            {(UNHELD, raw): size for raw, size in growth.items() if size >= _LEAST_UNREACHED}
        )
        found = [
            Allocation(label, round_, HEAP, self._stack(raw), None, heap.PYTHON, size / 2)
            for (label, raw), size in kept.items()
            for round_ in (0, 1)
            if not frames.made_by_us(self._stack(raw))
        ]
        for one in self._of_meters:
            row = self._rows_of_meters[one.block]
            stack = one.block.stack or self._stack(self._births.get(row, ((), 0))[0])
            found.append(_allocation_of(one, labels[row], stack))
        return found

    def close(self) -> None:
        tracemalloc.stop()


def start_recording(may_patch: bool, first: Snapshot) -> Recorder:
    if may_patch and not heap.why_missing() and (ledger := heap.HostLedger()).open():
        return _Ledger(ledger)
    return _Tracemalloc(first)


def per_run(allocations: Iterable[Allocation], runs: int) -> Mapping[str, list[Block]]:
    """Return these allocations as blocks per run, by key."""
    found: dict[str, list[Block]] = {}
    for one in allocations:
        found.setdefault(one.key, []).append(Block(one.stack, one.total / runs, one.native))
    return found


def piled_up(allocations: Iterable[Allocation]) -> list[Allocation]:
    """Return what one round adds: for each key, the allocations of the lighter round.

    What only one round left is a warm-up, or is replaced in each run.
    """
    rounds: dict[str, tuple[list[Allocation], list[Allocation]]] = {}
    for one in allocations:
        rounds.setdefault(one.key, ([], []))[one.round].append(one)
    return [one for both in rounds.values() for one in min(both, key=weight)]


def weight(allocations: Iterable[Allocation]) -> float:
    return sum(one.total for one in allocations)
