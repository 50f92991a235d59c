"""Putting a test item back as it was, so that a repeat starts fresh and retains nothing."""

from __future__ import annotations

import copy
import operator
import sys
from collections import deque
from typing import Any

import pytest

from pytest_gpuleak.runner import internals, other_plugins

_LISTS = ("_report_sections", "user_properties", "own_markers")
_CONTAINERS = (list, dict, set, deque, bytearray)


def _is_same(one: Any, other: Any) -> bool:
    """Whether a container still has the very items of its copy."""
    if type(one) is bytearray or len(one) != len(other):
        return bool(len(one) == len(other) and one == other)
    if type(one) is dict:
        return all(map(operator.is_, (*one, *one.values()), (*other, *other.values())))
    return type(one) is set or all(map(operator.is_, one, other))


class ItemState:
    """Create it before the first run."""

    def __init__(self, item: pytest.Item) -> None:
        self._item: Any = item
        self._lists = self._copy_lists()
        self._first_run_lists = self._copy_lists()
        self._parameters: dict[str, Any] = getattr(getattr(item, "callspec", None), "params", {})
        self._pristine = {
            name: (value, copy.copy(value))
            for name, value in self._parameters.items()
            if type(value) in _CONTAINERS
        }
        self._mutated: list[str] = []
        self._doctest_globals = (
            dict(item.dtest.globs) if isinstance(item, pytest.DoctestItem) else None
        )
        self._records = self._record_lengths()
        self._finders = set(sys.path_importer_cache)
        internals.drop_spent_finalizers(item.session)
        item.location  # noqa: B018 - cached on first use, which is not the test's doing
        self._tables_at_first = self._tables_size()

    def _copy_lists(self) -> list[list[Any]]:
        return [list(getattr(self._item, name)) for name in _LISTS]

    def _record_lengths(self) -> list[tuple[list[Any], int]]:
        config = self._item.config
        records = internals.session_records(config) + other_plugins.session_records(config)
        return [(kept, len(kept)) for kept in records]

    def _tables_size(self) -> int:
        return sys.getsizeof(vars(self._item)) + sys.getsizeof(self._item.stash._storage)

    def pytests_share(self) -> int:
        """Host bytes by which the first run has grown pytest's own tables on the item."""
        return self._tables_size() - self._tables_at_first

    def _set_lists(self, lists: list[list[Any]]) -> None:
        for name, content in zip(_LISTS, lists, strict=True):
            getattr(self._item, name)[:] = content

    def after_first_run(self) -> None:
        self._first_run_lists = self._copy_lists()
        self._mutated = [name for name, pair in self._pristine.items() if not _is_same(*pair)]
        if len(sys.path_importer_cache) != len(self._finders):
            self._finders = set(sys.path_importer_cache)
        self._records = self._record_lengths()
        self.reset()

    def resume(self) -> None:
        """After other tests have run, whose records must stay."""
        self._finders, self._records = set(sys.path_importer_cache), self._record_lengths()
        self._first_run_lists = self._copy_lists()
        self.reset()

    def reset(self) -> None:
        item = self._item
        self._set_lists(self._lists)
        internals.drop_spent_finalizers(item.session)
        for kept, length in self._records:
            del kept[length:]
        if len(sys.path_importer_cache) > len(self._finders):
            self._forget_finders()
        for name in self._mutated:
            self._parameters[name] = copy.copy(self._pristine[name][1])
        if self._doctest_globals is not None:
            item.dtest.globs = dict(self._doctest_globals)
        instance = vars(item).get("_instance")
        if instance is not None and getattr(item._obj, "__self__", None) is instance:
            del item._instance
            item._obj = None
            item.obj  # noqa: B018 - makes the next run's instance now, as collection made the first
        if hasattr(item, "_initrequest"):
            item._initrequest()

    def _forget_finders(self) -> None:
        """`monkeypatch.syspath_prepend(tmp_path)` caches one for a new folder in each run."""
        for path in sys.path_importer_cache.keys() - self._finders - set(sys.path):
            del sys.path_importer_cache[path]

    def restore(self) -> None:
        """Leave the item as its first run did."""
        self._set_lists(self._first_run_lists)
        for name in self._mutated:
            self._parameters[name] = self._pristine[name][0]
        if self._doctest_globals is not None:
            self._item.dtest.globs.clear()
        if hasattr(self._item, "_request"):
            self._item._request, self._item.funcargs = False, None
