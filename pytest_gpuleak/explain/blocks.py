"""The blocks that two rounds of traced runs allocated, and that are still alive."""

from __future__ import annotations

import gc
import tracemalloc
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from itertools import filterfalse
from typing import Any, NamedTuple

from pytest_gpuleak import garbage
from pytest_gpuleak.explain import frames, graph, known_types, sizes
from pytest_gpuleak.explain.holder import MAPPED
from pytest_gpuleak.meters.base import HEAP, Block, Frame, Stack
from pytest_gpuleak.meters.support.stacks import DEPTH
from pytest_gpuleak.native import heap
from pytest_gpuleak.native.ledger import Callers

UNKNOWN_ROUND = -1
_ALIGNMENT = 16
_LEAST_UNREACHED = 512  # bytes: objects' own sizes are known only so well
ELSEWHERE, OBJECT = 0, 4  # beside the types of `heap`: a meter's block, and a Python object


class Survivor(NamedTuple):
    address: int
    size: float
    round: int  # 0 or 1
    key: str  # of the channel that counts it
    type: int
    site: int | Stack = 0  # the line that allocated it; `Source.stack` reads it
    native: int | str | None = None  # the native code that did
    owner: int = 0  # the id of the Python object that stands for it
    serial: int = 0  # later blocks have higher ones


def _rounded(size: int) -> int:
    """As the heap's counters see it."""
    return size if size <= _ALIGNMENT // 2 else -(-size // _ALIGNMENT) * _ALIGNMENT


class Source:
    """Finds the survivors on the host.

    Attributes:
        replaced: by site, the bytes that outlived the first round and not the second.
        freed: by size class, how many native blocks from before the second round died in it.
        doubt: why the survivors cannot be trusted.
    """

    follows_pointers = False

    def __init__(self) -> None:
        self.replaced: Counter[tuple[int | Stack, str]] = Counter()
        self.freed: Counter[int] = Counter()
        self.doubt: str | None = None

    def recording(self) -> AbstractContextManager[None]:
        """Surrounds each run."""
        return nullcontext()

    def end_first_round(self) -> None:
        raise NotImplementedError

    def end(self, young: list[Any]) -> list[Survivor]:
        """`young` are the tracked objects that were made since the first round began."""
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError

    def stack(self, site: int | Stack) -> Stack:
        return () if isinstance(site, int) else site

    def native(self, caller: int | str | None) -> str | None:
        return caller if isinstance(caller, str) else None


class Ledger(Source):
    """Every block that malloc, mmap and Python's allocators gave out."""

    follows_pointers = True

    def __init__(self, ledger: heap.HostLedger) -> None:
        super().__init__()
        self._ledger = ledger
        self._stacks: dict[int, Stack] = {}
        self._callers = Callers()

    def recording(self) -> AbstractContextManager[None]:
        return self._ledger.recording()

    def end_first_round(self) -> None:
        self._first = self._ledger.blocks()
        self._earlier_frees = self._ledger.older_frees()

    def end(self, young: list[Any]) -> list[Survivor]:
        records = self._ledger.blocks()
        self._ledger.stop()
        self.freed = self._ledger.older_frees() - self._earlier_frees
        if not self._ledger.is_intact:
            self.doubt = "another tool replaced Python's allocator meanwhile"
        first, found = {record.serial: record for record in self._first}, []
        for address, size, serial, type_, site, caller in records:
            key = MAPPED if type_ == heap.MAPPED else HEAP
            is_late = first.pop(serial, None) is None
            native = None if type_ == heap.PYTHON else caller
            found.append(
                Survivor(address, _rounded(size), is_late, key, type_, site, native, 0, serial)
            )
        for record in first.values():
            key = MAPPED if record.type == heap.MAPPED else HEAP
            self.replaced[record.site, key] += _rounded(record.size)
            if record.type == heap.NATIVE:
                self.freed[heap.size_class(record.size)] += 1
        return found

    def close(self) -> None:
        self._ledger.close()

    def stack(self, site: int | Stack) -> Stack:
        if not isinstance(site, int):
            return site
        if site not in self._stacks:
            self._stacks[site] = frames.past_our_hooks(map(Frame._make, self._ledger.stack(site)))
        return self._stacks[site]

    def native(self, caller: int | str | None) -> str | None:
        return self._callers[caller,] if isinstance(caller, int) else caller


