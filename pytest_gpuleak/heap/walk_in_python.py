"""The walk of heap_snapshot.c, for where there is no compiler or no GIL.

Other threads run while it does. So it holds each object only until that object has been opened,
and takes every copy of a container in one step.
"""

from __future__ import annotations

import gc
import sys
import weakref
from array import array
from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import suppress
from operator import not_
from types import FrameType
from typing import Any

from pytest_gpuleak import garbage
from pytest_gpuleak.heap import known_types, names, references, sizes
from pytest_gpuleak.heap.kinds import ALWAYS_LIMITED, Form, Unseen
from pytest_gpuleak.native.walk import Kind, Start, Table

_ALIGNMENT, _COLLECTOR_LINKS = 16, 16
_DEEPEST, _MOST_FIELDS, _SMALLEST_SHARED_LEAF = 255, 64, 1024
_WORD_MASK = (1 << 64) - 1
_HAS_LENGTH = {Form.TUPLE, Form.SEQUENCE, Form.DICT, Form.SET, Form.BYTES, Form.TEXT, Form.BUFFER}
_LEAVES = {Form.TEXT, Form.BYTES, Form.NUMBER, Form.OPAQUE, Form.MODULE}
_callback_of = weakref.ref.__dict__["__callback__"].__get__


class _Walk(Unseen):
    def __init__(self, kinds: Sequence[Kind], handed_back: list[Any]) -> None:
        self.table, self._kinds, self._handed_back = Table.empty(), kinds, handed_back
        self.rows: dict[int, int] = {}
        self._kinds_by_class: dict[int, Kind] = {}
        self._waiting: deque[tuple[int, Any]] = deque()
        self._caches: list[tuple[int, Any]] | None = []  # None once their turn has come
        self.add_row(0, 0, 0)

    def _kind_of(self, item: object) -> Kind:
        if (kind := self._kinds_by_class.get(id(type(item)))) is None:
            kind = next(k for k in self._kinds if type.__subclasscheck__(k.cls, type(item)))
            self._kinds_by_class[id(type(item))] = kind
        return kind

    def add_row(self, address: int, place: int, parent: int) -> int:
        table = self.table
        row = self.rows[address] = len(table.addresses)
        table.addresses.append(address)
        table.places.append(place)
        table.parents.append(parent)
        table.depths.append(min(table.depths[parent] + 1, _DEEPEST) if parent else 1)
        table.sizes.append(0)
        table.lengths.append(0)
        table.owns.append(0)
        return row

    def _is_worth_an_edge(self, item: Any) -> bool:
        kind = self._kind_of(item)
        if kind.form in (Form.TEXT, Form.BYTES):
            return bool(kind.cls.__len__(item) >= _SMALLEST_SHARED_LEAF)  # type: ignore[attr-defined]
        return kind.form not in _LEAVES

    def reach(self, item: object, parent: int, field: object = None) -> None:
        table = self.table
        if (row := self.rows.get(id(item))) is None:
            place = id(item) if field is None else hash((table.places[parent], field)) & _WORD_MASK
            self._waiting.append((self.add_row(id(item), place, parent), item))
        elif parent and table.parents[row] != parent and self._is_worth_an_edge(item):
            table.referrers.append(parent)
            table.referred.append(row)

    def reach_by_keys(self, pairs: Iterable[tuple[Any, Any]], parent: int) -> None:
        for key, value in pairs:
            self.reach(key, parent)
            self.reach(value, parent, key if type(key) is str else None)

    def _measure(self, row: int, item: Any, kind: Kind) -> None:
        length = kind.cls.__len__(item) if kind.form in _HAS_LENGTH else 0  # type: ignore[attr-defined]
        size = names.of_type(type(item), "__basicsize__") + _COLLECTOR_LINKS * gc.is_tracked(item)
        with suppress(ValueError):  # a closed stream
            if kind.reader and kind.form == Form.STREAM:
                length = kind.reader(item)
            elif kind.reader:
                size += kind.reader(item) * (length if kind.form == Form.BUFFER else 1)
        size += length * kind.entry_bytes
        if kind.form != Form.SEQUENCE:  # rounding would hide every other entry of a list
            size = -(-size // _ALIGNMENT) * _ALIGNMENT
        self.table.sizes[row] = size
        self.table.lengths[row] = length & 0xFFFF_FFFF

    def _note_weak_reference(self, row: int, item: Any) -> None:
        referent = weakref.ref.__call__(item)
        if referent is not None and (_callback_of(item) or issubclass(type(referent), type)):
            self.table.weak_rows.append(row)
            self.table.weak_referents.append(id(referent))

    def open_row(self, row: int, item: Any) -> None:
        kind = self._kind_of(item)
        self._measure(row, item, kind)
        if kind.form == Form.DICT:
            self.reach_by_keys(references.items_of(item), row)
        elif kind.form == Form.WEAK_REFERENCE:
            self._note_weak_reference(row, item)
        if kind.is_handed_back:
            self.table.handed_back_rows.append(row)
            self._handed_back.append(item)
        is_opened = kind.form == Form.MODULE or kind.form not in (*_LEAVES, Form.STREAM)
        if is_opened and type(item) is not dict:
            is_a_record = kind.form in (Form.RECORD, Form.TUPLE) and not kind.limit_offset
            for field, part in enumerate(references.of(item), 1):
                if part is not type(item) or id(part) not in self.rows:
                    self.reach(part, row, field if is_a_record and field <= _MOST_FIELDS else None)

    def _is_cache_with_a_limit(self, item: object) -> bool:
        offset = self._kind_of(item).limit_offset
        return offset == ALWAYS_LIMITED or bool(offset and sizes.built_in_limit(item))

    def open_all_reached(self) -> None:
        while self._waiting:
            row, item = self._waiting.popleft()
            if self._caches is not None and self._is_cache_with_a_limit(item):
                self._caches.append((row, item))
            else:
                self.open_row(row, item)

    def open_caches(self) -> None:
        caches, self._caches = self._caches or [], None
        for row, item in caches:
            self.open_row(row, item)


def _variables_of(frame: FrameType) -> dict[str, Any]:
    """Another thread's arrays are left out: it cannot resize one that we refer to."""
    own: FrameType | None = sys._getframe()
    while own and own is not frame:
        own = own.f_back
    shunned = set() if own else set(map(id, known_types.numpy_arrays()))
    return names.variables_of(
        frame, lambda values: map(not_, map(shunned.__contains__, map(id, map(type, values))))
    )


def walk(start: Start, kinds: Sequence[Kind], handed_back: list[Any]) -> tuple[Table, int]:
    """Walk the heap. Return the table, and the first of its rows that no root leads to."""
    tracked = garbage.listed()  # first, so that it lacks the walk's own objects
    state = _Walk(kinds, handed_back)
    frames = {id(frame): state.add_row(id(frame), id(frame), 0) for frame in start.frames}
    unopened = {id(root): root for root in start.reserved}
    for address in unopened:
        state.add_row(address, address, 0)
    for group in start.groups:
        if group is None:
            state.open_caches()
        for root in group or ():
            if id(root) in frames:
                state.reach_by_keys(_variables_of(root).items(), frames[id(root)])
            elif unopened.pop(id(root), None) is not None:
                state.open_row(state.rows[id(root)], root)
            else:
                state.reach(root, 0)
        state.open_all_reached()
    first_unnamed_row = len(state.table.addresses)
    for ours in (item for item in tracked if type.__subclasscheck__(Unseen, type(item))):
        for part in vars(ours).values():  # a row that is never opened
            if id(part) not in state.rows:
                state.add_row(id(part), id(part), 0)
    for item in tracked:
        if id(item) not in state.rows and item is not handed_back:
            state.reach(item, 0)
            state.open_all_reached()
    return state.table, first_unnamed_row


def sum_up(parents: array[int], amounts: array[int]) -> None:
    for row in range(len(parents) - 1, 0, -1):
        amounts[parents[row]] += amounts[row]


def hand_down(parents: array[int], labels: array[int]) -> None:
    for row, parent in enumerate(parents):
        labels[row] = labels[row] or labels[parent]
