"""What repeats may use up: a quarter of what was free, for all tests together."""

from __future__ import annotations

import os
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from math import inf
from pathlib import Path
from time import monotonic
from typing import NamedTuple

import psutil

from pytest_gpuleak.meters.base import Capacity, Channel, Layer
from pytest_gpuleak.meters.meter_set import MeterSet
from pytest_gpuleak.model import Result
from pytest_gpuleak.sampling.trend import steps_of
from pytest_gpuleak.units import MIB, format_amount

_SHARE = 4
_ADDRESS_SPACE = "address space"  # a resource of its own only where the system does not limit it
_HOST = ("host", _ADDRESS_SPACE)
_STRICT_OVERCOMMIT = "2"
# One test may take half of what is left of the share. Once earlier tests have used plenty, the rest
# is divided by the number of waits that may follow, so that each gets the runs for its verdict.
_FEWEST_PARTS, _MOST_PARTS, _PLENTY = 2, 16, 1 / 4
_HARMLESS_BYTES = 8 * MIB  # below this, do not even ask what is free
_EVIDENCE_RUNS = 6  # that a test gets even when the allowance is spent
_ANSWER_SECONDS = 0.1  # for which an answer to what is free is good
_SPARE = 1.2  # a run needs this many times what it keeps
_ALIKE = 1 / 4  # steps that are at least this part of the largest are alike
# The files of the limit and the usage, and the prefix of the figures, for cgroups v2 and v1.
_CGROUPS = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def _cgroup_room() -> Iterator[int]:
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        for controller in set(controllers.split(",")) & set(_CGROUPS):
            limit, usage, prefix = _CGROUPS[controller]
            caches = f"{prefix}inactive_file", f"{prefix}active_file"
            # Any ancestor can hold the limit, and in a container ours is the mount point.
            for level in (Path(path), *Path(path).parents):
                folder = Path(f"/sys/fs/cgroup/{controller}{level}")
                with suppress(OSError, ValueError):
                    room = int((folder / limit).read_text()) - int((folder / usage).read_text())
                    words = (folder / "memory.stat").read_text().split()
                    figures = dict(zip(words[::2], words[1::2], strict=True))
                    yield room + sum(int(figures.get(cache, 0)) for cache in caches)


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


def _is_address_space_limited() -> bool:
    with suppress(OSError):
        if Path("/proc/sys/vm/overcommit_memory").read_text().strip() == _STRICT_OVERCOMMIT:
            return True
    return bool(list(_limit_room()))


def rates_of(result: Result) -> dict[str, float]:
    """What each run of it uses up, by resource."""
    return {"host" if what == "pinned" else what: n for what, n in result.amounts().items()}


class Danger(NamedTuple):
    """Why there must be no further run."""

    is_urgent: bool  # else the session has only had its share
    detail: str
    runaway: int = 0  # bytes that several runs alike have added


class Allowance:
    """The session's share of each resource, and how much of it repeats have used."""

    def __init__(self, meters: MeterSet, workers: int) -> None:
        self._meters, self._workers = meters, workers
        self._used: Counter[str] = Counter()  # by the repeats of earlier tests
        self._parts = _MOST_PARTS  # any test that is still to run may need a wait
        self._answers: dict[str, tuple[float, float, int]] = {}
        self._folders = [tempfile.gettempdir(), os.getcwd(), "/dev/shm"]
        self._resource_of_mappings = "host" if _is_address_space_limited() else _ADDRESS_SPACE

    def resource_of(self, channel: Channel) -> str | None:
        """What growth on a channel uses up.

        A mapping, such as a thread's stack, takes memory only as it is touched, and the resident
        set shows that.
        """
        if channel.layer is Layer.SHARED or channel.accepted:
            return None
        if channel.is_address_space:
            return self._resource_of_mappings
        return channel.what if channel.kind in ("device", "handles") else "host"

    def free(self, resource: str) -> float:
        """Infinite where nothing knows of a limit."""
        if resource in _HOST:
            return free_on_host()
        if resource in self._folders:
            return shutil.disk_usage(resource).free
        answers = self._meters.each(self._meters.awake(Capacity), lambda m: m.free(resource))
        known = [free for free in answers if free is not None]
        return min(known, default=free_on_host() if resource == "device" else inf)

    def _free_by_now(self, resource: str, grown: int) -> float:
        """Asking takes a millisecond, so between two questions go by what was added since."""
        asked, free, grown_then = self._answers.get(resource, (-inf, inf, 0))
        if monotonic() - asked > _ANSWER_SECONDS or grown < grown_then:
            free, grown_then = self.free(resource), grown
            self._answers[resource] = monotonic(), free, grown
        return free - (grown - grown_then)

    def disk_levels(self) -> dict[str, int]:
        """Bytes in use on the disks that a test is likely to write to."""
        levels = {}
        for folder in self._folders:
            with suppress(OSError):
                levels[folder] = -shutil.disk_usage(folder).free
        return levels

    def charge(self, grown: Mapping[str, int]) -> None:
        """Note what one test's repeats have added, by resource."""
        self._answers.clear()
        self._used.update({resource: size for resource, size in grown.items() if size > 0})
        del self._used[_ADDRESS_SPACE]  # mappings leave later tests all the room they had

    def divide_among(self, waits: int) -> None:
        """Note that only so many waits are left, the next one included, so each may take more."""
        self._parts = max(_FEWEST_PARTS, min(waits, _MOST_PARTS))

    def _harmless(self, resource: str) -> int:
        """A count of handles never is."""
        return _HARMLESS_BYTES if resource in (*_HOST, "device", *self._folders) else 0

    def fits(self, per_run: Mapping[str, float], runs: int) -> bool:
        """Whether so many more runs would leave half of what is free."""
        large = (name for name, rate in per_run.items() if rate * runs > self._harmless(name))
        return all(2 * per_run[name] * runs <= self.free(name) for name in large)

    def danger(
        self, resource: str, samples: Sequence[int], grown: int, first: int, max_growth: int | None
    ) -> Danger | None:
        """Whether the next run would fill what is free, or pass a limit.

        `grown` is what this test's repeats have added, and `first` what its own run did.
        """
        is_memory, harmless = resource in (*_HOST, "device"), self._harmless(resource)
        step = max(steps_of(samples[-4:]), default=0 if resource == "device" else first)
        own_limit = max_growth if is_memory else None
        if step <= 0 or grown + step <= min(harmless, own_limit or inf):
            return None
        free = self._free_by_now(resource, grown)
        alike = sum(other >= step * _ALIKE for other in steps_of(samples))
        repeated = alike >= 2 or (alike == 1 and abs(first - step) <= step * _ALIKE)
        share = (free + grown + self._used[resource]) / (_SHARE * self._workers)
        runaway = grown if repeated and resource not in self._folders else 0
        if step * _SPARE > free or (repeated and grown + step > (own_limit or share)):
            room = format_amount(free, "bytes" if harmless else "count")
            room += "" if is_memory else f" of {resource}"
            detail = f"another run might not fit in the {room} that is free"
            return Danger(True, detail, runaway)
        used = self._used[resource]
        left = (share - used) / (_FEWEST_PARTS if used < share * _PLENTY else self._parts)
        if own_limit is None and len(samples) > _EVIDENCE_RUNS and grown + step > left:
            return Danger(False, "")
        return None
