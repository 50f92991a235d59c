"""Fail the tests that leak host or GPU memory. PYTEST_DONT_REWRITE"""

from __future__ import annotations

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pytest_gpuleak.account.holding import assert_freed, holders
    from pytest_gpuleak.api import assert_no_leak, check
    from pytest_gpuleak.meters.custom import Meter
    from pytest_gpuleak.programs.loops import steps
    from pytest_gpuleak.programs.watching import watch

__all__ = ["Meter", "assert_freed", "assert_no_leak", "check", "holders", "steps", "watch"]

_HOMES = {
    "Meter": "meters.custom",
    "assert_no_leak": "api",
    "check": "api",
    "assert_freed": "account.holding",
    "holders": "account.holding",
    "load_ipython_extension": "account.notebooks",
    "unload_ipython_extension": "account.notebooks",
    "steps": "programs.loops",
    "watch": "programs.watching",
}


def __getattr__(name: str) -> Any:
    # Every pytest run imports this package, so nothing loads until it is asked for.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


class _PlainImports:
    """Keeps our modules from pytest's assertion rewriter, which ignores installed bytecode."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, path) if name.startswith(f"{__name__}.") else None


if hasattr(__spec__.loader, "mark_rewrite"):  # pytest is about to load the plugin
    sys.meta_path.insert(0, _finder := _PlainImports())
    try:
        import_module(f"{__name__}.plugin")
    finally:
        sys.meta_path.remove(_finder)
