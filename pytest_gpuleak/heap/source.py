"""The functions of a source file, for naming a line."""

from __future__ import annotations

import ast
import functools
import linecache
import os
import warnings
from collections.abc import Iterator

from pytest_gpuleak.heap import roots
from pytest_gpuleak.meters.base import Frame

_Definition = ast.FunctionDef | ast.AsyncFunctionDef


def _definitions(node: ast.AST, prefix: str = "") -> Iterator[tuple[str, range]]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, _Definition):
            first = min(part.lineno for part in (child, *child.decorator_list))
            yield prefix + child.name, range(first, (child.end_lineno or 0) + 1)
        if isinstance(child, ast.ClassDef | _Definition):
            yield from _definitions(child, f"{prefix}{child.name}.")
        elif not isinstance(child, ast.expr):
            yield from _definitions(child, prefix)


@functools.lru_cache(maxsize=256)
def _functions(file: str) -> tuple[tuple[str, range], ...]:
    """Their names and lines, outer ones first. Empty where there is no source."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return tuple(_definitions(ast.parse("".join(linecache.getlines(file)))))
    except (SyntaxError, ValueError, RecursionError):
        return ()


def function_at(frame: Frame) -> str:
    """Its name, after those of the classes and functions around it."""
    return next((name for name, lines in _functions(frame.file)[::-1] if frame.line in lines), "")


@functools.lru_cache(maxsize=1024)
def _module_in(file: str) -> str:
    homes = (name for name, found in roots.modules() if found.get("__file__") == file)
    return next(homes, os.path.splitext(os.path.basename(file))[0].strip("<>"))


def dotted_name(frame: Frame) -> str:
    """Such as `solver.step.residual`."""
    return f"{_module_in(frame.file)}.{function_at(frame)}".removesuffix(".")
