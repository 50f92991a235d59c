"""The readings of a whole run, in storage that does not grow with the run's length."""

from __future__ import annotations

from array import array
from bisect import bisect_right
from collections.abc import Hashable, Mapping
from itertools import accumulate, pairwise
from math import ceil, inf, log2

from pytest_gpuleak.heap import kinds

MOST_POINTS = 1600
_LATEST = 400  # points that are never merged, so that a leak which begins late shows at once
_MERGED = 800  # points that the older ones are merged into


class History(kinds.Unseen):
    """A table with one row for each point in time.

    Attributes:
        seconds: when each point was read.
        steps: how many steps the program had made by then.
        columns: the figures. A point that stands for several readings has the lowest.
    """

    def __init__(self) -> None:
        self.seconds, self.steps = array("d"), array("q")
        self.columns: dict[Hashable, array[int]] = {}

    def __len__(self) -> int:
        return len(self.seconds)

    def add(self, seconds: float, steps: int, figures: Mapping[Hashable, int]) -> None:
        """A column that is new starts level. One that has no figure this time stays as it was."""
        for name in figures.keys() - self.columns.keys():
            self.columns[name] = array("q", [figures[name]]) * len(self)
        for name, column in self.columns.items():
            column.append(figures[name] if name in figures else column[-1])
        self.seconds.append(seconds)
        self.steps.append(steps)
        if len(self) == MOST_POINTS:
            self._merge_older_points()

    def _merge_older_points(self) -> None:
        """Make one point of those in each equal stretch of time. The very first is kept."""
        older = len(self) - _LATEST
        start, length = self.seconds[0], self.seconds[older - 1] - self.seconds[0]
        width = 2 ** ceil(log2(length / _MERGED))  # so that a stretch is made of earlier ones
        ends = {bisect_right(self.seconds, start + width * n, hi=older) for n in range(_MERGED)}
        stretches = list(pairwise(sorted({0, older, *ends})))
        for column in self.columns.values():
            column[:older] = array("q", [min(column[first:end]) for first, end in stretches])
        self.seconds[:older] = array("d", [self.seconds[end - 1] for _, end in stretches])
        self.steps[:older] = array("q", [self.steps[end - 1] for _, end in stretches])

    def index_at(self, seconds: float) -> int:
        """Return the latest point that is no later than this, or else the first."""
        return max(bisect_right(self.seconds, seconds) - 1, 0)

    def floor(self, name: Hashable, until: float = inf) -> list[int]:
        """Return, for each point, the lowest level from then on, or up to the second `until`.

        This is the memory that was never given back. What a step in flight holds is not in it,
        except at the last few points.
        """
        return list(accumulate(reversed(self.columns[name][: self.index_at(until) + 1]), min))[::-1]
