"""Sharing out the survivors: each is held by an older object, or nothing reaches it."""

from __future__ import annotations

import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from pytest_gpuleak.explain import graph, names, sizes
from pytest_gpuleak.explain.blocks import ELSEWHERE, UNKNOWN_ROUND, Survivor
from pytest_gpuleak.explain.pointers import Graph, Reference, weight

_MOST_PILES = 200  # the heaviest are named; the others are too small to matter
_callback_of = weakref.ref.__dict__["__callback__"].__get__


@dataclass(eq=False)
class Pile:
    """An older object, and the survivors that it leads to."""

    holder: Any
    entries: list[Reference]
    is_slot: bool = False  # it has one entry, such as an attribute's value, which each run replaces
    is_named: bool = False  # that entry has a name of its own
    intake: float = 0  # the entries that a round adds
    reach: set[int] = field(default_factory=set)
    watched: set[int] = field(default_factory=set)  # nodes whose death removes entries: weak keys
    kept: list[Survivor] = field(default_factory=list)  # what a round adds, and to no earlier pile
    shares_with: Pile | None = None  # an earlier one, if most of what either reaches is shared


def _has_slots(holder: Any, entries: list[Reference]) -> bool:
    """Whether it has the new objects under names of its own: a module, an instance, a record."""
    if not issubclass(type(holder), dict):
        return sizes.length(holder) is None and len(entries) < 2
    new = {id(reference.entry) for reference in entries}
    keys = (key for key, value in list(dict.items(holder)) if id(value) in new or id(key) in new)
    return all(type(key) is str and id(key) not in new for key in keys)


def _intake(found: Graph, holder: Any, entries: list[Reference]) -> float:
    """0 unless it has entries of both rounds, or may have had its turn in only one."""
    nodes = {id(reference.entry): reference.node for reference in entries}
    if issubclass(type(holder), dict):  # a key and its value are one entry
        pairs = ((id(value), id(key)) for key, value in list(dict.items(holder)))
        counted = [nodes.get(value, nodes.get(key)) for value, key in pairs]
    else:
        counted = [reference.node for reference in entries]
    rounds = Counter(found.blocks[node].round for node in counted if node is not None)
    if found.takes_turns:
        return (rounds[0] + rounds[1] or rounds.total()) / 2
    if found.may_lag and rounds[0] and rounds[1]:  # the round that `entries_of_a_round` weighs
        return rounds[0]
    intake = min(rounds.total() / 2, min(rounds[0], rounds[1]) + rounds[UNKNOWN_ROUND])
    return intake if intake >= 1 else 0


def _watched(found: Graph, entries: list[Reference]) -> set[int]:
    """A callback removes such an entry. A class takes itself from its bases' tables."""
    near = [reference.entry for reference in entries]
    near += graph.parts(near)
    referents = (
        (reference, weakref.ref.__call__(reference))
        for reference in graph.instances(near, (weakref.ref,))
        if found.node_at(id(reference)) is not None
    )
    nodes = (
        found.node_at(id(referent))
        for reference, referent in referents
        if _callback_of(reference) is not None or issubclass(type(referent), type)
    )
    return {node for node in nodes if node is not None}


def _piles_and_slots(found: Graph) -> tuple[list[Pile], list[Pile]]:
    by_holder: dict[int, list[Reference]] = defaultdict(list)
    for reference in found.references:
        by_holder[id(reference.holder)].append(reference)
    piles: list[Pile] = []
    slots: list[Pile] = []
    for entries in by_holder.values():
        holder = entries[0].holder
        is_named = _has_slots(holder, entries)
        intake = 0 if is_named else _intake(found, holder, entries)
        if intake:
            piles.append(Pile(holder, entries, intake=intake, watched=_watched(found, entries)))
        else:
            # An old object's __dict__ can look new. Then the slots are that dict's.
            slots += (
                Pile(holder, [one], True, is_named)
                for one in entries
                if id(one.entry) not in by_holder or one.entry is not names.attributes_of(holder)
            )
    piles = sorted(piles, key=lambda pile: -pile.intake)[:_MOST_PILES]
    for pile in piles:
        pile.reach = found.reach(reference.node for reference in pile.entries)
        pile.kept = found.entries_of_a_round(pile.reach)
    return [pile for pile in piles if pile.kept], slots


