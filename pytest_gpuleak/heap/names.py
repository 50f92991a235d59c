"""Naming objects and references without running any of the user's code."""

from __future__ import annotations

import gc
import inspect
import sys
import types
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import chain, compress, pairwise
from operator import attrgetter, methodcaller
from typing import Any

_LONGEST_KEY = 60
_STEPS_AT_EACH_END = 6  # that are shown of a long path
_OWN_REFERENCES = 4  # to a frame's table of variables: the frame's, and three while we count
_TABLES_OF_ATTRIBUTES = ("_buffers", "_modules", "_parameters")  # of a torch.nn.Module


def of_type(cls: type, name: str) -> Any:
    return type.__dict__[name].__get__(cls)  # past any metaclass


def type_name(item: object) -> str:
    return str(of_type(type(item), "__name__"))


def module_of(cls: type) -> str:
    with suppress(AttributeError):
        module = of_type(cls, "__module__")
        if type(module) is str:
            return module
    return ""


def package_of(cls: type) -> str:
    return module_of(cls).partition(".")[0]


def _class_tables(cls: type) -> Iterator[Mapping[str, Any]]:
    return (of_type(base, "__dict__") for base in of_type(cls, "__mro__"))


def class_attribute(cls: type, name: str) -> Any:
    return next((table[name] for table in _class_tables(cls) if name in table), None)


def attributes_of(item: object) -> dict[Any, Any] | None:
    """An object's own __dict__, past any property that stands in front of it."""
    if issubclass(type(item), type):
        return gc.get_referents(of_type(item, "__dict__"))[0]  # type: ignore[arg-type, no-any-return]
    for descriptor in (table.get("__dict__") for table in _class_tables(type(item))):
        if type(descriptor) in (types.GetSetDescriptorType, types.MemberDescriptorType):
            with suppress(AttributeError, TypeError):
                found = descriptor.__get__(item)  # type: ignore[union-attr]
                return found if type(found) is dict else None
    return None


def file_of(module: str | None) -> str:
    return str((attributes_of(sys.modules.get(module or "")) or {}).get("__file__"))


def variables_of(
    frame: types.FrameType, are_wanted: Callable[[Iterator[Any]], Iterable[object]]
) -> dict[str, Any]:
    """Return a frame's variables whose values are wanted. `are_wanted` must be lazy and in C.

    The frame's thread may be running, and must see no reference to the other values: see
    `garbage.select`. Before Python 3.13, asking also leaves a copy of all on the frame. So that is
    emptied in the same step, unless the frame's own code has it too.
    """
    tables: list[Any] = []
    copies: list[Any] = []

    def each(part: str) -> Iterator[Any]:
        return chain.from_iterable(map(methodcaller(part), tables))

    is_copy = frame.f_code.co_flags & inspect.CO_OPTIMIZED and sys.version_info < (3, 13)
    is_only_ours = map(_OWN_REFERENCES.__ge__, map(sys.getrefcount, tables))
    to_empty = compress(tables, is_only_ours) if is_copy and frame.f_trace is None else ()
    asking = map(tables.append, map(attrgetter("f_locals"), [frame]))
    before: Iterator[Any] = filter(None, chain(asking, map(copies.append, to_empty)))
    wanted = [compress(each(part), are_wanted(each("values"))) for part in ("keys", "values")]
    found: list[Any] = list(chain(before, *wanted, filter(None, map(dict.clear, copies))))
    half = len(found) // 2  # the names come first, and then as many values
    return dict(zip(found[:half], found[half:], strict=False))


def variables_at(frame: types.FrameType, addresses: Collection[int]) -> dict[str, Any]:
    """Return a frame's variables whose values are at these addresses."""
    return variables_of(frame, lambda values: map(addresses.__contains__, map(id, values)))


def _keys_of(mapping: dict[Any, Any], child: object) -> list[object]:
    return [key for key, value in list(dict.items(mapping)) if value is child]


def key_of(table: dict[Any, Any], child: object) -> str | None:
    return next((key for key in _keys_of(table, child) if type(key) is str), None)


