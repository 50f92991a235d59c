"""Lengths, sizes and declared limits of containers, read without running a user's code."""

from __future__ import annotations

import io
from array import array
from collections import deque
from contextlib import suppress
from types import FunctionType
from typing import Any

from pytest_gpuleak.heap import known_types, names

COLLECTIONS = (list, dict, set, deque)
BUFFERS = (bytearray, array, io.BytesIO, io.StringIO)
# What one more entry adds to the container's own storage, on average.
SLOT_BYTES = {list: 8, deque: 8, set: 48, dict: 48}


def is_native_cache(cls: type) -> bool:
    """Whether it has a `cache_info()` that is not Python code, as `lru_cache` does."""
    method = names.class_attribute(cls, "cache_info")
    return callable(method) and not issubclass(type(method), FunctionType)


def cache_figure(item: Any, name: str) -> int | None:
    if is_native_cache(type(item)):
        with suppress(Exception):
            figure = getattr(names.class_attribute(type(item), "cache_info")(item), name)
            return figure if type(figure) is int and figure >= 0 else None
    return None


def length(item: Any) -> int | None:
    """Its entries, or a buffer's items. None for what is no container."""
    cls = type(item)
    for base in (*COLLECTIONS, bytearray, array):
        if issubclass(cls, base):
            return int(base.__len__(item))
    for stream in (io.BytesIO, io.StringIO):
        if issubclass(cls, stream):
            with suppress(ValueError):  # closed
                return stream.tell(item)
    if known_types.is_object_array(item):
        return int(known_types.numpy_arrays()[0].size.__get__(item))
    return cache_figure(item, "currsize")


def length_or_0(item: Any) -> int:
    return length(item) or 0


def slot_bytes(item: Any) -> int:
    if issubclass(type(item), array):
        return int(array.itemsize.__get__(item))
    sizes = (size for base, size in SLOT_BYTES.items() if issubclass(type(item), base))
    return next(sizes, 1 if issubclass(type(item), BUFFERS) else 0)


def memory_owner(item: Any) -> Any:
    """Return the array whose memory a NumPy view has, or else the item itself."""
    base = next(iter(known_types.hidden_parts(item)), None)
    return item if base is None else base


def built_in_limit(item: Any) -> int:
    """A limit that native code enforces, or 0."""
    is_deque = issubclass(type(item), deque)
    return (deque.maxlen.__get__(item) if is_deque else cache_figure(item, "maxsize")) or 0
