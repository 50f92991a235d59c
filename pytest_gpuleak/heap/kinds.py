"""The table that tells a walk of the heap how to measure and open the objects of each class."""

from __future__ import annotations

import ctypes
import functools
import io
import weakref
from array import array
from collections import OrderedDict, deque
from collections.abc import Callable
from enum import IntEnum
from types import CoroutineType, GeneratorType, ModuleType, NoneType
from typing import Any

from pytest_gpuleak.heap import arrays, known_types
from pytest_gpuleak.heap.sizes import SLOT_BYTES
from pytest_gpuleak.meters.base import Block
from pytest_gpuleak.native.walk import Kind

_WORD = 8
_TELLTALE = 987_654_321
NO_LIMIT, ALWAYS_LIMITED = 0, -1


class Form(IntEnum):
    """How an object gives its length and its references."""

    RECORD = 0  # it has a fixed set of fields
    TUPLE = 1  # its entries are fields too
    SEQUENCE = 2
    DICT = 3
    SET = 4
    BYTES = 5
    TEXT = 6
    NUMBER = 7
    BUFFER = 8  # its reader gives the size of an item
    STREAM = 9  # its reader gives its length
    NUMPY_ARRAY = 10  # its reader gives its size
    WEAK_REFERENCE = 11
    MODULE = 12
    OPAQUE = 13  # it is not opened


class Owns(IntEnum):
    """Which native blocks the words of an object can lead to."""

    NO_BLOCKS = 0
    STORAGE = 1  # only its own, which holds data or stale pointers and leads no further
    ANY_BLOCKS = 2


class Unseen:
    """A base class for our own bulky objects, which a snapshot must not look into."""


def _kind(
    cls: type,
    form: Form,
    owns: Owns = Owns.NO_BLOCKS,
    entry_bytes: int = 0,
    reader: Callable[[Any], int] | None = None,
    limit_offset: int = NO_LIMIT,
    is_handed_back: bool = False,
) -> Kind:
    """With a `limit_offset` it may be a cache with a limit, which the walk opens late. An object
    that `is_handed_back` is measured in Python after the walk."""
    return Kind(cls, reader, form, entry_bytes, owns, limit_offset, is_handed_back)


def _limit_offset(probe: object) -> int:
    """Return where a native cache keeps its limit. The probe's limit is `_TELLTALE`."""
    words = array("q", ctypes.string_at(id(probe), type(probe).__basicsize__))
    return words.index(_TELLTALE) * _WORD


@functools.cache
def _built_in() -> list[Kind]:
    lru_cache = functools.lru_cache(_TELLTALE)(len)
    lru_limit, deque_limit = map(_limit_offset, (lru_cache, deque(maxlen=_TELLTALE)))
    item_size = array.__dict__["itemsize"].__get__
    return [
        _kind(str, Form.TEXT, entry_bytes=1),
        _kind(int, Form.NUMBER),
        _kind(Block, Form.OPAQUE),  # our record of an address, which keeps nothing alive
        _kind(tuple, Form.TUPLE, entry_bytes=_WORD),
        _kind(list, Form.SEQUENCE, Owns.STORAGE, _WORD),
        _kind(OrderedDict, Form.DICT, Owns.ANY_BLOCKS, 2 * SLOT_BYTES[dict]),
        _kind(dict, Form.DICT, Owns.STORAGE, SLOT_BYTES[dict]),
        *(_kind(cls, Form.SET, Owns.STORAGE, SLOT_BYTES[set]) for cls in (set, frozenset)),
        _kind(deque, Form.SEQUENCE, Owns.STORAGE, _WORD, limit_offset=deque_limit),
        _kind(type(lru_cache), Form.RECORD, limit_offset=lru_limit, is_handed_back=True),
        _kind(bytes, Form.BYTES, entry_bytes=1),
        _kind(bytearray, Form.BYTES, Owns.STORAGE, 1),
        _kind(array, Form.BUFFER, Owns.STORAGE, reader=item_size),
        _kind(io.BytesIO, Form.STREAM, Owns.STORAGE, 1, io.BytesIO.tell),
        _kind(io.StringIO, Form.STREAM, Owns.STORAGE, 1, io.StringIO.tell),
        _kind(weakref.ref, Form.WEAK_REFERENCE),
        _kind(ModuleType, Form.MODULE),
        *(_kind(cls, Form.OPAQUE) for cls in (float, NoneType, Unseen)),
        # The stack of a suspended function has stale pointers beyond its top.
        *(_kind(cls, Form.RECORD) for cls in (GeneratorType, CoroutineType)),
        _kind(object, Form.RECORD, Owns.ANY_BLOCKS),
    ]


def current() -> list[Kind]:
    """Return the table for the libraries that are imported now. The first match applies."""
    found = [
        _kind(cls, Form.NUMPY_ARRAY, Owns.STORAGE, reader=cls.__sizeof__)
        for cls in known_types.numpy_arrays()
    ]
    found += (
        _kind(cls, Form.RECORD, Owns.ANY_BLOCKS, is_handed_back=True) for cls in arrays.classes()
    )
    found += (
        _kind(cls, Form.RECORD, Owns.ANY_BLOCKS, limit_offset=ALWAYS_LIMITED, is_handed_back=True)
        for cls in known_types.caches()
    )
    return found + _built_in()
