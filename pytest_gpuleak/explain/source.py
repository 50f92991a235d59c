"""The functions of a source file, for naming a line and for reading what its code does."""

from __future__ import annotations

import ast
import functools
import linecache
import os
import warnings
from collections.abc import Iterator
from typing import NamedTuple

from pytest_gpuleak.explain import roots
from pytest_gpuleak.meters.base import Frame

_Definition = ast.FunctionDef | ast.AsyncFunctionDef


class Function(NamedTuple):
    file: str
    qualname: str
    owner: str | None  # its class
    first: int  # line, with its decorators
    last: int

    @property
    def name(self) -> str:
        return self.qualname.rpartition(".")[2]


def _definitions(
    file: str, node: ast.AST, prefix: str = "", owner: str | None = None
) -> Iterator[tuple[Function, _Definition]]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.ClassDef):
            yield from _definitions(file, child, f"{prefix}{child.name}.", child.name)
        elif isinstance(child, _Definition):
            first = min(part.lineno for part in (child, *child.decorator_list))
            yield Function(file, prefix + child.name, owner, first, child.end_lineno or 0), child
            yield from _definitions(file, child, f"{prefix}{child.name}.", owner)
        elif not isinstance(child, ast.expr):
            yield from _definitions(file, child, prefix, owner)


def _parse(file: str) -> dict[Function, _Definition]:
    """Outer functions come before inner ones. Empty where there is no source."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return dict(_definitions(file, ast.parse("".join(linecache.getlines(file)))))
    except (SyntaxError, ValueError, RecursionError):
        return {}


parsed = functools.lru_cache(maxsize=64)(_parse)  # large: a search clears it when it is done


@functools.lru_cache(maxsize=256)
def _functions(file: str) -> tuple[Function, ...]:
    return tuple(_parse(file))


def function_at(frame: Frame) -> Function | None:
    around = (f for f in reversed(_functions(frame.file)) if f.first <= frame.line <= f.last)
    return next(around, None)


def line_at(frame: Frame) -> str:
    return linecache.getline(frame.file, frame.line).strip()


def dotted_name(frame: Frame) -> str:
    """Such as `solver.step.residual`."""
    homes = (name for name, found in roots.modules() if found.get("__file__") == frame.file)
    module = next(homes, os.path.splitext(os.path.basename(frame.file))[0].strip("<>"))
    function = function_at(frame)
    return f"{module}.{function.qualname}" if function else module