def _joined_slots(found: Graph, slots: list[Pile], taken: set[int]) -> list[Pile]:
    """Slots that lead to the same nodes are one, such as both ends of a chain."""
    owners: dict[int, Pile] = {}
    for slot in slots:
        start = slot.entries[0].node
        if start not in owners:
            slot.reach = found.reach([start], taken)
            if met := {owners[node] for node in slot.reach & owners.keys()}:
                nodes = slot.reach.union(*(other.reach for other in met))
                slot = max([slot, *met], key=lambda one: len(one.reach))
                slot.reach = nodes
            owners.update(dict.fromkeys(slot.reach, slot))
    return list(dict.fromkeys(owners.values()))


def _outgrown(found: Graph, nodes: set[int]) -> dict[int, Survivor]:
    """By how much these blocks are larger than those from the same lines that they replaced.

    A meter's freed blocks have left no line. They go by size, and the sizes that changed together.
    """
    latest = {node: found.blocks[node] for node in nodes if found.blocks[node].round == 1}
    recurring = found.source.released.keys() & {(b.size, b.key) for b in latest.values()}

    def by_size(size: float, key: str) -> tuple[Any, str]:
        return size if (size, key) in recurring else 0, key

    now = defaultdict(list)
    for node, b in latest.items():
        now[by_size(b.size, b.key) if b.type == ELSEWHERE else (b.site, b.key)].append(node)
    before = Counter({alike: found.source.replaced[alike] for alike in now})
    for (size, key), amount in found.source.released.items():
        before[by_size(size, key)] += amount
    return {
        node: latest[node]._replace(size=latest[node].size * (1 - before[alike] / size))
        for alike, some in now.items()
        if 0 < before[alike] < (size := weight(map(latest.__getitem__, some)))
        for node in some
    }


def _take(found: Graph, pile: Pile, owners: dict[int, Pile]) -> None:
    others = Counter(owners[node] for node in pile.reach & owners.keys())
    own = pile.reach - owners.keys()
    whole, pile.kept = weight(pile.kept), found.entries_of_a_round(own)
    for other, _ in others.most_common(1):
        if 2 * (whole - weight(pile.kept)) > min(whole, weight(other.kept)):
            pile.shares_with = other
    owners.update(dict.fromkeys(own, pile))


def share_out(
    found: Graph, in_order: Callable[[list[Pile]], Sequence[Pile]]
) -> tuple[list[Pile], dict[int, Pile]]:
    """The piles with what each keeps, and which has each node.

    `in_order` leaves out the piles that are no holders, and puts first those that never let go: a
    cache that shares a leaked object does not excuse it. Slots get only what no pile reaches.
    """
    every, slots = _piles_and_slots(found)
    piles = list(in_order(every))
    tables = [pile for pile in piles if 2 * len(pile.watched) >= pile.intake]
    piles = [pile for pile in piles if pile not in tables]
    owners: dict[int, Pile] = {}
    for pile in piles:
        _take(found, pile, owners)
    slots = _joined_slots(found, slots, set(owners))
    # One line may fill several attributes. The entries of a batch that was flushed are no such.
    of_names = _outgrown(found, {node for slot in slots if slot.is_named for node in slot.reach})
    for slot in slots:
        larger = of_names if slot.is_named else _outgrown(found, slot.reach)
        outgrown = [larger[node] for node in slot.reach & larger.keys()]
        slot.kept = max(found.piled_up(slot.reach), outgrown, key=weight)
    slots = sorted((slot for slot in slots if slot.kept), key=lambda slot: -weight(slot.kept))
    for slot in in_order(slots[:_MOST_PILES]):
        # It may only have the latest of several things that leak by themselves.
        is_owner = 4 * weight(slot.kept) > weight(map(found.blocks.__getitem__, slot.reach))
        owners.update(dict.fromkeys(slot.reach if is_owner else (), slot))
        piles.append(slot)
    for table in tables:  # a weak table only follows whatever keeps its keys alive
        if leaders := Counter(owners[node] for node in table.watched & owners.keys()):
            leader, own = leaders.most_common(1)[0][0], table.reach - owners.keys()
            leader.kept += found.piled_up(own)
            owners.update(dict.fromkeys(own, leader))
        elif table.watched & table.reach:  # its own entries do
            _take(found, table, owners)
            piles.append(table)
    return piles, owners
