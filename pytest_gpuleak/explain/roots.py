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
        return package in (_PACKAGE, *known_types.TOOL_PACKAGES) or any(
            f"{name}.".startswith(f"{module}.") for module in self.modules
        )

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


def of_modules() -> Iterator[Root]:
    for name, variables in modules():
        for key, value in list(variables.items()):
            if type(key) is str and not issubclass(type(value), ModuleType):
                yield Root(f"{name}.{key}", f"{name}.{key}", value, name)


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
    users: dict[int, Root] = {id(root.value): root for root in own}
    others = [*of_modules(), *of_threads()]
    by_tool = {name: tools.own_module(name) for name, _ in modules()}
    fenced = set(map(id, tools.among([root.value for root in others])))
    theirs: dict[int, Root] = {}
    for root in others:
        is_tools = by_tool.get(root.module or "") or id(root.value) in fenced
        (theirs if is_tools else users).setdefault(id(root.value), root)
    search = graph.PathSearch(targets, skip=(id(variables) for _, variables in modules()))
    search.run([root.value for root in users.values()], tools.among)
    found = {key: Named(users[id(path[0])], path) for key, path in search.paths.items()}
    for item in (*search.fenced, *tools.objects):
        name = f"{names.module_of(type(item))}.{names.type_name(item)}"
        theirs.setdefault(id(item), Root(name, name, item))
    ours = [root.value for root in theirs.values() if root.id.startswith(f"{_PACKAGE}.")]
    search.fenced = []
    search.run([r.value for r in theirs.values() if not r.id.startswith(f"{_PACKAGE}.")], _ours)
    for key in search.paths.keys() - found.keys():
        found[key] = Named(theirs[id(search.paths[key][0])], search.paths[key], True)
    return found, set(map(id, ours + graph.parts(ours + search.fenced)))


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
