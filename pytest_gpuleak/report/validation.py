"""Checking data from a user's file against the types that the result model declares."""

from __future__ import annotations

import functools
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from pytest_gpuleak.model import Record

_hints: Any = functools.cache(get_type_hints)
_WORDS = {str: "text", int: "a whole number", float: "a number", bool: "true or false"}


@functools.cache
def _taken_apart(wanted: Any) -> tuple[Any, tuple[Any, ...]]:
    return get_origin(wanted), get_args(wanted)


def checked(value: Any, wanted: Any, where: str) -> Any:
    """The value, with whole numbers such as 1.0 made ints. ValueError names what is wrong."""
    if type(value) is wanted or wanted is Any:
        return value
    origin, parts = _taken_apart(wanted)
    if origin in (Union, UnionType) and type(value) in parts:
        return value
    if origin in (Union, UnionType):
        *others, last = sorted(parts, key=lambda part: part is not NoneType)
        matching = (p for p in others if p is type(value) or (p is int and type(value) is float))
        return checked(value, next(matching, last), where)
    if origin is list and type(value) is list:
        return [checked(entry, parts[0], f"{where}[{n}]") for n, entry in enumerate(value)]
    if origin is dict and type(value) is dict:
        return {key: checked(entry, parts[1], f"{where}.{key}") for key, entry in value.items()}
    if origin is None and isinstance(wanted, type) and issubclass(wanted, Record):
        if type(value) is not dict:
            raise ValueError(f"{where} must be an object")
        hints = _hints(wanted)
        return {
            key: checked(entry, hints[key], f"{where}.{key}")
            if key in wanted.field_names()
            else entry
            for key, entry in value.items()
        }
    if wanted is int and type(value) is float and value.is_integer():
        return int(value)
    if (wanted, type(value)) == (float, int):
        return value
    if origin is Literal:
        if type(value) is str and value in parts:
            return value
        raise ValueError(f"{where} must be one of {', '.join(parts)}")
    expected = {list: "a list", dict: "an object"}.get(origin) or _WORDS[wanted]
    raise ValueError(f"{where} must be {expected}")
