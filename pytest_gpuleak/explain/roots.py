"""The named objects from which holders are found: fixtures, modules and threads."""

from __future__ import annotations

import sys
import threading
from collections.abc import Collection, Iterable, Iterator
from itertools import pairwise
from types import FrameType, ModuleType
from typing import Any, NamedTuple

from pytest_gpuleak.explain import frames, graph, known_types, names

_PACKAGE = "pytest_gpuleak"


class Root(NamedTuple):
    id: str  # how a cause's id starts
    text: str  # how a path starts
    value: object
    module: str | None = None  # where it is a module's variable
    has_teardown: bool = False  # a factory fixture that cleans up what it made


class Tools(NamedTuple):
    """The test runner's plugins, whose records are not the test's growth."""

    modules: Collection[str] = ()  # each with its submodules
    objects: Collection[object] = ()

    def own_module(self, name: str) -> bool:
        if name.startswith(known_types.TOOL_MODULES_WITH_USERS_DATA):
            return False
        package = name.partition(".")[0]
        if package == _PACKAGE or package in known_types.TOOL_PACKAGES:
            return True
        while name and name not in self.modules:
            name = name.rpartition(".")[0]
        return bool(name)

    def among(self, items: list[Any]) -> list[Any]:
        classes = dict(zip(map(id, map(type, items)), map(type, items), strict=True))
        theirs = {key for key, cls in classes.items() if self.own_module(names.module_of(cls))}
        keys = set(map(id, self.objects))
        found = [item for item in items if id(type(item)) in theirs or id(item) in keys]
        defined = graph.instances(items, (type,))
        return found + [cls for cls in defined if self.own_module(names.module_of(cls))]


def modules() -> Iterator[tuple[str, dict[Any, Any]]]:
    """In the order in which their imports ended: who defines a name, before who imports it."""
    for name, module in list(sys.modules.items()):
        if issubclass(type(module), ModuleType) and (variables := names.attributes_of(module)):
            yield name, variables


class _Table:
    """Roots by the id of their value. There are many variables, so their names are found late."""

    def __init__(self) -> None:
        self.values: dict[int, object] = {}
        self._places: dict[int, Root | str] = {}  # a root, or the name of a module

    def add(self, values: list[object], place: Root | str) -> None:
        """Those that are here already keep their place."""
        new = {key: value for value in values if (key := id(value)) not in self.values}
        self.values |= new
        self._places |= dict.fromkeys(new, place)

    def root(self, value: object) -> Root:
        if isinstance(place := self._places[id(value)], Root):
            return place
        variables = names.attributes_of(sys.modules.get(place)) or {}
        name = f"{place}.{names.key_of(variables, value)}"
        return Root(name, name, value, place)


def of_threads() -> Iterator[Root]:
    threads = {thread.ident: thread.name for thread in threading.enumerate()}
    for ident, top in sys._current_frames().items():
        frame: FrameType | None = top
        while frame is not None:
            code = frame.f_code
            if not frames.is_machinery(code.co_filename) and frame.f_locals is not frame.f_globals:
                where = f"thread {threads.get(ident, ident)}, {code.co_name}()"
                function = f"{frame.f_globals.get('__name__')}.{code.co_name}"
                for name, value in list(frame.f_locals.items()):
                    yield Root(f"{function}.{name}", f"{where}: {name}", value)
            frame = frame.f_back


class Named(NamedTuple):
    """The way from a root to an object."""

    root: Root
    path: list[Any]  # starts with the root's value
    is_tools: bool = False


def _ours(items: list[Any]) -> list[Any]:
    return [item for item in items if names.package_of(type(item)) == _PACKAGE]


def find(
    targets: list[object], own: Iterable[Root], tools: Tools
) -> tuple[dict[int, Named], set[int]]:
    """The shortest way to each target, by its id, and the targets that only the check holds.

    A way through the test runner is taken only where there is no other.
    """
    users, theirs, ours = _Table(), _Table(), _Table()
    for root in own:
        users.add([root.value], root)
    places: list[tuple[Root | str, list[object]]] = [
        (name, graph.without_modules(list(variables.values()))) for name, variables in modules()
    ]
    places += ((root, [root.value]) for root in of_threads())
    fenced = set(map(id, tools.among([value for _, values in places for value in values])))
    for place, values in places:
        if isinstance(place, str) and tools.own_module(place):
            (ours if place.partition(".")[0] == _PACKAGE else theirs).add(values, place)
        elif fenced.isdisjoint(map(id, values)):
            users.add(values, place)
        else:
            users.add([value for value in values if id(value) not in fenced], place)
            theirs.add([value for value in values if id(value) in fenced], place)
    search = graph.PathSearch(targets, skip=(id(variables) for _, variables in modules()))
    search.run(list(users.values.values()), tools.among)
    found = {key: Named(users.root(path[0]), path) for key, path in search.paths.items()}
    for item in (*search.fenced, *tools.objects):
        name = f"{names.module_of(type(item))}.{names.type_name(item)}"
        (ours if _ours([item]) else theirs).add([item], Root(name, name, item))
    search.fenced = []
    search.run(list(theirs.values.values()), _ours)
    for key in search.paths.keys() - found.keys():
        found[key] = Named(theirs.root(search.paths[key][0]), search.paths[key], True)
    checks = list(ours.values.values())
    return found, set(map(id, checks + graph.parts(checks + search.fenced)))


def _table_of(item: Any) -> dict[Any, Any]:
    return item if issubclass(type(item), dict) else names.attributes_of(item) or {}


class Route:
    """Finds an object again, later or in another test, without keeping it alive."""

    def __init__(self, named: Named) -> None:
        self.module = named.root.module
        self._root = named.root._replace(value=None)
        self._variable = named.root.id.rpartition(".")[2]
        path = names.without_own_dicts(named.path)
        self._steps = [
            (names.key_of(_table_of(parent), child), id(child)) for parent, child in pairwise(path)
        ]

    @property
    def place(self) -> object:
        """Equal for routes that take the same steps."""
        return tuple(key if name is None else name for name, key in self._steps)

    @property
    def ends_in_a_name(self) -> bool:
        """If not, it cannot find an object that has taken this one's place."""
        return not self._steps or self._steps[-1][0] is not None

    def follow(self, own: Iterable[Root]) -> Any:
        """None if it is gone."""
        item: Any
        if self._root.module:
            variables = names.attributes_of(sys.modules.get(self._root.module))
            item = (variables or {}).get(self._variable)
        else:
            roots = of_threads() if self._root.text.startswith("thread ") else own
            item = next((root.value for root in roots if root.text == self._root.text), None)
        for name, key in self._steps:
            if name is None:
                item = next((part for part in graph.parts([item]) if id(part) == key), None)
            else:
                item = dict.get(_table_of(item), name)
        return item
