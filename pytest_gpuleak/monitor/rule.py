"""The rule for a program: who has each climb, and whether that is a leak.

Memory that still rises in the last third of the run is a leak if it has gained more than a limit,
or more than the threshold for each step. A declared limit within `max_cache` excuses it.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from enum import Enum, auto
from itertools import pairwise
from math import inf
from typing import NamedTuple

from pytest_gpuleak.heap.holder import MAPPED, Holder
from pytest_gpuleak.meters.base import HEAP, Channel, Layer
from pytest_gpuleak.monitor import numbers
from pytest_gpuleak.monitor.climbs import Climb
from pytest_gpuleak.monitor.gauges import OUTSIDE_THE_HEAP
from pytest_gpuleak.monitor.history import History
from pytest_gpuleak.monitor.looks import Suspect
from pytest_gpuleak.sampling import layers
from pytest_gpuleak.settings import Settings

_ROUGHLY = 2  # a traced entry's weight is known only within this factor
# If a holder's rate explains this part of all that it retains, it is taken to have begun empty.
_NEARLY_ALL = 0.7


class Standing(Enum):
    LEAK = auto()
    TOO_SHORT = auto()  # it would be a leak if it had lasted longer, or risen more steadily
    BOUNDED = auto()  # by a declared limit
    STOPPED = auto()
    SMALL = auto()


class Share(NamedTuple):
    """One holder's part in one gauge's climb. With no holder, it is what nothing accounts for."""

    gauge: Channel
    climb: Climb
    holder: Holder | None
    per_second: float
    per_step: float | None  # None where too few steps were counted
    total: float
    last_rise: float  # the second
    when_full: float = inf  # the bytes that a cache would hold

    @property
    def is_held(self) -> bool:
        """Whether an object or a known cache has it."""
        return self.holder is not None and self.holder.is_container


def limit_of(gauge: Channel, settings: Settings) -> int:
    """Return how much a gauge may gain in all. A driver's figure rises in large pieces."""
    if gauge.layer is Layer.RESERVED:
        return settings.max_cache
    return max(numbers.LIMITS[gauge.kind], gauge.granule)


def is_over_the_threshold(
    gauge: Channel, per_step: float | None, total: float, settings: Settings
) -> bool:
    """Only an exact meter of bytes is held to the threshold for each step."""
    if per_step is None or gauge.layer is not Layer.LIVE or gauge.kind == "handles":
        return False
    least = numbers.LEAST_ON_THE_HOST if gauge.kind == "host" else 0
    return per_step > settings.threshold(gauge.kind) and total > least


def per_step_of(climb: Climb) -> float | None:
    return climb.gain / climb.steps if climb.steps >= numbers.FEWEST_STEPS else None


def _amount(gauge: Channel, amounts: Mapping[str, float]) -> float:
    return amounts.get(MAPPED, 0) if gauge == OUTSIDE_THE_HEAP else gauge.amount_in(amounts)


def _summed(shares: Iterable[Share]) -> Iterable[Share]:
    """Return one share for each holder."""
    found: dict[Holder | None, Share] = {}
    for share in shares:
        if first := found.get(share.holder):
            per_step = first.per_step and first.per_step + (share.per_step or 0)
            per_second, total = first.per_second + share.per_second, first.total + share.total
            last_rise = max(first.last_rise, share.last_rise)
            share = first._replace(
                per_second=per_second, per_step=per_step, total=total, last_rise=last_rise
            )
        found[share.holder] = share
    return found.values()


