"""The memory-safety stop: how much is free, and whether another run would fit."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from pytest_gpuleak.engine.layers import Samples
from pytest_gpuleak.engine.trend import steps_of
from pytest_gpuleak.meters.base import Channel, Layer
from pytest_gpuleak.meters.panel import Panel
from pytest_gpuleak.units import MIB

_SHARE = 4
_HARMLESS = 8 * MIB  # below this, do not even ask what is free
# (mount point, limit, usage, the part of usage that is only cache) for cgroups v2 and v1
_CGROUPS = {
    "": ("/sys/fs/cgroup", "memory.max", "memory.current", "inactive_file"),
    "memory": (
        "/sys/fs/cgroup/memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        "total_inactive_file",
    ),
}


def _cgroup_room() -> Iterator[int]:
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        for controller in set(controllers.split(",")) & set(_CGROUPS):
            mount, limit, usage, cache = _CGROUPS[controller]
            # Any ancestor can hold the limit, and in a container ours is the mount point.
            for level in (Path(path), *Path(path).parents):
                folder = Path(f"{mount}{level}")
                with suppress(OSError, ValueError):
                    room = int((folder / limit).read_text()) - int((folder / usage).read_text())
                    words = (folder / "memory.stat").read_text().split()
                    yield room + (int(words[words.index(cache) + 1]) if cache in words else 0)


def _limit_room() -> Iterator[int]:
    if sys.platform == "linux":
        import resource

        used = psutil.Process().memory_info()
        for limit, size in ((resource.RLIMIT_AS, used.vms), (resource.RLIMIT_DATA, used.data)):
            if (soft := resource.getrlimit(limit)[0]) != resource.RLIM_INFINITY:
                yield soft - size


def free_on_host() -> int:
    rooms = [psutil.virtual_memory().available, *_limit_room()]
    with suppress(OSError, ValueError):
        rooms += _cgroup_room()
    return max(0, int(min(rooms)))


def budget_of(channel: Channel) -> str | None:
    if channel.unit != "bytes" or channel.layer is Layer.SHARED:
        return None
    return "device" if channel.kind == "device" else "host"


class Danger(NamedTuple):
    grown: int
    free: int
    repeated: bool  # more than one run grew like this


class Headroom:
    def __init__(self, panel: Panel, max_growth: int | None) -> None:
        self._panel, self._max_growth = panel, max_growth
        self._first_run: dict[str, int] = {}

    def note_first_run(self, before: Mapping[Channel, int], after: Samples) -> None:
        for channel in before.keys() & after.keys():
            if budget := budget_of(channel):
                kept = after[channel][-1] - before[channel]
                self._first_run[budget] = max(kept, self._first_run.get(budget, 0))

    def _free(self, budget: str) -> int:
        on_devices = self._panel.each(lambda source: source.free_bytes(), self._panel.awake())
        known = [free for free in on_devices if free is not None and budget == "device"]
        return min(known) if known else free_on_host()

    def fits(self, per_run: Mapping[Channel, float], runs: int) -> bool:
        return all(
            2 * rate * runs < self._free(budget)
            for channel, rate in per_run.items()
            if (budget := budget_of(channel)) and rate * runs > _HARMLESS
        )

    def danger(self, samples: Samples) -> Danger | None:
        """Whether the next run would pass the limit, or fill what is free."""
        for budget in ("host", "device"):
            series = [s for channel, s in samples.items() if budget_of(channel) == budget]
            # Maps can leap where another malloc reserves ahead; with equals, prefer the exact.
            worst = max(series, key=lambda s: s[-1] - s[0], default=None)
            if worst is None:
                continue
            first, grown = self._first_run.get(budget, 0), worst[-1] - worst[0]
            step = max(steps_of(worst[-4:]), default=first if budget == "host" else 0)
            if grown + step <= min(_HARMLESS, self._max_growth or _HARMLESS) or step <= 0:
                continue
            free = self._free(budget)
            workers = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT") or 1)
            limit = self._max_growth
            if limit is None:
                limit = (free + grown) // (_SHARE * workers)
            alike = sum(other >= step / 4 for other in steps_of(worst))
            repeated = alike >= 2 or (alike == 1 and abs(first - step) <= step / 4)
            if (repeated and grown + step > limit) or step * 1.2 > free:
                return Danger(grown, free, repeated)
        return None
