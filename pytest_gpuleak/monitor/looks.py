"""Looks at a running program: a snapshot now and then, compared with the two before it."""

from __future__ import annotations

import sys
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from pytest_gpuleak.heap import arrays, frames, growth, kinds, names, naming, paths
from pytest_gpuleak.heap.growth import Growing, LongAgo
from pytest_gpuleak.heap.holder import Holder
from pytest_gpuleak.heap.outline import Outline
from pytest_gpuleak.heap.roots import Roots
from pytest_gpuleak.heap.snapshot import Snapshot
from pytest_gpuleak.meters.base import NativeCache
from pytest_gpuleak.monitor import numbers
from pytest_gpuleak.monitor.pausing import LONGEST_PAUSE, MainThread
from pytest_gpuleak.monitor.sampling import Moment, Sampling

LOOKS_COMPARED = 3
_MOST_NAMED = 6  # of the objects that grew, in one look
_MOST_NODES = 25_000  # of autograd graphs, which take a pause of some 10 microseconds each
_MOST_SUSPECTS = 50
_NEGLIGIBLE = 1 / 200  # of what the largest of them gained
_LEAST_BYTES, _FEW_ENTRIES = 1024, 2
REST = 0.15  # seconds for which the program runs between two of our pauses


@dataclass(eq=False)
class Suspect:
    """A holder that has been seen to grow.

    Attributes:
        first, last: the looks between which it `gained` bytes, by key, and `entries`.
        retained: its bytes at the last of them.
        entry_bytes: what one entry takes on the heap with its native blocks, if that was traced.
        was_replaced: whether each look found another object in its place.
    """

    holder: Holder
    first: Moment
    last: Moment
    gained: Counter[str] = field(default_factory=Counter)
    entries: float = 0
    retained: dict[str, int] = field(default_factory=dict)
    entry_bytes: float = 0
    was_replaced: bool = False
    times_seen: int = 0
    largest_gain: float = 0  # of one object between two looks

    @property
    def is_users(self) -> bool:
        return frames.is_users_module(self.holder.id.partition(".")[0])

    @property
    def is_a_scripts_globals(self) -> bool:
        """Whether it is a module that has gained no more variables than its lines can name."""
        return self.holder.id in sys.modules and self.entries <= numbers.MOST_VARIABLES

    @property
    def has_gained_entries(self) -> bool:
        return self.entries > 0 and not self.was_replaced

    @property
    def seconds(self) -> float:
        return self.last.seconds - self.first.seconds

    @property
    def steps(self) -> int:
        return self.last.steps - self.first.steps


def _largest(found: list[Growing]) -> list[Growing]:
    """Return the objects that are worth naming. Entries may stand for more than they weigh."""
    most = max((sum(one.per_run.values()) for one in found), default=0)
    least = max(most * _NEGLIGIBLE, _LEAST_BYTES)
    large = (
        o for o in found if o.entries_per_run > _FEW_ENTRIES or sum(o.per_run.values()) > least
    )
    return list(large)[:_MOST_NAMED]


