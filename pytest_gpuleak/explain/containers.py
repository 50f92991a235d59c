"""Turning piles into evidence: each gets a name, a policy and a weight."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from math import ceil

from pytest_gpuleak.explain import frames, graph, known_types, names, policies, roots, sizes, source
from pytest_gpuleak.explain.evidence import Container
from pytest_gpuleak.explain.piles import Pile
from pytest_gpuleak.explain.roots import Named, Root, Route, Tools
from pytest_gpuleak.explain.source import Function
from pytest_gpuleak.explain.survivors import stack_of
from pytest_gpuleak.meters.base import HEAP, Block
from pytest_gpuleak.model import KINDS


@dataclass
class Watch:
    """A container that later runs and tests can look at with no new search."""

    container: Container  # as its search found it
    routes: list[Route] = field(default_factory=list)  # to its parts; the first gives its length
    grows: bool = False  # it got longer, and was not replaced by a longer one

    def length(self, own: Iterable[Root]) -> int | None:
        return sizes.length(self.routes[0].follow(own)) if self.routes else None


def births(pile: Pile) -> list[Block]:
    """Where its survivors were allocated, with their bytes per run."""
    survivors = pile.survivors
    lines = survivors.by_line(pile.claimed or pile.reach)
    if not lines and pile.is_slot and id(pile.item) in survivors.births:
        lines = {survivors.births[id(pile.item)]: 1}  # the head of a chain in native memory
    return [Block(stack_of(traceback), amount) for traceback, amount in lines.items()]


def _files(pile: Pile, home: str | None) -> list[str]:
    """Those in which its entries were made, the user's first."""
    born = (pile.survivors.births.get(id(entry), ()) for entry in pile.entries[-8:])
    found = dict.fromkeys(frame.file for birth in born for frame in frames.trim(stack_of(birth)))
    return sorted(filter(None, [home, *found]), key=lambda file: not frames.is_users(file, home))


def _name(pile: Pile, named: Named, home: str | None, ran: Callable[[Function], bool]) -> None:
    if named.path[-1] is not pile.item:
        named = named._replace(path=[*named.path, pile.item])
    start = f"{named.root.text} ({names.label(named.path[0])})"
    entry = [] if pile.is_slot else pile.newest_entry()
    text = " -> ".join([start, *names.describe_path(named.path + entry)])
    ruling = policies.ruling(named, _files(pile, home), ran)
    path = names.without_own_dicts(named.path)
    limit = ruling.limit
    if ruling.by_owner:
        if limit and (full := sizes.declared_length(path[-2])):  # it may count bytes
            limit = limit * (sizes.length(path[-1]) or 0) // full
        path = path[:-1]
    dotted = ".".join([named.root.id, *filter(None, names.step_names(path))])
    noun = "autograd graph" if pile.has_growing_graph else names.type_name(path[-1])
    noun = "lru_cache" if noun == "_lru_cache_wrapper" else noun
    if pile.has_growing_graph:
        text += " -> its autograd graph, which grows in each run"
    pile.container = Container(dotted, noun, text, ruling.policy, limit)
    pile.route = Route(named)


def _name_by_birth(pile: Pile) -> None:
    """For a container that no root leads to."""
    heaviest = max(births(pile), key=lambda block: block.amount, default=None)
    frame = frames.innermost(heaviest.stack) if heaviest else None
    limit, noun = sizes.built_in_limit(pile.holder), names.type_name(pile.holder)
    pile.container = Container(
        source.dotted_name(frame) if frame else "",
        noun,
        " -> ".join([f"native code, through a {noun}", *map(names.label, pile.newest_entry())]),
        "limited" if limit else "keeps",
        limit,
    )


def name_all(
    piles: Sequence[Pile],
    own: Iterable[Root],
    tools: Tools,
    home: str | None,
    ran: Callable[[Function], bool],
) -> list[Pile]:
    """Find the way to each pile. Those that only the check itself holds are left out."""
    variables = {id(found) for _, found in roots.modules()}
    targets = {pile: pile.item if id(pile.holder) in variables else pile.holder for pile in piles}
    found, ours = roots.find(list(targets.values()), own, tools)
    for pile, target in targets.items():
        if named := found.get(id(target)):
            _name(pile, named, home, ran)
        elif id(target) not in ours:
            _name_by_birth(pile)
    source.parsed.cache_clear()
    return [pile for pile in piles if pile.container.id]


def _intake(pile: Pile) -> float:
    """Entries added per run, going by the part of its contents that one run adds."""
    contents, length = graph.parts([pile.item]), sizes.length(pile.item) or 0
    added = sum(map(pile.survivors.fraction, map(id, contents)))
    return pile.gain or added / max(len(contents), 1) * length


def weigh(pile: Pile, runs: int) -> Container:
    """The pile's container, with what it took in during these traced runs."""
    survivors, payloads = pile.survivors, known_types.Payloads()
    piling = [(survivors.objects[k], f) for k in pile.claimed if (f := survivors.fraction(k))]
    if pile.gain and pile.container.policy == "keeps":  # all its new entries stay
        piling = [(item, 1 / runs) for item, _ in piling]
    loads = [(payloads.of(item), fraction) for item, fraction in piling]
    # An object's tables may come from a line that made no object, so its own size counts too.
    own_sizes = sum(sizes.own_bytes(item) * fraction for item, fraction in piling)
    size = max(sum(map(survivors.share, pile.claimed)), own_sizes) + pile.own_growth
    size += sum(load.host_bytes * fraction for load, fraction in loads)
    if issubclass(type(pile.item), sizes.BUFFERS) and not pile.is_slot:
        size = pile.own_growth  # what it reserves ahead is no rate
    intake, opaque = _intake(pile), sum(load.opaque for load, _ in loads)
    if payloads.of(pile.item).opaque and sizes.is_native_cache(type(pile.item)):
        opaque += ceil(intake)
    has_graph = pile.has_growing_graph or any(load.has_graph for load, _ in loads)
    container = replace(
        pile.container,
        gain=pile.gain,
        intake=intake,
        per_run={HEAP: size},
        in_place=pile.own_growth > size / 2,
        opaque=opaque + pile.has_growing_graph,
        may_own=[*KINDS] if has_graph else ["host"] * bool(opaque) + pile.container.may_own,
    )
    takes_turns = not pile.is_slot and not pile.gain and len(pile.entries) > 1 and intake
    if takes_turns and container.policy in ("keeps", "evicts"):
        # It takes in entries and gets no longer: it is full, or a ring of fixed size.
        container.policy, container.limit = "limited", sizes.length(pile.item)
    return container


def merge(container: Container, other: Container) -> None:
    """Add another part of the same cause, such as a cache's second table."""
    for key, amount in other.per_run.items():
        container.per_run[key] = container.per_run.get(key, 0) + amount
    container.opaque += other.opaque
    container.may_own = sorted({*container.may_own, *other.may_own})
    container.origins = container.origins + other.origins
