"""What a wider fixture took, and did not give back at its tear-down."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from pytest_gpuleak import garbage
from pytest_gpuleak.footprint import levels
from pytest_gpuleak.footprint.levels import Readings
from pytest_gpuleak.heap import keepers
from pytest_gpuleak.heap.keepers import Census
from pytest_gpuleak.meters.base import Source
from pytest_gpuleak.meters.meter_set import MeterSet
from pytest_gpuleak.meters.support import cuda_driver
from pytest_gpuleak.subject import Subject
from pytest_gpuleak.units import MIB

WORTH_NAMING = 32 * MIB


@dataclass(eq=False)
class Taken:
    """By one set-up of a fixture."""

    name: str
    test: str
    sizes: dict[str, int]  # by place
    limits: dict[str, int]
    before: Readings  # its set-up
    census: Census | None  # the memory that objects carried then
    at_teardown: Readings | None = None

    @property
    def title(self) -> str:
        """pytest makes a fixture of a class's or a module's set-up, and names it after that."""
        made = re.fullmatch("_.*?_fixture_(.*)", self.name)
        return f"the set-up of {made[1]}" if made else f"fixture {self.name}"

    @property
    def matters(self) -> bool:
        return any(n > self.limits.get(place, WORTH_NAMING) for place, n in self.sizes.items())


def read(meters: MeterSet) -> Readings:
    with cuda_driver.sparing_captures():
        meters.settle()
        garbage.collect(1)
        return meters.read(meters.awake(Source))


def note_teardown(taken: Taken, meters: MeterSet) -> None:
    with suppress(Exception):  # a fixture may have patched what we rely on
        taken.at_teardown = read(meters)


def left_alive(
    ended: list[Taken], meters: MeterSet, subject: Subject
) -> Iterator[tuple[Taken, str, int, str]]:
    """Of fixtures that have just been torn down, the place, bytes and holder of what is left.

    What they freed together counts for each, so that none is blamed for another's memory.
    """
    garbage.collect_all()
    now = read(meters)
    for taken in ended:
        for place, size in taken.sizes.items():
            freed = levels.live(levels.change(now, taken.at_teardown or now), place) or 0
            since = levels.live(levels.change(taken.before, now), place) or 0
            if (left := min(size, size - freed, since)) > taken.limits.get(place, WORTH_NAMING):
                yield taken, place, left, holder(taken.census, place, left, subject)


def holder(before: Census | None, place: str, size: int, subject: Subject) -> str:
    """Name the holder whose gain is nearest to that size, if it is a good part of it.

    The largest gain can be an earlier test's, which moved memory from one variable to another.
    """
    if before is None:
        return ""
    new, now = keepers.since(before, subject.all_roots(), place)
    gains = {f"{keeper.id}: {keeper.path}": keeper.total for keeper in new}
    if all(4 * gain <= size for gain in gains.values()):
        # What is kept may be an old block, or a new one at the address of one that was freed.
        had = {name: totals[place] for name, totals in before.totals.items()}
        gains = {name: totals[place] - had.get(name, 0) for name, totals in now.totals.items()}
    large = (name for name, gain in gains.items() if 4 * gain > size)
    return min(large, key=lambda name: round(abs(gains[name] / size - 1), 1), default="")
