"""Which variables keep memory now, from one snapshot. `holders()` and the `kept` limits use it."""

from __future__ import annotations

import gc
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pytest_gpuleak.heap import frames, freeing, kinds, loads, names, naming, sizes
from pytest_gpuleak.heap.loads import Load, Loads, by_place
from pytest_gpuleak.heap.paths import Path
from pytest_gpuleak.heap.roots import Root, Roots
from pytest_gpuleak.heap.snapshot import Snapshot

HISTORY = "IPython's history"
_HISTORY_VARIABLE = re.compile(r"(__main__|builtins)\.(_+|_\d+|_oh|Out)|sys\.last_\w+")
_NOTEBOOK_PACKAGES = ("IPython", "ipykernel")
_OF_A_MODEL = re.compile(r"\._(modules|parameters|buffers)$")  # a torch.nn.Module's own tables
_MOST_LEVELS, _MOST_STEPS_IN_AN_ID = 64, 24
_MOST_OF_IT = 0.8


@dataclass
class Keeper:
    """A variable that keeps memory.

    Attributes:
        only, shared: bytes by place: those that it alone keeps, and the others.
        charged: its loads in an account that counts each once.
    """

    id: str
    path: str
    only: Counter[str]
    shared: Counter[str] = field(default_factory=Counter)
    remedy: str = ""
    has_a_graph: bool = False
    charged: list[Load] = field(default_factory=list, repr=False)

    @property
    def total(self) -> int:
        return self.only.total() + self.shared.total()

    @property
    def label(self) -> str:
        is_a_variables = self.has_a_graph and not self.id.startswith("the activations")
        return f"the graph behind {self.id}" if is_a_variables else self.id

    def to_json(self) -> dict[str, Any]:
        sizes = {place: self.only[place] + self.shared[place] for place in ("host", "device")}
        return {
            "id": self.id,
            "path": self.path,
            **sizes,
            "shared": dict(self.shared),
            "remedy": self.remedy,
        }


class _Reach(NamedTuple):
    """What the variables of one keeper lead to."""

    variables: list[Root]
    tree: dict[int, int]  # rows, each with the one before it
    kept: dict[Load, int]  # with the row that has each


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
        for row in level:  # in a long chain, only the way by which the walk came is followed
            while parent := snapshot.table.parents[row]:
                self.children[parent][row] = None
                if parent in seen:
                    break
                seen.add(row := parent)
        self._rows = {addresses[row]: row for row in seen}
        self._name_variables(seen)

    def _ends_at(self, item: Any, row: int) -> bool:
        if names.package_of(type(item)) in _NOTEBOOK_PACKAGES:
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
        is_shell = names.package_of(type(root.value)) in _NOTEBOOK_PACKAGES
        own = root.id if root.is_of_a_call else row
        groups[HISTORY if is_history or is_shell else own].append((root, row))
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
    named = path[: min(steps_with_most, _MOST_STEPS_IN_AN_ID)]
    containers = [index for index, item in enumerate(named[:-1]) if sizes.length(item) is not None]
    containers = [i for i in containers if named[i] is not names.attributes_of(named[i - 1])]
    name = naming.dotted(Path(root, named[: max(containers, default=len(named)) + 1]))
    name = root.id if root.is_of_a_call else _OF_A_MODEL.sub("", name)
    text = " -> ".join([f"{root.text} ({names.label(path[0])})", *names.describe_path(path)])
    if any(other.id == HISTORY for other in group):
        return HISTORY, text
    return name, text + "".join(
        f"; also {other.id}" for other in aliases[:3] if other.id != root.id
    )


def _is_the_users(variables: list[Root]) -> bool:
    modules = (
        root.module or root.id.partition(".")[0] for root in variables if not root.is_of_a_call
    )
    is_named = any(
        root.id == HISTORY or not root.module for root in variables if not root.is_of_a_call
    )
    return is_named or any(name == "__main__" or frames.is_users_module(name) for name in modules)


