"""What a container is called, and what is known to bound it."""

from __future__ import annotations

import linecache
import re
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

from pytest_gpuleak.explain import known_types, names, sizes
from pytest_gpuleak.explain.holder import Bound, Holder
from pytest_gpuleak.explain.roots import Named, Route

_MOST_NAMES = 24
_EVICTS = (
    r"len\([\w.]*\b{0}\)\s*(?:[<>]=?|==|%)\s*[^\s0=]"  # len(x) > n
    r"|\b{0}\[(?::-|-[\w.]+:)"  # x[:-n], x[-n:]
    r"|\b{0}\.pop(?:left\(|item\([^)]|\(0\)|\(next\()"  # the oldest goes
)


class Naming(NamedTuple):
    """All that does not change from test to test. It keeps no object of theirs alive."""

    id: str
    names: list[str]
    noun: str
    way: str  # from its root, in words
    route: Route | None
    bound: Bound = "none"
    limit: int = 0
    is_holder: bool = True  # else it is the check's own, or a pool's list of what is in use
    owner: int = 0  # the id of the instance that has it
    home: str = "<native>"  # the file of the module that has its root
    above: tuple[int, ...] = ()  # the ids of the objects on the way to it

    def holder(self, *further: str) -> Holder:
        path = " -> ".join([self.way, *further])
        holder = Holder(self.id, "held", self.names, self.noun, path)
        holder.bound, holder.limit = self.bound, self.limit
        return holder


def _keyed(path: list[Any]) -> Iterator[str | None]:
    """As `names.step_names`, with the keys of a dict that is a record of several containers."""
    for name, (parent, child) in zip(names.step_names(path), pairwise(path), strict=True):
        key = None if name or not issubclass(type(parent), dict) else names.key_of(parent, child)
        is_record = key and key.isidentifier() and sizes.length(child) is not None
        yield name or (key if is_record and dict.__len__(parent) > 1 else None)


def dotted(named: Named, with_keys: bool = False) -> str:
    path = names.without_own_dicts(named.path)
    steps = _keyed(path) if with_keys else names.step_names(path)
    return ".".join([named.root.id, *filter(None, steps)])


def _owner(named: Named) -> Any:
    path = names.without_own_dicts(named.path)
    return path[-2] if path[1:] else None


def _best(ways: list[Named]) -> Named:
    """One that depends neither on the test that asks, nor on what else is imported."""
    package = names.package_of(type(_owner(ways[0])))

    def rank(named: Named) -> tuple[bool, bool, bool]:
        module = named.root.module or ""
        return named.is_tools, module.partition(".")[0] != package, not module

    return min(ways, key=rank)


def _limit(named: Named) -> tuple[int, bool]:
    """The limit that is enforced, and whether that is its owner's, as of an lru_cache's table."""
    container, owner = named.path[-1], _owner(named)
    is_table = type(container) is dict and not names.member_name(owner, container)
    if is_table and sizes.cache_figure(owner, "currsize") == len(container):
        return sizes.built_in_limit(owner), True
    variable = "" if named.path[1:] else named.root.id
    known = known_types.enforced_limit(variable, owner, sizes.length(container) or 0)
    return sizes.built_in_limit(container) or known, bool(known) and owner is not None


def _may_be_trimmed(named: Named, files: Iterable[str]) -> bool:
    """A guess from source text, which can never make a test clean."""
    path = names.without_own_dicts(named.path)
    name = [named.root.id.rpartition(".")[2], *names.step_names(path)][-1]
    own = names.of_type(type(path[-1]), "__mro__")
    classes = (*own, *names.of_type(type(_owner(named)), "__mro__"))
    homes = map(names.file_of, (named.root.module, *map(names.module_of, classes)))
    is_subclass = names.package_of(own[0]) not in ("builtins", "collections")
    is_subclass &= own[0] not in sizes.BUFFERS
    spelled = "|".join(map(re.escape, filter(None, [name, "self" if is_subclass else None])))
    texts = ("".join(linecache.getlines(file)) for file in {*homes, *files})
    return bool(spelled) and any(map(re.compile(_EVICTS.format(f"(?:{spelled})")).search, texts))


def _spellings(name: str, module: str | None, home: str | None) -> list[str]:
    """pytest's import modes differ in how much of a test module's folder is in its name."""
    if not module or names.file_of(module) != home:
        return [name]
    rest = name[len(module) :]
    parts = re.split(r"[\\/]", home.removesuffix(".py"))
    return [name, *(".".join(parts[-count:]) + rest for count in (1, 2))]


def name(ways: list[Named], files: Iterable[str], home: str | None) -> Naming:
    """For the container that these ways lead to. `files` have code that fills it."""
    named = _best(ways)
    owner, route = _owner(named), Route.along(named)
    limit, by_owner = _limit(named)
    bound: Bound = "enforced" if limit else "guessed" if _may_be_trimmed(named, files) else "none"
    if named.root.has_teardown or any(w.root.has_teardown and not w.path[1:] for w in ways):
        bound = "teardown"
    if named.is_tools:
        bound, limit = "tool", 0
    start = f"{named.root.text} ({names.label(named.path[0])})"
    way = " -> ".join([start, *names.describe_way([*named.path, None])])
    ways = [named, *(other for other in ways if other.is_tools == named.is_tools)]
    if by_owner:
        ways = [w._replace(path=names.without_own_dicts(w.path)[:-1] or w.path) for w in ways]
    spelled = (
        spelling
        for other in ways
        for with_keys in (True, False)
        for spelling in _spellings(dotted(other, with_keys), other.root.module, home)
    )
    first, *others = list(dict.fromkeys(spelled))[:_MOST_NAMES]
    noun = names.type_name(ways[0].path[-1]).replace("_lru_cache_wrapper", "lru_cache")
    is_ours = named.is_tools and named.root.id.startswith(f"{known_types.OURS}.")
    is_holder = not (is_ours or known_types.is_bookkeeping(named.root.id, owner))
    is_instance = names.package_of(type(owner)) != "builtins" and not issubclass(type(owner), type)
    instance = id(owner) if is_instance else 0
    file = names.file_of(named.root.module) if named.root.module else home or ""
    above = tuple(map(id, named.path))
    return Naming(first, others, noun, way, route, bound, limit, is_holder, instance, file, above)
