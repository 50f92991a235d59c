"""The process's descriptors, threads and child processes."""

from __future__ import annotations

import _thread
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from time import sleep

import psutil

from pytest_gpuleak.meters.base import (
    Advisor,
    Block,
    Capacity,
    Channel,
    Layer,
    Reading,
    Trace,
    Tracer,
    UnavailableError,
)
from pytest_gpuleak.meters.support import children, process
from pytest_gpuleak.units import KIB, MIB


def _handles(name: str, footprint: int, held_by: str) -> Channel:
    plain = Channel("os", f"os.{name}", "handles", Layer.LIVE, "os", footprint=footprint)
    return plain._replace(lingers=name != "fd", held_by=held_by)


_THREADS = _handles("thread", 80 * MIB, "")  # its stack and its arena
_PROCESSES = _handles("process", 16 * KIB, "the process itself, until it ends and is waited for")
_DESCRIPTORS = _handles("fd", 64 * KIB, "the process, until it is closed")
_ADVICE = {
    _THREADS: "Join the thread, or shut down its pool",
    _PROCESSES: "End the process and wait for it, or close and join its pool",
}
_OF_NATIVE_THREADS = "Native code starts these threads: release the device or pool that has them"
_PAUSE, _MOST_PAUSES = 0.001, 20  # in one check, for threads that are just ending
_listdir, _stat = os.listdir, os.stat  # a test's mock may be in place when we sample


def _threads() -> int:
    return _stat("/proc/self/task").st_nlink - 2


def _descriptors() -> int:
    """Linux gives their number as the folder's size from 6.2 on."""
    return _stat("/proc/self/fd").st_size or len(_listdir("/proc/self/fd")) - 1


def _processes() -> int:
    return len(children.descendants())


def _tasks_left_in_cgroup() -> int | None:
    with suppress(OSError, ValueError):
        most, now = (process.read_file(f"/sys/fs/cgroup/pids.{n}") for n in ("max", "current"))
        return int(most) - int(now)
    return None


def _ids(channel: Channel) -> set[object]:
    if channel == _PROCESSES:
        return set(children.descendants())
    if channel == _THREADS:
        return set(_listdir("/proc/self/task"))
    found: set[object] = set()
    for number in _listdir("/proc/self/fd"):
        with suppress(OSError):  # the listing's own
            found.add((number, _stat(f"/proc/self/fd/{number}").st_ino))
    return found


class _Births:
    """Gives a serial number to each handle that has appeared since the last look.

    `serial` is called between all lines of a test, and a leak may have left thousands of handles.
    So it lists them only when their number has changed.
    """

    def __init__(self, channel: Channel, count: Callable[[], int]) -> None:
        self._channel, self._count, self._serial = channel, count, 0
        self._last_count = count()
        self._serials = dict.fromkeys(_ids(channel), 0)

    def _number_new_handles(self) -> None:
        alive = _ids(self._channel)
        if any(handle not in self._serials for handle in alive):
            self._serial += 1
        self._serials = {handle: self._serials.get(handle, self._serial) for handle in alive}

    def serial(self) -> int:
        count = self._count()
        if count != self._last_count:
            self._last_count = count
            self._number_new_handles()
        return self._serial

    def survivors(self) -> list[Block]:
        self._number_new_handles()
        return [Block((), 1, serial=serial) for serial in self._serials.values() if serial]


class OsHandles(Capacity, Tracer, Advisor):
    name = "os"
    kind = "handles"
    on_device = False

    def open(self) -> None:
        if sys.platform != "linux":
            raise UnavailableError("it needs Linux's /proc")
        self._counts_links = _threads() == len(_listdir("/proc/self/task"))
        self._last, self._pauses = self._count_threads(), 0
        self._python_threads = _thread._count()

    def _count_threads(self) -> int:
        return _threads() if self._counts_links else len(_listdir("/proc/self/task"))

    def probe(self) -> bool:
        return False

    def begin(self) -> None:
        self._pauses, self._python_threads = _MOST_PAUSES, _thread._count()

    def settle(self) -> None:
        """The kernel still counts a thread for a moment after it has been joined."""
        while self._pauses and self._count_threads() > self._last:
            self._pauses -= 1
            sleep(_PAUSE)
            if not self._pauses % 4:
                break

    def read(self) -> Iterable[Reading]:
        self._last = self._count_threads()
        return [
            (_THREADS, self._last),
            (_PROCESSES, _processes()),
            (_DESCRIPTORS, _descriptors()),
        ]

    def free(self, resource: str) -> int | None:
        if not resource.startswith("os."):
            return None
        limits = psutil.Process().rlimit
        if resource == _DESCRIPTORS.label:
            return limits(psutil.RLIMIT_NOFILE)[0] - _descriptors()
        tasks = int(process.read_file("/proc/loadavg").split()[3].partition(b"/")[2])
        most = [int(process.read_file(f"/proc/sys/kernel/{n}")) for n in ("threads-max", "pid_max")]
        most += [soft for soft in limits(psutil.RLIMIT_NPROC)[:1] if soft > 0]
        rooms = [limit - tasks for limit in most] + [_tasks_left_in_cgroup()]
        if resource == _PROCESSES.label:  # each may come to need as much memory as this one
            rooms.append(psutil.virtual_memory().available // psutil.Process().memory_info().rss)
        return max(1, min(room for room in rooms if room is not None))

    @contextmanager
    def trace(self, channel: Channel) -> Iterator[Trace]:
        counts = {_THREADS: self._count_threads, _PROCESSES: _processes, _DESCRIPTORS: _descriptors}
        births = _Births(channel, counts[channel])
        yield Trace(births.survivors, births.serial)

    def advice(self, channel: Channel) -> str | None:
        # One new Python thread is no leak: it may be a pool's, that the first run started.
        is_native = channel == _THREADS and _thread._count() <= self._python_threads + 1
        return _OF_NATIVE_THREADS if is_native else _ADVICE.get(channel)


SOURCES = [OsHandles]
