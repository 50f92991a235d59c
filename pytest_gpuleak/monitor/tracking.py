"""Following each gauge's climb from one review to the next."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator
from math import inf

from pytest_gpuleak.heap import kinds
from pytest_gpuleak.meters.base import Channel
from pytest_gpuleak.monitor import climbs, numbers, rule
from pytest_gpuleak.monitor.climbs import Climb
from pytest_gpuleak.monitor.gauges import LIVE_HEAP
from pytest_gpuleak.monitor.history import History
from pytest_gpuleak.settings import Settings

_READINGS_TO_SEE_THIRDS = 6
_READINGS_HELD = 2  # that must follow a level, beside `HELD_FOR`


class Tracker(kinds.Unseen):
    """A climb is kept after its last rise, since it counts for a third of the run.

    Attributes:
        climbs: the latest of each gauge, unless its memory has been given back.
        rising: the gauges whose climb went on at the latest review.
    """

    def __init__(self, history: History, settings: Settings) -> None:
        self._history, self._settings = history, settings
        self.climbs: dict[Channel, Climb] = {}
        self.rising: list[Channel] = []
        self._fallen: dict[Channel, Climb] = {}  # the highest that was given back

    def gauges(self) -> Iterator[Channel]:
        return (name for name in self._history.columns if isinstance(name, Channel))

    def after_start_up(self) -> int:
        """Return the first point after the warm-up steps, or 0 if there have been no more."""
        first = bisect_right(self._history.steps, self._settings.warmup)
        return first if first < len(self._history) else 0

    def _is_worth_following(self, gauge: Channel, climb: Climb) -> bool:
        settings = self._settings
        fallen = self._fallen.get(gauge)
        if fallen and climb.gain < 2 * fallen.gain and climb.seconds < 2 * fallen.seconds:
            is_higher = climb.top.level > fallen.top.level + fallen.gain / 4
            if not is_higher:
                return False  # such as a list that each epoch fills and empties
        limit = rule.limit_of(gauge, settings)
        is_heading_there = (
            gauge.kind != "handles" and climb.per_second * numbers.TIME_TO_JUDGE > limit
        )
        if climb.gain > limit / 2 or is_heading_there:  # looks must begin before a verdict is due
            return True
        return rule.is_over_the_threshold(gauge, rule.per_step_of(climb), climb.gain, settings)

    def _has_fallen(self, gauge: Channel, climb: Climb) -> bool:
        """Return whether most of it was given back, and the program has gone on for a while."""
        history = self._history
        since = history.index_at(history.seconds[-1] - numbers.FALLEN_FOR)
        if history.seconds[since] <= climb.top.seconds:
            return False
        lowest = min(history.columns[gauge][history.index_at(climb.top.seconds) : since + 1])
        return climb.is_mostly_given_back_at(lowest)

    def give_up(self, gauge: Channel) -> None:
        self._fallen[gauge] = self.climbs.pop(gauge)

    def _drop_what_is_over(self, gauge: Channel, first: int) -> None:
        earlier = self.climbs.get(gauge)
        if earlier and earlier.start.seconds < self._history.seconds[first]:
            del self.climbs[gauge]  # the first steps have shown that it was start-up
        elif earlier and self._has_fallen(gauge, earlier):
            self.give_up(gauge)

    def _follow_until_it_was_freed(self, gauge: Channel) -> None:
        """Add to a climb what rose after the last review, and was freed as the program ended.

        There is no review while lines are recorded, so that can be seconds of growth.
        """
        history, climb = self._history, self.climbs[gauge]
        column = history.columns[gauge]
        if not climb.is_mostly_given_back_at(column[-1]):
            return
        since_the_top = range(history.index_at(climb.top.seconds), len(history))
        highest = max(since_the_top, key=column.__getitem__)
        peak_at = history.seconds[highest]
        floor = history.floor(gauge, until=peak_at)
        last = history.index_at(peak_at - numbers.HELD_FOR)
        self.climbs[gauge] = climbs.extended(history, floor, climb, last) or climb

    def _new_climb(self, gauge: Channel, found: Climb | None) -> Climb | None:
        """Return what was found, if it is worth following."""
        if found and gauge in self.climbs and found.starts_afresh_after(self.climbs[gauge]):
            self.give_up(gauge)
        return found if found and self._is_worth_following(gauge, found) else None

    def _shortest_climb(self) -> float:
        """Return its seconds. Where steps are quick, those that are enough to judge take less."""
        history = self._history
        earlier = bisect_right(history.steps, history.steps[-1] - self._settings.max_runs) - 1
        seconds = history.seconds[-1] - history.seconds[earlier] if earlier >= 0 else inf
        return min(max(seconds, numbers.SHORTEST_OF_QUICK_STEPS), numbers.SHORTEST_CLIMB)

    def review(self, is_final: bool = False) -> None:
        """At the end of the run no step is in flight, so the last point counts too."""
        history, first = self._history, self.after_start_up()
        last = len(history) - 1
        if not is_final:
            last = min(
                history.index_at(history.seconds[-1] - numbers.HELD_FOR), last - _READINGS_HELD
            )
        self.rising, shortest = [], self._shortest_climb()
        for gauge in self.gauges() if last > first else ():
            self._drop_what_is_over(gauge, first)
            if is_final and gauge in self.climbs:
                self._follow_until_it_was_freed(gauge)
            floor = history.floor(gauge)
            found = self._new_climb(gauge, climbs.find(history, floor, first, last, shortest))
            if found:
                self.climbs[gauge] = self.climbs.get(gauge, found).continued_by(found)
            elif gauge in self.climbs and (
                found := climbs.extended(history, floor, self.climbs[gauge], last)
            ):
                self.climbs[gauge] = found
            if found:
                self.rising.append(gauge)

    def brief_rise(self) -> tuple[Channel, Climb] | None:
        """Return a large rise in the last third of a run that was too short for a climb."""
        history, first = self._history, self.after_start_up()
        last = len(history) - 1
        are_steps_unseen = first and last - first < _READINGS_HELD
        if are_steps_unseen:  # nearly all came between two readings, perhaps with an import
            first -= 1
        length = history.seconds[last] - history.seconds[first]
        if not 0 < length < numbers.LONG_ENOUGH:
            return None
        late = max(history.index_at(history.seconds[last] - length * numbers.LAST_PART), first)
        for gauge in self.gauges():
            floor = history.floor("host" if are_steps_unseen and gauge == LIVE_HEAP else gauge)
            points = (
                climbs.Point(history.seconds[n], history.steps[n], floor[n]) for n in (first, last)
            )
            rise = Climb(*points)
            per_step = rule.per_step_of(rise)
            is_large = rise.gain > rule.limit_of(gauge, self._settings)
            is_large |= rule.is_over_the_threshold(gauge, per_step, rise.gain, self._settings)
            is_in_three = last - first < _READINGS_TO_SEE_THIRDS or climbs.find(
                history, floor, first, last, length / 2
            )
            if (
                is_large
                and is_in_three
                and floor[last] - floor[late] > numbers.UNEVEN_THIRD * rise.gain
            ):
                return gauge, rise
        return None
