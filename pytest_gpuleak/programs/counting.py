"""Counting a program's steps. A hook here adds one to a count, and does nothing else."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from operator import attrgetter
from types import CodeType, FunctionType, MethodType
from typing import Any

from pytest_gpuleak.heap import kinds
from pytest_gpuleak.heap.frames import FORWARDERS_FILE
from pytest_gpuleak.meters.support.imports import AfterImport
from pytest_gpuleak.monitor.pausing import hide_from_dynamo

_monitoring: Any = getattr(sys, "monitoring", None)  # since Python 3.12
_FREE_TOOLS = (4, 3)  # the ids that Python has promised to no tool
_MOST_OPTIMISERS = 100_000  # in one batch
# Before Python 3.12, a function's code is swapped for this. PyTorch's compiler and cloudpickle take
# only literals as constants, so what it needs is the default value of one more parameter.
_FORWARDER = """
def outer({cells}):
    {kind}def forward({parameters}):
        if False: [{cells}]
        if not _gpuleak[1](): _gpuleak[0] += 1
        return {wait}_gpuleak[2]({arguments})
"""


def _forwarder(code: CodeType) -> CodeType:
    """Return code that takes the same parameters, counts, and calls the original."""
    given = inspect.getargs(code)
    positional, by_name = given.args[: code.co_argcount], given.args[code.co_argcount :]
    rest = [f"*{given.varargs}"] if given.varargs else []
    keywords = [f"**{given.varkw}"] if given.varkw else []
    parameters = [*positional, *(rest or ["*"]), *by_name, "_gpuleak", *keywords]
    if code.co_posonlyargcount:
        parameters.insert(code.co_posonlyargcount, "/")
    arguments = [*positional, *rest, *(f"{name}={name}" for name in by_name), *keywords]
    kind, wait = ("async ", "await ") if code.co_flags & inspect.CO_COROUTINE else ("", "")
    lists = {"cells": code.co_freevars, "parameters": parameters, "arguments": arguments}
    source = _FORWARDER.format(kind=kind, wait=wait, **{k: ", ".join(v) for k, v in lists.items()})
    found = compile(source, FORWARDERS_FILE, "exec")
    for _ in ("outer", "forward"):
        found = next(part for part in found.co_consts if type(part) is CodeType)
    return found.replace(co_name=code.co_name)


class _StandIn:
    """Takes the place of a callable that has no Python code, such as a jitted function."""

    __call__: Any = property(attrgetter("_gpuleak_counted"))  # so that a call adds no frame
    __class__: Any = property(attrgetter("__wrapped__.__class__"))

    def __init__(self, real: Any, counted: Callable[..., Any]) -> None:
        vars(self).update(__wrapped__=real, _gpuleak_counted=counted)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["__wrapped__"], name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.__wrapped__, name, value)

    def __reduce_ex__(self, protocol: object) -> Any:
        return functools.reduce, (max, [self.__wrapped__])  # which gives the real one back

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        is_a_method = instance is not None and hasattr(type(self.__wrapped__), "__get__")
        return MethodType(self, instance) if is_a_method else self


def _put_back(owner: object, name: str) -> None:
    found = inspect.getattr_static(owner, name, None)
    if type(found) is _StandIn:  # else the program has bound the name anew
        setattr(owner, name, found.__wrapped__)


class Steps(kinds.Unseen):
    """Each hook has a count of its own, since one request may pass several. The highest is used."""

    def __init__(self) -> None:
        self._counts: dict[int, list[Any]] = {}  # each is a list's first entry
        self._readers: list[Callable[[], int]] = []
        self._hooked: set[int] = set()
        self._undo = ExitStack()
        self._tool: int | None = None
        self._left_out = 0  # of the counts: the steps of the process that this was forked from
        self._is_compiling: Callable[[], bool] = bool
        self._hook = AfterImport("torch.compiler", self._spare_compiled_code)

    def _spare_compiled_code(self, compiler: Any) -> None:
        """A count inside a compiled graph would change the graph."""
        self._is_compiling = getattr(compiler, "is_compiling", bool)
        for count in self._counts.values():
            count[1] = self._is_compiling

    def __call__(self) -> int:
        counts = [count[0] for count in list(self._counts.values())]
        return max([0, *counts, *(read() for read in self._readers)]) - self._left_out

    def start_afresh(self) -> None:
        self._left_out += self()

    def new_count(self, key: object) -> list[Any]:
        return self._counts.setdefault(id(key), [0, self._is_compiling, key])

    def count_optimisers(self, optimizer_module: Any) -> None:
        """A step is one batch: it ends when an optimiser that has had its turn steps again."""
        count, stepped = self.new_count(optimizer_module), set[int]()
        is_compiling = getattr(sys.modules.get("torch.compiler"), "is_compiling", bool)

        def after_step(optimizer: object, arguments: object, keywords: object) -> None:
            if not is_compiling():
                if id(optimizer) in stepped or len(stepped) in (0, _MOST_OPTIMISERS):
                    stepped.clear()
                    count[0] += 1
                stepped.add(id(optimizer))

        self._undo.callback(hide_from_dynamo(after_step).cancel)
        self._undo.callback(optimizer_module.register_optimizer_step_post_hook(after_step).remove)

    def _on_call(self, code: CodeType, offset: int) -> None:
        self._counts[id(code)][0] += 1

    def _monitor(self, function: FunctionType) -> None:
        if self._tool is None:
            free = (tool for tool in _FREE_TOOLS if _monitoring.get_tool(tool) is None)
            if (tool := next(free, None)) is None:
                raise TypeError("cannot be counted, since other tools have all of sys.monitoring")
            self._tool = tool
            _monitoring.use_tool_id(tool, "gpuleak")
            _monitoring.register_callback(tool, _monitoring.events.PY_START, self._on_call)
            self._undo.callback(
                _monitoring.register_callback, tool, _monitoring.events.PY_START, None
            )
            self._undo.callback(hide_from_dynamo(Steps._on_call).cancel)
        function.__code__ = code = function.__code__.replace()  # a decorator's code is shared
        self.new_count(code)
        _monitoring.set_local_events(self._tool, code, _monitoring.events.PY_START)

    def _forward(self, function: FunctionType) -> None:
        """Swap its code, which reaches it under every name, and in every table of routes."""
        code, defaults = function.__code__, function.__kwdefaults__
        original = FunctionType(
            code, function.__globals__, None, function.__defaults__, function.__closure__
        )
        original.__kwdefaults__, original.__annotations__ = defaults, function.__annotations__
        vars(original).update(vars(function))
        function.__kwdefaults__ = {**(defaults or {}), "_gpuleak": self.new_count(original)}
        function.__code__ = _forwarder(code)
        vars(function)["__wrapped__"] = original  # for its signature and its source
        self._undo.callback(setattr, function, "__code__", code)

    def count_calls(self, owner: object, name: str) -> None:
        """Raises TypeError for what cannot be a step. For an object, its class's method counts."""
        found = inspect.getattr_static(owner, name, None) or getattr(owner, name)
        if isinstance(found, staticmethod | classmethod | MethodType):
            found = found.__func__
        if not callable(found) or isinstance(found, type):
            raise TypeError(f"is a {type(found).__name__}, not a function or a method")
        if inspect.isgeneratorfunction(found) or inspect.isasyncgenfunction(found):
            raise TypeError("is a generator, whose call runs none of it")
        if type(found) is _StandIn:
            return
        if type(type(found).__call__) is FunctionType:  # a model's is PyTorch's own
            found = getattr(type(found), "forward", type(found).__call__)
        if type(found) is not FunctionType:
            counted = functools.lru_cache(maxsize=0)(found)  # it keeps nothing, and counts in C
            self._readers.append(lambda: counted.cache_info().misses)
            self._undo.callback(_put_back, owner, name)
            setattr(owner, name, _StandIn(found, counted))
        elif id(found.__code__) not in self._hooked:
            self._monitor(found) if _monitoring else self._forward(found)
            self._hooked.add(id(found.__code__))

    def unhook(self) -> None:
        """Let go of the program's functions, so that its globals are finalised at its exit."""
        self._left_out = -self()  # so that the total stays when the counts are gone
        with suppress(Exception):
            self._undo.close()
        self._hook.cancel()
        self._counts, self._readers = {}, []
