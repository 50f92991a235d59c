"""From the graph of survivors to holders, each with its name, amounts and lines."""

from __future__ import annotations

import atexit
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pytest_gpuleak.explain import climbing, frames, names, naming, sizes, source, tally, unheld
from pytest_gpuleak.explain.blocks import OBJECT, Survivor
from pytest_gpuleak.explain.holder import Bound, Holder
from pytest_gpuleak.explain.naming import Naming
from pytest_gpuleak.explain.ownership import Pile, share_out
from pytest_gpuleak.explain.pointers import Graph, weight
from pytest_gpuleak.explain.roots import Root, Route, modules
from pytest_gpuleak.explain.scene import Found, Scene
from pytest_gpuleak.meters.base import HEAP, Block, Stack
from pytest_gpuleak.native import heap


@dataclass
class LengthAt:
    route: Route
    roots: Callable[[], Iterable[Root]]

    def __call__(self) -> int | None:
        return sizes.length(self.route.follow(self.roots()))

    def or_0(self) -> int:
        return self() or 0


def describe(holder: Holder, blocks: Mapping[str, Sequence[Block]], scene: Scene) -> None:
    """Give it the amounts and lines of these blocks, which are per run, by their key."""
    for key, some in blocks.items():
        holder.take_in({key: tally.total(some)})
        holder.origins += tally.origins(some, scene.channels[key], scene.home)
    leads = (frames.lead(block.stack, scene.home) for some in blocks.values() for block in some)
    holder.lines = sorted(map(frames.place, set(filter(None, leads))))


def name_containers(
    containers: Iterable[tuple[Any, Any, Iterable[str]]], everything: list[Any], scene: Scene
) -> dict[int, Naming]:
    """Each comes with the object to climb from, and the files that fill it. By their ids."""
    own, found, new = list(scene.roots()), {}, []
    for item, start, files in containers:
        known = scene.namings.get(id(item))
        if known and known.route and known.route.follow(own) is item:
            found[id(item)] = known
        else:
            new.append((item, start, files))
    ways = climbing.ways([start for _, start, _ in new], everything, own, scene.tools())
    for item, start, files in new:
        last = [] if item is start else [item]
        if longer := [way._replace(path=way.path + last) for way in ways[id(start)]]:
            found[id(item)] = naming.name(longer, files, scene.home)
            if item is start:
                scene.namings[id(item)] = found[id(item)]
    return found


