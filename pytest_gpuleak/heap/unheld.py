"""The new blocks that no root leads to: they are lost, or in a cycle through native code.

Such blocks are put on the function that allocated them.
"""

from __future__ import annotations

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from functools import cache, cached_property
from itertools import filterfalse, groupby, islice
from typing import Any, NamedTuple

from pytest_gpuleak import garbage
from pytest_gpuleak.heap import blocks, frames, known_types, names, references, source
from pytest_gpuleak.heap.blocks import ROOTED, UNHELD, Allocation, LedgerBlock, Recorder
from pytest_gpuleak.heap.context import TraceContext
from pytest_gpuleak.meters.base import Stack
from pytest_gpuleak.native import heap

RUNTIME = "runtime"  # stands for the function where the interpreter or libc allocated for itself
_MOST_BLOCKS = 100_000  # whose pointers are followed
_MOST_TRIES = 50
_NEARLY = 0.95
_TYPE_OFFSET = 8  # in a Python object
_HEADERS = (0, 16, 32)  # the bytes of a block that can come before the Python object in it


class Unheld(NamedTuple):
    function: str  # that allocated most of it
    rivals: list[str]  # that allocated about as much
    kept: list[Allocation]  # in one round
    cycle: str  # its links, in words
    has_callables: bool  # as exit handlers are, whose list no snapshot can see
    serves: list[int]  # the row of the growing object that it points into most, if any
    lost_type: str  # of a Python object that has the rest, and that nothing new points to


