"""A clock that a busy machine does not move, so that a test gets the runs of an idle one."""

from __future__ import annotations

from time import perf_counter

from pytest_gpuleak.meters.support import process

_GOOD_FOR = 0.005  # seconds: in less, little can have been spent waiting


class _Waits:
    asked = seconds = 0.0


def now() -> float:
    """Seconds, less those that the main thread has waited for a processor, where Linux tells."""
    wall = perf_counter()
    if wall - _Waits.asked > _GOOD_FOR:
        _Waits.asked = wall
        try:
            _Waits.seconds = int(process.read_file("/proc/self/schedstat").split()[1]) / 1e9
        except (OSError, IndexError):
            _Waits.asked = float("inf")
    return wall - _Waits.seconds
