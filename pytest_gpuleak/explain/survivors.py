"""The Python objects that traced runs left alive, and what their lines allocated per run."""

from __future__ import annotations

import ctypes
import functools
import gc
import marshal
import os
import sys
import tracemalloc
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import filterfalse, pairwise
from types import CodeType
from typing import Any, NamedTuple

from pytest_gpuleak.explain import frames, graph, known_types, names, sizes
from pytest_gpuleak.meters.base import Frame, Stack

Traceback = tuple[tuple[str, int], ...]  # as tracemalloc has it: innermost first
Snapshot = dict[Traceback, tuple[int, int]]  # blocks and bytes

_MOST_OBJECTS = 60_000  # more are a sample of the same lines
_DEEPEST_TUPLE = 3  # tuples in tuples that are followed to a new object
_BLOCK_OVERHEAD = 12  # bytes that an allocator adds to a block, on average
_LEAST_STORAGE = 512  # bytes: less changes no weight, and is the size of too many other blocks
_STORAGE_HEADER = 8  # that a list's storage has in free-threaded Python
_THIS_PACKAGE = os.path.dirname(__file__) + os.sep
_IN_CODE = "co_consts", "co_names", "co_filename", "co_qualname", "co_linetable"
_MANAGED_DICT = 1 << 4
_BEFORE_INSTANCE = 4 * ctypes.sizeof(ctypes.c_void_p)
# The public functions build an object for each frame, which is too slow for millions of calls.
_traceback_of: Callable[[object], Any] = tracemalloc._get_object_traceback  # type: ignore[attr-defined]
_traces: Callable[[], Any] = tracemalloc._get_traces  # type: ignore[attr-defined]


def stack_of(traceback: Traceback) -> Stack:
    return tuple(map(Frame._make, traceback))


def snapshot(growing: Iterable[object]) -> bytes:
    """The traced blocks, as one object: whatever we allocate now is traced too, and slowly.

    An older container that is `growing` moves its storage now and then. tracemalloc takes that for
    a new block, so it is left out.
    """
    return marshal.dumps((_traces(), list(map(sizes.storage_bytes, growing))))


def _without(traces: list[Any], storage: Iterable[int]) -> list[Any]:
    """Less one block of each of these sizes."""
    traced_sizes = [size for _, size, _, _ in traces]
    for size in (size for size in storage if size >= _LEAST_STORAGE):
        for block in [n for n in (size, size + _STORAGE_HEADER) if n in traced_sizes][:1]:
            index = traced_sizes.index(block)
            del traces[index], traced_sizes[index]
    return traces


def _totals(snapshot: bytes) -> Snapshot:
    traces = _without(*marshal.loads(snapshot))
    totals: dict[int, list[Any]] = {}  # by id: equal tracebacks are one object, slow to hash
    for _, size, traceback, _ in traces:
        total = totals.setdefault(id(traceback), [traceback, 0, 0])
        total[1] += 1
        total[2] += size + _BLOCK_OVERHEAD
    found: Snapshot = {}
    for traceback, blocks, size in totals.values():
        before = found.get(traceback, (0, 0))
        found[traceback] = before[0] + blocks, before[1] + size
    return found


class Rise(NamedTuple):
    """How one line's blocks pile up."""

    per_run: float  # bytes
    fraction: float  # of its surviving blocks, that one run adds


def _is_ours(traceback: Traceback) -> bool:
    """No frame of this package is on the stack while the traced code runs."""
    return frames.made_by_us(stack_of(traceback[:2])) or any(
        file.startswith(_THIS_PACKAGE) for file, _ in traceback
    )


def growth(taken: Sequence[bytes], runs_apart: int) -> dict[Traceback, Rise]:
    """The lines whose blocks pile up. A block that each run replaces does not."""
    found, snapshots = {}, list(map(_totals, taken))
    for traceback in snapshots[-1]:
        blocks, totals = zip(*(s.get(traceback, (0, 0)) for s in snapshots), strict=True)
        steps = [after - before for before, after in pairwise(totals)]
        swells = len(steps) > 1 and min(steps) > 0  # as a string does that is appended to
        if (blocks[-1] > blocks[0] or swells) and not _is_ours(traceback):
            # A table that doubles makes one step dwarf the other.
            usual = sum(steps) / len(steps) if max(steps) <= 4 * min(steps) else min(steps)
            counts = [after - before for before, after in pairwise(blocks)]
            if min(counts) == max(counts) - 1 > 0:  # the odd block may be a list's new storage
                usual = min(usual, steps[counts.index(min(counts))])
            if usual > 0:
                found[traceback] = Rise(usual / runs_apart, usual / runs_apart / totals[-1])
    return found


