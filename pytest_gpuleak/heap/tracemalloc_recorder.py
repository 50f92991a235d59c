"""Recording the host's allocations where there is no ledger: Python's own, with tracemalloc."""

from __future__ import annotations

import gc
import tracemalloc
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from itertools import chain, compress, filterfalse, repeat, starmap
from operator import not_
from types import ModuleType
from typing import Any

from pytest_gpuleak import garbage
from pytest_gpuleak.heap import frames, references
from pytest_gpuleak.heap.blocks import (
    UNHELD,
    Allocation,
    MeterBlock,
    Recorder,
    allocation_of,
    rows_of_meters,
)
from pytest_gpuleak.heap.snapshot import Snapshot
from pytest_gpuleak.meters.base import HEAP, Frame, Stack
from pytest_gpuleak.meters.support.stacks import DEPTH
from pytest_gpuleak.native import heap

_LEAST_UNREACHED = 512  # bytes: objects' own sizes are known only so well
_birth_of = tracemalloc._get_object_traceback  # type: ignore[attr-defined]


def _parts(objects: Iterator[Any]) -> Iterator[Any]:
    """Yield what these objects refer to. It is lazy and written in C, for `garbage.select`."""
    return chain.from_iterable(starmap(gc.get_referents, map(list, [objects])))


def _new_objects() -> Iterator[Any]:
    """Yield the objects that were made while tracemalloc was on, as far as any lead to them."""
    tracked = garbage.listed()
    is_module = map(issubclass, map(type, tracked), repeat(ModuleType))
    tracked = list(compress(tracked, map(not_, is_module)))  # asking a module can corrupt it
    in_untracked = _parts(filterfalse(gc.is_tracked, _parts(iter(tracked))))
    nearby = chain(tracked, _parts(iter(tracked)), in_untracked)
    level = garbage.select(nearby, lambda every: map(_birth_of, every))
    seen: set[int] = set()
    while level := list({id(item): item for item in level if id(item) not in seen}.values()):
        seen.update(map(id, level))
        yield from level
        level = [part for item in level for part in references.of(item) if _birth_of(part)]


class TracemallocRecorder(Recorder):
    """tracemalloc is on only during a round, since it would slow a snapshot down many times."""

    def __init__(self) -> None:
        super().__init__()
        if tracemalloc.is_tracing():
            raise RuntimeError("tracemalloc is in use, and there is no ledger for the host")
        self._is_in_a_round = False
        self._live_bytes: Counter[tuple[int, Any]] = Counter()  # by round and stack
        self._births: dict[int, tuple[int, Any]] = {}  # the round and stack, by address
        self._stack: Callable[[Any], Stack] = cache(lambda raw: tuple(map(Frame._make, raw)))

    def recording(self) -> AbstractContextManager[None]:
        if not self._is_in_a_round:
            self._is_in_a_round = True
            tracemalloc.start(DEPTH)
        return nullcontext()

    def end_round(self, round_: int) -> None:
        if not tracemalloc.is_tracing():
            raise RuntimeError("the test stopped tracemalloc")
        traces = tracemalloc._get_traces()  # type: ignore[attr-defined]
        births = {id(item): _birth_of(item) for item in _new_objects()}
        self.close()
        for _, size, stack, _ in traces:
            self._live_bytes[round_, stack] += size
        self._births |= {address: (round_, stack) for address, stack in births.items() if stack}

    def find_owners(self, snapshot: Snapshot, of_meters: list[MeterBlock]) -> None:
        self._snapshot, self._of_meters = snapshot, of_meters

    def allocations(self, labels: Sequence[int]) -> list[Allocation]:
        """What a line allocated beyond the objects that were found is taken to be unheld."""
        snapshot, unreached = self._snapshot, self._live_bytes.copy()
        buffers = {one.row: one.size for one in snapshot.buffers if one.key == HEAP}
        sizes: Counter[tuple[int, tuple[int, Any]]] = Counter()  # by label and birth
        for address, row in snapshot.rows_at(self._births).items():
            sizes[labels[row], self._births[address]] += snapshot.table.sizes[row] + buffers.get(
                row, 0
            )
            unreached[self._births[address]] -= snapshot.table.sizes[row]
        sizes.update(
            {(UNHELD, birth): n for birth, n in unreached.items() if n >= _LEAST_UNREACHED}
        )
        found = [
            Allocation(label, round_, HEAP, self._stack(raw), None, heap.PYTHON, size)
            for (label, (round_, raw)), size in sizes.items()
            if not frames.made_by_us(self._stack(raw))
        ]
        rows = rows_of_meters(snapshot, self._of_meters)
        for one in self._of_meters:
            row = rows[one.block]
            _, raw = self._births.get(snapshot.table.addresses[row], (0, ()))
            found.append(allocation_of(one, labels[row], one.block.stack or self._stack(raw)))
        return found

    def close(self) -> None:
        self._is_in_a_round = False
        tracemalloc.stop()