class Judgement:
    """The shares of all climbs, as they stand at one moment."""

    def __init__(
        self,
        climbs: Mapping[Channel, Climb],
        history: History,
        suspects: Sequence[Suspect],
        functions: Sequence[Holder],
        settings: Settings,
    ) -> None:
        """`suspects` are the objects that grew. `functions` allocated what no object retains.

        A function's amounts are per second.
        """
        self._history, self._suspects, self._functions = history, suspects, functions
        self._settings, self._climbs = settings, climbs
        self.shares = [one for pair in climbs.items() for one in _summed(self._divided(*pair))]

    def _gain(self, gauge: Channel, start: float, end: float) -> int:
        floor, index_at = self._history.floor(gauge, end + numbers.HELD_FOR), self._history.index_at
        return floor[index_at(end)] - floor[index_at(start)]

    def _explained_elsewhere(self, gauge: Channel, climb: Climb) -> float:
        """Return the part of a climb that more exact gauges show too."""
        if gauge.layer is Layer.LIVE:
            return 0
        gains: dict[tuple[str, object], int] = {}
        for other in self._history.columns:
            if isinstance(other, Channel) and other.layer.value < gauge.layer.value:
                is_pinned_here = (other.kind, gauge) == ("pinned", OUTSIDE_THE_HEAP)
                is_inside = gauge.layer is not Layer.RESERVED or other.meter == gauge.meter
                if is_inside and (layers.overlaps(gauge, other) or is_pinned_here):
                    gain = self._gain(other, climb.start.seconds, climb.top.seconds)
                    if (own := self._climbs.get(other)) and own.top.seconds > climb.start.seconds:
                        gain = max(gain, own.gain)  # it may have been given back since
                    pool = other.meter, other.device  # its live bytes are in its reserve
                    gains[pool] = max(gain, gains.get(pool, 0))
        return 2 * sum(gains.values())  # an allocator may double what it has

    def _gained_until_the_last_look(
        self, gauge: Channel, climb: Climb, suspect: Suspect, gained: float
    ) -> float:
        """Return what an object has gained from a climb's start to its last look.

        The looks saw only `gained`. If the gauge rose faster before them, so did the object: a
        leak often slows its program down.
        """
        start, first, last = climb.start.seconds, suspect.first.seconds, suspect.last.seconds
        at_an_even_pace = gained / suspect.seconds * (last - start)
        part_of_the_gauge = gained / max(self._gain(gauge, first, last), gained)
        at_the_gauges_pace = part_of_the_gauge * self._gain(gauge, start, last)
        return max(at_an_even_pace, at_the_gauges_pace)

    def _of_an_object(self, gauge: Channel, climb: Climb, suspect: Suspect) -> Share | None:
        weighed = _amount(gauge, suspect.gained)
        traced = suspect.entries * suspect.entry_bytes if gauge.key == HEAP else 0
        gained = traced if traced > _ROUGHLY * weighed else weighed
        if not gained or suspect.last.seconds < climb.start.seconds:
            return None
        retained = _amount(gauge, suspect.retained) * gained / weighed if weighed else gained
        per_second = gained / suspect.seconds
        until_the_look = self._gained_until_the_last_look(gauge, climb, suspect, gained)
        if until_the_look > _NEARLY_ALL * retained:
            until_the_look = retained
        later = (
            s
            for s in self._suspects
            if suspect.last < s.last and s.last.seconds <= climb.top.seconds
        )
        last_rise = suspect.last.seconds if any(later) else climb.top.seconds
        total = until_the_look + per_second * max(last_rise - suspect.last.seconds, 0)
        per_step = gained / suspect.steps if suspect.steps and per_step_of(climb) else None
        holder, when_full = suspect.holder, inf
        if suspect.is_a_scripts_globals:
            when_full = 0  # a script has only so many variables, so they count as bounded
        elif holder.limit and (suspect.entries > 0 or holder.length < holder.limit):
            when_full = retained / max(holder.length, 1) * holder.limit
        elif holder.limit and not suspect.was_replaced and total < retained / 2:
            when_full = retained  # it is full, and its entries vary
        return Share(gauge, climb, holder, per_second, per_step, total, last_rise, when_full)

    def _part(self, gauge: Channel, climb: Climb, holder: Holder | None, rate: float) -> Share:
        part, per_step = rate / climb.per_second, per_step_of(climb)
        per_step = per_step and per_step * part
        return Share(gauge, climb, holder, rate, per_step, climb.gain * part, climb.top.seconds)

    def _left_by(self, objects: Sequence[Share], gauge: Channel, climb: Climb) -> float:
        """Return the growth per second that these objects do not account for.

        The gauge's rate is also taken between the snapshots that saw them, and the lower counts.
        """
        rate = climb.per_second - self._explained_elsewhere(gauge, climb) / climb.seconds
        if seen := [s for s in self._suspects if any(s.holder is one.holder for one in objects)]:
            start, end = min(s.first.seconds for s in seen), max(s.last.seconds for s in seen)
            rate = min(rate, self._gain(gauge, start, end) / (end - start))
        return rate - sum(share.per_second for share in objects)

    def _divided(self, gauge: Channel, climb: Climb) -> Iterator[Share]:
        """Objects come first. What they leave goes to native caches, and then to functions."""
        found = (self._of_an_object(gauge, climb, suspect) for suspect in self._suspects)
        objects = [share for share in found if share]
        yield from objects
        left = self._left_by(objects, gauge, climb)
        for cache in (s for s in self._suspects if gauge.key in s.holder.fills and left > 0):
            entries, holder = cache.entries / cache.seconds, cache.holder
            rate = min(left, entries * (holder.largest_entry or inf))
            yield self._part(gauge, climb, holder, rate)._replace(
                when_full=rate / entries * holder.limit
            )
            left -= rate
        if left <= numbers.UNHELD_PART * climb.per_second:
            return
        weights = {holder: _amount(gauge, holder.per_run) for holder in self._functions}
        if (weight := sum(weights.values())) > numbers.UNHELD_PART * left:
            for holder in (holder for holder in weights if weights[holder]):
                yield self._part(gauge, climb, holder, left * weights[holder] / weight)
        else:
            yield self._part(gauge, climb, self._stand_in(gauge, climb, objects), left)

    def _stand_in(self, gauge: Channel, climb: Climb, objects: Sequence[Share]) -> Holder | None:
        """Return the likeliest holder of growth that cannot be weighed, such as open files.

        Only an autograd graph qualifies, or the user's own container that keeps gaining entries.
        """
        if gauge.layer is Layer.RESERVED:
            return None
        possible = [
            suspect
            for suspect in self._suspects
            if suspect.holder.evidence == "object"
            and not (suspect.holder.limit or suspect.is_a_scripts_globals)
            if suspect.last.seconds > climb.start.seconds + climb.seconds / 3
            if suspect.holder.has_a_graph
            or (suspect.times_seen > 1 and suspect.entries > 0 and suspect.is_users)
        ]
        weighed = [s for s in possible if any(s.holder is share.holder for share in objects)]
        heaviest = max(weighed or possible, key=lambda s: s.gained.total(), default=None)
        return heaviest.holder if heaviest else None

    def _is_large(self, share: Share) -> bool:
        settings, gauge = self._settings, share.gauge
        is_raised = settings.threshold(gauge.kind) > Settings().threshold(gauge.kind)
        if is_raised and (share.per_step or inf) <= settings.threshold(gauge.kind):
            return False  # the user allows so much for each step
        if share.total > limit_of(gauge, settings):
            return True
        if not share.is_held and (share.total < numbers.LEAST_UNHELD or share.per_step is None):
            return False
        per_step = share.per_step and share.per_step / (
            1 if share.is_held else numbers.UNHELD_MARGIN
        )
        return is_over_the_threshold(gauge, per_step, share.total, settings)

    def is_steady(self, share: Share) -> bool:
        """Return whether its climb rose nearly throughout. A start-up comes in a few leaps."""
        climb, count = share.climb, numbers.STEADY_STRETCHES
        levels = climb.levels(self._history, share.gauge, count)
        rises = (after - before > climb.gain / count / 4 for before, after in pairwise(levels))
        return sum(rises) >= numbers.STEADY_RISES

    def standing(self, share: Share) -> Standing:
        """Return the first that applies."""
        if not self._is_large(share):
            return Standing.SMALL
        if share.when_full <= self._settings.max_cache:
            return Standing.BOUNDED
        start, now = self._history.seconds[0], self._history.seconds[-1]
        if now - share.last_rise > numbers.LAST_PART * (now - start):
            return Standing.STOPPED
        has_many_steps = share.is_held and share.climb.steps >= self._settings.max_runs
        if share.climb.seconds < numbers.LONG_ENOUGH and not has_many_steps:
            return Standing.TOO_SHORT
        return Standing.LEAK if share.is_held or self.is_steady(share) else Standing.TOO_SHORT

    def having(self, *standings: Standing) -> list[Share]:
        return [share for share in self.shares if self.standing(share) in standings]
