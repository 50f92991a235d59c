"""The survivors as a graph, and the older objects that point into it."""

from __future__ import annotations

import weakref
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Set
from datetime import datetime, time
from itertools import chain, repeat
from types import CoroutineType, GeneratorType, ModuleType
from typing import Any, NamedTuple

from pytest_gpuleak.explain import graph, sizes
from pytest_gpuleak.explain.blocks import ELSEWHERE, OBJECT, UNKNOWN_ROUND, Source, Survivor
from pytest_gpuleak.meters.base import HEAP
from pytest_gpuleak.native import heap

_Row = tuple[Any, Any, int, Any]  # as `heap.referrers` gives them
# Their words own nothing. The last three can also end before their type's size, in other data.
_WITHOUT_WORDS = [weakref.ref, type, GeneratorType, CoroutineType, str, datetime, time]
_LONGEST_HEADER = 32  # bytes of a block that come before the Python object in it


class Reference(NamedTuple):
    """From an older object to a survivor."""

    holder: Any
    node: int
    entry: Any  # the Python object there; None where only a word of the holder points to it


class Graph:
    """A node is an index into `blocks`."""

    def __init__(
        self, source: Source, survivors: list[Survivor], young: list[Any], everything: list[Any]
    ) -> None:
        self.source, self._replaced = source, source.replaced.copy()
        self.may_lag = self.takes_turns = False  # as a `Scene` has `is_live` and `takes_turns`
        self.blocks: list[Survivor] = []
        self.edges: dict[int, list[int]] = defaultdict(list)
        self.mentions: dict[int, list[int | None]] = defaultdict(list)  # from a pool's records
        self.objects: dict[int, Any] = {}  # the Python object in a node, where there is one
        self.references: list[Reference] = []  # but for a container's pointers to its storage
        self._starts: list[int] = []
        self._sizes: list[int] = []
        self._lay_out(survivors, young)
        rows = self._referrers(everything)
        while reused := self._from_free_lists(rows):
            self._lay_out(survivors, young := young + reused)
            rows = self._referrers(list({id(row[0]): row[0] for row in rows}.values()))
        self._take_objects(young)
        self._note_references(rows)
        self._link_objects()
        if source.follows_pointers:
            self._link_words()
        self._drop_new_holders()
        self._link_elsewhere()

    def _lay_out(self, survivors: list[Survivor], young: list[Any]) -> None:
        """Blocks with a range of addresses come first, in order."""
        rows: list[tuple[Survivor, int]] = []
        for block in sorted((b for b in survivors if b.type != ELSEWHERE), key=lambda b: b.address):
            # Of two that overlap, the older is an arena, or was freed unseen.
            if rows and rows[-1][0].address + rows[-1][1] > block.address:
                if rows[-1][0].serial > block.serial:
                    continue
                rows.pop()
            rows.append((block, max(block.extent, 1)))
        self._set_ranges(rows)
        elsewhere = [block for block in survivors if block.type == ELSEWHERE]
        # An object from a free list has no block, and a device's address is in none.
        points = {id(item): OBJECT for item in young} | {b.address: ELSEWHERE for b in elsewhere}
        rows += (
            (Survivor(address, 0, UNKNOWN_ROUND, HEAP, type_), 1)
            for address, type_ in points.items()
            if address and self.node_at(address) is None
        )
        self._set_ranges(sorted(rows, key=lambda row: row[0].address))
        self.blocks += elsewhere

    def _set_ranges(self, rows: list[tuple[Survivor, int]]) -> None:
        self.blocks = [block for block, _ in rows]
        self._starts, self._sizes = [block.address for block in self.blocks], [n for _, n in rows]

    def node_at(self, address: int) -> int | None:
        node = bisect_right(self._starts, address) - 1
        return node if node >= 0 and address - self._starts[node] < self._sizes[node] else None

    def _take_objects(self, level: list[Any]) -> None:
        """These, and the survivors that they lead to."""
        while level:
            new = []
            for item in level:
                node = self.node_at(id(item))
                if node is not None and node not in self.objects:
                    self.objects[node] = item
                    new.append(item)
            level = graph.parts(new)

    def _referrers(self, objects: list[Any]) -> list[_Row]:
        if self.source.follows_pointers:
            ranges = heap.Ranges(self._starts, self._sizes)
            return list(heap.referrers(objects, ranges, [ModuleType], _WITHOUT_WORDS))
        held = graph.holders_among(objects + graph.untracked_containers(objects), set(self._starts))
        return [(holder, holder, id(part), part) for holder, parts in held for part in parts]

    def _from_free_lists(self, rows: list[_Row]) -> list[Any]:
        """Tuples and dicts that only look old: untracked, with no block, and filled at once."""
        rounds: dict[int, set[int]] = defaultdict(set)
        holders = {}
        for around, holder, address, _ in rows:
            is_plain = holder is not around and type(holder) in (tuple, dict)
            if is_plain and self.node_at(id(holder)) is None:
                holders[id(holder)] = holder
                rounds[id(holder)].add(self.blocks[self.node_at(address) or 0].round)
        return [holder for key, holder in holders.items() if len(rounds[key]) == 1]

    def _note_references(self, rows: list[_Row]) -> None:
        found: dict[tuple[int, int], Reference] = {}
        for _, holder, address, entry in rows:
            at, node = self.node_at(id(holder)), self.node_at(address)
            # One with no block may be older than the runs: the collector lists a dict anew
            # when it is first given a container.
            if node is None or (at is not None and self.blocks[at].size):
                continue
            if entry is not holder:
                found[id(holder), node] = Reference(holder, node, entry)
            elif not self._may_own(holder, node, address):
                continue
            elif node not in self.objects and issubclass(type(holder), sizes.SELF_STORING):
                self.blocks[node] = self.blocks[node]._replace(size=0)
            else:
                found.setdefault((id(holder), node), Reference(holder, node, None))
        self.references = list(found.values())
        self._take_objects([r.entry for r in self.references if r.entry is not None])

    def _may_own(self, holder: object, node: int, address: int) -> bool:
        """Only its exact address owns a Python object: the collector's links point beside it.
        A container has no native block, though a hash or a dict's version can point into one."""
        if node in self.objects:
            return address == id(self.objects[node])
        if (block := self.blocks[node]).type == heap.PYTHON:
            return address - block.address <= 2 * _LONGEST_HEADER
        return not issubclass(type(holder), sizes.SELF_STORING)

    def _link_objects(self) -> None:
        for node, item in self.objects.items():
            if type(item) is int:  # it may be a pointer or a handle, but never keeps an object
                targets = [self.node_at(item)] if self.source.follows_pointers else []
                targets = [t for t in targets if t is not None and not self.is_python(t)]
            else:
                keys = list(dict.keys(item)) if issubclass(type(item), dict) else []
                targets = list(map(self.node_at, map(id, graph.parts([item]) + keys)))
            self.edges[node] += (target for target in targets if target is not None)

    def _link_words(self) -> None:
        searched = bytearray(b.type in (heap.NATIVE, heap.PYTHON) for b in self.blocks)
        for node, item in self.objects.items():
            if issubclass(type(item), (weakref.ref, bytes, str, int, float)):
                searched[node] = False
        ranges = heap.Ranges(self._starts, self._sizes)
        links = list(heap.pointers(ranges, bytes(searched)))
        # A list has told its entries, and the spare room in its storage has stale pointers.
        storage = {to for node, to, _ in links if type(self.objects.get(node)) is list}
        storage -= self.objects.keys()
        for node, target, address in links:
            if node not in storage and self._may_own(self.objects.get(node), target, address):
                self.edges[node].append(target)

    def _drop_new_holders(self) -> None:
        """An object with no block, that only survivors lead to, came from a free list."""
        below = self.reach(node for node, block in enumerate(self.blocks) if block.size)
        holders = [self.node_at(id(reference.holder)) for reference in self.references]
        pairs = list(zip(holders, self.references, strict=True))
        new = below - {reference.node for holder, reference in pairs if holder not in below}
        self.references = [reference for holder, reference in pairs if holder not in new]

    def _owners_of(self, places: set[int | None]) -> dict[int | None, list[int]]:
        """A pool's records and its log have a block's address too, and own nothing. No Python
        object leads to those, and nothing at all to the log."""
        entries = [reference.node for reference in self.references]
        from_python = self.reach([*self.objects, *entries])
        from_any = set(chain.from_iterable(self.edges.values()))
        pointing: dict[int | None, list[int]] = defaultdict(list)
        for node, targets in self.edges.items():
            for place in places.intersection(targets):
                pointing[place].append(node)
        for place, nodes in pointing.items():
            owners = from_python.intersection(nodes) or from_any.intersection(nodes) or nodes
            pointing[place] = list(owners)
            for node in set(nodes).difference(owners):
                self.edges[node] = [target for target in self.edges[node] if target != place]
                self.mentions[node].append(place)
        return pointing

    def _link_elsewhere(self) -> None:
        """A meter's block belongs to whatever is at its address, and was made where that was."""
        nodes = range(len(self._starts), len(self.blocks))
        pointing = self._owners_of({self.node_at(self.blocks[node].address) for node in nodes})
        for node in nodes:
            block = self.blocks[node]
            owners = [n for n in map(self.node_at, (block.owner, block.address)) if n is not None]
            for owner in owners:
                self.edges[owner].append(node)
            makers = [self.blocks[n] for owner in owners for n in (owner, *pointing[owner])]
            if not block.site and (makers := [maker for maker in makers if maker.site]):
                maker = makers[0] if block.owner else max(makers, key=lambda m: m.serial)
                self.blocks[node] = block._replace(site=maker.site)

    def is_python(self, node: int) -> bool:
        return self.blocks[node].type in (heap.PYTHON, OBJECT)

    def reach(self, nodes: Iterable[int], outside: Set[int] = frozenset()) -> set[int]:
        """These nodes and all that they lead to, by way of none in `outside`."""
        found: set[int] = set()
        level = set(nodes) - outside
        while level:
            found |= level
            level = set(chain.from_iterable(map(self.edges.get, level, repeat(()))))
            level = level - found - outside
        return found

    def by_round(self, nodes: Iterable[int]) -> dict[str, tuple[list[Survivor], list[Survivor]]]:
        """The blocks of the first round and of the second, by their key."""
        found: dict[str, tuple[list[Survivor], list[Survivor]]] = defaultdict(lambda: ([], []))
        for block in map(self.blocks.__getitem__, nodes):
            if block.size:
                found[block.key][block.round].append(block)
        return found

    def surplus(self) -> Counter[int]:
        """By size class, how many native blocks the second round added, net."""
        late = (b.size for b in self.blocks if b.type == heap.NATIVE and b.round == 1)
        return Counter(map(heap.size_class, late)) - self.source.freed

    def net_growth(self, nodes: Iterable[int], surplus: Counter[int]) -> list[Survivor]:
        """As `piled_up`, without the blocks that only took the place of others: from their line,
        or in native code of their size. Those that count use up `surplus`."""
        found = []
        for key, (first, second) in self.by_round(nodes).items():
            replaced, added = self._replaced, []
            for block in second:
                size = block.size - min(block.size, replaced[block.site, key])
                replaced[block.site, key] -= int(block.size - size)
                if size > 0 and block.type == heap.NATIVE:
                    surplus[size_class := heap.size_class(block.size)] -= 1
                    size = size if surplus[size_class] >= 0 else 0
                if size > 0:
                    added.append(block._replace(size=size))
            found += min(first, added, key=weight)
        return found

    def entries_of_a_round(self, nodes: Iterable[int]) -> list[Survivor]:
        """For a container that gains. A program's step may store what the step before it made."""
        if self.takes_turns:
            blocks = map(self.blocks.__getitem__, nodes)
            return [block._replace(size=block.size / 2) for block in blocks if block.size]
        if not self.may_lag:
            return self.piled_up(nodes)
        return [block for first, _ in self.by_round(nodes).values() for block in first]

    def piled_up(self, nodes: Iterable[int]) -> list[Survivor]:
        """What a round adds to these nodes: for each key, the blocks of the lighter round."""
        return [b for rounds in self.by_round(nodes).values() for b in min(rounds, key=weight)]


def weight(blocks: Iterable[Survivor]) -> float:
    return sum(block.size for block in blocks)
