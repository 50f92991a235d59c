"""The clock of a watched process, and the loop that fills its history."""

from __future__ import annotations

import _thread
from collections.abc import Callable
from time import monotonic
from typing import NamedTuple

from pytest_gpuleak.heap import kinds
from pytest_gpuleak.monitor import pausing
from pytest_gpuleak.monitor.gauges import Gauges
from pytest_gpuleak.monitor.history import History


class Moment(NamedTuple):
    seconds: float
    steps: int


class Sampling(kinds.Unseen):
    """Our thread waits only here, and stops waiting as soon as `stop` is called.

    Attributes:
        levels: for each of the gauges' totals, its start, its peak and its end so far.
    """

    def __init__(self, gauges: Gauges, epoch: float, steps: Callable[[], int]) -> None:
        """`epoch` is when the whole program began, on the system's monotonic clock."""
        self.gauges, self.history = gauges, History()
        self._epoch, self._steps = epoch, steps
        self.levels: dict[str, dict[str, int]] = {}
        self.is_stopped = False
        self._alarm = _thread.allocate_lock()
        self._alarm.acquire()

    def now(self) -> Moment:
        return Moment(monotonic() - self._epoch, self._steps())

    def stop(self) -> None:
        if not self.is_stopped:
            self.is_stopped = True
            self._alarm.release()

    def sleep(self, seconds: float) -> None:
        if not self.is_stopped:
            pausing.wait_with_collections(self._alarm, max(seconds, 0))

    def note_peak(self, total: str, size: int) -> None:
        level = self.levels.setdefault(total, {"start": size, "peak": size, "end": size})
        level["peak"] = max(level["peak"], size)

    def read(self, is_forced: bool = False) -> None:
        if not self.gauges.read(monotonic(), is_forced):
            return
        figures, totals = self.gauges.point(), self.gauges.totals()
        self.history.add(*self.now(), {**figures, **totals})  # type: ignore[dict-item]
        for total, size in totals.items():
            self.note_peak(total, size)
            self.levels[total]["end"] = size

    def read_for(self, seconds: float) -> None:
        """Read each meter whenever it is due, for so long."""
        end = monotonic() + seconds
        while not self.is_stopped and (now := monotonic()) < end:
            self.sleep(min(self.gauges.pools_due, end) - now)
            self.read()
