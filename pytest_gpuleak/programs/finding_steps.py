"""Where a program's steps are: at a name that the user gives, or in a well-known library."""

from __future__ import annotations

import ast
import importlib.util
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from importlib.machinery import PathFinder
from typing import Any

from pytest_gpuleak.meters.support.imports import AfterImport
from pytest_gpuleak.programs.counting import Steps
from pytest_gpuleak.settings import SettingError, suggest

_REQUESTS = {
    "uvicorn.protocols.http.h11_impl": "RequestResponseCycle.run_asgi",
    "uvicorn.protocols.http.httptools_impl": "RequestResponseCycle.run_asgi",
    "hypercorn.app_wrappers": "ASGIWrapper.__call__",
    "starlette.applications": "Starlette.__call__",  # under any other server
    "django.core.handlers.asgi": "ASGIHandler.__call__",
    "django.core.handlers.wsgi": "WSGIHandler.__call__",
    "flask.app": "Flask.wsgi_app",
}
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)
_NOTIFY = f"__import__('sys').modules[{__name__!r}].after_binding[0]()"
after_binding: list[Callable[[], object]] = []  # the script calls it when it has bound the name


def _count(steps: Steps, owner: Any, path: list[str]) -> None:
    for index, name in enumerate(path):
        if not hasattr(owner, name):
            known = [other for other in dir(owner) if not other.startswith("__")]
            raise SettingError(f"there is no {name!r} in it; {suggest(name, known)}")
        owner = getattr(owner, name) if path[index + 1 :] else owner
    steps.count_calls(owner, path[-1])


def in_libraries(steps: Steps) -> None:
    """Count the batches of PyTorch's optimisers, and the requests to web servers."""

    def count_requests(path: str, module: Any) -> None:
        with suppress(SettingError, TypeError):  # another version
            _count(steps, module, path.split("."))

    for module, path in _REQUESTS.items():
        AfterImport(module, partial(count_requests, path))
    AfterImport("torch.optim.optimizer", steps.count_optimisers)


def _bound_names(node: ast.AST) -> Iterator[str]:
    if isinstance(node, _SCOPES):
        yield getattr(node, "name", "")
    elif isinstance(node, ast.alias):
        yield (node.asname or node.name).partition(".")[0]
    elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        yield node.id
    else:
        for child in ast.iter_child_nodes(node):
            yield from _bound_names(child)


def _notify_after_bindings(node: ast.AST, name: str) -> None:
    for field in ("body", "orelse", "finalbody", "handlers", "cases"):
        statements = getattr(node, field, [])
        for index, statement in reversed(list(enumerate(statements))):
            if not isinstance(statement, _SCOPES) and hasattr(statement, "body"):
                _notify_after_bindings(statement, name)
            elif name in _bound_names(statement):
                notify = ast.parse(_NOTIFY).body[0]
                statements.insert(index + 1, ast.increment_lineno(notify, statement.lineno - 1))


class NamedStep:
    """--step. `fail` is called with the message if the name turns out to be wrong."""

    def __init__(self, name: str, steps: Steps, fail: Callable[[str], None]) -> None:
        """Raises SettingError for a name that cannot be right."""
        self._name, self._parts, self._steps, self._fail = name, name.split("."), steps, fail
        first, *rest = self._parts
        if not rest or not all(part.isidentifier() for part in self._parts):
            example = f"__main__.{first}" if first.isidentifier() else "app.Server.handle"
            raise SettingError(f"--step {name}: give a module and a name, such as {example}")
        self._is_awaited = first == "__main__"
        for depth in () if self._is_awaited else range(1, len(self._parts)):
            AfterImport(".".join(self._parts[:depth]), partial(self._resolve, depth))

    def _resolve(self, depth: int, _: object = None) -> None:
        name, following = (".".join(self._parts[:n]) for n in (depth, depth + 1))
        module = sys.modules[name]  # a lazy module has put another object in its own place
        if self._parts[depth + 1 :] and hasattr(module, "__path__"):
            is_loaded = following in sys.modules
            if is_loaded or PathFinder.find_spec(following, module.__path__):
                return  # a submodule has it
        try:
            _count(self._steps, module, self._parts[depth:])
        except (SettingError, TypeError) as error:
            self._fail(f"--step {self._name}: {error}")

    def prepare(self, script: ast.Module) -> None:
        """In the first process. Raises SettingError. It may add to the script's tree."""
        first, second, *_ = self._parts
        self._is_awaited = False
        if first == "__main__":
            if second not in (known := set(_bound_names(script)) - {""}):
                hint = f"; {suggest(second, known)}" if known else ""
                raise SettingError(f"--step {self._name}: the script defines no such name{hint}")
            after_binding[:] = [self._in_the_script]
            _notify_after_bindings(script, second)
        elif first not in sys.modules and not importlib.util.find_spec(first):
            raise SettingError(f"--step {self._name}: there is no module {first!r}")

    def _in_the_script(self) -> bool:
        is_bound = vars(sys.modules["__main__"]).get(self._parts[1]) is not None
        if is_bound:  # else it is only declared so far
            self._resolve(1)
        return is_bound

    def look_again(self) -> None:
        """A spawned process runs the script by itself, so its names are found only afterwards."""
        if self._is_awaited and self._in_the_script():
            self._is_awaited = False
