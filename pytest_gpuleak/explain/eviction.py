"""Reading whether the code that fills a container also keeps it from growing.

Eviction is a removal that depends on a size, a count or a time:

    if len(cache) > 32:
        cache.popitem()

A removal that always runs, or that depends on anything else, sets no bound.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

from pytest_gpuleak.explain import source
from pytest_gpuleak.explain.source import Function

_REMOVERS = {"pop", "popitem", "popleft", "clear", "remove", "discard", "truncate", "__delitem__"}
_REMOVERS |= {"heappop", "heappushpop", "heapreplace", "difference_update"}
_LOOKUPS = {"get", "setdefault"}
_ORDERINGS = (ast.Lt, ast.LtE, ast.Gt, ast.GtE, ast.Mod)
_SIZE_WORD = re.compile(r"len|size|count|max|cap|limit", re.IGNORECASE)
_MOST_CALLS_DEEP = 4


class Target(NamedTuple):
    """How source code refers to one container."""

    name: str | None  # of the variable or attribute
    classes: Collection[str]  # whose methods reach it as `self.name`
    own_classes: Collection[str]  # whose methods reach it as `self`
    value_of: Callable[[str], object]  # looks up a name that may hold the limit


class Eviction(NamedTuple):
    limit: int | None  # where the code states it


def _last_name(node: ast.AST) -> str:
    return node.id if isinstance(node, ast.Name) else str(getattr(node, "attr", ""))


def _is_self(node: ast.AST) -> bool:
    called = node.func if isinstance(node, ast.Call) else node
    return isinstance(called, ast.Name) and called.id in ("self", "cls", "super")


class _Scope(NamedTuple):
    function: Function
    aliases: frozenset[str]  # local names of the container


class Code:
    """The functions of some files, read for what they do to one container."""

    def __init__(self, files: Iterable[str], target: Target) -> None:
        self._target = target
        self._bodies = {f: node for file in files for f, node in source.parsed(file).items()}
        self._by_name: dict[str, list[Function]] = {}
        for function in self._bodies:
            self._by_name.setdefault(function.name, []).append(function)
        self._visited: set[tuple[_Scope, bool]] = set()

    def has_removal(self) -> bool:
        """Whether any method of the container's owner removes from it."""
        classes = {*self._target.classes, *self._target.own_classes}
        methods = (f for f in self._bodies if f.owner in classes and f.name != "__init__")
        return any(any(self._evictions(f, frozenset(), [ast.Pass()], 0)) for f in methods)

    def eviction(self, ran: Callable[[Function], bool]) -> Eviction | None:
        """The eviction that one of the functions that ran would reach."""
        found = [e for f in filter(ran, self._bodies) for e in self._evictions(f, frozenset(), [])]
        return max(found, key=lambda eviction: eviction.limit or 0, default=None)

    def _refers(self, node: ast.AST, scope: _Scope) -> bool:
        target, owner = self._target, scope.function.owner
        if isinstance(node, ast.Subscript):
            return self._refers(node.value, scope)
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            return node.func.attr in _LOOKUPS and self._refers(node.func.value, scope)
        if _is_self(node):
            return owner in target.own_classes
        if isinstance(node, ast.Attribute):
            mangled = f"_{(owner or '').lstrip('_')}{node.attr}"
            return target.name in (node.attr, mangled) and (
                not _is_self(node.value) or owner in target.classes
            )
        return isinstance(node, ast.Name) and (
            node.id in scope.aliases or (node.id == target.name and not target.classes)
        )

    def _removes(self, node: ast.AST, scope: _Scope) -> bool:
        if isinstance(node, ast.Delete):
            return any(self._refers(part, scope) for part in node.targets)
        if isinstance(node, ast.Assign):  # it is replaced, or a slice of it is
            return any(
                self._refers(part, scope)
                and _last_name(part) not in scope.aliases
                and (not isinstance(part, ast.Subscript) or isinstance(part.slice, ast.Slice))
                for part in node.targets
            )
        if isinstance(node, ast.Call) and _last_name(node.func) in _REMOVERS:
            subjects = [getattr(node.func, "value", node.func), *node.args[:1]]
            return any(self._refers(subject, scope) for subject in subjects)
        return False

    def _measures(self, test: ast.AST, depth: int = 0) -> bool:
        """Whether a condition is about a size, a count or a time."""
        for node in ast.walk(test):
            if isinstance(node, _ORDERINGS):
                return True
            if isinstance(node, ast.Compare) and isinstance(node.ops[0], (ast.Eq, ast.NotEq)):
                if any(_SIZE_WORD.search(_last_name(part)) for part in ast.walk(node)):
                    return True
            elif isinstance(node, ast.Call) and not depth:
                called = self._by_name.get(_last_name(node.func), ())
                if any(self._measures(self._bodies[function], 1) for function in called):
                    return True
        return False

    def _guarded(
        self, nodes: Iterable[ast.AST], guards: list[ast.AST]
    ) -> Iterator[tuple[ast.AST, list[ast.AST]]]:
        """Each node, with the measuring conditions on the way to it."""
        for node in nodes:
            if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)):
                continue
            yield node, guards
            test = getattr(node, "test", None) or getattr(node, "iter", None)
            endless = isinstance(node, ast.While) and isinstance(test, ast.Constant)
            counted = isinstance(node, ast.For) and "len(" in ast.unparse(node.iter)
            measures = test and not isinstance(node, ast.Assert) and self._measures(test)
            inner = [*guards, test] if test and (endless or counted or measures) else guards
            yield from self._guarded(ast.iter_child_nodes(node), inner)
            if isinstance(node, ast.If) and isinstance(
                node.body[-1], (ast.Return, ast.Break, ast.Continue)
            ):
                guards = inner

    def _evictions(
        self,
        function: Function,
        aliases: frozenset[str],
        outer: list[ast.AST],
        calls_left: int = _MOST_CALLS_DEEP,
    ) -> Iterator[Eviction]:
        scope = _Scope(function, aliases)
        if (scope, bool(outer)) in self._visited:
            return
        self._visited.add((scope, bool(outer)))
        for node, guards in self._guarded(self._bodies[function].body, outer):
            is_alias = isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name)
            if is_alias and not self._refers(node.targets[0], scope):  # type: ignore[attr-defined]
                if self._refers(node.value, scope):  # type: ignore[attr-defined]
                    scope = scope._replace(aliases=scope.aliases | {node.targets[0].id})  # type: ignore[attr-defined]
            elif self._removes(node, scope):
                kept = [self._number(n.operand) for n in self._counted_from_the_end(node)]
                if guards or kept:
                    limits = [*kept, *self._limits(guards, scope)]
                    yield Eviction(max(filter(None, limits), default=None))
            elif calls_left and (guards or isinstance(node, ast.Call)):
                for called, passed in self._callees(node, scope):
                    if guards or passed:
                        yield from self._evictions(called, passed, guards, calls_left - 1)

    @staticmethod
    def _counted_from_the_end(node: ast.AST) -> Iterator[ast.UnaryOp]:
        """The -100 of `del log[:-100]` and `log = log[-100:]`."""
        for part in ast.walk(node):
            if isinstance(part, ast.Slice):
                end = part.upper if isinstance(node, ast.Delete) else part.lower
                if isinstance(end, ast.UnaryOp):
                    yield end

    def _callees(self, node: ast.AST, scope: _Scope) -> Iterator[tuple[Function, frozenset[str]]]:
        """Each with the parameters as which it gets the container."""
        if isinstance(node, ast.Delete):
            yield from ((f, frozenset()) for f in self._by_name.get("__delitem__", ()))
        elif isinstance(node, ast.Call):
            for function in self._by_name.get(_last_name(node.func), ()):
                parameters = [p.arg for p in self._bodies[function].args.args]
                pairs = zip(parameters[bool(function.owner) :], node.args, strict=False)
                yield function, frozenset(p for p, given in pairs if self._refers(given, scope))

    def _number(self, node: ast.AST) -> int | None:
        name = _last_name(node)
        value = self._target.value_of(name) if name else getattr(node, "value", None)
        return value if type(value) is int else None

    def _limits(self, guards: list[ast.AST], scope: _Scope) -> Iterator[int | None]:
        """The 32 of `len(cache) > 32`."""
        for node in (part for guard in guards for part in ast.walk(guard)):
            if isinstance(node, ast.Compare):
                sides = [node.left, node.comparators[0]]
                for one, other in (sides, sides[::-1]):
                    is_len = isinstance(one, ast.Call) and _last_name(one.func) == "len"
                    if is_len and any(self._refers(given, scope) for given in one.args):  # type: ignore[attr-defined]
                        yield self._number(other)
