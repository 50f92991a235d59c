"""Finding a climb: a stretch of time in each third of which memory rose, and stayed up."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Hashable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from pytest_gpuleak.monitor import numbers
from pytest_gpuleak.monitor.history import History

_SHRINKS_BY = 1.15  # from one stretch that is tried to the next
_ALIKE = 5  # paces within this factor: our own recording slows a program down
_NOISE = 1 / 100  # of a climb's gain, which is not yet its beginning, and no longer its end


class Point(NamedTuple):
    seconds: float
    steps: int
    level: int


class Climb(NamedTuple):
    """From the last point before the rise to the point of its latest rise."""

    start: Point
    top: Point

    @property
    def gain(self) -> int:
        return self.top.level - self.start.level

    @property
    def seconds(self) -> float:
        return self.top.seconds - self.start.seconds

    @property
    def steps(self) -> int:
        return self.top.steps - self.start.steps

    @property
    def per_second(self) -> float:
        return self.gain / self.seconds

    def levels(self, history: History, gauge: Hashable, stretches: int) -> list[int]:
        """Return the memory that was kept at its start, and after each of its equal stretches."""
        floor = history.floor(gauge, self.top.seconds)
        times = (self.start.seconds + self.seconds * n / stretches for n in range(stretches + 1))
        return [floor[min(history.index_at(seconds), len(floor) - 1)] for seconds in times]

    def is_alike(self, other: Climb) -> bool:
        return 1 / _ALIKE < self.per_second / other.per_second < _ALIKE

    def is_mostly_given_back_at(self, level: int) -> bool:
        return level < self.start.level + self.gain / 2

    def starts_afresh_after(self, earlier: Climb) -> bool:
        """Return whether most of the earlier one was given back before this one began."""
        is_later = self.start.seconds > earlier.top.seconds
        return is_later and earlier.is_mostly_given_back_at(self.start.level)

    def continued_by(self, later: Climb) -> Climb:
        """Return both as one, unless a long rest or another pace sets the later one apart."""
        rest = later.start.seconds - self.top.seconds
        if rest > 0 and not (later.is_alike(self) and rest < max(self.seconds, later.seconds)):
            return later
        return Climb(self.start, max(self.top, later.top, key=lambda point: point.level))


def _stretches(history: History, first: int, last: int, shortest: float) -> Iterator[list[int]]:
    """Yield ever shorter stretches that end at `last`, each as the points around its thirds."""
    end = history.seconds[last]
    length = end - history.seconds[first]
    while length >= shortest:
        yield [max(history.index_at(end - length * n / 3), first) for n in (3, 2, 1, 0)]
        length /= _SHRINKS_BY


def _smallest_third(floor: Sequence[int], points: Sequence[int]) -> float:
    """Return the part of a stretch's gain that its smallest third has."""
    rises = [floor[after] - floor[before] for before, after in pairwise(points)]
    return min(rises) / sum(rises) if any(rises) else 0


def find(
    history: History, floor: Sequence[int], first: int, last: int, shortest: float
) -> Climb | None:
    """Return the longest climb that lies between two points, and goes on until the second.

    One that is even is preferred, since an uneven one may have some start-up in its first third.
    """
    if last <= first or floor[last] == floor[first]:
        return None
    stretches = [(_smallest_third(floor, s), s) for s in _stretches(history, first, last, shortest)]
    for least in (numbers.EVEN_THIRD, numbers.UNEVEN_THIRD):
        for smallest, (begin, *_) in stretches:
            if smallest >= least:
                noise = (floor[last] - floor[begin]) * _NOISE
                start = bisect_right(floor, floor[begin] + noise) - 1
                top = bisect_left(floor, floor[last] - noise)
                points = (
                    Point(history.seconds[n], history.steps[n], floor[n]) for n in (start, top)
                )
                return Climb(*points)
    return None


def extended(history: History, floor: Sequence[int], climb: Climb, last: int) -> Climb | None:
    """Return a climb with what has risen since its top, if that was at anything like its pace."""
    top = bisect_left(floor, floor[last] - climb.gain * _NOISE)
    since = Climb(climb.top, Point(history.seconds[top], history.steps[top], floor[top]))
    if since.seconds > 0 and since.is_alike(climb):
        return Climb(climb.start, since.top)
    return None


def longest_rest(history: History, floor: Sequence[int], climb: Climb) -> float:
    """Return the most seconds from one rise of a climb to the next, such as an epoch."""
    first, last = history.index_at(climb.start.seconds), history.index_at(climb.top.seconds)
    noise = climb.gain / max(last - first, 1) / 2
    rises = (
        history.seconds[n] for n in range(first + 1, last + 1) if floor[n] - floor[n - 1] > noise
    )
    return max((after - before for before, after in pairwise(rises)), default=climb.seconds)
