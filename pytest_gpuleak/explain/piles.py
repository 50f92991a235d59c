"""Sharing out the survivors of traced runs among the older objects that hold them."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress
from typing import Any

from pytest_gpuleak.explain import graph, known_types, names, sizes
from pytest_gpuleak.explain.evidence import Container
from pytest_gpuleak.explain.roots import Route
from pytest_gpuleak.explain.survivors import Survivors

_MOST_PILES = 200  # the heaviest are named; the others are too small to matter
_FEWEST_BYTES = 16  # per run, for a container whose entries are not new objects
_callback_of = weakref.ref.__dict__["__callback__"].__get__


@dataclass(eq=False)
class Pile:
    """An older object, and the survivors that it leads to.

    Attributes:
        holder: the older object.
        entries: the survivors that it refers to directly.
        is_slot: whether its one entry is an attribute's value, which each run replaces by more.
        gain: by how much it grew longer in each run.
        container: what is reported of it, once it has a name.
        route: how to find it again.
        claimed: the survivors that count for this pile and no other.
    """

    survivors: Survivors
    holder: Any
    entries: list[Any]
    gain: float
    is_slot: bool = False
    has_growing_graph: bool = False
    container: Container = field(default_factory=lambda: Container(""))
    route: Route | None = None
    claimed: set[int] = field(default_factory=set)

    @property
    def item(self) -> Any:
        """The container to report."""
        return self.entries[0] if self.is_slot else self.holder

    @cached_property
    def opaque(self) -> int:
        payloads, objects = known_types.Payloads(), self.survivors.objects
        return sum(payloads.of(objects[key]).opaque for key in self.reach)

    @cached_property
    def reach(self) -> set[int]:
        return self.survivors.reach(self.entries)

    @cached_property
    def own_growth(self) -> float:
        """Bytes per run of the holder's own storage."""
        return self.gain * sizes.slot_bytes(self.item)

    @cached_property
    def weight(self) -> float:
        return sum(map(self.survivors.share, self.reach)) + self.own_growth

    def newest_entry(self) -> list[Any]:
        """The heaviest of the last few, in a list that is empty if there is none."""
        survivors, ends = self.survivors, self.entries[-8:][::-1] + self.entries[:8]
        weights = [sum(map(survivors.share, survivors.reach([entry]))) for entry in ends]
        return [ends[weights.index(max(weights))]] if ends else []

    @property
    def is_native_weak_table(self) -> bool:
        """Such a table hides its keys, so whatever shares its values is taken to have them."""
        return _is_native_and_weak(self.item) and not self.container.limit

    def watched_objects(self) -> set[int]:
        """The objects whose death removes its entries: the keys of a weak dictionary, say."""
        if self.is_native_weak_table:
            return self.reach
        new = self.survivors.objects
        near = self.entries + [part for part in graph.parts(self.entries) if id(part) in new]
        return {key for _, key in _weak_entries(near)} - self.reach


def _is_native_and_weak(item: object) -> bool:
    return "weak" in names.type_name(item).lower() and (
        sizes.is_native_cache(type(item)) or known_types.Payloads().of(item).opaque
    )


def _weak_entries(items: list[Any]) -> Iterator[tuple[Any, int]]:
    """The weak references that leave their table when their object dies, each with its id.

    A callback removes them. A class takes its own from its bases' tables of subclasses.
    """
    for reference in graph.instances(items, (weakref.ref,)):
        target = weakref.ref.__call__(reference)
        if target is not None and (
            _callback_of(reference) is not None or issubclass(type(target), type)
        ):
            yield reference, id(target)


def _has_slots(holder: Any, entries: list[Any]) -> bool:
    """Whether it has the new objects under names of its own: a module, an instance, a record."""
    if not issubclass(type(holder), dict):
        return sizes.length(holder) is None and not _is_native_and_weak(holder)
    new = set(map(id, entries))
    keys = (key for key, value in dict.items(holder) if id(value) in new or id(key) in new)
    return all(type(key) is str and id(key) not in new for key in keys)


