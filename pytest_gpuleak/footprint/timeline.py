"""The process's memory after each test's own run, less what repeats have added."""

from __future__ import annotations

from collections import Counter

from pytest_gpuleak.footprint import levels
from pytest_gpuleak.footprint.census import LatestCensus
from pytest_gpuleak.footprint.fixtures import Taken
from pytest_gpuleak.footprint.levels import PLACES, Readings
from pytest_gpuleak.meters.base import Channel, Layer
from pytest_gpuleak.model import Result
from pytest_gpuleak.units import MIB


class Timeline:
    """Follows one process."""

    def __init__(self) -> None:
        # The bytes that each family of tests or fixture left alive, by name and place.
        self.keepers: Counter[tuple[str, str]] = Counter()
        self.fixtures: list[Taken] = []  # the wider fixtures that are up, and took much
        self.census = LatestCensus()
        self._added: Counter[Channel] = Counter()

    def note(
        self, result: Result, after_own_run: Readings, added: Readings
    ) -> dict[str, dict[str, int | None]]:
        """Returns the levels after this test. `added` is what its repeats did."""
        family = result.nodeid.partition("[")[0]
        self.keepers.update({(family, p): n for p, n in result.kept.items() if n and n >= MIB})
        for name, taken in result.fixtures.items():
            self.keepers.update({(f"fixture {name}", place): n for place, n in taken.items()})
            self.census.note_kept(taken)
        self.census.note_kept(result.kept)
        own = self._without_repeats(after_own_run)
        self._added.update(added)
        return {
            p: {"live": levels.live(own, p), "reserved": levels.reserved(own, p)} for p in PLACES
        }

    def live(self, readings: Readings) -> dict[str, int | None]:
        own = self._without_repeats(readings)
        return {place: levels.live(own, place) for place in PLACES}

    def _without_repeats(self, readings: Readings) -> Readings:
        """A ledger starts from 0 with each test, so it has no level."""
        return {
            channel: max(0, size - self._added[channel])
            for channel, size in readings.items()
            if channel.layer is not Layer.ALLOCATOR
        }
