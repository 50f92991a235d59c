"""Noticing that a test started another process, whose memory no meter watches."""

from __future__ import annotations

import sys

from pytest_gpuleak.meters.support import process


class Children:
    def __init__(self) -> None:
        self._before = self._look()

    @staticmethod
    def _look() -> tuple[int, set[int]]:
        """A figure that moves when a child is reaped, and the children not yet reaped."""
        reaped = 0
        if sys.platform != "win32":
            import resource

            reaped = resource.getrusage(resource.RUSAGE_CHILDREN).ru_minflt
        try:
            return reaped, set(map(int, process.read_file("/proc/thread-self/children").split()))
        except OSError:
            # Asking psutil means listing every process, which is too slow for each test.
            multiprocessing = sys.modules.get("multiprocessing.process")
            subprocess = sys.modules.get("subprocess")
            known = [
                *getattr(multiprocessing, "_children", ()),
                *(getattr(subprocess, "_active", None) or ()),
            ]
            return reaped, {child.pid for child in known}

    def were_started(self) -> bool:
        reaped, alive = self._look()
        return reaped != self._before[0] or bool(alive - self._before[1])
