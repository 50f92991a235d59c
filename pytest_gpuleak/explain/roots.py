"""The named objects from which holders are found: fixtures, modules and threads."""

from __future__ import annotations

import inspect
import sys
import threading
from collections.abc import Collection, Iterable, Iterator
from itertools import pairwise
from types import FrameType, ModuleType
from typing import Any, NamedTuple

from pytest_gpuleak.explain import frames, graph, known_types, names

_variables_of = vars(ModuleType)["__dict__"].__get__  # past any lazy module's hooks


class Root(NamedTuple):
    id: str  # how a cause's id starts
    text: str  # how a path starts
    value: object
    module: str | None = None  # where it is a module's variable
    has_teardown: bool = False  # what it holds is kept only until a tear-down


class Tools(NamedTuple):
    """The test runner's plugins, whose records are not the test's growth."""

    modules: Collection[str] = ()  # each with its submodules
    objects: Collection[object] = ()

    def own_module(self, name: str) -> bool:
        if name.startswith(known_types.TOOL_MODULES_WITH_USERS_DATA):
            return False
        if name.partition(".")[0] in known_types.TOOL_PACKAGES:
            return True
        while name and name not in self.modules:
            name = name.rpartition(".")[0]
        return bool(name)

    def own(self, item: Any) -> bool:
        cls = item if issubclass(type(item), type) else type(item)
        return self.own_module(names.module_of(cls)) or id(item) in map(id, self.objects)


def modules() -> Iterator[tuple[str, dict[Any, Any]]]:
    """In the order in which their imports ended: who defines a name, before who imports it."""
    every: dict[str, Any] = dict(sys.modules)
    every.pop("__mp_main__", None)  # multiprocessing's second name for the script
    every["__main__"] = every.pop("__main__", None)
    for name, module in every.items():
        if issubclass(type(module), ModuleType) and (variables := _variables_of(module)):
            yield name, variables


def of_threads() -> Iterator[Root]:
    threads = {thread.ident: thread.name for thread in threading.enumerate()}
    for ident, top in sys._current_frames().items():
        frame: FrameType | None = top
        while frame is not None:
            code = frame.f_code
            if not frames.is_machinery(code.co_filename) and code.co_flags & inspect.CO_OPTIMIZED:
                where = f"thread {threads.get(ident, ident)}, {code.co_name}()"
                function = f"{frame.f_globals.get('__name__')}.{code.co_name}"
                for name, value in names.variables_of(frame).items():
                    yield Root(f"{function}.{name}", f"{where}: {name}", value)
            frame = frame.f_back


class Named(NamedTuple):
    """The way from a root to an object."""

    root: Root
    path: list[Any]  # starts with the root's value
    is_tools: bool = False


def _table_of(item: Any) -> dict[Any, Any]:
    return item if issubclass(type(item), dict) else names.attributes_of(item) or {}


class Route(NamedTuple):
    """Finds an object again, in another test or another worker, without keeping it alive."""

    module: str | None
    variable: str
    text: str  # of its root
    steps: list[tuple[str | None, int]]  # each by name if it has one, and else by id

    @classmethod
    def along(cls, named: Named) -> Route:
        root, pairs = named.root, pairwise(names.without_own_dicts(named.path))
        steps = [(names.key_of(_table_of(parent), child), id(child)) for parent, child in pairs]
        return cls(root.module, root.id.rpartition(".")[2], root.text, steps)

    def follow(self, own: Iterable[Root]) -> Any:
        """None if it is gone."""
        item: Any
        if self.module:
            variables = names.attributes_of(sys.modules.get(self.module))
            item = (variables or {}).get(self.variable)
        else:
            roots = of_threads() if self.text.startswith("thread ") else own
            item = next((root.value for root in roots if root.text == self.text), None)
        for name, key in self.steps:
            if name is None:
                item = next((part for part in graph.parts([item]) if id(part) == key), None)
            else:
                item = dict.get(_table_of(item), name)
        return item
