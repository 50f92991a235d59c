"""The process's resident memory in parts, which add up to it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import psutil

from pytest_gpuleak.heap.keepers import Keeper
from pytest_gpuleak.meters.base import HEAP, Layer, Source
from pytest_gpuleak.meters.meter_set import MeterSet
from pytest_gpuleak.meters.support import process

_MOST_NAMED = 12


class Reading:
    """Take it before any snapshot, whose own memory would be in it."""

    def __init__(self, meters: MeterSet) -> None:
        self._resident, self._in_files = psutil.Process().memory_info().rss, 0
        with suppress(OSError):
            self._in_files = sum(filter(None, process.status_bytes("RssFile", "RssShmem")))
        self._heap: Counter[Layer] = Counter()
        sources = (source for source in meters.awake(Source) if source.kind == "host")
        for channel, size in meters.read(sources).items():
            if channel.api == HEAP and not channel.counts_blocks:
                self._heap[channel.layer] += size

    def in_parts(self, keepers: Sequence[Keeper]) -> dict[str, Any]:
        """Memory that was never written is not resident, so the later parts may be cut short."""
        held: Counter[str] = Counter()
        for keeper in keepers:
            held[keeper.label] += sum(load.size for load in keeper.charged if load.key == HEAP)
        largest = dict(held.most_common(_MOST_NAMED))
        live, reserved = self._heap[Layer.LIVE], self._heap[Layer.RESERVED]
        wanted = {
            "libraries' code, mapped files and shared memory": self._in_files,
            **largest,
            "small objects, and native code's blocks": live - sum(largest.values()),
            "free in the heap": reserved - live,
            "left over": self._resident,
        }
        parts: Counter[str] = Counter()
        for name, size in wanted.items():
            parts[name] = max(min(size, self._resident - parts.total()), 0)
        return {"total": self._resident, "parts": dict((+parts).most_common())}