def _instance_traceback(item: object) -> Any:
    """Python 3.11 looks for an instance's traceback at the wrong address."""
    if (
        sys.version_info[:2] != (3, 11)
        or not names.of_type(type(item), "__flags__") & _MANAGED_DICT
    ):
        return None
    return _lookup_by_address()(0, id(item) - _BEFORE_INSTANCE)


@functools.cache
def _lookup_by_address() -> Any:
    lookup = ctypes.pythonapi["_PyTraceMalloc_GetTraceback"]
    lookup.argtypes, lookup.restype = (ctypes.c_uint, ctypes.c_size_t), ctypes.py_object
    return lookup


def _has_traced_parts(tuples: list[Any]) -> bool:
    for _ in range(_DEEPEST_TUPLE):
        inside = gc.get_referents(*tuples)
        if any(map(_traceback_of, inside)):
            return True
        tuples = graph.instances(inside, (tuple,))
    return False


def _traced(untracked: list[Any]) -> list[Any]:
    """Those born while tracing. A tuple from a free list has no birth, but its parts may."""
    found = list(filter(_traceback_of, untracked))
    tuples = graph.instances(untracked, (tuple,))
    if _has_traced_parts(tuples):
        found += (item for item in tuples if _has_traced_parts([item]))
    return found


def _parts(items: list[Any]) -> list[Any]:
    """With those of compiled code, which it does not tell the collector."""
    compiled = graph.instances(items, (CodeType,))
    return graph.parts(items) + [getattr(c, name, None) for c in compiled for name in _IN_CODE]


class Survivors:
    """The objects born in traced runs that are still alive. tracemalloc must still be on.

    Attributes:
        objects: all of them, by id.
        births: where each was allocated, as far as is known.
        growth: bytes per run, for the lines whose blocks pile up.
    """

    def __init__(self, young: list[Any], older: list[Any]) -> None:
        """`young` are those that the collector tracks; the others are looked for in `older`."""
        self.growth: dict[Traceback, float] = {}
        self._shares: dict[int, float] = {}
        self._fractions: dict[int, float] = {}
        self.objects: dict[int, Any] = {}
        self.births: dict[int, Traceback] = {}
        self._interned: dict[Traceback, Traceback] = {}
        level = young[-_MOST_OBJECTS // 2 :]
        for item in level:
            self._add(item, _traceback_of(item) or _instance_traceback(item))
        level += older
        while level:
            following = []
            for chunk in graph.chunks(level):
                for item in _traced(list(filterfalse(gc.is_tracked, _parts(chunk)))):
                    if id(item) not in self.objects and len(self.objects) < _MOST_OBJECTS:
                        self._add(item, _traceback_of(item))
                        following.append(item)
            level = following
        for item in young:
            self.objects.setdefault(id(item), item)

    def weigh(self, rises: dict[Traceback, Rise]) -> None:
        """Share each line's bytes per run among its objects, by their sizes."""
        growth = self.growth = {birth: rise.per_run for birth, rise in rises.items()}
        self._fractions = {id(b): rises[b].fraction for b in self._interned if b in rises}
        rates = {id(birth): growth[birth] for birth in self._interned if birth in growth}
        piling = {key: id(birth) for key, birth in self.births.items() if id(birth) in rates}
        own = {key: sizes.own_bytes(self.objects[key]) for key in piling}
        totals: Counter[int] = Counter()
        for key, birth in piling.items():
            totals[birth] += own[key]
        self._shares = {key: rates[b] * own[key] / totals[b] for key, b in piling.items()}

    def _add(self, item: object, traceback: Traceback | None) -> None:
        if traceback:
            self.births[id(item)] = self._interned.setdefault(traceback, traceback)
        self.objects[id(item)] = item

    def share(self, key: int) -> float:
        """This object's part of its line's bytes per run; 0 if those do not pile up."""
        return self._shares.get(key, 0.0)

    def fraction(self, key: int) -> float:
        """How much of this object counts for one run: a third, if three runs each left one."""
        return self._fractions.get(id(self.births.get(key)), 0.0)

    def reach(self, starts: Iterable[object]) -> set[int]:
        """The ids of the survivors that these lead to, through survivors alone."""
        found: set[int] = set()
        level = list(starts)
        while level:
            keys = (self.objects.keys() & map(id, level)) - found
            found |= keys
            items = [self.objects[key] for key in keys]
            level = _parts(items)
            level += known_types.gradients(graph.instances(items, known_types.tensors()))
        return found

    def by_line(self, keys: Iterable[int]) -> dict[Traceback, float]:
        """Bytes per run of these objects."""
        totals: Counter[int] = Counter()
        births = {}
        for key in keys:
            if share := self.share(key):
                totals[id(self.births[key])] += share  # type: ignore[assignment]
                births[id(self.births[key])] = self.births[key]
        return {births[key]: total for key, total in totals.items()}
