"""The one table of what is known of particular libraries. None of it runs a user's code."""

from __future__ import annotations

import os
import sys
import weakref
from contextlib import suppress
from types import BuiltinFunctionType
from typing import Any

from pytest_gpuleak.heap import names

# What the test tools and the interpreter keep for themselves. It is never a test's growth.
OURS = "pytest_gpuleak"
TOOL_PACKAGES = {OURS, "_pytest", "pytest", "pluggy", "coverage", "hypothesis", "execnet"}
TOOL_MODULES_WITH_USERS_DATA = ("_pytest.mark",)  # a test's parameters stand in its marks
FILES_THAT_NEVER_FREE = ["<frozen os>", os.__file__]  # glibc keeps each value given to setenv
if sys.version_info[:2] == (3, 12):  # it keeps each part of a path
    FILES_THAT_NEVER_FREE.append(os.path.join(os.path.dirname(os.__file__), "pathlib.py"))

# Tables that only list what is alive, and are not why it is.
_RUNTIME_TABLES = {
    "threading._active",
    "threading._shutdown_locks",
    "subprocess._active",
    "multiprocessing.process._children",
    "multiprocessing.util._finalizer_registry",
}
_POOLS = (
    ("numba.cuda.cudadrv.driver", "HostOnlyCUDAMemoryManager"),
    ("cupy.cuda.pinned_memory", "PinnedMemoryPool"),
    ("cupy.cuda.memory", "SingleDeviceMemoryPool"),
)

# Caches that declare a limit, beside `functools.lru_cache` and `deque`.
_CACHETOOLS, _LOG_BUFFER = ("cachetools", "Cache"), ("logging.handlers", "BufferingHandler")
_JAX_CACHES = ("WeakrefLRUCache", "MultiWeakrefLRUCache", "StrongLRUCache")
_CACHES = (_CACHETOOLS, _LOG_BUFFER, *(("jaxlib.weakref_lru_cache", n) for n in _JAX_CACHES))
_LIMITS_OF_VARIABLES = {"re._cache": 512, "re._cache2": 256}
_SQLITE_CURSORS_PER_SWEEP = 200

_STANDARD = sys.stdlib_module_names | {"numpy"}


def imported_class(module: str, name: str) -> tuple[Any, ...]:
    """Return the class in a tuple, which is empty unless the tests have imported its module."""
    found = (names.attributes_of(sys.modules.get(module)) or {}).get(name)
    return (found,) if issubclass(type(found), type) else ()


def numpy_arrays() -> tuple[Any, ...]:
    return imported_class("numpy", "ndarray")


def tensors() -> tuple[Any, ...]:
    return imported_class("torch._C", "TensorBase") or imported_class("torch._C", "_TensorBase")


def caches() -> list[Any]:
    return [cls for name in _CACHES for cls in imported_class(*name)]


def is_object_array(item: object) -> bool:
    return (
        issubclass(type(item), numpy_arrays()) and numpy_arrays()[0].dtype.__get__(item).kind == "O"
    )


def is_weak_reference(item: object) -> bool:
    return issubclass(type(item), weakref.ref)


def hidden_parts(item: object) -> list[object]:
    """Return what a NumPy array refers to. It does not tell the garbage collector."""
    if not issubclass(type(item), numpy_arrays()):
        return []
    (ndarray,) = numpy_arrays()
    entries = list(ndarray.flat.__get__(item)) if is_object_array(item) else []
    return [ndarray.base.__get__(item), *entries]


def is_bookkeeping(root: str, owner: object) -> bool:
    """Return whether a table only lists what is alive: a module's `root`, or one of `owner`."""
    pools = (cls for name in _POOLS for cls in imported_class(*name))
    return root in _RUNTIME_TABLES or any(issubclass(type(owner), cls) for cls in pools)


def declared_limit(root: str, owner: object, length: int) -> int:
    """Return the most entries of a well-known cache, or 0: a module's `root`, or one of `owner`."""
    state = names.attributes_of(owner) or {}
    limit: Any = _LIMITS_OF_VARIABLES.get(root)
    if issubclass(type(owner), imported_class("_sqlite3", "Connection")):
        limit = _SQLITE_CURSORS_PER_SWEEP  # it lists even cursors that are long gone
    elif issubclass(type(owner), imported_class(*_LOG_BUFFER)):
        limit = state.get("capacity")
    elif issubclass(type(owner), imported_class(*_CACHETOOLS)):
        with suppress(KeyError, ArithmeticError, ValueError):  # it may count bytes, or to infinity
            limit = int(state["_Cache__maxsize"] * length // state["_Cache__currsize"])
    return max(limit, 0) if type(limit) is int else 0


def may_hold_a_handle(cls: type) -> bool:
    """Whether a class from outside the standard library is written in C, or has a finalizer."""
    bases = names.of_type(cls, "__mro__")
    tables = (names.of_type(b, "__dict__") for b in bases if names.package_of(b) not in _STANDARD)
    return any("__del__" in t or type(t.get("__new__")) is BuiltinFunctionType for t in tables)