class Objects(Source):
    """Where there is no ledger: Python's own objects, with their lines from tracemalloc."""

    def __init__(self) -> None:
        super().__init__()
        if tracemalloc.is_tracing():
            raise RuntimeError("tracemalloc is in use, and there is no ledger for the host")
        self._unreached: list[Survivor] = []
        tracemalloc.start(DEPTH)

    @staticmethod
    def _traced(tracked: list[Any]) -> Iterator[tuple[Any, Any]]:
        birth_of = tracemalloc._get_object_traceback  # type: ignore[attr-defined]
        seen: set[int] = set()
        level = list(filter(birth_of, tracked))
        for chunk in graph.chunks(tracked + graph.untracked_containers(tracked)):
            level += filter(birth_of, filterfalse(gc.is_tracked, graph.parts(chunk)))
        while level := [item for item in level if not (id(item) in seen or seen.add(id(item)))]:  # type: ignore[func-returns-value]
            yield from zip(level, map(birth_of, level), strict=True)
            level = list(filter(birth_of, graph.parts(level)))

    def _survivors(self, tracked: list[Any], round_: int) -> dict[int, Survivor]:
        stacks: dict[Any, Stack] = {}
        found = {}
        for item, birth in self._traced(tracked):
            if birth not in stacks:
                stacks[birth] = tuple(map(Frame._make, birth))
            size = sizes.own_bytes(item) + known_types.host_data(item)
            found[id(item)] = Survivor(id(item), size, round_, HEAP, OBJECT, stacks[birth])
        return found

    def _note_unreached(self, traces: list[Any], found: dict[int, Survivor], round_: int) -> None:
        """What a line allocated beyond the objects that can be found, such as a lost reference."""
        sizes_by_stack: Counter[Any] = Counter()
        for _, size, stack, _ in traces:
            sizes_by_stack[stack] += size
        for block in found.values():
            sizes_by_stack[block.site] -= int(block.size)
        for raw, size in sizes_by_stack.items():
            stack = tuple(map(Frame._make, raw))
            if size >= _LEAST_UNREACHED and not frames.made_by_us(stack):
                self._unreached.append(Survivor(0, size, round_, HEAP, ELSEWHERE, stack))

    def end_first_round(self) -> None:
        traces = tracemalloc._get_traces()  # type: ignore[attr-defined]
        self._first = self._survivors(garbage.everything(), 0)
        self._note_unreached(traces, self._first, 0)
        tracemalloc.clear_traces()  # what has a traceback from now on is of the second round

    def end(self, young: list[Any]) -> list[Survivor]:
        if not tracemalloc.is_tracing():
            self.doubt = "the test stopped tracemalloc"
        tracked = garbage.everything()
        traces = tracemalloc._get_traces()  # type: ignore[attr-defined]
        second = self._survivors(tracked, 1)
        tracemalloc.stop()
        self._note_unreached(traces, second, 1)
        alive = set(filter(self._first.__contains__, map(id, tracked)))
        level = tracked + graph.untracked_containers(tracked)
        while level:
            held = [part for _, parts in graph.holders_among(level, self._first) for part in parts]
            level = [item for item in held if id(item) not in alive]
            alive.update(map(id, level))
        alive -= second.keys()
        for key in self._first.keys() - alive:
            self.replaced[self._first[key].site, HEAP] += int(self._first[key].size)
        return [*(self._first[key] for key in alive), *second.values(), *self._unreached]

    def close(self) -> None:
        tracemalloc.stop()


def open_source(may_patch: bool) -> Source:
    if may_patch and not heap.why_missing() and (ledger := heap.HostLedger()).open():
        return Ledger(ledger)
    return Objects()


def of_a_meter(key: str, lists: Iterable[Iterable[Block]], source: Source) -> Iterator[Survivor]:
    """From its live blocks before the first round, and after each."""
    before, first, second = ({(b.address, b.serial, b.owner): b for b in some} for some in lists)
    for name in first.keys() - second.keys() - before.keys():
        source.replaced[0, key] += int(first[name].amount)
    for name, block in second.items():
        site = block.stack or block.site
        is_linked = block.owner or (block.address and source.follows_pointers)
        if name not in before and (site or is_linked):
            round_ = int(name not in first)
            yield Survivor(
                block.address, block.amount, round_, key, ELSEWHERE, site, block.native, block.owner
            )
