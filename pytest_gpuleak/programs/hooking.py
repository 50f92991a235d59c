"""Making each call of a named function a step, with no edit to the program."""

from __future__ import annotations

import contextvars
import functools
import inspect
from collections.abc import Callable
from contextlib import ExitStack
from types import CodeType, FunctionType, MethodType
from typing import Any

_is_in_a_step = contextvars.ContextVar("gpuleak_step", default=False)
_TARGET = "the function to call"
_FORWARDER = """
def outer({cells}):
    {kind}def forward(*arguments, **keywords):
        if False: [{cells}]
        target = {target!r}
        return {wait}target(*arguments, **keywords)
"""


class Stepper:
    """Surrounds a call. One that is made inside another step is part of that.

    Attributes:
        most_in_flight: the most steps that have overlapped.
    """

    def __init__(self, step: Callable[[], None]) -> None:
        self._step, self._in_flight, self.most_in_flight = step, 0, 0
        self._hooked: list[object] = []
        self._undo = ExitStack()

    def unhook(self) -> None:
        """Put every function back. The collector does not look into a code object's constants, so
        a hook that stayed would keep the function's globals from being finalised at exit."""
        self._undo.close()
        self._hooked.clear()

    def _enter(self) -> contextvars.Token[bool] | None:
        if _is_in_a_step.get():
            return None
        self._in_flight += 1
        self.most_in_flight = max(self.most_in_flight, self._in_flight)
        return _is_in_a_step.set(True)

    def _leave(self, token: contextvars.Token[bool] | None) -> None:
        if token:
            self._in_flight -= 1
            _is_in_a_step.set(False)
            self._step()

    def step(self, *event: object) -> None:
        """For a hook that is called after each step."""
        self._leave(self._enter())

    def _around(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: object, **keywords: object) -> object:
            token = self._enter()
            try:
                return function(*arguments, **keywords)
            finally:
                self._leave(token)

        async def wait(*arguments: object, **keywords: object) -> object:
            token = self._enter()
            try:
                return await function(*arguments, **keywords)
            finally:
                self._leave(token)

        return wait if inspect.iscoroutinefunction(function) else call

    def _redirect(self, function: FunctionType) -> None:
        """Swap its code, which reaches it under every name, and in every table of routes."""
        code = function.__code__
        original = FunctionType(
            code, function.__globals__, None, function.__defaults__, function.__closure__
        )
        original.__kwdefaults__ = function.__kwdefaults__
        functools.update_wrapper(original, function, updated=())
        vars(original).clear()
        vars(original).update(vars(function))
        waits, cells = bool(code.co_flags & inspect.CO_COROUTINE), ", ".join(code.co_freevars)
        kind, wait = ("async ", "await ") if waits else ("", "")
        source = _FORWARDER.format(cells=cells, kind=kind, wait=wait, target=_TARGET)
        forward = compile(source, __file__, "exec")
        for _ in ("outer", "forward"):
            forward = next(part for part in forward.co_consts if type(part) is CodeType)
        target = self._around(original)
        constants = tuple(target if part == _TARGET else part for part in forward.co_consts)
        function.__code__ = forward.replace(co_consts=constants, co_name=code.co_name)
        vars(function)["__wrapped__"] = original  # for its signature
        self._undo.callback(setattr, function, "__code__", code)

    def hook(self, owner: object, name: str) -> None:
        """Raises TypeError for what cannot be a step."""
        found = inspect.getattr_static(owner, name)
        found = (
            found.__func__ if isinstance(found, staticmethod | classmethod | MethodType) else found
        )
        if any(found is other for other in self._hooked):
            return
        if inspect.isgeneratorfunction(found) or inspect.isasyncgenfunction(found):
            raise TypeError("is a generator, whose call runs none of it")
        if not callable(found) or isinstance(found, type):
            raise TypeError(f"is a {type(found).__name__}, not a function or a method")
        if isinstance(found, FunctionType):
            self._redirect(found)
        else:
            self._undo.callback(_unwrap, owner, name)
            setattr(owner, name, found := _Callable(found, self._around))
        self._hooked.append(found)


class _Callable:
    """Stands in for a callable that has no Python code, such as a jitted function."""

    def __init__(self, real: Any, around: Callable[[Any], Any]) -> None:
        self.__wrapped__, self._around, self._call = real, around, around(real)

    def __call__(self, *arguments: object, **keywords: object) -> object:
        return self._call(*arguments, **keywords)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        bind = getattr(type(self.__wrapped__), "__get__", None)
        return _Callable(bind(self.__wrapped__, instance, owner), self._around) if bind else self


def _unwrap(owner: object, name: str) -> None:
    found = inspect.getattr_static(owner, name, None)
    if isinstance(found, _Callable):  # else the program has bound the name anew
        setattr(owner, name, found.__wrapped__)