class Looks(kinds.Unseen):
    """Only an outline of each snapshot is kept.

    Attributes:
        suspects: by id.
        moments: of the latest looks.
    """

    def __init__(self, main: MainThread, sampling: Sampling, home: str | None) -> None:
        """`home` is the script's file."""
        self._main, self._sampling, self._home = main, sampling, home
        self._outlines: deque[Outline] = deque(maxlen=LOOKS_COMPARED)
        self.moments: deque[Moment] = deque(maxlen=LOOKS_COMPARED)
        self.suspects: dict[str, Suspect] = {}
        self._named: dict[int, Holder | None] = {}  # by place, since naming is slow
        self._cache_entries: dict[str, int] = {}

    @property
    def own_bytes(self) -> int:
        return sum(outline.own_bytes for outline in self._outlines)

    def _growing(self) -> list[Growing]:
        """Return what has gained since the last look.

        A size can be larger by chance. So unless it has gained entries, it must have grown in the
        stretch before as well.
        """
        outlines = list(self._outlines)
        if len(outlines) < 2:
            return []
        found = growth.growing(outlines[-2:], 1, LongAgo(0))
        before = growth.growing(outlines, 1, LongAgo(0)) if outlines[2:] else []
        twice = {one.row for one in before}
        has_entries = {one.row for one in found if one.entries_per_run > 0 and not one.was_replaced}
        return _largest([one for one in found if one.row in twice | has_entries])

    def _name(self, snapshot: Snapshot, some: Sequence[Growing], roots: Roots) -> None:
        outline = self._outlines[-1]
        rows = {outline.rows[one.row]: one for one in some}
        ways = paths.retaining_paths(snapshot, rows, roots)
        entries = snapshot.typical_entries(rows)
        objects = snapshot.objects([*rows, *entries.values()], roots)
        graphs = {buffer.row for buffer in snapshot.buffers if buffer.is_a_node}
        with_saved = {
            one.row for one in snapshot.buffers if one.is_in_a_graph and not one.is_a_node
        }
        for row, one in rows.items():
            if not ways[row]:
                continue
            name, holder = naming.name(ways[row], self._home), None
            if name.is_holder and not name.is_tools:
                has_an_entry = not one.was_replaced and {row, entries.get(row)} <= objects.keys()
                entry = [objects[row], objects[entries[row]]] if has_an_entry else []
                path = " -> ".join([name.way, *names.describe_path(entry)])
                holder = Holder(name.id, "object", name.names, name.noun, path, limit=name.limit)
                holder.has_a_graph, holder.stored_at = row in graphs, name.declared_at
                holder.keeps_graphs = entries.get(row) in with_saved
                holder.has_views = bool(entry) and arrays.is_a_small_view(entry[1])
            self._named[outline.table.places[one.row]] = holder

    def _note(self, holder: Holder, gained: dict[str, float], entries: float) -> Suspect:
        before, now = self.moments[-2], self.moments[-1]
        suspect = self.suspects.setdefault(holder.id, Suspect(holder, before, now))
        if (gain := sum(gained.values())) > suspect.largest_gain:  # several objects can have one id
            suspect.largest_gain = gain
            suspect.holder.noun, suspect.holder.path = holder.noun, holder.path
        suspect.last = now
        suspect.gained.update(gained)
        suspect.entries += entries
        suspect.times_seen += 1
        return suspect

    def _note_objects(self, found: Sequence[Growing]) -> Iterator[tuple[int, Suspect]]:
        outline = self._outlines[-1]
        for one in reversed(found):  # the largest comes last, of those that have one id
            if holder := self._named.get(outline.table.places[one.row]):
                suspect = self._note(holder, one.per_run, one.entries_per_run)
                suspect.holder.length, suspect.was_replaced = one.length, one.was_replaced
                suspect.retained = {key: outline.retained[key][one.row] for key in one.per_run}
                yield outline.rows[one.row], suspect

    def note_cache(self, cache: NativeCache, entries: int, fills: list[str]) -> None:
        """Call it after a look, for each cache inside a library's native code."""
        earlier, self._cache_entries[cache.id] = self._cache_entries.get(cache.id), entries
        if earlier is not None and entries > earlier:
            holder = Holder(cache.id, "cache", noun="native cache", path=cache.id, fills=fills)
            holder.limit, holder.setting = cache.limit or 0, cache.setting
            holder.largest_entry = cache.largest_entry
            self._note(holder, {}, entries - earlier).holder.length = entries

    def take(
        self,
        before: Callable[[], object] = lambda: None,
        after: Callable[[Snapshot], object] = lambda _: None,
    ) -> tuple[Snapshot, dict[int, Suspect]]:
        """Return the snapshot, and the suspects that have grown, by their rows in it.

        `before` and `after` are called around the snapshot, while the program is paused.
        Roots refer to running frames, whose variables would outlive their calls. So they are made
        anew for each pause.
        """

        def unnamed(found: list[Growing]) -> list[Growing]:
            places = self._outlines[-1].table.places
            return [one for one in found if places[one.row] not in self._named]

        with self._main.paused(LONGEST_PAUSE):
            before()
            self.moments.append(self._sampling.now())
            snapshot = Snapshot(Roots(), _MOST_NODES)
            after(snapshot)
            self._outlines.append(Outline(snapshot))
            found = self._growing()
            if replaced := [one for one in unnamed(found) if one.was_replaced]:
                self._name(snapshot, replaced, Roots())  # the next step would replace it again
        if lasting := [one for one in unnamed(found) if not one.was_replaced]:
            self._sampling.sleep(REST)
            with self._main.paused():
                self._name(snapshot, lasting, Roots())
        by_row = dict(self._note_objects(found))
        if by_row:
            self._drop_chance_growth()
        return snapshot, by_row

    def _drop_chance_growth(self) -> None:
        """A step's own variable can be larger twice in a row. It is not so in every look."""
        now = self.moments[-1]
        every = self.suspects.values()
        kept = [s for s in every if s.last == now or s.holder.has_a_graph or s.has_gained_entries]
        kept.sort(key=lambda suspect: suspect.last, reverse=True)
        self.suspects = {suspect.holder.id: suspect for suspect in kept[:_MOST_SUSPECTS]}
