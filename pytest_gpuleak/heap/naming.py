"""What a growing object is called, and which limit its type declares."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

from pytest_gpuleak.heap import frames, known_types, names, sizes, source, storing
from pytest_gpuleak.heap.paths import Path
from pytest_gpuleak.meters.base import Stack

_MOST_NAMES = 24


class Naming(NamedTuple):
    id: str
    names: list[str]  # its other ids
    noun: str
    way: str  # from its root, in words
    limit: int = 0
    is_tools: bool = False
    has_teardown: bool = False
    is_holder: bool = True  # else it is the check's own, or a table of what is alive anyway
    owner: int = 0  # the address of the instance that has it
    home: str = "<native>"  # the file of the module that has its root
    above: tuple[int, ...] = ()  # the addresses of the objects on the way to it
    declared_at: storing.Place | None = None  # where it is a cached function's


def _keyed(path: list[Any]) -> Iterator[str | None]:
    """As `names.step_names`, with the keys of a dict that is a record of several containers."""
    for name, (parent, child) in zip(names.step_names(path), pairwise(path), strict=True):
        key = None if name or not issubclass(type(parent), dict) else names.key_of(parent, child)
        is_record = key and key.isidentifier() and sizes.length(child) is not None
        yield name or (key if is_record and dict.__len__(parent) > 1 else None)


def dotted(way: Path, with_keys: bool = False) -> str:
    path = names.without_own_dicts(way.objects)
    steps = _keyed(path) if with_keys else names.step_names(path)
    return ".".join([way.root.id, *filter(None, steps)])


def _owner(way: Path) -> Any:
    path = names.without_own_dicts(way.objects)
    return path[-2] if path[1:] else None


def _best(ways: list[Path]) -> Path:
    """One that depends neither on the test that asks, nor on what else is imported."""
    package = names.package_of(type(_owner(ways[0])))

    def rank(way: Path) -> tuple[bool, bool, bool]:
        module = way.root.module or ""
        return way.is_tools, module.partition(".")[0] != package, not module

    return min(ways, key=rank)


def _limit(way: Path) -> tuple[int, bool]:
    """The limit that is declared, and whether that is its owner's, as of an lru_cache's table."""
    container, owner = way.objects[-1], _owner(way)
    is_table = type(container) is dict and not names.member_name(owner, container)
    if is_table and sizes.cache_figure(owner, "currsize") == len(container):
        return sizes.built_in_limit(owner), True
    variable = "" if way.objects[1:] else way.root.id
    known = known_types.declared_limit(variable, owner, sizes.length(container) or 0)
    return sizes.built_in_limit(container) or known, bool(known) and owner is not None


def _spellings(name: str, module: str | None, home: str | None) -> list[str]:
    """pytest's import modes differ in how much of a test module's folder is in its name."""
    if not module or names.file_of(module) != home:
        return [name]
    rest = name[len(module) :]
    parts = re.split(r"[\\/]", home.removesuffix(".py"))
    return [name, *(".".join(parts[-count:]) + rest for count in (1, 2))]


def _ids(ways: list[Path], is_named_after_its_owner: bool, home: str | None) -> list[str]:
    if is_named_after_its_owner:
        ways = [
            w._replace(objects=names.without_own_dicts(w.objects)[:-1] or w.objects) for w in ways
        ]
    spelled = (
        spelling
        for way in ways
        for with_keys in (True, False)
        for spelling in _spellings(dotted(way, with_keys), way.root.module, home)
    )
    return list(dict.fromkeys(spelled))[:_MOST_NAMES]


def name(ways: list[Path], home: str | None) -> Naming:
    """Return the naming of the object that these paths lead to."""
    best = _best(ways)
    root, owner = best.root, _owner(best)
    limit, is_the_owners = _limit(best)
    alike = [best, *(other for other in ways if other.is_tools == best.is_tools)]
    first, *others = _ids(alike, is_the_owners, home)
    noun = names.type_name(owner if is_the_owners else best.objects[-1])
    start = f"{root.text} ({names.label(best.objects[0])})"
    is_ours = best.is_tools and root.id.startswith(f"{known_types.OURS}.")
    is_instance = names.package_of(type(owner)) != "builtins" and not issubclass(type(owner), type)
    is_a_teardowns_own = any(way.root.has_teardown and len(way.objects) == 1 for way in ways)
    return Naming(
        first,
        others,
        noun.replace("_lru_cache_wrapper", "lru_cache"),
        " -> ".join([start, *names.describe_way([*best.objects, None])]),
        limit=0 if best.is_tools else limit,
        is_tools=best.is_tools,
        has_teardown=root.has_teardown or is_a_teardowns_own,
        is_holder=not (is_ours or known_types.is_bookkeeping(root.id, owner)),
        owner=id(owner) if is_instance else 0,
        home=names.file_of(root.module) if root.module else home or "",
        above=tuple(map(id, best.objects)),
        declared_at=storing.declaration(best.objects, home),
    )


def held_natively(item: Any, filled_at: Stack) -> Naming | None:
    """Name an object that no root leads to after the function that fills it, if a run's does."""
    if not (frame := frames.innermost(filled_at)):
        return None
    noun, function = names.type_name(item), source.dotted_name(frame)
    way = f"native code, through a {noun}"
    return Naming(function, [], noun, way, sizes.built_in_limit(item))
