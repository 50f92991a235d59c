"""The shortest named path from a module, class, fixture or thread to a leaked object."""

from __future__ import annotations

import ctypes
import gc
import sys
import threading
import tracemalloc
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from itertools import filterfalse
from time import perf_counter
from types import FrameType, ModuleType
from typing import Any

from pytest_gpuleak.explain import frames, names
from pytest_gpuleak.meters.base import Frame

_SECONDS = 4.0  # for each of the two searches
_PACKAGE = "pytest_gpuleak"
_CHUNK = 2000
_HUGE = 100_000  # only the newest items of a larger container are followed
_MOST_TARGETS = 2000
_MOST_DETOURS = 3
_NEWEST = 100_000
_BEFORE_INSTANCE = 4 * ctypes.sizeof(ctypes.c_void_p)
# The public function builds an object for each answer, which is too slow for millions of calls.
_traceback_of: Callable[[object], Any] = tracemalloc._get_object_traceback  # type: ignore[attr-defined]

Targets = tuple[list[tuple[object, Frame]], bool]
NO_HOLDER = "no Python object: a reference count or a release was lost"
GAVE_UP = "something that the search gave up on: there are too many live objects"


class _TimeIsUpError(Exception):
    pass


def _chunks(items: list[Any], deadline: float) -> Iterator[list[Any]]:
    for start in range(0, len(items), _CHUNK):
        if perf_counter() > deadline:
            raise _TimeIsUpError
        yield items[start : start + _CHUNK]


def _instance_tracebacks(objects: list[object]) -> Iterator[tuple[object, Any]]:
    """Python 3.11 looks for an instance's traceback at the wrong address."""
    if sys.version_info[:2] == (3, 11):
        lookup = ctypes.pythonapi["_PyTraceMalloc_GetTraceback"]
        lookup.argtypes, lookup.restype = (ctypes.c_uint, ctypes.c_size_t), ctypes.py_object
        for item in names.with_managed_dict(objects):
            if found := lookup(0, id(item) - _BEFORE_INSTANCE):
                yield item, found


def _traced(deadline: float) -> Iterator[tuple[object, Any]]:
    objects = gc.get_objects()
    objects.reverse()  # roughly the newest first
    yield from _instance_tracebacks(objects[:_NEWEST])
    for chunk in _chunks(objects, deadline):
        level, parts = chunk, gc.get_referents(*chunk)
        while level or parts:
            for item in filter(_traceback_of, level + parts):
                if perf_counter() > deadline:
                    raise _TimeIsUpError
                yield item, None
            # The collector does not list tuples and dicts that hold only bytes or arrays.
            level, parts = [], gc.get_referents(*filterfalse(gc.is_tracked, parts))


def traced_objects(sites: Collection[Frame], home: str | None) -> Targets:
    """Live objects that were allocated at these lines, and whether all were looked at.

    tracemalloc must still be on.
    """
    gc.unfreeze()
    found: list[tuple[object, Frame]] = []
    seen: set[int] = set()
    stacks: dict[Any, tuple[Frame | None, bool]] = {}
    with suppress(_TimeIsUpError):
        for item, traceback in _traced(perf_counter() + _SECONDS):
            if id(item) in seen or type(item) is weakref.ref:  # one of those holds nothing
                continue
            seen.add(id(item))
            traceback = traceback or _traceback_of(item)
            if traceback not in stacks:
                stack = tuple(map(Frame._make, traceback))
                stacks[traceback] = frames.lead(stack, home), frames.made_by_us(stack)
            site, ours = stacks[traceback]
            if site is not None and site in sites and (not ours or names.is_gpu_object(item)):
                found.append((item, site))
                if len(found) == _MOST_TARGETS:
                    raise _TimeIsUpError
        return found, True
    return found, False


def _module_roots() -> Iterator[tuple[str, object]]:
    for name, module in reversed(list(sys.modules.items())):  # the tests' own come last
        if issubclass(type(module), ModuleType) and not name.startswith(_PACKAGE):
            for key, value in list((names.attributes_of(module) or {}).items()):
                yield f"{name}.{key}", value


