"""Finding out when a container lets go of its entries."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterable
from types import FunctionType, GeneratorType, ModuleType
from typing import Any, NamedTuple

from pytest_gpuleak.explain import eviction, known_types, names, sizes
from pytest_gpuleak.explain.evidence import Policy
from pytest_gpuleak.explain.roots import Named
from pytest_gpuleak.explain.source import Function

_MOST_FILES = 12  # of source that are read for one container
# Their code removes entries, but only those whose objects have died.
_WEAK_TABLES = (weakref.WeakKeyDictionary, weakref.WeakValueDictionary, weakref.WeakSet)


class Ruling(NamedTuple):
    policy: Policy
    limit: int | None = None
    by_owner: bool = False  # the limit is that of the object which has the container


def _variables(module: str | None) -> dict[Any, Any]:
    return names.attributes_of(sys.modules.get(module or "")) or {}


def _python_classes(item: object) -> list[type]:
    bases = names.of_type(item if issubclass(type(item), type) else type(item), "__mro__")  # type: ignore[arg-type]
    return [base for base in bases if "__file__" in _variables(names.module_of(base))]


def _code_for(named: Named, filled_in: Iterable[str]) -> tuple[eviction.Code, Any]:
    """The source that can refer to the container, and the object that has it as an attribute."""
    path = names.without_own_dicts(named.path)
    steps = [named.root.id.rpartition(".")[2], *names.step_names(path)]
    at = max(index for index, name in enumerate(steps) if name)
    functions = [item for item in path if type(item) is FunctionType]
    owner = path[at - 1] if at else None
    if type(owner) in (tuple, dict, FunctionType, GeneratorType, ModuleType):
        owner = None
    classes, own_classes = _python_classes(owner), _python_classes(path[-1])
    homes = [_variables(names.module_of(cls)) for cls in (*classes, *own_classes)]
    homes += [*(function.__globals__ for function in functions), _variables(named.root.module)]
    places = [names.attributes_of(item) or {} for item in (path[-1], owner, *classes, *own_classes)]

    def value_of(name: str) -> object:
        return next((place[name] for place in (*places, *homes) if name in place), None)

    def class_names(found: list[type]) -> set[str]:
        return {names.of_type(cls, "__name__") for cls in found}

    files = dict.fromkeys([*(str(home.get("__file__")) for home in homes), *filled_in])
    target = eviction.Target(steps[at], class_names(classes), class_names(own_classes), value_of)
    return eviction.Code(list(files)[:_MOST_FILES], target), owner


def ruling(named: Named, filled_in: Iterable[str], ran: Callable[[Function], bool]) -> Ruling:
    """For the container at the end of the path. `filled_in` are files that may add to it."""
    path = names.without_own_dicts(named.path)
    container, parent = path[-1], path[-2] if path[1:] else None
    if named.is_tools or named.root.id in known_types.RUNTIME_TABLES:
        return Ruling("tool")
    if sizes.is_native_cache(type(parent)) and not names.member_name(parent, container):
        limit = sizes.built_in_limit(parent)  # the table inside an lru_cache
        return Ruling("limited" if limit else "keeps", limit, by_owner=True)
    if limit := sizes.built_in_limit(container) or known_types.undeclared_limit(parent):
        return Ruling("limited", limit)
    if sizes.is_native_cache(type(container)) or issubclass(type(parent), _WEAK_TABLES):
        return Ruling("keeps")
    code, owner = _code_for(named, filled_in)
    length = sizes.length(container) or 0
    for declarer in (container, owner):
        limit = sizes.declared_limit(declarer)
        if limit and length <= limit and code.has_removal():
            return Ruling("limited", limit, by_owner=declarer is parent)
    if found := code.eviction(ran):
        return Ruling("evicts", found.limit)
    return Ruling("teardown" if named.root.has_teardown else "keeps")
