"""What holds memory now, from one look at the heap. No run is needed."""

from __future__ import annotations

import re
import sys
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from pytest_gpuleak import garbage
from pytest_gpuleak.explain import climbing, loads, names, naming, roots, sizes
from pytest_gpuleak.explain.loads import Carriers, Load
from pytest_gpuleak.explain.roots import Named, Root, Tools

HISTORY, NAMELESS = "IPython's history", "nothing that has a name"
_HISTORY_VARIABLE = re.compile(r"(__main__|builtins)\.(_+|_\d+|_oh|Out)")
_MOST_LEVELS = 64
_MOST_OF_IT = 0.8

Census = Mapping[Hashable, int]


@dataclass
class Keeper:
    """A holder. `only` and `shared` are bytes by place: that it alone keeps, and the others."""

    id: str
    path: str
    only: Counter[str]
    shared: Counter[str] = field(default_factory=Counter)

    @property
    def total(self) -> int:
        return self.only.total() + self.shared.total()


def _is_named_class(item: Any) -> bool:
    return issubclass(type(item), type) and "<locals>" not in names.of_type(item, "__qualname__")


class _Ancestry:
    """All that leads to some objects, up to the variables of modules and classes."""

    def __init__(self, targets: Iterable[Any], objects: list[Any], tools: Tools) -> None:
        self.nodes = level = {id(target): target for target in targets}
        self.children: dict[int, dict[int, None]] = defaultdict(dict)
        self.roots: list[Root] = []
        modules = {id(variables): name for name, variables in roots.modules()}
        objects = climbing.searchable(objects)
        for _ in range(_MOST_LEVELS):
            parents = {}
            for parent, child in climbing.parents(objects, level) if level else ():
                if id(parent) not in self.nodes:
                    parents[id(parent)] = parent
                if type(parent) is not child:
                    self.children[id(parent)][id(child)] = None
            self.nodes = self.nodes | parents
            level = {k: p for k, p in parents.items() if not self._ends_at(p, modules, tools)}
        for key, module in modules.items():
            if key in self.nodes and not tools.own_module(module):
                self._add_variables(module, self.nodes[key], module)

    def _add_variables(self, owner: str, variables: dict[Any, Any], module: str) -> None:
        for name, value in list(variables.items()):
            if id(value) in self.nodes and not _is_named_class(value):
                self.roots.append(Root(f"{owner}.{name}", f"{owner}.{name}", value, module))

    def _ends_at(self, item: Any, modules: Mapping[int, str], tools: Tools) -> bool:
        if names.package_of(type(item)) == "IPython":
            self.roots.append(Root(HISTORY, names.type_name(item), item))
        elif id(item) in modules or id(item) not in self.children or tools.own(item):
            pass
        elif _is_named_class(item):
            module = names.module_of(item)
            name = f"{module}.{names.of_type(item, '__qualname__')}"
            self._add_variables(name, names.attributes_of(item) or {}, module)
        else:
            return False
        return True

    def tree(self, starts: Iterable[int]) -> dict[int, int]:
        """The nodes that these lead to, nearest first, each with the one before it."""
        before = dict.fromkeys(starts, 0)
        for node in (order := list(before)):
            for child in self.children.get(node, ()):
                if child not in before:
                    before[child] = node
                    order.append(child)
        return before


def _grouped(every: Iterable[Root]) -> Iterable[list[Root]]:
    """The names of one object are one holder, and so is all of IPython's history."""
    groups: dict[Hashable, list[Root]] = defaultdict(list)
    for root in every:
        is_history = "IPython" in sys.modules and _HISTORY_VARIABLE.fullmatch(root.id)
        is_shell = names.package_of(type(root.value)) == "IPython"
        groups[HISTORY if is_history or is_shell else id(root.value)].append(root)
    groups[HISTORY].sort(key=lambda root: (root.id == HISTORY, not root.id.endswith(".Out")))
    return filter(None, groups.values())


