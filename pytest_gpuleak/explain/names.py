"""Naming objects and references without running any of the user's code."""

from __future__ import annotations

import functools
import gc
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import compress
from types import (
    CellType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

_GPU_LIBRARIES = {"cupy", "cupy_backends", "cupyx", "torch", "jax", "jaxlib", "numba", "cuda"}
_GPU_LIBRARIES |= {"rmm", "pyopencl", "pycuda", "pyamgx"}
_MANAGED_DICT, _HEAP_TYPE = 1 << 4, 1 << 9
_LONGEST_KEY = 60
_LRU_CACHE = type(functools.lru_cache(len))


def _of_type(cls: type, name: str) -> Any:
    return type.__dict__[name].__get__(cls)  # past any metaclass


def type_name(item: object) -> str:
    return str(_of_type(type(item), "__name__"))


def library_of(item: object) -> str:
    with suppress(AttributeError):
        module = _of_type(type(item), "__module__")
        if type(module) is str:
            return module.partition(".")[0]
    return ""


def is_declared(cls: type) -> bool:
    """Whether a class is built in, or stands in its module under its name."""
    if not _of_type(cls, "__flags__") & _HEAP_TYPE:
        return True
    module = _of_type(cls, "__dict__").get("__module__")
    home = attributes_of(sys.modules.get(module)) if type(module) is str else None
    return (home or {}).get(_of_type(cls, "__name__")) is cls


def with_managed_dict(items: list[object]) -> Iterator[object]:
    flags = map(type.__dict__["__flags__"].__get__, map(type, items))
    return compress(items, map(_MANAGED_DICT.__and__, flags))


def bound_of(item: Any) -> int | None:
    """The most entries that an lru_cache or a deque takes; None for anything else."""
    if type(item) is _LRU_CACHE:
        return item.cache_info().maxsize
    return item.maxlen if type(item) is deque else None


def is_gpu_object(item: object) -> bool:
    return library_of(item) in _GPU_LIBRARIES


def is_gpu_library(dotted_name: str) -> bool:
    return dotted_name.partition(".")[0] in _GPU_LIBRARIES


def _class_attributes(item: object) -> list[tuple[str, Any]]:
    bases = _of_type(type(item), "__mro__")
    return [entry for base in bases for entry in _of_type(base, "__dict__").items()]


def attributes_of(item: object) -> dict[Any, Any] | None:
    """An object's own __dict__, unless a property stands in front of it."""
    if issubclass(type(item), type):
        return gc.get_referents(_of_type(item, "__dict__"))[0]  # type: ignore[arg-type, no-any-return]
    for name, descriptor in _class_attributes(item):
        if name == "__dict__" and type(descriptor) in (GetSetDescriptorType, MemberDescriptorType):
            with suppress(AttributeError, TypeError):
                found = descriptor.__get__(item)
                return found if type(found) is dict else None
    return None


def key_of(mapping: dict[Any, Any], child: object) -> object:
    """The key under which a dict holds `child`; raises KeyError if it is not a value."""
    for key, value in reversed(dict.items(mapping)):
        if value is child:
            return key
    raise KeyError


def _key_text(key: object) -> str:
    plain = type(key) in (str, bytes, float, bool) or (type(key) is int and abs(key) < 1 << 64)
    return repr(key)[:_LONGEST_KEY] if plain else f"<{type_name(key)}>"


def edge(parent: Any, child: object, as_attribute: bool = False) -> str:
    """How `parent` refers to `child`: `[3]`, `['key']`, `.name`; empty if it cannot be told."""
    kind = type(parent)
    attributes = parent if as_attribute else attributes_of(parent)
    with suppress(KeyError):
        key = key_of(attributes or {}, child)
        return f".{key}" if type(key) is str else f"[{_key_text(key)}]"
    if issubclass(kind, dict):
        with suppress(KeyError):
            return f"[{_key_text(key_of(parent, child))}]"
        return "a key"
    for sequence in (list, tuple, deque):
        if issubclass(kind, sequence):
            for index, item in enumerate(sequence.__iter__(parent)):
                if item is child:
                    return f"[{index}]"
    if kind is CellType:
        return ".cell_contents"
    if kind is FunctionType and child is parent.__defaults__:
        return ".__defaults__"
    for name, descriptor in _class_attributes(parent):
        if type(descriptor) is MemberDescriptorType:
            with suppress(AttributeError, TypeError):
                if descriptor.__get__(parent) is child:
                    return f".{name}"
    return ""


def label(item: Any) -> str:
    if issubclass(type(item), type):
        return f"class {_of_type(item, '__name__')}"
    if type(item) is FunctionType:
        return f"function {item.__qualname__}"
    if type(item) is MethodType and type(item.__func__) is FunctionType:
        return f"method {item.__func__.__qualname__}"
    return "module" if type(item) is ModuleType else type_name(item)


def describe_path(path: list[Any]) -> list[str]:
    """A step for each reference along the path. An object and its __dict__ are one."""
    steps: list[str] = []
    for index in range(1, len(path)):
        parent, child = path[index - 1], path[index]
        last = index == len(path) - 1
        if not last and type(child) is dict and child is attributes_of(parent):
            continue
        in_own_dict = (
            index > 1 and type(parent) is dict and parent is attributes_of(path[index - 2])
        )
        name = edge(parent, child, in_own_dict)
        if last:
            steps += filter(None, [name, label(child)])
        else:
            steps.append(f"{name} ({label(child)})" if name else label(child))
    return steps