def member_name(parent: Any, child: object) -> str | None:
    """The attribute, slot or generator's variable by which `parent` refers to `child`."""
    if name := key_of(attributes_of(parent) or {}, child):
        return name
    frame = parent.gi_frame if type(parent) is types.GeneratorType else parent
    if type(frame) is types.FrameType:
        return key_of(variables_at(frame, {id(child)}), child)
    if type(parent) is types.FunctionType and child is parent.__defaults__:
        return "__defaults__"
    for name, slot in (entry for table in _class_tables(type(parent)) for entry in table.items()):
        if type(slot) is types.MemberDescriptorType:
            with suppress(AttributeError, TypeError):  # it is empty
                if slot.__get__(parent) is child:
                    return str(name)
    return None


def _key_text(key: object) -> str:
    plain = type(key) in (str, bytes, float, bool) or (type(key) is int and abs(key) < 1 << 64)
    return repr(key)[:_LONGEST_KEY] if plain else f"<{type_name(key)}>"


def _edge(parent: Any, child: object) -> str:
    """How `parent` refers to `child`: `[3]`, `['key']`, `.name`; empty if it cannot be told."""
    if name := member_name(parent, child):
        return f".{name}"
    if issubclass(type(parent), dict):
        keys = _keys_of(parent, child)
        return f"[{_key_text(keys[-1])}]" if keys else "a key"
    for sequence in (list, tuple, deque):
        if issubclass(type(parent), sequence):
            for index, item in enumerate(list(sequence.__iter__(parent))):
                if item is child:
                    return f"[{index}]"
    return ".cell_contents" if type(parent) is types.CellType else ""


def label(item: Any) -> str:
    if issubclass(type(item), type):
        return f"class {of_type(item, '__name__')}"
    if type(item) is types.FunctionType:
        return f"function {item.__qualname__}"
    if type(item) is types.MethodType and type(item.__func__) is types.FunctionType:
        return f"method {item.__func__.__qualname__}"
    if type(item) is types.FrameType:
        return f"frame of {item.f_code.co_name}()"
    if type(item) is partial:
        return f"partial {label(item.func)}"
    return "module" if type(item) is types.ModuleType else type_name(item)


def without_own_dicts(path: list[Any]) -> list[Any]:
    """An object and its __dict__ are one, unless the path ends there."""
    inner = [item for parent, item in pairwise(path[:-1]) if item is not attributes_of(parent)]
    return path if len(path) < 3 else [path[0], *inner, path[-1]]


def describe_way(path: list[Any]) -> list[str]:
    """A step for each reference along the path, but for the last."""

    def words(pairs: list[tuple[Any, Any]]) -> list[str]:
        edges = ((_edge(*pair), label(pair[1])) for pair in pairs)
        return [f"{name} ({child})" if name else child for name, child in edges]

    pairs, ends = list(pairwise(without_own_dicts(path)[:-1])), _STEPS_AT_EACH_END
    if len(pairs) <= 3 * ends:
        return words(pairs)
    return [*words(pairs[:ends]), f"{len(pairs) - 2 * ends:,} more", *words(pairs[-ends:])]


def describe_path(path: list[Any]) -> list[str]:
    last = without_own_dicts(path)[-2:]
    return [*describe_way(path), *filter(None, [_edge(*last), label(last[1])])] if last[1:] else []


def _variable(function: Any, group: Any, member: object) -> str | None:
    """The name of a function's default value, or of a cell of its closure."""
    code, named = function.__code__, {}
    if group is function.__closure__:
        named = dict(zip(code.co_freevars, group, strict=True))
    elif group is function.__defaults__:
        named = dict(zip(code.co_varnames[: code.co_argcount][::-1], group[::-1], strict=False))
    elif group is function.__kwdefaults__:
        named = group
    return key_of(named, member)


def step_names(path: list[Any]) -> list[str | None]:
    """For each object after the first, its name in the source code. An index or key has none."""
    found: list[str | None] = []
    for index, (parent, child) in enumerate(pairwise(path)):
        name = member_name(parent, child)
        if index and type(path[index - 1]) is types.FunctionType:
            name = _variable(path[index - 1], parent, child) or name
        if found and found[-1] in _TABLES_OF_ATTRIBUTES and issubclass(type(parent), dict):
            found[-1], name = None, key_of(parent, child)
        is_method = issubclass(type(parent), type) and callable(child)
        is_written = name and name.isidentifier() and (is_method or not name.endswith("__"))
        found.append(name if is_written else None)
    return found
