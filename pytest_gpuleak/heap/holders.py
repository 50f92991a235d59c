"""From snapshots and new blocks to holders, each with its name, its amounts and its lines."""

from __future__ import annotations

import operator
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from pytest_gpuleak.heap import (
    arrays,
    blocks,
    frames,
    growth,
    names,
    naming,
    paths,
    sizes,
    storing,
    unheld,
)
from pytest_gpuleak.heap.blocks import ROOTED, UNHELD, Allocation, MeterBlock, Recorder
from pytest_gpuleak.heap.context import TraceContext
from pytest_gpuleak.heap.growth import Growing
from pytest_gpuleak.heap.holder import Holder
from pytest_gpuleak.heap.naming import Naming
from pytest_gpuleak.heap.snapshot import Snapshot, positions_of
from pytest_gpuleak.meters.base import HEAP, Stack
from pytest_gpuleak.native import heap


@dataclass(eq=False)
class _Candidate:
    """A growing object on its way to becoming a holder."""

    growing: Growing
    item: Any
    naming: Naming | None  # None if only native code leads to it
    newest_entry: list[str] = field(default_factory=list)
    has_views: bool = False
    is_a_copy: bool = False


def _heaviest_stack(allocations: Iterable[Allocation]) -> Stack:
    weights: Counter[Stack] = Counter()
    for one in allocations:
        weights[one.stack] += one.total  # type: ignore[assignment]
    return weights.most_common(1)[0][0] if weights else ()


class _Groups:
    """Puts holders that have a tie in common into one group, which becomes one cause."""

    def __init__(self) -> None:
        self.holders: list[Holder] = []
        self.first_with: dict[Hashable, Holder] = {}

    def add(self, holder: Holder, ties: Iterable[Hashable]) -> None:
        ties = [] if holder.is_tools else ties
        joined = {self.first_with.setdefault(tie, holder).group for tie in ties}
        for other in self.holders:
            if other.group in joined:
                other.group = holder.group
        self.holders.append(holder)