def among(older: list[Any], survivors: Survivors, gains: Mapping[int, float]) -> list[Pile]:
    """The piles among the older objects, given by how much each grew longer."""
    piles, unseen = [], set(gains)
    for holder, entries in graph.holders_among(older, survivors.objects):
        unseen.discard(id(holder))
        if id(holder) in gains or not _has_slots(holder, entries):
            piles.append(Pile(survivors, holder, entries, gains.get(id(holder), 0)))
        else:
            piles += (Pile(survivors, holder, [entry], 0, is_slot=True) for entry in entries)
    buffers = compress(older, map(unseen.__contains__, map(id, older)))
    return piles + [Pile(survivors, holder, [], gains[id(holder)]) for holder in buffers]


def heaviest(piles: list[Pile], graph_nodes: int | None) -> list[Pile]:
    """`graph_nodes` is the size of the survivors' autograd graphs, if that grew in each run."""
    for pile in piles if graph_nodes else ():
        nodes = known_types.graph_size(pile.survivors.objects[key] for key in pile.reach)
        pile.has_growing_graph = pile.is_slot and 2 * nodes > (graph_nodes or 0)
    heavy = [
        p
        for p in piles
        if p.has_growing_graph or p.weight >= _FEWEST_BYTES or (p.gain and p.opaque)
    ]
    return sorted(heavy, key=lambda p: (not p.has_growing_graph, -p.weight))[:_MOST_PILES]


def _precedence(pile: Pile) -> tuple[int, int, float]:
    """What never lets go comes first: a cache that shares a leaked object does not excuse it."""
    rank = {"keeps": 0 if pile.gain else 3, "tool": 2}.get(pile.container.policy, 1)
    return rank, -pile.opaque, -pile.weight


def share_out(piles: Sequence[Pile], runs: int) -> list[Pile]:
    """Let each pile claim its survivors, and return those that stand for themselves.

    A weak table only follows whatever keeps its keys alive, so its share goes to that.
    """
    followers = {
        pile: watched
        for pile in piles
        if (pile.gain or (pile.is_native_weak_table and sizes.length(pile.item) is None))
        and pile.container.policy == "keeps"
        and 2 * len(watched := pile.watched_objects()) >= pile.gain * runs
    }
    taken: set[int] = set()
    standing = sorted((pile for pile in piles if pile not in followers), key=_precedence)
    for pile in standing:
        pile.claimed = pile.reach - taken
        taken |= pile.claimed
    for follower, watched in followers.items():
        leader = max(standing, key=lambda pile: len(pile.claimed & watched), default=None)
        if leader and not leader.claimed & watched:
            caches = (p for p in standing if p.container.limit and p.opaque)
            leader = next(caches, None) if follower.is_native_weak_table else None
        if leader:
            leader.claimed |= follower.reach - taken
            taken |= follower.reach
        elif follower.is_native_weak_table:  # nothing else has its entries: they keep their keys
            follower.claimed = follower.reach - taken
            taken |= follower.reach
            standing.append(follower)
    if standing:
        _claim_weak_entries(standing)
    return standing


def _claim_weak_entries(piles: Sequence[Pile]) -> None:
    """For the weak tables that were not looked at."""
    survivors = piles[0].survivors
    owners = {key: pile for pile in piles for key in pile.claimed}
    left = [item for key, item in survivors.objects.items() if key not in owners]
    for reference, target in _weak_entries(left):
        if owner := owners.get(target):
            parts = {key for key in survivors.reach([reference]) if key not in owners}
            owner.claimed |= parts
            owners |= dict.fromkeys(parts, owner)


def unclaimed(piles: Iterable[Pile], survivors: Survivors) -> set[int]:
    claimed = {key: survivors.objects[key] for pile in piles for key in pile.claimed}
    tensors = graph.instances(list(claimed.values()), known_types.tensors())
    return survivors.objects.keys() - claimed.keys() - set(map(id, known_types.storages(tensors)))
