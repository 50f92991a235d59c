"""The blocks that two rounds of traced runs allocated, and that are still alive."""

from __future__ import annotations

import gc
import heapq
import tracemalloc
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import cache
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
_MOST_BLOCKS = 300_000  # that are followed: each takes about 0.1 ms and 1 kB
_WORTH_OF_AN_OBJECT = 4096  # bytes
_KEYS = {heap.MAPPED: MAPPED}  # by type; the others are on the heap
ELSEWHERE, OBJECT = 0, 4  # beside the types of `heap`: a meter's block, and a Python object


class Survivor(NamedTuple):
    address: int
    size: float
    round: int  # 0 or 1
    key: str  # of the channel that counts it
    type: int
    site: int | Stack = 0  # the line that allocated it; `Source.stack` reads it
    native: int | str | None = None  # the native code that did
    serial: int = 0  # later blocks have higher ones
    extent: int = 1  # the bytes that were asked for: what follows them is left from earlier blocks
    owner: int = 0  # the id of the Python object that stands for it


def _rounded(size: int) -> int:
    """As the heap's counters see it."""
    return size if size <= _ALIGNMENT // 2 else -(-size // _ALIGNMENT) * _ALIGNMENT


def _rank(record: heap.Record) -> int:
    """Small native blocks are the first to be left out: Python's own lead to the holders."""
    return record.size + (record.type != heap.NATIVE) * _WORTH_OF_AN_OBJECT


class Source:
    """Finds the survivors on the host."""

    follows_pointers = False

    def __init__(self) -> None:
        # Bytes that outlived the first round and not the second: by site, and a meter's by size.
        self.replaced: Counter[tuple[int | Stack, str]] = Counter()
        self.released: Counter[tuple[float, str]] = Counter()
        self.freed: Counter[int] = Counter()  # older native blocks that died in the second, by size

    def recording(self) -> AbstractContextManager[None]:
        """Surrounds each run."""
        return nullcontext()

    def end_first_round(self) -> None:
        raise NotImplementedError

    def end(self, tracked: list[Any], young: list[Any]) -> list[Survivor]:
        """`young` are the `tracked` objects made since the first round began. It may add some."""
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
        self._stack = cache(lambda n: frames.past_our_hooks(map(Frame._make, ledger.stack(n))))
        self._callers = Callers()

    def recording(self) -> AbstractContextManager[None]:
        return self._ledger.recording()

    def end_first_round(self) -> None:
        self._first, self._halfway = self._ledger.blocks(), self._ledger.serial.value
        self._earlier_frees = self._ledger.older_frees()

    def end(self, tracked: list[Any], young: list[Any]) -> list[Survivor]:
        """Of too many blocks, the least are counted with the largest from their line."""
        ranks = heapq.nlargest(_MOST_BLOCKS + 1, map(_rank, self._ledger.blocks()))
        least, records = max(ranks[_MOST_BLOCKS:], default=-1), self._ledger.blocks()
        self._ledger.stop()
        self.freed = self._ledger.older_frees() - self._earlier_frees
        if not self._ledger.is_intact:
            raise RuntimeError("another tool replaced Python's allocator meanwhile")
        first = {record.serial: record for record in self._first if _rank(record) > least}
        followed, left_out, found = [], Counter[tuple[int, bool]](), []
        for record in records:
            if _rank(record) > least:
                followed.append(record)
            else:
                left_out[record.site, record.serial > self._halfway] += _rounded(record.size)
        for address, size, serial, type_, site, caller in sorted(followed, key=_rank, reverse=True):
            key, is_late = _KEYS.get(type_, HEAP), first.pop(serial, None) is None
            native = None if type_ == heap.PYTHON else caller
            amount = _rounded(size) + (left_out.pop((site, is_late), 0) if key == HEAP else 0)
            found.append(Survivor(address, amount, is_late, key, type_, site, native, serial, size))
        for record in first.values():
            self.replaced[record.site, _KEYS.get(record.type, HEAP)] += _rounded(record.size)
            if record.type == heap.NATIVE:
                self.freed[heap.size_class(record.size)] += 1
        return found

    def close(self) -> None:
        self._ledger.close()

    def stack(self, site: int | Stack) -> Stack:
        return self._stack(site) if isinstance(site, int) else site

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
        stack, found = cache(lambda birth: tuple(map(Frame._make, birth))), {}
        for item, birth in self._traced(tracked):
            size = sizes.own_bytes(item) + known_types.host_data(item)
            found[id(item)] = Survivor(id(item), size, round_, HEAP, OBJECT, stack(birth))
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
        self._young = set(map(id, gc.get_objects()))  # listing the others will freeze them
        self._first = self._survivors(garbage.everything(), 0)
        self._note_unreached(traces, self._first, 0)
        tracemalloc.clear_traces()  # what has a traceback from now on is of the second round

    def end(self, tracked: list[Any], young: list[Any]) -> list[Survivor]:
        if not tracemalloc.is_tracing():
            raise RuntimeError("the test stopped tracemalloc")
        young += (item for item in tracked if id(item) in self._young)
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
        source.released[first[name].amount, key] += int(first[name].amount)
    for name, block in second.items():
        site = block.stack or block.site
        is_linked = block.owner or (block.address and source.follows_pointers)
        if name not in before and (site or is_linked):
            found = Survivor(block.address, block.amount, name not in first, key, ELSEWHERE, site)
            yield found._replace(native=block.native, owner=block.owner)
