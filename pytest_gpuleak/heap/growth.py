"""Comparing snapshots, to find the objects that retain more in each."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import compress, count, pairwise, repeat
from operator import ge, gt
from statistics import fmean
from typing import NamedTuple

from pytest_gpuleak.heap.snapshot import Snapshot, positions_of
from pytest_gpuleak.meters.base import HEAP

_SMALLEST_GAIN = 8  # bytes per run: one more entry in a list
_DEEPEST = 32  # what grows further down a chain of objects counts for the link at this depth
_MOST_HOLDERS = 200
_SLACK = 4  # an object may retain this many times less than its growth in every run would give


class Growing(NamedTuple):
    """An object that grows by itself, and not only through such objects below it."""

    row: int  # in the last snapshot
    per_run: dict[str, float]  # bytes, on the heap and in each pool of a device
    length: int
    entries_per_run: float
    was_replaced: bool  # each snapshot had another object in its place


class LongAgo(NamedTuple):
    """A snapshot from so many runs before the latest. Without one, the heap was empty then."""

    runs: int
    snapshot: Snapshot | None = None


def _retained(snapshot: Snapshot | None, key: str, row: int | None) -> int:
    return snapshot.retained[key][row] if snapshot and row and key in snapshot.retained else 0


def _candidates(last: Snapshot, before: Snapshot, least: int) -> list[int]:
    """Return the rows that retain enough to have grown, and not just what their place did before.

    Nearly all of a heap is unchanged, so these loops must run in C.
    """

    def fingerprints(snapshot: Snapshot, key: str) -> Iterator[int]:
        sizes = snapshot.retained.get(key, ())  # an earlier snapshot may lack a device's pool
        return map(hash, zip(snapshot.table.places, sizes, strict=False))

    def is_large(snapshot: Snapshot, key: str) -> Iterator[bool]:
        return map(ge, snapshot.retained.get(key, ()), repeat(least if key == HEAP else 1))

    found: set[int] = set()
    for key in last.retained:
        earlier = set(compress(fingerprints(before, key), is_large(before, key)))
        is_unchanged = map(earlier.__contains__, fingerprints(last, key))
        is_large_and_changed = map(gt, is_large(last, key), is_unchanged)  # only True > False
        found.update(compress(count(), is_large_and_changed))
    return sorted(row for row in found if row and last.table.depths[row] <= _DEEPEST)


def _same_rows(rows: Sequence[int], last: Snapshot, earlier: Snapshot) -> dict[int, int]:
    """Return the row that each of these had in an earlier snapshot, if it had one.

    That is the object in the same place, so that `total = total + x` is seen to grow. Failing
    that, it is the object at the same address, which some other path led to then.
    """
    found: dict[int, int] = {}
    columns = (
        (last.table.places, earlier.table.places),
        (last.table.addresses, earlier.table.addresses),
    )
    for now, then in columns:
        wanted = {now[row]: row for row in rows if row not in found}
        found.update((wanted[then[row]], row) for row in positions_of(wanted, then))
    return found


def _gains(rows: Sequence[int], snapshots: Sequence[Snapshot]) -> Iterator[tuple[str, list[int]]]:
    """Yield, for each key on which one object always grew, its gain between each two snapshots.

    A new object may have the address of a dead one. So one that is known only by its address,
    because it has moved or is a container's entry, must also get longer.
    """
    tables = [(snapshot.table, row) for snapshot, row in zip(snapshots, rows, strict=True)]
    has_moved = len({table.places[row] for table, row in tables}) > 1
    last, row = tables[-1]
    is_an_entry = last.places[row] == last.addresses[row] and last.lengths[last.parents[row]] > 0
    lengths = pairwise(table.lengths[row] for table, row in tables)
    if (has_moved or is_an_entry) and any(after <= before for before, after in lengths):
        return
    for key in snapshots[-1].retained:
        sizes = [_retained(one, key, row) for one, row in zip(snapshots, rows, strict=True)]
        if min(gains := [after - before for before, after in pairwise(sizes)]) > 0:
            yield key, gains


def _matched(snapshots: Sequence[Snapshot], least: int) -> dict[int, list[int]]:
    """Return the rows in every snapshot of each object that may have grown, by its last row."""
    *earlier, last = snapshots
    amounts = last.retained.items()
    matches = {row: [row] for row in _candidates(last, earlier[-1], least)}
    for snapshot in reversed(earlier):
        same = _same_rows(list(matches), last, snapshot)
        grew = (
            (row, before)
            for row, before in same.items()
            if any(_retained(snapshot, key, before) < now[row] for key, now in amounts)
        )
        matches = {row: [before, *matches[row]] for row, before in grew}
    return matches


def _was_replaced(rows: Sequence[int], snapshots: Sequence[Snapshot]) -> bool:
    return len({s.table.addresses[row] for s, row in zip(snapshots, rows, strict=True)}) > 1


def _links_to_the_one_before(
    row: int, matches: dict[int, list[int]], snapshots: Sequence[Snapshot]
) -> list[int]:
    """If a row is a link of a chain, return it and any row between it and the link before.

    Every link of a growing chain retains more, and only the first has a name of its own. Links
    are told by their equal sizes.
    """
    table = snapshots[-1].table
    was_replaced = _was_replaced(matches[row], snapshots)
    if table.lengths[row] and not was_replaced:
        return []
    parent = table.parents[row]
    for above, between in ((parent, []), (table.parents[parent], [parent])):
        if above in matches and table.sizes[above] == table.sizes[row]:
            is_alike = _was_replaced(matches[above], snapshots) == was_replaced
            return [row, *between] if is_alike else []
    return []


def _usual_gain(gains: Sequence[int], rows: Sequence[int], snapshots: Sequence[Snapshot]) -> float:
    """Return what an object gains between two snapshots, without a leap such as a table's doubling.

    The smallest gain leaves such a leap out. But a container that is filled only in some runs can
    take more entries in one interval than in another, so there it is the smallest for each entry.
    """
    lengths = (one.table.lengths[row] for one, row in zip(snapshots, rows, strict=True))
    entries: list[int] = [after - before for before, after in pairwise(lengths)]
    if min(entries) <= 0:
        return min(gains)
    return min(gain * fmean(entries) / added for gain, added in zip(gains, entries, strict=True))


def _growing(
    snapshots: Sequence[Snapshot], runs: int, long_ago: LongAgo, least: int
) -> list[Growing]:
    last = snapshots[-1]
    matches = _matched(snapshots, max(least, _SMALLEST_GAIN * long_ago.runs // _SLACK))
    at_first = _same_rows(list(matches), last, long_ago.snapshot) if long_ago.snapshot else {}
    taken: dict[int, Counter[tuple[str, int]]] = {}  # by growing objects below, in each interval
    found, links = [], set[int]()
    for row in sorted(matches, reverse=True):  # children come before their parents
        passed_up, per_run = taken.pop(row, Counter()), {}
        links.update(_links_to_the_one_before(row, matches, snapshots))
        for key, gains in () if row in links else _gains(matches[row], snapshots):
            own_gains = [gain - passed_up[key, interval] for interval, gain in enumerate(gains)]
            if (own := min(own_gains)) < (least if key == HEAP else 1):
                continue
            # Different objects in one place may differ by chance, which is no growth of theirs.
            is_one_object = not _was_replaced(matches[row], snapshots)
            for interval, gain in enumerate(gains):
                passed_up[key, interval] = gain if is_one_object else passed_up[key, interval] + own
            kept = last.retained[key][row] - _retained(long_ago.snapshot, key, at_first.get(row))
            if _SLACK * kept >= own / runs * long_ago.runs:
                per_run[key] = _usual_gain(own_gains, matches[row], snapshots) / runs
        if per_run:
            found.append(_described(matches[row], snapshots, per_run, runs))
        above = last.table.parents[row]
        while passed_up and above and above not in matches:
            above = last.table.parents[above]
        taken.setdefault(above, Counter()).update(passed_up)
    return sorted(found, key=lambda one: -sum(one.per_run.values()))


def growing(snapshots: Sequence[Snapshot], runs: int, long_ago: LongAgo) -> list[Growing]:
    """Return the objects that grew between each snapshot and the next, the largest first.

    There were `runs` between two snapshots. An object that has not grown at anything like that
    rate since `long_ago` is left out: it swings, or is emptied from time to time.
    """
    found = _growing(snapshots, runs, long_ago, _SMALLEST_GAIN * runs)
    if len(found) > _MOST_HOLDERS:  # the smaller ones are left to the objects above them
        whole = sum(sum(one.per_run.values()) for one in found) * runs
        found = _growing(snapshots, runs, long_ago, int(whole / _MOST_HOLDERS) + 1)
    return found[:_MOST_HOLDERS]


def _described(
    rows: Sequence[int], snapshots: Sequence[Snapshot], per_run: dict[str, float], runs: int
) -> Growing:
    first, last = snapshots[0].table, snapshots[-1].table
    entries = last.lengths[rows[-1]] - first.lengths[rows[0]]
    was_replaced = _was_replaced(rows, snapshots)
    all_runs = runs * (len(snapshots) - 1)
    return Growing(rows[-1], per_run, last.lengths[rows[-1]], entries / all_runs, was_replaced)
