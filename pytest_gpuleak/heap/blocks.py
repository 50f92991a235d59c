"""The blocks that two rounds of traced runs allocated, that are still alive, and who owns each.

On the host they come from a `Recorder`: the ledger, or else tracemalloc. Meters add their own.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

from pytest_gpuleak.heap import kinds
from pytest_gpuleak.heap.snapshot import Snapshot
from pytest_gpuleak.meters.base import Block, Frame, Stack
from pytest_gpuleak.native import heap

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

    def find_owners(self, snapshot: Snapshot, of_meters: list[MeterBlock]) -> None:
        """Call it once, directly after the snapshot that follows the last round."""
        raise NotImplementedError

    def lines_that_ran(self) -> Collection[Frame]:
        return ()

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


def allocation_of(one: MeterBlock, label: int, stack: Stack) -> Allocation:
    block = one.block
    facts = stack, block.native, FROM_A_METER, block.amount
    return Allocation(label, one.round, one.key, *facts)


def rows_of_meters(snapshot: Snapshot, of_meters: list[MeterBlock]) -> dict[Block, int]:
    """Return the row of each block that an array has, or that a Python object stands for."""
    by_owner = snapshot.rows_at({one.block.owner for one in of_meters} - {0})
    by_address = {buffer.address: buffer.row for buffer in reversed(snapshot.buffers)}
    blocks = (one.block for one in of_meters)
    return {b: by_owner.get(b.owner) or by_address.get(b.address, 0) for b in blocks}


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
