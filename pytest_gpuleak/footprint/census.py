"""What kept memory before a test, so that an exceeded `kept` limit can name what is new."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

from pytest_gpuleak.footprint import fixtures, levels
from pytest_gpuleak.heap import keepers
from pytest_gpuleak.heap.keepers import Census
from pytest_gpuleak.meters.meter_set import MeterSet
from pytest_gpuleak.subject import Subject

# A census is out of date once memory has moved by more than a limit divided by this number. What
# earlier tests have added is thus too little to be blamed for a later test's excess.
_LIMIT_DIVISOR = 8


class LatestCensus:
    """Lets tests share one census of what each variable keeps, since it takes a whole snapshot.

    A place is "host" or "device".
    """

    def __init__(self) -> None:
        self._census: Census | None = None
        self._levels: dict[str, int] = {}  # the live bytes by place, when it was taken
        self._kept_since = Counter[str]()  # by tests: a ledger counts this, but has no level

    def note_kept(self, sizes: Mapping[str, int | None]) -> None:
        self._kept_since.update({place: size or 0 for place, size in sizes.items()})

    def renewed(self, meters: MeterSet, subject: Subject) -> Census:
        _, self._census = keepers.of_everything(subject.all_roots())
        self._levels = _live(meters)
        self._kept_since.clear()
        return self._census

    def for_limits(self, limits: Mapping[str, int], meters: MeterSet, subject: Subject) -> Census:
        """Return the latest census, or a new one if it is out of date for these bytes by place."""
        if self._census is None:
            return self.renewed(meters, subject)
        now = _live(meters)
        for place, limit in limits.items():
            moved = max(abs(now[place] - self._levels[place]), self._kept_since[place])
            if moved * _LIMIT_DIVISOR > limit:
                return self.renewed(meters, subject)
        return self._census


def _live(meters: MeterSet) -> dict[str, int]:
    readings = fixtures.read(meters)
    return {place: levels.live(readings, place) or 0 for place in levels.PLACES}
