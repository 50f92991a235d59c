"""The memory of child processes that live on, such as the workers of a pool."""

from __future__ import annotations

import mmap
import os
from collections.abc import Iterable
from contextlib import suppress

import psutil

from pytest_gpuleak.meters.base import CHILDREN, Advisor, Channel, Layer, Reading
from pytest_gpuleak.meters.support import children, workers
from pytest_gpuleak.units import KIB

RESIDENT = Channel(
    "children",
    "child processes",
    "host",
    Layer.SYSTEM,
    CHILDREN,
    resolution=mmap.PAGESIZE,
    wander=16 * KIB,
    held_by=children.HOLDER,
)
LIVE = {
    "host": Channel("children", "heap of child processes", "host", Layer.LIVE, CHILDREN),
    "device": Channel("children", "pools of child processes", "device", Layer.LIVE, CHILDREN),
}
_MUCH_OF_THE_WORK = 1 / 4
_times = os.times  # a test's mock may be in place when we look


class Children(Advisor):
    """Exact meters inside the children of `multiprocessing`, and the resident size of all.

    Attributes:
        coarse_bytes: resident in those that work, and that no exact meter reads.
    """

    name = "children"
    kind = "host"
    resolution = mmap.PAGESIZE
    waits_for = "no child process outlived a test"

    def open(self) -> None:
        self._growth = {channel: children.Growth() for channel in (RESIDENT, *LIVE.values())}
        self.workers, self.coarse_bytes = workers.Workers(), 0
        self._is_watching = False
        self.begin()

    def close(self) -> None:
        self.workers.close()

    def begin(self) -> None:
        self._times_before = _times()
        self._first_work: dict[int, int | None] = {}

    def start(self) -> None:
        self._is_watching = True

    def stop(self) -> None:
        self._is_watching = False
        if self.workers.asked:
            self.workers.end_check()

    def _has_worked(self, pid: int) -> bool:
        """Return whether it has run since this check first saw it. One that sleeps cannot leak."""
        work = children.processor_time(pid)
        return work is None or work != self._first_work.setdefault(pid, work)

    def read(self) -> Iterable[Reading]:
        self.coarse_bytes = 0
        if not (pids := children.descendants()):
            return ()
        sizes: dict[Channel, dict[int, int]] = {channel: {} for channel in self._growth}
        for pid in self.workers.listening() if self._is_watching else ():
            for place, size in (self.workers.ask(pid, "read") or {}).items():
                sizes[LIVE[place]][pid] = size
        for pid in set(pids) - workers.helpers():
            with suppress(psutil.Error):
                memory = psutil.Process(pid).memory_info()
                if memory.rss:  # else it has ended
                    own = sizes[RESIDENT][pid] = memory.rss - getattr(memory, "shared", 0)
                    if pid not in sizes[LIVE["host"]] and self._has_worked(pid):
                        self.coarse_bytes += own
        return [(c, self._growth[c].add(by_pid)) for c, by_pid in sizes.items() if by_pid]

    def blind_spot(self) -> str | None:
        spent = [now - then for now, then in zip(_times(), self._times_before, strict=True)]
        if sum(spent[2:4]) > _MUCH_OF_THE_WORK * sum(spent[:4]):
            return "It works in child processes that it starts and ends: they were not measured"
        return None


SOURCES = [Children]