class _Search:
    """The keepers of some loads, or with `wanted` rows, only the variables that keep those."""

    def __init__(
        self, snapshot: Snapshot, roots: Roots, weighed: Loads, wanted: Collection[int] = ()
    ) -> None:
        self._snapshot, self._roots, self._loads, self._wanted = snapshot, roots, weighed, wanted
        in_graphs = (one for one in snapshot.buffers if one.is_in_a_graph)
        own = {(one.row, one.address) for one in snapshot.buffers if not one.is_in_a_graph}
        self._saved = {(one.row, one.address) for one in in_graphs} - own
        ancestry = _Ancestry({*wanted, *weighed}, snapshot, roots)
        self._reaches = []
        for group in _grouped(ancestry.variables):
            tree = ancestry.tree(row for _, row in group)
            rows = sorted(tree.keys() & weighed.keys())
            kept = {load: row for row in rows for load in weighed[row]}
            kept |= {x: row for row in rows for x in weighed[row] if not self._is_saved(x, row)}
            self._reaches.append(_Reach([root for root, _ in group], tree, kept))
        if not wanted:
            self._list_each_once()

    def _is_saved(self, load: Load, row: int) -> bool:
        """Return whether this row has the load only through an autograd graph."""
        return (row, load.address) in self._saved

    def _list_each_once(self) -> None:
        """A graph is not listed for a model's weights, nor a library for what the user's has."""
        direct = {
            x for r in self._reaches for x, row in r.kept.items() if not self._is_saved(x, row)
        }
        taken = set[Load]()
        self._reaches.sort(key=lambda reach: (not _is_the_users(reach.variables), len(reach.tree)))
        for reach in self._reaches:
            is_the_users = _is_the_users(reach.variables)
            for load, row in list(reach.kept.items()):
                if (load in direct and self._is_saved(load, row)) or (
                    load in taken and not is_the_users
                ):
                    del reach.kept[load]
            taken.update(reach.kept)

    def _way(self, reach: _Reach) -> tuple[list[int], int] | None:
        """Return the rows down to the most that it keeps, and how many of them have most."""
        weights = Counter({row: sys.maxsize for row in self._wanted if row in reach.tree})
        if not (weights or (reach.kept and not self._wanted)):
            return None
        for load, row in reach.kept.items():
            weights[row] += load.size
        way = _heaviest_way(reach.tree, weights)
        return way, sum(weights[row] >= _MOST_OF_IT * weights[way[0]] for row in way)

    def _keeper(
        self, reach: _Reach, path: list[Any], steps: int, keepers_of: Counter[Load]
    ) -> Keeper:
        name, way = _described(reach.variables, path, steps)
        only = by_place(load for load in reach.kept if keepers_of[load] == 1)
        keeper = Keeper(name, way, only, by_place(reach.kept) - only)
        saved = sum(load.size for load, row in reach.kept.items() if self._is_saved(load, row))
        keeper.has_a_graph = 2 * saved > keeper.total
        if name == HISTORY:
            keeper.remedy = freeing.HISTORY
        elif not reach.variables[0].is_of_a_call:
            variable = next((r.id for r in reach.variables if r.value is path[0]), name)
            keeper.remedy = freeing.GRAPH if keeper.has_a_graph else freeing.advice(variable, path)
        elif keeper.has_a_graph:
            keeper.id, keeper.remedy = f"the activations of {name}", freeing.ACTIVATIONS
        return keeper

    def named(self) -> list[Keeper]:
        ways = [(reach, *down) for reach in self._reaches if (down := self._way(reach))]
        objects = self._snapshot.objects({row for _, way, _ in ways for row in way}, self._roots)
        keepers_of = Counter(load for reach in self._reaches for load in reach.kept)
        found = {}
        for index, (reach, way, steps) in enumerate(ways):
            path = [objects[row] for row in way if row in objects] or [reach.variables[0].value]
            found[index] = self._keeper(reach, path, steps, keepers_of)
        charged = set[Load]()
        for index in sorted(found, key=lambda index: found[index].remedy == freeing.OPTIMISER):
            found[index].charged = [load for load in ways[index][0].kept if load not in charged]
            charged.update(found[index].charged)
        return list(found.values())

    def _top_of(self, row: int) -> int:
        while parent := self._snapshot.table.parents[row]:
            row = parent
        return row

    def nameless(self) -> Iterator[Keeper]:
        """Yield what no variable leads to, by the kind of thing that has it."""
        snapshot = self._snapshot
        named = {load for reach in self._reaches for load in reach.kept}
        left = {x: row for row, some in self._loads.items() for x in some if x not in named}
        tops = {row: self._top_of(row) for row in (self._wanted or left.values())}
        in_cycles = {top for top, some in snapshot.referrers(set(tops.values())).items() if some}
        objects = snapshot.objects(tops.values(), self._roots)
        found: dict[str, Keeper] = {}
        for load, row in [(None, row) for row in self._wanted] or left.items():
            top = tops[row]
            name, remedy = "native code", freeing.NATIVE
            if top < snapshot.first_unnamed_row:
                name, remedy = "the test tools, or a library's internals", ""
            elif top in in_cycles:  # only a frozen object cannot be found again
                is_frozen = top not in objects and gc.get_freeze_count()
                name, remedy = (
                    ("a frozen cycle", freeing.FROZEN)
                    if is_frozen
                    else ("a cycle that waits for a collection", freeing.GARBAGE)
                )
            way = (
                f"through a {names.label(objects[top])}"
                if top in objects
                else "no variable leads to it"
            )
            keeper = found.setdefault(name, Keeper(name, way, Counter(), remedy=remedy))
            if load:
                keeper.only[load.place] += load.size
                keeper.charged.append(load)
        yield from found.values()