class Search:
    """The search for holders at the end of the traced runs."""

    def __init__(
        self,
        snapshots: Sequence[Snapshot],
        recorder: Recorder,
        of_meters: list[MeterBlock],
        context: TraceContext,
    ) -> None:
        self._first, self._last = snapshots[0], snapshots[-1]
        self._recorder, self._context, self._roots = recorder, context, context.roots()
        self._groups = _Groups()
        self.containers: dict[Holder, Any] = {}  # the holders that gain entries, and their objects
        recorder.find_owners(self._last, of_meters)
        runs = context.runs * 2 // (len(snapshots) - 1)
        growing = growth.growing(snapshots, runs, context.long_ago)
        self._candidates = self._named(growing)
        owners = {one.row: one.row if one.row in self._candidates else UNHELD for one in growing}
        owners |= self._weak_tables(self._labels(owners))
        self._labels_by_row = self._labels(owners)

    def _labels(self, owners: dict[int, int]) -> Sequence[int]:
        """Return a label for each row: its holder's row, else whether a root leads to it."""
        named_parents = self._last.table.parents[: self._last.first_unnamed_row]
        tops = dict.fromkeys(positions_of({0}, named_parents), ROOTED)
        return self._last.handed_down(tops | {0: UNHELD} | owners)

    def _named(self, growing: list[Growing]) -> dict[int, _Candidate]:
        """Return those that are holders, by row. A table of what is alive anyway is none."""
        last, rows = self._last, [one.row for one in growing]
        ways = paths.retaining_paths(last, rows, self._roots)
        entries = last.typical_entries(rows)
        objects = last.objects([*rows, *entries.values()], self._roots)
        found = {}
        for one in (one for one in growing if one.row in objects):
            item = objects[one.row]
            name = naming.name(ways[one.row], self._context.home) if ways[one.row] else None
            if name.is_holder if name else one.entries_per_run > 0:
                candidate = found[one.row] = _Candidate(one, item, name)
                if not one.was_replaced and entries.get(one.row) in objects:
                    candidate.newest_entry = names.describe_path([item, objects[entries[one.row]]])
                    candidate.has_views = arrays.is_a_small_view(objects[entries[one.row]])
        return found

    def _weak_tables(self, labels: Sequence[int]) -> dict[int, int]:
        """Hand each weak table's growth to whatever keeps its keys alive; return the new labels."""
        table, older = self._last.table, set(self._first.table.weak_referents)
        pairs = zip(table.weak_rows, table.weak_referents, strict=True)
        new = [(row, key) for row, key in pairs if labels[row] in self._candidates]
        new = [(row, key) for row, key in new if key not in older]
        rows_of_keys = self._last.rows_at({key for _, key in new})
        keepers: dict[int, Counter[int]] = defaultdict(Counter)
        for row, key in new:
            key_row = self._recorder.row_owning(key) or rows_of_keys.get(key, 0)
            keepers[labels[row]][labels[key_row]] += 1
        moved: dict[int, int] = {}
        for row, votes in keepers.items():
            (keeper, keys), growing = votes.most_common(1)[0], self._candidates[row].growing
            keeper = moved.get(keeper, keeper)
            is_weak = keys >= self._context.runs * max(growing.entries_per_run, 1)
            if is_weak and keeper not in (row, ROOTED):
                del self._candidates[row]
                moved = {r: keeper if to == row else to for r, to in (moved | {row: row}).items()}
                if keeper != UNHELD:
                    amounts = self._candidates[keeper].growing.per_run
                    amounts |= {key: amounts.get(key, 0) + n for key, n in growing.per_run.items()}
        return moved

    def _sharing(self) -> Iterator[tuple[int, int]]:
        """Yield the pairs of holders of which one refers to most of what the other has gained."""
        table, labels = self._last.table, self._labels_by_row
        edges = positions_of(self._candidates, map(labels.__getitem__, table.referred))
        pairs = {(labels[table.referrers[edge]], table.referred[edge]) for edge in edges}
        pairs = {(one, row) for one, row in pairs if one in self._candidates and one != labels[row]}
        older = self._first.rows_at({table.addresses[row] for _, row in pairs})
        shared: Counter[tuple[int, int]] = Counter()
        for one, row in pairs:
            if table.addresses[row] not in older:
                shared[one, labels[row]] += sum(n[row] for n in self._last.retained.values())
        for (one, other), size in shared.items():
            gains = (sum(self._candidates[row].growing.per_run.values()) for row in (one, other))
            if size >= self._context.runs * min(gains):
                yield one, other

    def _users_stack(self, allocations: Iterable[Allocation]) -> Stack:
        stack = frames.trim(_heaviest_stack(allocations))
        return tuple(frame for frame in stack if frames.is_users(frame.file, self._context.home))

    def _note_blocks(self, holder: Holder, kept: list[Allocation], shown: list[Allocation]) -> None:
        """A snapshot and a ledger each miss some bytes, so the larger figure counts."""
        context = self._context
        for key, some in blocks.per_run(kept, context.runs).items():
            holder.per_run[key] = max(holder.per_run.get(key, 0), sum(b.amount for b in some))
        shown = [one for one in shown if one.key in context.channels]
        context.note_lines(holder, blocks.per_run(shown, context.runs))

    def _add_object(self, candidate: _Candidate, owned: list[Allocation], ties: list[Any]) -> None:
        growing, item = candidate.growing, candidate.item
        shown = kept = blocks.piled_up(owned)
        if 2 * blocks.weight(kept) < growing.per_run.get(HEAP, 0) * self._context.runs:
            shown = [one for one in owned if one.round == 1] or owned  # each run replaces entries
        stack = _heaviest_stack(shown)
        # A meter's own table of addresses has no name either, but no run made its entries.
        if not candidate.naming and not any(one.type == heap.PYTHON for one in owned):
            return
        if not (name := candidate.naming or naming.held_natively(item, stack)):
            return
        path = " -> ".join([name.way, *candidate.newest_entry])
        holder = Holder(name.id, "object", name.names, name.noun, path, dict(growing.per_run))
        holder.limit, holder.is_tools = name.limit, name.is_tools
        holder.has_teardown, holder.is_a_copy = name.has_teardown, candidate.is_a_copy
        holder.length, holder.entries_per_run = growing.length, growing.entries_per_run
        storage = growing.entries_per_run * sizes.slot_bytes(item)
        has_no_new_entries = 2 * storage > growing.per_run.get(HEAP, 0) > 0 and not kept
        is_plain_data = issubclass(type(item), sizes.BUFFERS) and storage > 0
        holder.is_buffer = (has_no_new_entries or is_plain_data) and not growing.was_replaced
        graphs = {one.row for one in self._last.buffers if one.is_in_a_graph and not one.is_a_node}
        holder.has_a_graph = any(
            one.is_a_node for one in self._last.buffers if one.row == growing.row
        )
        holder.keeps_graphs = any(self._labels_by_row[row] == growing.row for row in graphs)
        holder.has_views, holder.stored_at = candidate.has_views, name.declared_at
        if growing.entries_per_run > 0 and not growing.was_replaced:
            self.containers[holder] = item
        elif not holder.is_tools:
            ran = self._recorder.lines_that_ran()
            holder.stored_at = holder.stored_at or storing.among_lines(
                ran, name.id, self._context.home
            )
        if stack and not self._context.is_live:  # a program's steps may run on any thread
            holder.is_filled_by_a_thread = frames.is_of_another_thread(stack)
        if holder.is_buffer:  # its storage moves in leaps, which no round's blocks represent
            kept, shown = [], []
        self._note_blocks(holder, kept, shown)
        ties = [*ties, name.id, name.owner]
        if users := self._users_stack(shown):
            # A library's container is not the user's mistake, though one line fills both.
            ties.append((users, frames.is_users(name.home, self._context.home)))
            # One line fills an object's parts, and gives the object what a helper made.
            ties += ((whole, users) for whole in name.above)
            ties += ((name.owner, users[depth:]) for depth in range(len(users)) if name.owner)
        self._groups.add(holder, filter(None, ties))

    def _add_function(self, some: unheld.Unheld, adds_exit_handlers: bool) -> None:
        """What a line loses goes with a container that it fills too, or that those blocks serve."""
        holder = Holder(some.function, "cycle" if some.cycle else "lost", some.rivals)
        holder.path, holder.is_tools = some.cycle, some.function == unheld.RUNTIME
        holder.noun = some.lost_type
        if adds_exit_handlers and some.has_callables:  # nothing lists those before Python 3.14
            holder = Holder("atexit", noun="list of exit handlers", path="atexit")
            ran = self._recorder.lines_that_ran()
            holder.stored_at = storing.among_lines(ran, holder.id, self._context.home)
        self._note_blocks(holder, some.kept, some.kept)
        stack = self._users_stack(some.kept)
        is_users = frames.innermost(_heaviest_stack(some.kept)) in stack
        nearby: list[Hashable] = [(stack, is_users), (stack, not is_users), *some.serves]
        ties: list[Hashable] = [tie for tie in nearby if tie in self._groups.first_with]
        self._groups.add(holder, ties[:1] or ([(stack, None)] if stack else []))

    def holders(self, adds_exit_handlers: bool) -> list[Holder]:
        """Return the growing objects, and then the functions whose blocks no object retains."""
        labels = self._labels_by_row
        allocations = self._recorder.allocations(labels)
        owned: dict[int, list[Allocation]] = defaultdict(list)
        for one in allocations:
            owned[one.owner].append(one)
        sharing = list(self._sharing())
        for row, other in sharing:
            growing, candidate = self._candidates[row].growing, self._candidates[other]
            if growing.entries_per_run > 0 and not growing.was_replaced:
                candidate.is_a_copy = candidate.growing.was_replaced
        for row, candidate in self._candidates.items():
            self._add_object(candidate, owned[row], [row, *(p for p in sharing if row in p)])
        lost, held = (
            self._recorder.labelled(labels, some) for some in ({UNHELD}, self._candidates)
        )
        graph = unheld.Graph(lost, held, self._last.table.addresses)
        for some in unheld.by_function(allocations, graph, self._recorder, self._context):
            self._add_function(some, adds_exit_handlers)
        return merged(self._groups.holders, are_separate_objects=False)


def merged(holders: Iterable[Holder], are_separate_objects: bool) -> list[Holder]:
    """Make one holder of those with the same id: a cache and its own table, or one container in
    each of several workers."""
    found: dict[Hashable, Holder] = {}
    combined = operator.add if are_separate_objects else max
    for holder in holders:
        key = holder.known_as, bool(holder.limit), holder.is_tools, holder.is_buffer
        if (first := found.setdefault(key, holder)) is not holder:
            first.take_in(holder.per_run)
            first.length = combined(first.length, holder.length)
            first.limit = combined(first.limit, holder.limit)
            first.entries_per_run = combined(first.entries_per_run, holder.entries_per_run)
            first.origins += holder.origins
            first.stored_at = first.stored_at or holder.stored_at
            first.lines = sorted({*first.lines, *holder.lines})
    return list(found.values())