class Survey:
    def __init__(self, found: Graph, everything: list[Any], scene: Scene) -> None:
        self._graph, self._everything, self._scene = found, everything, scene
        self._namings: dict[Pile, Naming] = {}
        self._modules = {id(variables) for _, variables in modules()}
        self._tied: dict[Hashable, Holder] = {}
        self._found: list[Found] = []

    def _blocks(self, kept: Iterable[Survivor]) -> dict[str, list[Block]]:
        sizes_by_site: Counter[tuple[str, int | Stack, int | str | None]] = Counter()
        for block in kept:
            sizes_by_site[block.key, block.site, block.native] += block.size  # type: ignore[assignment]
        found, origin = defaultdict(list), self._graph.source
        for (key, site, native), size in sizes_by_site.items():
            if key in self._scene.channels:
                amount = size / self._scene.runs
                found[key].append(Block(origin.stack(site), amount, origin.native(native)))
        return found

    def _heaviest_stack(self, kept: Iterable[Survivor]) -> Stack:
        blocks = (block for some in self._blocks(kept).values() for block in some)
        return max(blocks, key=lambda block: block.amount, default=Block((), 0)).stack

    def _item(self, pile: Pile) -> Any:
        """The container to report."""
        entry = pile.entries[0].entry
        return entry if pile.is_slot and entry is not None else pile.holder

    def _unrooted(self, pile: Pile) -> Naming:
        frame = frames.innermost(self._heaviest_stack(pile.kept))
        limit, noun = sizes.built_in_limit(pile.holder), names.type_name(pile.holder)
        name = source.dotted_name(frame) if frame else unheld.RUNTIME
        way = f"native code, through a {noun}"
        bound: Bound = "enforced" if limit else "none"
        return Naming(name, [], noun, way, None, bound, limit, is_holder=frame is not None)

    def _in_order(self, piles: list[Pile]) -> list[Pile]:
        def request(pile: Pile) -> tuple[Any, Any, list[str]]:
            item, stack = self._item(pile), frames.trim(self._heaviest_stack(pile.kept))
            start = item if id(pile.holder) in self._modules else pile.holder
            return item, start, [frame.file for frame in stack]

        def precedence(pile: Pile) -> tuple[int, float]:
            named = self._namings[pile]
            rank = {"enforced": 2, "teardown": 1, "tool": 4}.get(named.bound, 0)
            rank = rank if named.route else 3  # it may be garbage, or a variable of the runner's
            return 2 if named.id in self._scene.stopped else rank, -weight(pile.kept)

        found = name_containers(map(request, piles), self._everything, self._scene)
        for pile in piles:
            self._namings[pile] = found.get(id(self._item(pile))) or self._unrooted(pile)
        return sorted((pile for pile in piles if self._namings[pile].is_holder), key=precedence)

    def _newest_entry(self, pile: Pile) -> list[str]:
        """The way to the heaviest of the last few."""
        ends = [] if pile.is_slot else [one for one in pile.entries if one.entry is not None]
        ends, blocks, reach = ends[-4:][::-1] + ends[:4], self._graph.blocks, self._graph.reach
        ends.sort(key=lambda end: -weight(blocks[node] for node in reach([end.node])))
        return names.describe_path([pile.holder, *(end.entry for end in ends[:1])])

    def _add(self, found: Found, kept: list[Survivor], ties: Iterable[Hashable]) -> None:
        """Holders with a tie in common are one cause."""
        holder = found.holder
        describe(holder, self._blocks(kept), self._scene)
        ties = list(ties) if holder.bound != "tool" else []
        joined = {self._tied.setdefault(tie, holder).group for tie in ties}
        for other, _ in self._found:
            other.group = holder.group if other.group in joined else other.group
        self._found.append(found)

    def _users_stack(self, kept: list[Survivor]) -> Stack:
        stack = frames.trim(self._heaviest_stack(kept))
        return tuple(frame for frame in stack if frames.is_users(frame.file, self._scene.home))

    def _add_pile(self, pile: Pile) -> None:
        named, item, scene = self._namings[pile], self._item(pile), self._scene
        holder = named.holder(*self._newest_entry(pile))
        is_plain = issubclass(type(item), sizes.COLLECTIONS)  # else an entry may be several objects
        holder.intake = (pile.intake if is_plain else min(pile.intake, scene.runs)) / scene.runs
        length = None
        if named.route and sizes.length(item) is not None and not pile.is_slot:
            length = LengthAt(named.route, scene.roots)
            holder.per_run[HEAP] = holder.intake * sizes.slot_bytes(item)
        ties: list[Hashable] = [pile, pile.shares_with, named.id, named.owner]
        if stack := self._users_stack(pile.kept):  # a library's container is not the user's mistake
            ties.append((stack, frames.is_users(named.home, scene.home)))
            # One line fills an object's parts, and gives the object what a helper made.
            ties += ((whole, stack) for whole in named.above)
            ties += ((named.owner, stack[depth:]) for depth in range(len(stack)) if named.owner)
        self._add(Found(holder, length), pile.kept, filter(None, ties))

    def _add_unheld(self, some: unheld.Unheld, owners: Mapping[Any, Pile]) -> None:
        """It goes with a container that the same line fills, or whose entries it points to."""
        holder = Holder(some.function, "cycle" if some.cycle else "lost", some.rivals)
        holder.path = some.cycle
        if 2 * weight(b for b in some.kept if b.type in (heap.PYTHON, OBJECT)) > weight(some.kept):
            holder.noun = "object"
        if some.function == unheld.RUNTIME:
            holder.bound = "tool"
        elif some.function == unheld.AT_EXIT:
            holder.state, holder.noun, holder.path = "held", "list of exit handlers", "atexit"
        stack = self._users_stack(some.kept)
        tables = self._graph.edges, self._graph.mentions
        targets = (to for table in tables for node in some.nodes for to in table.get(node, ()))
        served = Counter(owners[node] for node in targets if node in owners).most_common(1)
        is_users = frames.innermost(self._heaviest_stack(some.kept)) in stack
        near: list[Hashable] = [(stack, is_users), (stack, not is_users), *dict(served)]
        ties = [tie for tie in near if tie in self._tied]
        self._add(Found(holder), some.kept, ties[:1] or ([(stack, None)] if stack else []))

    def holders(self, exit_handlers: int) -> list[Found]:
        """`exit_handlers` is how many there were before the runs."""
        piles, owners = share_out(self._graph, self._in_order)
        left = set(range(len(self._graph.blocks))) - owners.keys()
        for pile in piles:
            self._add_pile(pile)
        at_exit = atexit._ncallbacks() - exit_handlers >= 2
        for some in unheld.by_function(self._graph, left, self._scene.home, at_exit):
            self._add_unheld(some, owners)
        return self._found