def _described(
    group: list[Root], tree: dict[int, int], weights: Counter[int], nodes: Mapping[int, Any]
) -> tuple[str, str]:
    """Its id goes as far down as most of the weight does, and its path to the heaviest part."""
    heaviest: dict[int, int] = {}
    for node, before in reversed(tree.items()):
        weights[before] += weights[node]
        if before not in heaviest or weights[node] >= weights[heaviest[before]]:
            heaviest[before] = node
    way = [heaviest[0]]
    while way[-1] in heaviest and 2 * weights[heaviest[way[-1]]] > weights[way[-1]] / len(tree):
        way.append(heaviest[way[-1]])
    path = [nodes[node] for node in way]
    root, *aliases = (root for root in group if root.value is path[0])
    named = [nodes[node] for node in way if weights[node] >= _MOST_OF_IT * weights[way[0]]]
    containers = [index for index, item in enumerate(named[:-1]) if sizes.length(item) is not None]
    containers = [i for i in containers if named[i] is not names.attributes_of(named[i - 1])]
    name = naming.dotted(Named(root, named[: max(containers, default=len(named)) + 1]))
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
    carriers: Carriers, wanted: list[Any], objects: list[Any], own: Iterable[Root], tools: Tools
) -> Iterator[Keeper]:
    """With `wanted`, only those that keep one of these objects."""
    ancestry = _Ancestry([*wanted, *(item for item, _ in carriers.values())], objects, tools)
    more = (root for root in (*own, *roots.of_threads()) if id(root.value) in ancestry.nodes)
    reached = []
    for group in _grouped([*ancestry.roots, *more]):
        tree = ancestry.tree(id(root.value) for root in group)
        kept = {load: node for node in tree.keys() & carriers.keys() for load in carriers[node][1]}
        reached.append((group, tree, kept))
    keepers_of = Counter(load for _, _, kept in reached for load in kept)
    for group, tree, kept in reached:
        weights = Counter({id(item): sys.maxsize for item in wanted if id(item) in tree})
        if weights or (kept and not wanted):
            for load, node in kept.items():
                weights[node] += load.size
            only = _by_place(load for load in kept if keepers_of[load] == 1)
            words = _described(group, tree, weights, ancestry.nodes)
            yield Keeper(*words, only, _by_place(kept) - only)
    every = {load for _, some in carriers.values() for load in some}
    if not wanted and (left := _by_place(every - keepers_of.keys())):
        yield Keeper(NAMELESS, "native code, or a cycle that waits for a collection", left)


def _ranked(keepers: Iterable[Keeper]) -> list[Keeper]:
    return sorted(keepers, key=lambda one: (-one.total, -one.only.total(), len(one.path)))


def census() -> Census:
    return loads.census(loads.carriers(garbage.listed()))


def search(wanted: object = None, own: Iterable[Root] = ()) -> list[Keeper]:
    """Largest first: those that keep this object or its memory alive, or else all."""
    objects = garbage.listed()
    carriers, targets = loads.carriers(objects), [] if wanted is None else [wanted]
    keys = loads.census({id(item): carriers.get(id(item), (item, [])) for item in targets})
    targets += (item for item, some in carriers.values() if any(x.key in keys for x in some))
    return _ranked(_keepers(carriers, targets, objects, own, Tools()))


def of_what_is_new(before: Census, place: str, own: Iterable[Root], tools: Tools) -> Keeper | None:
    """The one that keeps the most of what that census lacked."""
    objects, new = garbage.listed(), {}
    for key, (item, some) in loads.carriers(objects).items():
        gains = (x._replace(size=x.size - before.get(x.key, 0)) for x in some if x.place == place)
        if gained := [load for load in gains if load.size > 0]:
            new[key] = item, gained
    named = (one for one in _keepers(new, [], objects, own, tools) if one.id != NAMELESS)
    return next(iter(_ranked(named)), None)
