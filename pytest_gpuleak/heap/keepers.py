"""Which variables keep memory now, from one snapshot. `holders()` and the `kept` limits use it."""

from __future__ import annotations

import re
import sys
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import compress, count, repeat
from operator import ge
from typing import Any, NamedTuple

from pytest_gpuleak.heap import names, naming, sizes
from pytest_gpuleak.heap.paths import Path
from pytest_gpuleak.heap.roots import Root, Roots
from pytest_gpuleak.heap.snapshot import Snapshot
from pytest_gpuleak.meters.base import HEAP
from pytest_gpuleak.units import KIB

HISTORY, NAMELESS = "IPython's history", "nothing that has a name"
_HISTORY_VARIABLE = re.compile(r"(__main__|builtins)\.(_+|_\d+|_oh|Out)")
_LEAST_BYTES, _LEAST_ENTRIES = 16 * KIB, 256  # of an object or a container that is weighed
_MOST_LEVELS = 64
_MOST_OF_IT = 0.8

Sizes = Mapping[int, int]  # of each load, by its address


class Load(NamedTuple):
    """Memory that is worth weighing: an array's, a large object's, or a long container's."""

    address: int  # the same for all that share this memory, such as views
    place: str  # "host" or "device"
    size: int


@dataclass
class Keeper:
    """A variable that keeps memory. `only` and `shared` are bytes by place: those that it alone
    keeps, and the others."""

    id: str
    path: str
    only: Counter[str]
    shared: Counter[str] = field(default_factory=Counter)

    @property
    def total(self) -> int:
        return self.only.total() + self.shared.total()


def _loads(snapshot: Snapshot, roots: Roots) -> dict[int, list[Load]]:
    """Return the loads by row. A long container's includes its entries, but for their own loads."""
    table, retained = snapshot.table, snapshot.retained[HEAP]
    found: dict[int, list[Load]] = defaultdict(list)
    for buffer in snapshot.buffers:
        place = "host" if buffer.key == HEAP else "device"
        found[buffer.row].append(Load(buffer.address, place, buffer.size))
    large = set(compress(count(), map(ge, table.sizes, repeat(_LEAST_BYTES))))
    long = set(compress(count(), map(ge, table.lengths, repeat(_LEAST_ENTRIES))))
    long = {row for row in long if retained[row] >= _LEAST_BYTES}
    weighed = {row for row in large | long if not roots.is_namespace(table.addresses[row])}
    nearest = snapshot.handed_down({row: row for row in long & weighed})
    own = {row: retained[row] if row in long else table.sizes[row] for row in weighed}
    for row, size in list(own.items()):
        if above := nearest[table.parents[row]]:
            own[above] -= size
    on_host = {
        buffer.address: buffer for buffer in reversed(snapshot.buffers) if buffer.key == HEAP
    }
    for buffer in on_host.values():
        if above := nearest[buffer.row]:
            own[above] -= buffer.size
    for row, size in own.items():
        found[row].append(Load(table.addresses[row], "host", size))
    return found


def _is_named_class(item: Any) -> bool:
    return issubclass(type(item), type) and "<locals>" not in names.of_type(item, "__qualname__")


class _Ancestry:
    """All that leads to some rows, up to the variables of modules, functions and classes."""

    def __init__(self, targets: Collection[int], snapshot: Snapshot, roots: Roots) -> None:
        self._snapshot, self._roots = snapshot, roots
        self.children: dict[int, dict[int, None]] = defaultdict(dict)
        self.variables: list[tuple[Root, int]] = []  # each with its value's row
        seen, level, addresses = set(targets), set(targets), snapshot.table.addresses
        for _ in range(_MOST_LEVELS):
            above = set()
            for child, referrers in snapshot.referrers(level).items() if level else ():
                for referrer in (row for row in referrers if row < snapshot.first_unnamed_row):
                    self.children[referrer][child] = None
                    above.add(referrer)
            objects = snapshot.objects(above - seen, roots)
            level = {row for row in above - seen if row in objects}
            level = {row for row in level if not self._ends_at(objects[row], row)}
            seen |= above
        self._rows = {addresses[row]: row for row in seen}
        self._name_variables(seen)

    def _ends_at(self, item: Any, row: int) -> bool:
        if names.package_of(type(item)) == "IPython":
            self.variables.append((Root(HISTORY, names.type_name(item), item), row))
            return True
        return (
            self._roots.is_namespace(id(item))
            or self._roots.tools.own(item)
            or _is_named_class(item)
        )

    def _name_variables(self, rows: Collection[int]) -> None:
        roots, found = self._roots, list[Root]()
        for address in self._rows:
            found += roots.named_at(address)
            if roots.is_namespace(address) and not roots.tools.own_module(
                roots.module_at(address) or ""
            ):
                found += roots.variables_in(address, self._rows)
        objects = self._snapshot.objects(self.children, roots)
        for cls in (objects[row] for row in self.children if _is_named_class(objects.get(row))):
            module = names.module_of(cls)
            for name, value in list((names.attributes_of(cls) or {}).items()):
                dotted = f"{module}.{names.of_type(cls, '__qualname__')}.{name}"
                if id(value) in self._rows and not roots.tools.own(cls):
                    found.append(Root(dotted, dotted, value, module))
        self._ends = {row for row in self.children if _is_named_class(objects.get(row))}
        self._ends |= {row for address, row in self._rows.items() if roots.is_namespace(address)}
        values = ((root, self._rows[id(root.value)]) for root in found)
        self.variables += ((root, row) for root, row in values if row not in self._ends)

    def tree(self, starts: Iterable[int]) -> dict[int, int]:
        """Return the rows that these lead to, nearest first, each with the one before it."""
        before = dict.fromkeys(starts, 0)
        for row in (order := list(before)):
            for child in self.children.get(row, ()):
                if child not in before and child not in self._ends:
                    before[child] = row
                    order.append(child)
        return before