def _ranked(keepers: Iterable[Keeper]) -> list[Keeper]:
    return sorted(keepers, key=lambda one: (-one.total, -one.only.total(), len(one.path)))


def _all_keepers(snapshot: Snapshot, roots: Roots, weighed: Loads) -> list[Keeper]:
    search = _Search(snapshot, roots, loads.without_trifles(weighed, snapshot))
    return _ranked([*search.named(), *search.nameless()])


class Census(kinds.Unseen):
    """What kept memory at one moment, for a later comparison. It has numbers only.

    Attributes:
        sizes: of every load.
        totals: the bytes by place of each id. A function's variable has one id on every thread.
    """

    def __init__(self, weighed: Loads, found: Iterable[Keeper]) -> None:
        self.sizes = loads.sizes(weighed)
        self.totals: dict[str, Counter[str]] = {}
        for keeper in found:
            self.totals.setdefault(keeper.id, Counter()).update(keeper.only + keeper.shared)


def of_everything(roots: Roots) -> tuple[list[Keeper], Census]:
    """Return all keepers, largest first."""
    snapshot = Snapshot(roots)
    weighed = loads.of(snapshot, roots)
    every = _all_keepers(snapshot, roots, weighed)
    return every, Census(weighed, every)


def since(earlier: Census, roots: Roots, place: str | None = None) -> tuple[list[Keeper], Census]:
    """Return the keepers of what has been added, in one place or in both, largest first.

    New memory counts only as far as its keeper has more in all: a variable may be bound anew.
    """
    snapshot = Snapshot(roots)
    weighed = loads.of(snapshot, roots)
    now = Census(weighed, _all_keepers(snapshot, roots, weighed))
    new = _all_keepers(snapshot, roots, loads.gained(weighed, earlier.sizes, place))
    for keeper in new:
        keeper.charged = []
        if keeper.id in earlier.totals and keeper.id in now.totals:
            most = now.totals[keeper.id] - earlier.totals[keeper.id]
            keeper.only &= most
            keeper.shared &= most - keeper.only
    return sorted(new, key=lambda keeper: -keeper.total), now


def of_one_object(wanted: object, roots: Roots) -> list[Keeper]:
    """Return, largest first, the variables that keep this object or its memory."""
    snapshot = Snapshot(roots)
    weighed = loads.of(snapshot, roots)
    rows = set(snapshot.rows_at({id(wanted), id(sizes.memory_owner(wanted))}).values())
    if not rows:
        return []
    memory = {load.address for row in rows for load in weighed.get(row, ())}
    rows.update(row for row, some in weighed.items() if any(x.address in memory for x in some))
    search = _Search(snapshot, roots, loads.without_trifles(weighed, snapshot), rows)
    found = _ranked(search.named()) or list(search.nameless())
    for keeper in found:
        keeper.charged = []
    return found
