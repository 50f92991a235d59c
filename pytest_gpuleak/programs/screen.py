"""Watching a long program's counters at little cost, for when a check is worth making.

A window's level is its lowest sample, which leaves out what steps in flight hold. Windows of 4, 8,
16 steps and so on are kept side by side, so a rare leak shows in the long ones, and a late one in
the short ones.
"""

from __future__ import annotations

from array import array
from collections.abc import Iterator
from itertools import repeat
from time import perf_counter
from typing import NamedTuple

from pytest_gpuleak.meters.base import Channel, Source
from pytest_gpuleak.meters.meter_set import MeterSet
from pytest_gpuleak.sampling import layers, trend
from pytest_gpuleak.sampling.layers import Role
from pytest_gpuleak.settings import Settings
from pytest_gpuleak.units import KIB, format_amount

_SCALES = range(2, 32)  # a window has two to the power of this many steps
_RISES, _RISES_IF_LARGE, _LARGE = 4, 3, 256 * KIB
_ALIKE = 4  # rises within this factor
_PAUSE = 100  # between two samples, in times what one took
_MUCH_LATER = 4


class Suspicion(NamedTuple):
    steps: int  # in a window, which is enough to show the growth
    key: str
    per_step: float
    words: str


class _Levels:
    """Of one channel, in storage that does not grow."""

    def __init__(self, first: int) -> None:
        self.open = array("q", [first]) * _SCALES.stop  # of each scale's unfinished window
        self.closed = [array("q", [first]) * (_RISES + 1) for _ in range(_SCALES.stop)]


class Screen:
    def __init__(self, meters: MeterSet, settings: Settings) -> None:
        self._meters, self._settings = meters, settings
        self._levels: dict[Channel, _Levels] = {}
        self._window = array("q", [-2]) * _SCALES.stop  # the number of each scale's unfinished one
        self._count = array("q", [0]) * _SCALES.stop  # of finished ones in a row
        self._examined: dict[str, tuple[float, int]] = {}  # a rate, and until which step
        self._due = 0.0

    def look(self, step: int) -> Suspicion | None:
        """Sample, unless the last one was too recent."""
        if (began := perf_counter()) < self._due:
            return None
        ended = [scale for scale in _SCALES if step >> scale != self._window[scale]]
        for channel, value in self._meters.read(self._meters.awake(Source)).items():
            levels = self._levels.get(channel) or self._levels.setdefault(channel, _Levels(value))
            for scale in ended:
                closed = levels.closed[scale]
                closed[:-1], closed[-1] = closed[1:], levels.open[scale]
                levels.open[scale] = value
            levels.open[:] = array("q", map(min, levels.open, repeat(value)))
        for scale in ended:
            follows = step >> scale == self._window[scale] + 1
            self._count[scale] = (self._count[scale] + 1) * follows
            self._window[scale] = step >> scale
        found = next((one for scale in ended for one in self._suspicions(scale, step)), None)
        self._due = began + _PAUSE * (perf_counter() - began)
        return found

    def _suspicions(self, scale: int, step: int, fewest: int = _RISES) -> Iterator[Suspicion]:
        if (count := min(self._count[scale], _RISES + 1)) <= _RISES_IF_LARGE:
            return
        samples = {c: levels.closed[scale][-count:].tolist() for c, levels in self._levels.items()}
        for series in layers.compose(layers.in_bytes(samples, None), self._settings, 1):
            rises = list(map(min, trend.steps_of(series.own), trend.steps_of(series.raw)))
            rises = rises[-_RISES_IF_LARGE:] if min(rises[-_RISES_IF_LARGE:]) > _LARGE else rises
            rate = sum(rises) / len(rises) / (1 << scale)
            is_large = series.raw[-1] > self._settings.max_cache and min(rises) > _LARGE
            if series.role is Role.SHOWN or (series.role is Role.RESERVE and not is_large):
                continue
            is_steady = min(rises) > max(series.allowed * (1 << scale), max(rises) / _ALIKE)
            known, until = self._examined.get(series.channel.key, (0, 0))
            is_new = rate > 2 * known or step > until
            if is_steady and is_new and (len(rises) >= fewest or min(rises) > _LARGE):
                amount = format_amount(rate, series.channel.unit)
                words = (
                    f"{series.name} grew by {amount} per step over {len(rises) << scale:,} steps"
                )
                yield Suspicion(1 << scale, series.channel.key, rate, words)

    def examined(self, suspicion: Suspicion, step: int) -> None:
        """Such growth is not brought up again, unless it doubles or goes on for much longer."""
        self._examined[suspicion.key] = suspicion.per_step, _MUCH_LATER * step

    def over_the_whole_length(self, step: int) -> Suspicion | None:
        """At the end: growth in the longest windows that no check has looked into."""
        scales = [scale for scale in _SCALES if self._count[scale] > _RISES_IF_LARGE][-1:]
        found = (one for s in scales for one in self._suspicions(s, step, _RISES_IF_LARGE))
        return next(found, None)