def _grouped(variables: Iterable[tuple[Root, int]]) -> Iterable[list[tuple[Root, int]]]:
    """The names of one object are one keeper, and so is all of IPython's history."""
    groups: dict[Hashable, list[tuple[Root, int]]] = defaultdict(list)
    for root, row in variables:
        is_history = "IPython" in sys.modules and _HISTORY_VARIABLE.fullmatch(root.id)
        is_shell = names.package_of(type(root.value)) == "IPython"
        groups[HISTORY if is_history or is_shell else row].append((root, row))
    groups[HISTORY].sort(key=lambda pair: (pair[0].id == HISTORY, not pair[0].id.endswith(".Out")))
    return filter(None, groups.values())


def _heaviest_way(tree: dict[int, int], weights: Counter[int]) -> list[int]:
    """Sum the weights up the tree. Return the rows from its top down to its heaviest part."""
    heaviest: dict[int, int] = {}
    for row, before in reversed(tree.items()):
        weights[before] += weights[row]
        if before not in heaviest or weights[row] >= weights[heaviest[before]]:
            heaviest[before] = row
    way = [heaviest[0]]
    while way[-1] in heaviest and 2 * weights[heaviest[way[-1]]] > weights[way[-1]] / len(tree):
        way.append(heaviest[way[-1]])
    return way


def _described(group: list[Root], path: list[Any], steps_with_most: int) -> tuple[str, str]:
    """Return an id that goes as far down as most of the weight does, and the whole path."""
    root, *aliases = [root for root in group if root.value is path[0]] or group
    named = path[:steps_with_most]
    containers = [index for index, item in enumerate(named[:-1]) if sizes.length(item) is not None]
    containers = [i for i in containers if named[i] is not names.attributes_of(named[i - 1])]
    name = naming.dotted(Path(root, named[: max(containers, default=len(named)) + 1]))
    text = " -> ".join([f"{root.text} ({names.label(path[0])})", *names.describe_path(path)])
    if any(other.id == HISTORY for other in group):
        return HISTORY, text
    return name, text + "".join(f"; also {other.id}" for other in aliases[:3])


def _by_place(some: Iterable[Load]) -> Counter[str]:
    found: Counter[str] = Counter()
    for load in some:
        found[load.place] += load.size
    return found


def _keepers(
    snapshot: Snapshot, roots: Roots, loads: dict[int, list[Load]], wanted: Collection[int] = ()
) -> Iterator[Keeper]:
    """With `wanted` rows, yield only the variables that keep one of those."""
    ancestry = _Ancestry({*wanted, *loads}, snapshot, roots)
    reached = []
    for group in _grouped(ancestry.variables):
        tree = ancestry.tree(row for _, row in group)
        kept = {load: row for row in tree.keys() & loads.keys() for load in loads[row]}
        reached.append(([root for root, _ in group], tree, kept))
    keepers_of = Counter(load for _, _, kept in reached for load in kept)
    ways = []
    for variables, tree, kept in reached:
        weights = Counter({row: sys.maxsize for row in wanted if row in tree})
        if weights or (kept and not wanted):
            for load, row in kept.items():
                weights[row] += load.size
            way = _heaviest_way(tree, weights)
            steps = sum(weights[row] >= _MOST_OF_IT * weights[way[0]] for row in way)
            ways.append((variables, kept, way, steps))
    objects = snapshot.objects({row for _, _, way, _ in ways for row in way}, roots)
    for variables, kept, way, steps in ways:
        path = [objects[row] for row in way if row in objects] or [variables[0].value]
        only = _by_place(load for load in kept if keepers_of[load] == 1)
        yield Keeper(*_described(variables, path, steps), only, _by_place(kept) - only)
    every = {load for some in loads.values() for load in some}
    if not wanted and (left := _by_place(every - keepers_of.keys())):
        yield Keeper(NAMELESS, "native code, or a cycle that waits for a collection", left)


def _ranked(keepers: Iterable[Keeper]) -> list[Keeper]:
    return sorted(keepers, key=lambda one: (-one.total, -one.only.total(), len(one.path)))


def sizes_now(roots: Roots) -> Sizes:
    """Return the size of every load, for `of_what_is_new` to compare with."""
    loads = _loads(Snapshot(roots), roots)
    return {load.address: load.size for some in loads.values() for load in some}


def search(wanted: object = None) -> list[Keeper]:
    """Return, largest first, the variables that keep this object or its memory; else all."""
    roots = Roots()
    snapshot = Snapshot(roots)
    loads = _loads(snapshot, roots)
    if wanted is None:
        return _ranked(_keepers(snapshot, roots, loads))
    rows = set(snapshot.rows_at({id(wanted), id(sizes.memory_owner(wanted))}).values())
    memory = {load.address for row in rows for load in loads.get(row, ())}
    rows.update(row for row, some in loads.items() if any(x.address in memory for x in some))
    return _ranked(_keepers(snapshot, roots, loads, rows)) if rows else []


def of_what_is_new(before: Sizes, place: str, roots: Roots) -> Keeper | None:
    """Return the variable that keeps the most of what has been added since `before`."""
    snapshot, new = Snapshot(roots), {}
    for row, some in _loads(snapshot, roots).items():
        gains = (x._replace(size=x.size - before.get(x.address, 0)) for x in some)
        if gained := [load for load in gains if load.size > 0 and load.place == place]:
            new[row] = gained
    named = (one for one in _keepers(snapshot, roots, new) if one.id != NAMELESS)
    return next(iter(_ranked(named)), None)
