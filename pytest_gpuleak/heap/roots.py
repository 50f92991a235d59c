"""The roots of a snapshot: the objects that have names, in the order in which they claim memory."""

from __future__ import annotations

import contextvars
import inspect
import sys
import threading
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from types import FrameType, ModuleType
from typing import Any, NamedTuple

from pytest_gpuleak.heap import frames, kinds, known_types, names
from pytest_gpuleak.native.walk import Start

_variables_of = vars(ModuleType)["__dict__"].__get__  # past any lazy module's hooks


class Root(NamedTuple):
    id: str  # how a cause's id starts
    text: str  # how a path starts
    value: object
    module: str | None = None  # where it is a module's variable
    has_teardown: bool = False  # what it holds is kept only until a tear-down
    claims_first: bool = False  # a meter's cache, whose entries its library also links elsewhere
    is_of_a_call: bool = False  # a library's variable in a traceback, whose id is the user's line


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


def _running_functions() -> Iterator[tuple[str, FrameType]]:
    """Yield each running function's frame, with the name of its thread. Callers come first."""
    threads = {thread.ident: thread.name for thread in threading.enumerate()}
    for ident, top in sys._current_frames().items():
        stack: list[FrameType] = []
        frame: FrameType | None = top
        while frame is not None:
            code = frame.f_code
            if code.co_flags & inspect.CO_OPTIMIZED and not frames.is_machinery(code.co_filename):
                stack.append(frame)
            frame = frame.f_back
        yield from ((threads.get(ident, str(ident)), frame) for frame in reversed(stack))


def _context_variables() -> Iterator[Root]:
    for variable, value in contextvars.copy_context().items():
        yield Root(f"contextvars.{variable.name}", f"context variable {variable.name}", value)


class Roots(kinds.Unseen):
    """The roots at one moment. This holds references to them, so keep it only briefly."""

    def __init__(self, own: Iterable[Root] = (), tools: Tools | None = None) -> None:
        """`own` are the named objects of the code under test, such as its fixtures."""
        self.tools = tools or Tools()
        self._own = [*own, *_context_variables()]
        self._own_by_address: dict[int, list[Root]] = defaultdict(list)
        for root in self._own:
            self._own_by_address[id(root.value)].append(root)
        self._modules: dict[int, tuple[str, dict[Any, Any]]] = {}
        for name, variables in modules():
            self._modules[id(variables)] = name, variables
        self._frames = {id(frame): (thread, frame) for thread, frame in _running_functions()}

    def start(self) -> Start:
        """Return the order of the walk.

        What never lets go comes first, so that a cache or a tool cannot excuse an object that a
        list keeps too. Frames come after modules, since they come and go.
        """
        of_the_program: list[Any] = []
        of_tools = list(self.tools.objects)
        for name, variables in self._modules.values():
            (of_tools if self.tools.own_module(name) else of_the_program).append(variables)
        named = [root.value for root in self._own if not root.has_teardown]
        until_teardown = [root.value for root in self._own if root.has_teardown]
        running = [frame for _, frame in self._frames.values()]
        caches = None
        first = [root.value for root in self._own if root.claims_first]
        groups = [first, of_the_program, named, running, until_teardown, caches, of_tools]
        return Start(groups, of_the_program + of_tools, running)

    def among(self, addresses: Collection[int]) -> list[Any]:
        """Return the roots that are at these addresses."""
        every = [variables for _, variables in self._modules.values()]
        others = (
            *self.tools.objects,
            *(r.value for r in self._own),
            *(f for _, f in self._frames.values()),
        )
        return list(
            {id(root): root for root in (*every, *others) if id(root) in addresses}.values()
        )

    def is_running_frame(self, item: object) -> bool:
        return id(item) in self._frames

    def module_at(self, address: int) -> str | None:
        """Return the name of the module whose variables are at this address."""
        return self._modules[address][0] if address in self._modules else None

    def is_namespace(self, address: int) -> bool:
        """Return whether this is the address of a module's or a running function's variables."""
        return address in self._modules or address in self._frames

    def variables_in(self, address: int, values: Collection[int]) -> Iterator[Root]:
        """Yield the variables of a namespace that have the objects at these addresses."""
        if address in self._modules:
            module, variables = self._modules[address]
            for name, value in list(variables.items()):
                if id(value) in values:
                    yield Root(f"{module}.{name}", f"{module}.{name}", value, module)
            return
        thread, frame = self._frames[address]
        function = frame.f_code.co_name
        for name, value in names.variables_at(frame, values).items():
            dotted = f"{frame.f_globals.get('__name__')}.{function}.{name}"
            yield Root(dotted, f"thread {thread}, {function}(): {name}", value)

    def named_at(self, address: int) -> list[Root]:
        """Return the fixtures and other named objects that are at this address."""
        return self._own_by_address.get(address, [])