def _thread_roots() -> Iterator[tuple[str, object]]:
    threads = {thread.ident: thread for thread in threading.enumerate()}
    for ident, top in sys._current_frames().items():
        thread = f"thread {threads[ident].name if ident in threads else ident}"
        frame: FrameType | None = top
        while frame is not None:
            if not frames.is_machinery(frame.f_code.co_filename):
                for name, value in list(frame.f_locals.items()):
                    yield f"{thread}, {frame.f_code.co_name}(): {name}", value
            frame = frame.f_back
        if ident in threads:
            yield thread, threads[ident]


def _parts(chunk: list[Any]) -> tuple[list[Any], list[Any]]:
    """All that the chunk refers to, and the part of it worth following."""
    parts = gc.get_referents(*chunk)
    if len(parts) <= _HUGE:
        return parts, parts
    followed = []
    for item in chunk:
        own = gc.get_referents(item)
        followed += own if len(own) <= _HUGE else own[: _HUGE // 10] + own[-_HUGE // 10 :]
    return parts, followed


def _holder_in(level: list[Any], child: object) -> Any:
    for chunk in _chunks(level, float("inf")):
        if id(child) in map(id, gc.get_referents(*chunk)):
            return next(item for item in chunk if id(child) in map(id, gc.get_referents(item)))
    raise _TimeIsUpError  # another thread has moved it


def _path_to(targets: set[int], roots: list[object], avoid: set[int]) -> list[Any] | None:
    """Breadth first, a level at a time, so that the loops run in C."""
    deadline = perf_counter() + _SECONDS
    levels = [[root for root in roots if id(root) not in avoid]]
    seen, complete = avoid.union(map(id, roots)), True
    ours = [module for name, module in list(sys.modules.items()) if name.startswith(_PACKAGE)]
    seen.update(id(names.attributes_of(module)) for module in ours)
    while levels[-1]:
        following: dict[int, object] = {}
        for chunk in _chunks(levels[-1], deadline):
            parts, followed = _parts(chunk)
            if not targets.isdisjoint(map(id, parts)):
                path = [next(part for part in parts if id(part) in targets)]
                for level in (chunk, *reversed(levels[:-1])):
                    path.insert(0, _holder_in(level, path[0]))
                return path
            complete &= parts is followed or len(parts) == len(followed)
            following.update(zip(map(id, followed), followed, strict=True))
        levels.append([item for key, item in following.items() if key not in seen])
        seen.update(following)
    if not complete:
        raise _TimeIsUpError
    return None


def _best_path(targets: set[int], roots: list[object]) -> list[Any] | None:
    """A bounded cache may share the leaked objects, but it is not what grows."""
    avoid: set[int] = set()
    shortest = path = _path_to(targets, roots, avoid)
    with suppress(_TimeIsUpError):
        for _ in range(_MOST_DETOURS):
            if not (bounded := set(map(id, filter(names.bound_of, (path or [])[:-1])))):
                break
            avoid |= bounded
            path = _path_to(targets, roots, avoid)
    return path or shortest


def describe(targets: list[object], complete: bool, fixtures: Iterable[tuple[str, object]]) -> str:
    """What holds one of the targets."""
    if not targets:
        return NO_HOLDER if complete else GAVE_UP
    named: dict[int, tuple[str, object]] = {}
    for name, root in (*fixtures, *_module_roots(), *_thread_roots()):
        named.setdefault(id(root), (name, root))
    wanted = set(map(id, targets))
    with suppress(_TimeIsUpError):
        # A variable that names a target itself is rebound in each run: it is not what grows.
        roots = [root for _, root in named.values()]
        path = _best_path(wanted - set(named), roots)
        if path and names.is_gpu_library(named[id(path[0])][0]):
            # A pool lists the blocks that it has lent out; whoever borrowed one says more.
            others = {id(target) for target in targets if type(target) is not type(path[-1])}
            path = (others and _best_path(others - set(named), roots)) or path
        if path:
            start = f"{named[id(path[0])][0]} ({names.label(path[0])})"
            return " -> ".join([start, *names.describe_path(path)])
        direct = [named[key] for key in wanted & set(named)]
        if direct:
            return f"{direct[0][0]} ({names.label(direct[0][1])})"
        return NO_HOLDER if complete else GAVE_UP
    return GAVE_UP
