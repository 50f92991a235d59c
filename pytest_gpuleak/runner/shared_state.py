"""What a test can change that outlives it, as far as its fixtures and its code show."""

from __future__ import annotations

import dis
import functools
from collections.abc import Iterator, MutableMapping, MutableSequence, MutableSet
from types import CodeType, FunctionType, ModuleType
from typing import Any

import pytest

from pytest_gpuleak.heap import frames, names
from pytest_gpuleak.runner import internals

_MOST_FUNCTIONS = 200
_MUTABLE = (MutableMapping, MutableSequence, MutableSet, Iterator)
_STORES = ("STORE_GLOBAL", "STORE_ATTR", "DELETE_GLOBAL", "DELETE_ATTR")

State = dict[tuple[int, str], tuple[str, bool]]  # by place: its name, and whether it may change


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from _codes(constant)


@functools.lru_cache(maxsize=4096)
def _names(code: CodeType) -> tuple[set[str], set[str]]:
    """Those that it uses, and those that it assigns to."""
    steps = (step for part in _codes(code) for step in dis.get_instructions(part))
    used = {name for part in _codes(code) for name in part.co_names}
    return used, {step.argval for step in steps if step.opname in _STORES}


def _is_users(module: str, home: str) -> bool:
    file = names.file_of(module)
    return file != "None" and frames.is_users(file, home)


def of(item: pytest.Item) -> State:
    home, found = str(item.path), {}
    functions: list[Any] = [getattr(item, "function", None)]
    for fixture in internals.fixtures_of(item):
        if _is_users(fixture.func.__module__, home):
            functions.append(fixture.func)
            if fixture.scope != "function":
                found[id(fixture), ""] = f"the fixture {fixture.argname}", True
    for index, function in enumerate(functions):
        if type(function) is not FunctionType or index > _MOST_FUNCTIONS:
            continue
        used, stored = _names(function.__code__)
        tables = [function.__globals__, names.attributes_of(getattr(item, "cls", None)) or {}]
        for table in tables:
            for name in used & table.keys():
                value = table[name]
                cls = value if issubclass(type(value), type) else type(value)
                is_users = _is_users(names.module_of(cls), home)
                if type(value) is FunctionType:
                    if value not in functions and _is_users(value.__module__, home):
                        functions.append(value)
                elif type(value) is ModuleType or is_users:
                    inner = names.attributes_of(value if cls is ModuleType else cls) or {}
                    if all(inner is not other for other in tables):
                        tables.append(inner)
                if cls is not value and (is_users or issubclass(cls, _MUTABLE)):
                    found[id(value), ""] = name, True
                elif not callable(value):
                    was_stored = found.get((id(table), name), (name, False))[1]
                    found[id(table), name] = name, was_stored or name in stored
    return found


def changed_by(earlier: pytest.Item, later: State) -> str | None:
    """The name of something in that state which the earlier test can change."""
    changing = (name for place, (name, may) in of(earlier).items() if may and place in later)
    return next(changing, None)