class Graph:
    """The blocks and the pointers among them. A node is an index into `records`."""

    def __init__(
        self, unheld: Iterable[LedgerBlock], held: Iterable[LedgerBlock], objects: Iterable[int]
    ) -> None:
        """`held` are the blocks of growing objects, and `objects` all objects' addresses."""
        largest = sorted(heapq.nlargest(_MOST_BLOCKS, unheld, key=lambda block: block.record.size))
        self.records = [block.record for block in largest]
        self.stacks = [block.stack for block in largest]
        self.edges: dict[int, list[int]] = defaultdict(list)
        self.objects: dict[int, Any] = {}  # where the garbage collector tracks one
        self.holders_served: dict[int, list[int]] = defaultdict(list)  # that a node points into
        if self.records:
            self._link(objects)
            self._link_to_holders(list(islice(held, _MOST_BLOCKS)))

    def is_python(self, node: int) -> bool:
        return self.records[node].type == heap.PYTHON

    def _link(self, objects: Iterable[int]) -> None:
        python = filter(self.is_python, range(len(self.records)))
        nodes = {self.records[node].address + n: node for node in python for n in _HEADERS}
        heads = {nodes[address]: address for address in filter(nodes.__contains__, objects)}
        self.objects = {nodes[id(item)]: item for item in garbage.listed(set(heads.values()))}
        ranges = heap.Ranges([r.address for r in self.records], [r.size for r in self.records])
        is_searched = bytes(
            record.type != heap.MAPPED and not known_types.is_weak_reference(self.objects.get(node))
            for node, record in enumerate(self.records)
        )
        for node, target, address in heap.pointers(ranges, is_searched):
            # The collector's links point just before an object, and keep nothing alive.
            if heads.get(target, address) == address:
                self.edges[node].append(target)

    def _link_to_holders(self, held: list[LedgerBlock]) -> None:
        """Note the native blocks that point into the native blocks of a growing object."""
        native = [node for node, record in enumerate(self.records) if record.type == heap.NATIVE]
        sources = ((self.records[node], node, None) for node in native)
        targets = ((b.record, None, b.owner) for b in held if b.record.type == heap.NATIVE)
        every = sorted([*sources, *targets], key=lambda row: row[0].address)
        ranges = heap.Ranges([row[0].address for row in every], [row[0].size for row in every])
        is_searched = bytes(node is not None for _, node, _ in every)
        for start, end, _ in heap.pointers(ranges, is_searched):
            node, owner = every[start][1], every[end][2]
            if node is not None and owner is not None:
                self.holders_served[node].append(owner)

    def components(self) -> Iterator[set[int]]:
        """Yield the sets of nodes that pointers connect, in either direction."""
        links: dict[int, list[int]] = defaultdict(list)
        for node, targets in self.edges.items():
            for target in targets:
                links[node].append(target)
                links[target].append(node)
        left = set(range(len(self.records)))
        while left:
            component = level = {left.pop()}
            while level := {other for node in level for other in links.get(node, ())} - component:
                component |= level
            left -= component
            yield component

    @cached_property
    def _types(self) -> dict[int, str]:
        """The name of every class, by its address."""
        found, waiting = {}, [object]
        while waiting:
            if id(cls := waiting.pop()) not in found:
                found[id(cls)] = names.of_type(cls, "__name__")
                waiting += type.__subclasses__(cls)
        return found

    def lost_type(self, nodes: set[int]) -> str:
        """Return the type of the Python objects that lead to most of these blocks, if any do."""
        pointed_to = {end for node in nodes for end in self.edges.get(node, ()) if end != node}
        kept: Counter[str] = Counter()
        tops = list(islice(filter(self.is_python, nodes - pointed_to), _MOST_TRIES))
        for top in tops:
            record = self.records[top]
            words = (
                heap.word_at(record.address + n + _TYPE_OFFSET)
                for n in _HEADERS
                if n + _TYPE_OFFSET < record.size
            )
            if name := next(filter(None, map(self._types.get, words)), None):
                ways = islice(references.paths([top], lambda n: self.edges.get(n, [])), _MOST_TRIES)
                kept[name] += sum(self.records[way[-1]].size for way in ways)
        whole = sum(self.records[node].size for node in nodes)
        share = len(tops) / max(sum(map(self.is_python, nodes - pointed_to)), 1)
        return next((name for name, size in kept.most_common(1) if 2 * size > whole * share), "")

    def cycle_in(self, nodes: set[int]) -> str:
        """Describe two Python objects that keep each other through native code, if any do."""

        def following(node: int) -> list[int]:
            return self.edges.get(node, [])

        def through_native(node: int) -> list[int]:
            return [] if self.is_python(node) else following(node)

        hidden_links = (
            (start, path[-1], len(path))
            for start in sorted(nodes & self.objects.keys())
            for path in references.paths(
                filterfalse(self.is_python, following(start)), through_native
            )
            if path[-1] != start and path[-1] in self.objects
        )
        for start, end, _ in sorted(islice(hidden_links, _MOST_TRIES), key=lambda link: link[2]):
            ways_back = islice(references.paths([end], following), _MOST_BLOCKS // _MOST_TRIES)
            if way := next((path for path in ways_back if path[-1] == start), None):
                return " -> native code -> ".join(
                    [names.label(self.objects[start]), *self._words(way)]
                )
        return ""

    def _words(self, path: list[int]) -> Iterator[str]:
        for is_python, nodes in groupby(path, self.is_python):
            if is_python and (part := [self.objects[n] for n in nodes if n in self.objects]):
                yield " -> ".join([names.label(part[0]), *names.describe_path(part)])


def _function(stack: Stack, home: str | None) -> str:
    frame = source.allocator(stack, home) if frames.lead(stack, home) else None
    if frame is None or stack[0].file in known_types.FILES_THAT_NEVER_FREE:
        return RUNTIME
    return source.dotted_name(frame)


def _net_growth(
    unheld: list[Allocation], recorder: Recorder, surplus: Counter[int]
) -> list[Allocation]:
    """Return what a round adds, less the blocks that only took the place of others.

    A block does that if one from its line died, or in native code one of its size, as in a cache
    that turns over. The blocks that count use up `surplus`.
    """
    added = [one for one in unheld if one.round == 0]
    for one in (one for one in unheld if one.round == 1):
        replaced = min(one.total, recorder.replaced[one.stack, one.key])
        recorder.replaced[one.stack, one.key] -= int(replaced)
        count = one.number - replaced / (one.size or 1)
        if one.type == heap.NATIVE:
            count = min(count, surplus[heap.size_class(one.size)])
            surplus[heap.size_class(one.size)] -= round(count)
        if count > 0:
            added.append(one._replace(size=one.size * count / one.number))
    return blocks.piled_up(added)


def _device_bytes(unheld: list[Allocation], context: TraceContext) -> Counter[Stack]:
    keys = {key for key, channel in context.channels.items() if channel.kind == "device"}
    found: Counter[Stack] = Counter()
    for one in unheld:
        if one.key in keys:
            found[one.stack] += round(one.total)
    return found


def _heaviest(weights: Counter[str]) -> list[str]:
    """Return the function with the most bytes and those that nearly tie with it, sorted by name.

    Arrays of one shape make ties, which a few bytes must not decide anew in each check.
    """
    least = _NEARLY * max(weights.values(), default=0)
    return sorted(name for name, size in weights.items() if size >= least > 0) or [RUNTIME]


class _Claim(NamedTuple):
    """A component's claim to the blocks of one stack. The greatest wins, so that a stack goes with
    the lost objects that it made, and not with an allocator's own records of them."""

    has_python_objects: bool
    host_bytes: int
    function: str


class _Blame:
    """Puts each component of the graph on the function that allocated most of it.

    If a component has memory on a device, only that counts. The host's objects around a lost tensor
    differ from test to test, and would give one mistake several names.

    Attributes:
        nodes: of all the components that are put on each function.
        rivals: for each function, those that allocated about as much.
    """

    def __init__(self, graph: Graph, device_bytes: Counter[Stack], home: str | None) -> None:
        self._graph, self._device_bytes = graph, device_bytes
        self._allocator_of = cache(lambda stack: _function(stack, home))
        self._claims: dict[Stack, _Claim] = {}
        self.nodes: dict[str, set[int]] = defaultdict(set)
        self.rivals: dict[str, set[str]] = defaultdict(set)
        for component in graph.components():
            self._add(component)

    def _by_allocator(self, sizes: Iterable[tuple[Stack, int]]) -> Counter[str]:
        found: Counter[str] = Counter()
        for stack, size in sizes:
            if size and (function := self._allocator_of(stack)) != RUNTIME:
                found[function] += size
        return found

    def _add(self, component: set[int]) -> None:
        graph = self._graph
        stacks = {graph.stacks[node] for node in component}
        on_host = self._by_allocator((graph.stacks[n], graph.records[n].size) for n in component)
        on_device = self._by_allocator((stack, self._device_bytes[stack]) for stack in stacks)
        *others, function = _heaviest(on_device or on_host)
        self.nodes[function] |= component
        self.rivals[function].update(others)
        claim = _Claim(any(node in graph.objects for node in component), on_host.total(), function)
        for stack in stacks:
            self._claims[stack] = max(self._claims.get(stack, claim), claim)

    def function_of(self, stack: Stack) -> str:
        claim = self._claims.get(stack)
        return claim.function if claim else self._allocator_of(stack)


def _surplus_of_native_blocks(every: list[Allocation], recorder: Recorder) -> Counter[int]:
    """Return by how many the second round raised the number of native blocks, by size class."""
    added: Counter[int] = Counter()
    for one in every:
        if one.type == heap.NATIVE and one.round == 1:
            added[heap.size_class(one.size)] += one.number
    return added - recorder.freed


def by_function(
    every: list[Allocation], graph: Graph, recorder: Recorder, context: TraceContext
) -> Iterator[Unheld]:
    """Yield what piles up among the allocations with no owner, for each function that is to blame.

    `every` has the live allocations of two rounds of traced runs. Blocks that point to each other
    stay together.
    """
    # A meter's block with no stack is left out: `locating.py` finds its line in further runs.
    unheld = [one for one in every if one.owner == UNHELD and (one.stack or one.type)]
    # The latest of what a line loses may still be in some variable.
    losing = {one.stack for one in unheld if one.round == 0}
    latest = (one for one in every if one.owner == ROOTED and one.round == 1)
    unheld += (one for one in latest if one.stack in losing)
    blame = _Blame(graph, _device_bytes(unheld, context), context.home)
    groups: dict[str, list[Allocation]] = defaultdict(list)
    for one in unheld:
        groups[blame.function_of(one.stack)].append(one)
    # Each function uses up some of the surplus, so the one with the most blocks goes first.
    surplus = _surplus_of_native_blocks(every, recorder)
    for function, some in sorted(groups.items(), key=lambda g: -sum(one.number for one in g[1])):
        if kept := _net_growth(some, recorder, surplus):
            members = blame.nodes[function]
            served = Counter(row for node in members for row in graph.holders_served.get(node, ()))
            yield Unheld(
                function=function,
                rivals=sorted(blame.rivals[function]),
                kept=kept,
                cycle=graph.cycle_in(members),
                has_callables=any(callable(graph.objects.get(node)) for node in members),
                serves=[row for row, _ in served.most_common(1)],
                lost_type=graph.lost_type(members),
            )
