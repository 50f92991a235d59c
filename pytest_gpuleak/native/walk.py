"""Python's view of heap_snapshot.h and heap_owners.c."""

from __future__ import annotations

import ctypes
import functools
import gc
import sys
import sysconfig
from array import array
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from pytest_gpuleak import native

_TYPECODES = "QQqIIBBIIIQIQI"  # of the columns, in their order
_OBJECT, _POINTER, _SIZE = ctypes.py_object, ctypes.c_void_p, ctypes.c_size_t


class Kind(NamedTuple):
    """How the walk treats the objects of a class. heap/kinds.py explains the fields."""

    cls: type
    reader: Callable[[Any], int] | None
    form: int
    entry_bytes: int
    owns: int
    limit_offset: int
    is_handed_back: bool


class Start(NamedTuple):
    """Where a walk starts."""

    groups: list[list[Any] | None]  # of roots, in order; None is the turn of the caches
    reserved: list[Any]  # the roots that no other root may lead into
    frames: list[Any]  # the running frames among the roots


class Table(NamedTuple):
    """The outcome of a walk: one row for each object. Row 0 stands above all roots."""

    addresses: array[int]
    places: array[int]  # equal in two snapshots if the same attribute names lead there
    sizes: array[int]
    parents: array[int]  # the row that first led here, which is always an earlier one
    lengths: array[int]
    depths: array[int]
    owns: array[int]
    referrers: array[int]  # with `referred`, the references that are not in the tree
    referred: array[int]
    pointer_rows: array[int]  # with `pointers`, the integers that may be addresses
    pointers: array[int]
    weak_rows: array[int]  # with `weak_referents`, the entries of weak tables
    weak_referents: array[int]
    handed_back_rows: array[int]

    @classmethod
    def empty(cls) -> Table:
        return cls._make(map(array, _TYPECODES))


class _Kind(ctypes.Structure):
    _fields_ = (
        *((name, _OBJECT) for name in Kind._fields[:2]),
        *((name, ctypes.c_int64) for name in Kind._fields[2:]),
    )


class _Column(ctypes.Structure):
    _fields_ = (("items", _POINTER), ("count", _SIZE), ("capacity", _SIZE))


class _Snapshot(ctypes.Structure):
    _fields_ = (
        ("kinds", ctypes.POINTER(_Kind)),
        ("kind_count", _SIZE),
        *((name, _OBJECT) for name in ("reserved", "groups", "frames", "list_tracked", "frozen")),
        ("handed_back", _OBJECT),
        ("first_unnamed_row", _SIZE),
        ("columns", _Column * len(_TYPECODES)),
    )


class _Ownership(ctypes.Structure):
    _fields_ = (
        ("blocks", _POINTER),
        ("block_count", _SIZE),
        ("handles", _POINTER),
        ("handle_count", _SIZE),
        ("owners", _POINTER),
        ("pointed_from", _POINTER),
    )


@functools.cache
def library() -> ctypes.PyDLL | None:
    """Return the C library, or None where it was not built or Python has no GIL."""
    if sysconfig.get_config_var("Py_GIL_DISABLED") or sys.maxsize < 1 << 32:
        return None
    try:
        native.load("heap")
    except native.NotBuiltError:
        return None
    found = ctypes.PyDLL(str(native.library_path("heap")))
    found.gpuleak_block_at.restype = ctypes.c_int64
    return found


def _call(name: str, *arguments: Any) -> int:
    """Call a function of the library. An array is passed by address, and a number as a word."""

    def converted(argument: Any) -> Any:
        if isinstance(argument, array):
            return _POINTER(argument.buffer_info()[0])
        return _SIZE(argument) if isinstance(argument, int) else ctypes.byref(argument)

    return int(getattr(library(), f"gpuleak_{name}")(*map(converted, arguments)))


def walk(start: Start, kinds: Sequence[Kind], handed_back: list[Any]) -> tuple[Table, int]:
    """Walk the heap. Return the table, and the first of its rows that no root leads to."""
    rules = (_Kind * len(kinds))(*(_Kind(*kind) for kind in kinds))
    frozen = sys.modules if gc.get_freeze_count() else None  # older than any freeze
    objects = start.reserved, start.groups, start.frames, gc.get_objects, frozen, handed_back
    request, table = _Snapshot(rules, len(kinds), *objects), Table.empty()
    try:
        if not _call("snapshot", request):
            raise MemoryError("too little memory is free for a snapshot of the heap")
        for values, column in zip(table, request.columns, strict=True):
            values.append(0)
            values *= column.count
            ctypes.memmove(values.buffer_info()[0], column.items, column.count * values.itemsize)
            _call("column_free", column)
    finally:
        for column in request.columns:
            _call("column_free", column)
    return table, request.first_unnamed_row


def sum_up(parents: array[int], amounts: array[int]) -> None:
    _call("sum_up", parents, amounts, len(parents))


def hand_down(parents: array[int], labels: array[int]) -> None:
    _call("hand_down", parents, labels, len(parents))


class Ownership:
    """Which row of a snapshot owns each of the ledger's blocks, and each of the meters' handles.

    Attributes:
        owners: a row for each block and then for each handle; 0 is none.
        pointed_from: likewise, the block whose word led there, counted from 1.
    """

    def __init__(self, blocks: array[int], block_count: int, handles: array[int]) -> None:
        """`blocks` are the ledger's records, which this sorts. The handles must be sorted."""
        _call("sort_blocks", blocks, block_count)
        self.owners = array("I", [0]) * (block_count + len(handles))
        self.pointed_from = self.owners[:]
        self._arrays = blocks, handles, self.owners, self.pointed_from
        at = [values.buffer_info()[0] for values in self._arrays]
        self._state = _Ownership(at[0], block_count, at[1], len(handles), at[2], at[3])

    def give_to(self, table: Table, rows: range, pointers: list[tuple[int, int]]) -> None:
        """Let these rows claim what has no owner yet. `pointers` are sorted (row, address)."""
        pointer_rows = array("I", [row for row, _ in pointers])
        addresses = array("Q", [address for _, address in pointers])
        of_rows = table.addresses, table.owns, rows.start, rows.stop
        if not _call("find_owners", self._state, *of_rows, pointer_rows, addresses, len(pointers)):
            raise MemoryError("too little memory is free to follow the native blocks")

    def find_makers(self, record_class: int, handle_word: int) -> None:
        """Set each handle's `pointed_from` to the block that was allocated together with it.

        The arguments describe a library's record of a handle: its first word, or 0 if no such
        record is known, and the index of the word that has the handle.
        """
        if not _call("find_makers", self._state, record_class, handle_word):
            raise MemoryError("too little memory is free to follow the native blocks")

    def block_at(self, address: int) -> int | None:
        block = _call("block_at", self._state, address)
        return None if block < 0 else block
