"""High-water marks that are noted while a run is being measured."""

from __future__ import annotations

from array import array
from collections.abc import Mapping

from pytest_gpuleak.meters.base import Channel


class HighWater:
    """It reuses each channel's storage, which would otherwise look like the test's growth."""

    def __init__(self) -> None:
        self._marks: dict[Channel, array[int]] = {}

    def reset(self) -> None:
        for mark in self._marks.values():
            mark[0] = -1

    def note(self, sizes: Mapping[Channel, int]) -> None:
        for channel, size in sizes.items():
            if (mark := self._marks.get(channel)) is None:
                self._marks[channel] = array("q", [size])
            elif size > mark[0]:
                mark[0] = size

    def marks(self) -> dict[Channel, int]:
        return {channel: mark[0] for channel, mark in self._marks.items() if mark[0] >= 0}
