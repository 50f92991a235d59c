"""This process's children, and the growth of those that live on."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from contextlib import suppress

import psutil

from pytest_gpuleak.meters.support import process

HOLDER = "a child process that outlives the test"
_listdir = os.listdir  # a test's mock may be in place when we sample


def threads(pid: int) -> list[int]:
    """Return the ids of a process's threads; none if it has just ended."""
    try:
        return list(map(int, _listdir(f"/proc/{pid}/task")))
    except OSError:
        return []


def processor_time(pid: int) -> int | None:
    """Return the nanoseconds for which a process's threads have run; None if that is not known."""
    with suppress(OSError, IndexError):
        files = [f"/proc/{pid}/task/{thread}/schedstat" for thread in threads(pid)]
        return sum(int(process.read_file(file).split()[0]) for file in files) or None
    return None


def _of(pid: int) -> list[int]:
    found: list[int] = []
    for thread in threads(pid):
        with suppress(OSError):  # it has just ended
            found += map(int, process.read_file(f"/proc/{pid}/task/{thread}/children").split())
    return found


def _has_any() -> bool:
    """One system call, which reaps nothing."""
    try:
        if sys.platform == "linux":
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def descendants() -> list[int]:
    """The ids of children and their children, also of those that ended and were not waited for."""
    if not _has_any():
        return []
    if not os.access("/proc/thread-self/children", os.R_OK):  # psutil has to list every process
        return [child.pid for child in psutil.Process().children(recursive=True)]
    found = _of(os.getpid())
    for pid in found:
        found += _of(pid)
    return found


class Growth:
    """Adds up what each living child has gained since it was first read."""

    def __init__(self) -> None:
        self._first: dict[int, int] = {}

    def add(self, sizes: Mapping[int, int]) -> int:
        self._first = {pid: self._first.get(pid, size) for pid, size in sizes.items()}
        return sum(sizes.values()) - sum(self._first.values())
