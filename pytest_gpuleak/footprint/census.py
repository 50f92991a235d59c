"""What kept memory before a test, so that an exceeded `kept` limit can name what is new."""

from __future__ import annotations

from collections.abc import Mapping

from pytest_gpuleak.footprint import fixtures, levels
from pytest_gpuleak.heap import keepers
from pytest_gpuleak.heap.keepers import Census
from pytest_gpuleak.meters.meter_set import MeterSet
from pytest_gpuleak.subject import Subject

_STALE_PART = 8  # of a limit: what other tests have added must be too little to get the blame


class LatestCensus:
    """A census takes a snapshot of the whole heap, so tests share one while memory stays level."""

    def __init__(self) -> None:
        self._census: Census | None = None
        self._levels: dict[str, int] = {}  # the live bytes by place, when it was taken

    def renewed(self, meters: MeterSet, subject: Subject) -> Census:
        self._census = keepers.of_everything(subject.all_roots())[1]
        self._levels = _live(meters)
        return self._census

    def for_limits(self, limits: Mapping[str, int], meters: MeterSet, subject: Subject) -> Census:
        """Return the latest, or a new one if memory has moved by much of a limit since."""
        if self._census is not None:
            now = _live(meters)
            if all(abs(now[p] - self._levels[p]) * _STALE_PART <= n for p, n in limits.items()):
                return self._census
        return self.renewed(meters, subject)


def _live(meters: MeterSet) -> dict[str, int]:
    readings = fixtures.read(meters)
    return {place: levels.live(readings, place) or 0 for place in levels.PLACES}
