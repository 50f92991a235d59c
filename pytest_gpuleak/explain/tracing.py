"""A few traced runs, and the evidence that they give."""

from __future__ import annotations

import gc
import sys
import tracemalloc
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import filterfalse
from types import CodeType
from typing import Any, NamedTuple, TypeVar

from pytest_gpuleak.explain import (
    containers,
    devices,
    frames,
    graph,
    known_types,
    lines,
    native_holders,
    piles,
    runtime,
    sizes,
    source,
    survivors,
    tally,
)
from pytest_gpuleak.explain.containers import Watch
from pytest_gpuleak.explain.evidence import Container, Site, Unsearched
from pytest_gpuleak.explain.memory import FEWEST_FRAMES, Memory
from pytest_gpuleak.explain.piles import Pile
from pytest_gpuleak.explain.roots import Route
from pytest_gpuleak.explain.scene import Scene, Suspect
from pytest_gpuleak.explain.survivors import Survivors, Traceback, stack_of
from pytest_gpuleak.meters.base import HEAP, Block, Channel, Layer
from pytest_gpuleak.meters.support import stacks

_T = TypeVar("_T")
# The first round only replaces what every run replaces. A search adds one, to see a rise twice.
ROUNDS, SEARCH_ROUNDS = 2, 3
_SECONDS_WANTED = 10  # for a round of a search: a slow test gets fewer frames
_WRAPPER_BYTES = 32  # per run: no object is smaller
_HEAP = Channel("", "heap", "host", Layer.LIVE, HEAP)


class Evidence(NamedTuple):
    containers: list[tuple[Container, Watch | None]]
    sites: list[Site]
    unsearched: Unsearched
    python_per_run: float


@contextmanager
def _python_tracing(depth: int) -> Iterator[None]:
    theirs = tracemalloc.is_tracing()
    if not theirs:
        tracemalloc.start(depth)
    try:
        yield
    finally:
        if not theirs:
            tracemalloc.stop()


