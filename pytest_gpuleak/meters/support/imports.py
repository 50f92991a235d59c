"""Acting on a library only if, and as soon as, the tests import it."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from pytest_gpuleak.meters.base import IdleError, UnavailableError


def imported(name: str) -> Any:
    module = sys.modules.get(name)
    if not isinstance(module, ModuleType):  # absent, blocked with None, or a test's mock
        raise IdleError(f"the tests did not import {name}")
    return module


def require_installed(name: str) -> None:
    if name not in sys.modules and importlib.util.find_spec(name) is None:
        raise UnavailableError(f"{name} is not installed")


class AfterImport:
    """Calls `action` with a module before the importer gets to use it."""

    def __init__(self, name: str, action: Callable[[Any], None]) -> None:
        self._name, self._action = name, action
        self._searching = False
        if sys.modules.get(name):
            action(sys.modules[name])
        else:
            sys.meta_path.insert(0, self)

    def cancel(self) -> None:
        sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not self]
        self._action = lambda _: None  # the owner's method ties both into a cycle of garbage

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec and spec.loader:
            spec.loader = _Loader(spec, self._action)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, spec: ModuleSpec, action: Callable[[Any], None]) -> None:
        self._spec, self._action = spec, action
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        self._action(module)
