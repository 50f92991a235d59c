"""The functions of a source file, for naming a line."""

from __future__ import annotations

import ast
import functools
import linecache
import os
import warnings
from collections.abc import Iterator
from contextlib import suppress

from pytest_gpuleak.heap import frames, roots
from pytest_gpuleak.meters.base import Frame, Stack

_Definition = ast.FunctionDef | ast.AsyncFunctionDef
_UNPARSABLE = (SyntaxError, ValueError, RecursionError)


def lines_of(file: str) -> list[str]:
    """Read a file without leaving it in `linecache`, where it would pass for the user's leak."""
    was_cached = file in linecache.cache
    lines = linecache.getlines(file)
    if not was_cached:
        linecache.cache.pop(file, None)
    return lines


def text_at(frame: Frame) -> str:
    return "".join(lines_of(frame.file)[frame.line - 1 : frame.line]).strip()


def _definitions(node: ast.AST, prefix: str = "") -> Iterator[tuple[str, range]]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, _Definition):
            first = min(part.lineno for part in (child, *child.decorator_list))
            yield prefix + child.name, range(first, (child.end_lineno or 0) + 1)
        if isinstance(child, ast.ClassDef | _Definition):
            yield from _definitions(child, f"{prefix}{child.name}.")
        elif not isinstance(child, ast.expr):
            yield from _definitions(child, prefix)


def _parsed(file: str) -> ast.Module:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return ast.parse("".join(lines_of(file)))


@functools.lru_cache(maxsize=256)
def _functions(file: str) -> tuple[tuple[str, range], ...]:
    """Their names and lines, outer ones first. Empty where there is no source."""
    with suppress(*_UNPARSABLE):
        return tuple(_definitions(_parsed(file)))
    return ()


def function_at(frame: Frame) -> str:
    """Its name, after those of the classes and functions around it."""
    return next((name for name, lines in _functions(frame.file)[::-1] if frame.line in lines), "")


@functools.lru_cache(maxsize=1024)
def _module_in(file: str) -> str:
    homes = (name for name, found in roots.modules() if found.get("__file__") == file)
    return next(homes, os.path.splitext(os.path.basename(file))[0].strip("<>"))


def _only_forwards(function: _Definition) -> bool:
    """Return whether it takes `*arguments`, with at most `self` named before them."""
    named = {argument.arg for argument in function.args.args}
    return function.args.vararg is not None and named <= {"self"}


@functools.lru_cache(maxsize=256)
def _forwarders(file: str) -> tuple[range, ...]:
    """Return the lines of each function that only forwards its arguments."""
    with suppress(*_UNPARSABLE):
        functions = (node for node in ast.walk(_parsed(file)) if isinstance(node, _Definition))
        forwarders = filter(_only_forwards, functions)
        return tuple(range(node.lineno, (node.end_lineno or 0) + 1) for node in forwarders)
    return ()


def allocator(stack: Stack, home: str | None) -> Frame | None:
    """Return the innermost function that allocated, past a library's that only forward calls."""
    rest = frames.trim(stack)
    while rest[1:] and not frames.is_users(rest[0].file, home):
        if not any(rest[0].line in lines for lines in _forwarders(rest[0].file)):
            break
        rest = rest[1:]
    return frames.innermost(rest)


def dotted_name(frame: Frame) -> str:
    """Such as `solver.step.residual`."""
    return f"{_module_in(frame.file)}.{function_at(frame)}".removesuffix(".")