def _on_a_short_stack(work: Callable[[], _T]) -> _T:
    """Our own allocations are traced too, at a cost that grows with the stack's depth."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(work).result()


class Tracing:
    """Traces a few runs, and finds where their survivors pile up.

    A search looks at every live object. Without one, only the containers that earlier searches
    found are looked at, which is much quicker, and the evidence says how much they leave over.
    """

    def __init__(
        self, scene: Scene, suspects: Sequence[Suspect], memory: Memory, search: bool, runs: int
    ) -> None:
        """`runs` make a round: more than one for a leak on every few calls."""
        self._scene, self._memory, self._search, self._runs = scene, memory, search, runs
        self._suspects = [suspect for suspect in suspects if suspect.channel.api != HEAP]
        self._rounds = SEARCH_ROUNDS if search else ROUNDS
        self._all_runs = self._rounds * runs
        self._called: set[int] = set()  # functions, as hashes: their files' names could be new
        self._environment = runtime.Environment()
        self._graph_sizes: list[int] = []
        self._untracked: list[Any] = []

    def _found(self, watches: Iterable[Watch]) -> dict[Route, Any]:
        own = list(self._scene.roots())
        routes = (route for watch in watches for route in watch.routes)
        return {route: item for route in routes if (item := route.follow(own)) is not None}

    def _known(self) -> dict[Route, Any]:
        return self._found(self._memory.watches.values())

    def _growing(self) -> list[Any]:
        """The containers that earlier searches saw getting longer."""
        found = self._found(watch for watch in self._memory.watches.values() if watch.grows)
        return graph.instances(list(found.values()), sizes.COLLECTIONS)

    def _census(self) -> dict[int, int]:
        """The lengths of the containers that will be looked at."""
        if not self._search:
            return {id(route): sizes.length(x) or 0 for route, x in self._known().items()}
        gc.unfreeze()
        tracked = gc.get_objects()
        self._untracked = graph.untracked_containers(tracked)
        return sizes.census(tracked + self._untracked)

    def _known_piles(self, found: Survivors, lengths: dict[int, int]) -> dict[Pile, Watch]:
        watches, items, seen = {}, self._known(), set()
        for watch in self._memory.watches.values():
            for route in watch.routes:
                if (item := items.get(route)) is not None and id(item) not in seen:
                    seen.add(id(item))
                    longer = (sizes.length(item) or 0) - lengths.get(id(route), 0)
                    gain, is_slot = max(longer, 0) / self._all_runs, id(item) in found.objects
                    entries = [part for part in graph.parts([item]) if id(part) in found.objects]
                    pile = Pile(found, item, entries, gain)
                    pile = Pile(found, item, [item], 0, is_slot=True) if is_slot else pile
                    pile.container, watches[pile] = watch.container, watch
        return watches

    def runs(self, seconds_per_run: float) -> Generator[None, None, Evidence]:
        """Yields whenever the code must run once more. It freezes and unfreezes all objects."""
        scene, depth = self._scene, FEWEST_FRAMES
        if self._search:
            affordable = int(_SECONDS_WANTED / (seconds_per_run * self._runs + 1e-6))
            depth = min(stacks.DEPTH, max(depth, affordable))
        lengths = self._census()
        gc.freeze()  # from here on, the collector lists only what the traced runs made
        with ExitStack() as undo:
            followers = [devices.Follower(scene, suspect, undo) for suspect in self._suspects]
            undo.enter_context(_python_tracing(depth))
            snapshots = []
            for number in range(self._rounds):
                yield from self._round(followers, number)
                snapshots.append(survivors.snapshot(self._growing()))
            older, found = _on_a_short_stack(self._survivors)
        found.weigh(survivors.growth(snapshots, self._runs))
        nodes = self._graph_sizes
        graph_nodes = nodes[-1] if nodes == sorted(set(nodes)) else None
        if self._search:
            older = [item for item in older if id(item) not in found.objects]
            gains = {
                key: (length - lengths[key]) / self._all_runs
                for key, length in sizes.census(older).items()
                if length > lengths.get(key, length)
            }
            heaviest = piles.heaviest(piles.among(older, found, gains), graph_nodes)
            del older, lengths
            watches = self._named(heaviest, found)
        else:
            known = self._known_piles(found, lengths)
            watches = {pile: known[pile] for pile in piles.heaviest(list(known), graph_nodes)}
        return self._evidence(watches, found, followers)

    def _round(self, followers: list[devices.Follower], number: int) -> Iterator[None]:
        scene = self._scene
        counters = [counter for follower in followers for counter in follower.counters]
        called: set[CodeType] | None = set() if self._search and not number else None
        if number == 1:
            self._environment.kept = 0
        with (
            self._environment.counting(),
            lines.following(counters, scene.home, scene.caller, called),
        ):
            yield from [None] * self._runs
            scene.settle()
        for follower in followers:
            follower.end_round()
        self._called |= {hash((code.co_filename, code.co_firstlineno)) for code in called or ()}
        young = graph.instances(gc.get_objects(), known_types.tensors())
        self._graph_sizes.append(known_types.graph_size(young))

    def _survivors(self) -> tuple[list[Any], Survivors]:
        young = gc.get_objects()
        if self._search:
            gc.unfreeze()
            older = gc.get_objects()
            older += filterfalse(gc.is_tracked, self._untracked)
            self._untracked.clear()
        else:
            older = list(self._known().values())
        found = Survivors(young, older)
        young.clear()  # or it would pass for the holder of them all
        return older, found

    def _has_run(self, found: Survivors) -> Callable[[source.Function], bool]:
        lines_by_file = defaultdict(set)  # of threads that were running already
        for file, line in {frame for birth in found.growth for frame in birth}:
            lines_by_file[file].add(line)
        return lambda function: (
            hash((function.file, function.first)) in self._called
            or any(function.first < n <= function.last for n in lines_by_file[function.file])
        )

    def _named(self, found_piles: list[Pile], found: Survivors) -> dict[Pile, Watch]:
        """Name the piles. Those that are parts of one cause share a watch."""
        scene = self._scene
        by_cause: dict[tuple[str, str], Watch] = {}
        watches = {}
        ran = self._has_run(found)
        for pile in containers.name_all(found_piles, scene.roots(), scene.tools(), scene.home, ran):
            container = pile.container
            watch = by_cause.setdefault((container.id, container.policy), Watch(container))
            if pile.route:
                if pile.route.ends_in_a_name or not pile.is_slot:
                    watch.routes.insert(0 if pile.gain else len(watch.routes), pile.route)
                file = getattr(sys.modules.get(pile.route.module or ""), "__file__", None)
                if file and not frames.is_users(file, scene.home):
                    container.library = container.id.partition(".")[0]
            watches[pile] = watch
        return watches

    def _evidence(
        self, watches: dict[Pile, Watch], found: Survivors, followers: list[devices.Follower]
    ) -> Evidence:
        home = self._scene.home
        standing = piles.share_out(list(watches), self._all_runs)
        weighed = {pile: containers.weigh(pile, self._all_runs) for pile in standing}
        for pile, container in weighed.items():
            container.origins = tally.origins(containers.births(pile), _HEAP, home)
        unclaimed = piles.unclaimed(standing, found)
        unheld = self._unheld_lines(found, unclaimed)
        sites, interned = self._sites(found, unclaimed, unheld)
        sites += self._share_devices(followers, weighed, found, sites)

        merged: dict[int, tuple[Container, Watch | None]] = {}
        for pile in sorted(weighed, key=lambda pile: not pile.gain):
            if id(watch := watches[pile]) in merged:
                containers.merge(merged[id(watch)][0], weighed[pile])
            else:
                merged[id(watch)] = weighed[pile], watch
        kept = self._environment.kept / (self._all_runs - self._runs) + interned
        tables = Container("the runtime", "table", "", "tool", gain=1, per_run={HEAP: kept})
        in_all = sum(found.growth.values())
        evidence = [*merged.values(), *[(tables, None)] * bool(kept)]
        if not self._search:
            storage = [sizes.own_bytes(pile.item) / self._runs for pile in standing if pile.gain]
            new = self._memory.new_lines(found, unheld, storage)
            return Evidence(evidence, sites, self._unsearched(found, unclaimed, new), in_all)
        for container, known in evidence:
            if known and known.routes:
                self._memory.remember(known, container)
        self._memory.remember_lines(found, unheld, home)
        return Evidence(evidence, sites, Unsearched(), in_all)

    def _unsearched(
        self, found: Survivors, unclaimed: set[int], new: dict[Traceback, float]
    ) -> Unsearched:
        payloads = known_types.Payloads()
        left = Unsearched()
        for birth, amount in new.items():
            if any(frames.is_users(file, self._scene.home) for file, _ in birth):
                left.near_the_test += amount
            else:
                left.deep_in_libraries += amount
        loads = (payloads.of(found.objects[k]) for k in unclaimed if found.births.get(k) in new)
        left.opaque = any(load != known_types.Payload() for load in loads)
        return left

    def _unheld_lines(self, found: Survivors, unclaimed: set[int]) -> dict[Traceback, float]:
        """Bytes per run that are in no pile. A line beside claimed objects fills their tables.

        Without a search, it may as well fill a container that was not looked at.
        """

        def place(birth: Traceback) -> object:
            return source.function_at(stack_of(birth[:1])[0]) if self._search else birth[0]

        beside = set(map(place, found.by_line(found.objects.keys() - unclaimed))) - {None}
        has_objects = set(found.births.values())
        unheld = found.by_line(unclaimed)
        for birth, amount in found.growth.items():
            if birth not in has_objects and place(birth) not in beside:
                unheld[birth] = amount
        return unheld

    def _sites(
        self, found: Survivors, unclaimed: set[int], unheld: dict[Traceback, float]
    ) -> tuple[list[Site], float]:
        """The functions whose objects no container holds, and the bytes of interned strings."""
        home, sites, left = self._scene.home, [], dict(unheld)
        for site, held in native_holders.of_objects(found, unclaimed, _HEAP, home):
            sites.append(site)
            for birth in found.by_line(held):
                left.pop(birth, None)
        blocks = [Block(stack_of(birth), amount) for birth, amount in left.items()]
        interned = {block for block in blocks if runtime.is_interned(block.stack)}
        for site in tally.sites([block for block in blocks if block not in interned], _HEAP, home):
            sites.append(replace(site, holder=native_holders.UNSEEN_OBJECTS))
        return sites, tally.total(interned)

    def _share_devices(
        self,
        followers: list[devices.Follower],
        weighed: dict[Pile, Container],
        found: Survivors,
        on_host: list[Site],
    ) -> list[Site]:
        """Add to each container the blocks that its objects own, and return the other blocks."""
        if not followers:
            return []
        home, sites = self._scene.home, []
        owners = [
            devices.Owner.of(pile, home) for pile in weighed if pile.container.policy != "tool"
        ]
        kept = {line for birth in found.growth if (line := frames.lead(stack_of(birth), home))}
        for follower in followers:
            channel = follower.suspect.channel
            by_owner = defaultdict(list)
            for block in follower.survivors(self._runs, kept):
                by_owner[devices.owner_of(block, owners, home)].append(block)
            unowned = tally.sites(by_owner.pop(None, []), channel, home)
            wrappers = [site for site in on_host if site.opaque and site.per_run >= _WRAPPER_BYTES]
            if (
                unowned and wrappers and not channel.held_by
            ):  # objects that native code holds, and that own the blocks
                total = sum(site.per_run for site in unowned)
                origins = [origin for site in unowned for origin in site.origins]
                sites.append(replace(wrappers[0], key=channel.key, per_run=total, origins=origins))
            else:
                holders = (
                    channel.held_by or native_holders.of_blocks(site.origins[0].native)
                    for site in unowned
                )
                sites += (replace(s, holder=h) for s, h in zip(unowned, holders, strict=True))
            for pile, blocks in by_owner.items():
                container = weighed[pile]  # type: ignore[index]
                container.per_run[channel.key] = tally.total(blocks)
                container.origins = container.origins + tally.origins(blocks, channel, home)
        return sites
