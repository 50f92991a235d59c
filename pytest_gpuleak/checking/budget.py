"""The time and the memory that one check may use. No other part of a check reads the clock."""

from __future__ import annotations

from array import array
from collections.abc import Iterator
from enum import Enum
from time import perf_counter, sleep

from pytest_gpuleak.checking.session import Session
from pytest_gpuleak.meters.support import process
from pytest_gpuleak.sampling.sampler import Column, Sampler
from pytest_gpuleak.settings import MARKED_MIN_RUNS, Settings

BUDGET_SPENT = "the time budget for repeats (--gpuleak-budget) was spent"
_LONGEST_RUN = 10  # times the first, after which a repeat counts as blocked
_RUNS_BEFORE_DISKS = 4  # a test that is clean sooner has written little
_CHEAP_PART = 20  # of max_time
_SEARCH_PART = 4  # of max_time, which is all that searches of the heap may take from the wait
_LATEST = 8  # samples that the allowance looks at
_SHORTEST_RUN = 1e-6  # seconds
_SCHEDULER_GOOD_FOR = 0.005  # seconds: in less, little can have been spent waiting


class End(Enum):
    """Why there can be no more measured runs, however many the settings allow."""

    TIME = "the time limit"
    SAFETY = "the memory-safety stop"
    ALLOWANCE = "the memory-safety stop, at the session's allowance for repeats"
    BUDGET = "the time budget"
    FAILURE = "a repeat that failed"
    PROGRAM = "the end of the loop"

    @property
    def allows_traced_runs(self) -> bool:
        return self in (End.TIME, End.SAFETY, End.ALLOWANCE)


class _Scheduler:
    asked = seconds_waited = 0.0


def _now() -> float:
    """Return seconds, less those spent waiting for a processor, so a busy machine loses no runs."""
    wall = perf_counter()
    if wall - _Scheduler.asked > _SCHEDULER_GOOD_FOR:
        _Scheduler.asked = wall
        try:
            nanoseconds = int(process.read_file("/proc/self/schedstat").split()[1])
            _Scheduler.seconds_waited = nanoseconds / 1e9
        except (OSError, IndexError):
            _Scheduler.asked = float("inf")
    return wall - _Scheduler.seconds_waited


class Budget:
    """Says whether there may be another run.

    Attributes:
        end: why there may not, with its `detail` for the user.
        runaway: the bytes that a safety stop saw added, by several runs alike.
        seconds_per_run: of the latest run that was not traced.
        longest_run: the seconds after which a repeat counts as blocked.
    """

    def __init__(self, session: Session, settings: Settings, sampler: Sampler, is_fixed: bool):
        """A count of runs `is_fixed` where other processes repeat in step, with no way to agree."""
        self._session, self._settings, self._sampler = session, settings, sampler
        self._is_fixed = is_fixed
        self.end: End | None = None
        self.detail, self.runaway, self.traced_runs = "", 0, 0
        self.seconds_per_run, self.longest_run = _SHORTEST_RUN, settings.max_time
        self._began_on_the_wall = self._began = self._run_began = 0.0
        self._waiting_since = self._reserved = self._searched = 0.0
        self._disks: dict[str, array[int]] = {}

    def begin_run(self) -> None:
        self._run_began = _now()

    def end_run(self) -> None:
        self.seconds_per_run = max(_now() - self._run_began, _SHORTEST_RUN)

    def end_first_run(self) -> None:
        self.end_run()
        self._began_on_the_wall, self._began = perf_counter(), _now()
        self.longest_run = max(self._settings.max_time, _LONGEST_RUN * self.seconds_per_run)

    def reserve_the_last_run(self) -> None:
        """Keep as much time as has passed since `begin_run`, for an explanation at the end."""
        self._reserved = min(_now() - self._run_began, self._settings.max_time / _SEARCH_PART)

    def search(self, step: Iterator[None]) -> None:
        """Take one step of our own search of the heap, whose time hangs on what earlier tests left.

        Only so much of that comes out of the wait, or those tests would decide this one's verdict.
        """
        began, most = _now(), self._settings.max_time / _SEARCH_PART
        try:
            next(step)
        finally:
            earlier, self._searched = self._searched, self._searched + _now() - began
            if self._waiting_since:
                self._waiting_since += max(self._searched, most) - max(earlier, most)

    @property
    def is_explaining_cheap(self) -> bool:
        return self._reserved * _CHEAP_PART < self._settings.max_time

    def seconds_spent(self) -> float:
        """Return the time since the first run ended."""
        return _now() - self._began

    def session_seconds_left(self) -> float:
        return self._session.budget - (perf_counter() - self._began_on_the_wall)

    def runs_left(self) -> float:
        """Return how many more runs the time allows."""
        waited = _now() - self._waiting_since if self._waiting_since else 0
        seconds = self._settings.max_time - waited - self._reserved
        return min(seconds, self.session_seconds_left()) / self.seconds_per_run

    def runs_in_max_time(self) -> float:
        return self._settings.max_time / self.seconds_per_run

    def pause_until(self, seconds: float) -> bool:
        """Sleep until the check has lasted so long, as time allows. Return whether it slept."""
        pause = min(seconds - self.seconds_spent(), (self.runs_left() - 2) * self.seconds_per_run)
        if pause > 0:
            sleep(pause)
        return pause > 0

    def stop(self, end: End, detail: str = "") -> None:
        self.end, self.detail = end, detail

    def start_afresh(self) -> None:
        """Forget what ended the runs, since the growth that did has turned out to be garbage."""
        self.end, self.detail, self.runaway = None, "", 0
        self._waiting_since = 0

    def update(self, measured: int) -> None:
        """End the runs if another would be unsafe, or take more time than there is."""
        settings = self._settings
        if self.end or self._is_fixed:
            return
        if self.session_seconds_left() < self.seconds_per_run:
            self.stop(End.BUDGET, BUDGET_SPENT)
        elif measured >= settings.min_runs and not settings.runs:
            self._waiting_since = self._waiting_since or _now()
            if self.runs_left() < 1:
                self.stop(End.TIME)
        has_enough_runs = measured >= min(settings.fewest_runs, MARKED_MIN_RUNS)  # for a verdict
        for resource, usage in self._usage().items():
            danger = self._session.allowance.danger(resource, *usage, settings.max_growth)
            if danger and (danger.is_urgent or has_enough_runs):
                self.stop(End.SAFETY if danger.is_urgent else End.ALLOWANCE, danger.detail)
                self.runaway = danger.runaway
                if danger.is_urgent:
                    return

    def note_disks(self, measured: int) -> bool:
        """Keep the disks' first and latest levels. Return whether that took new storage."""
        if measured < _RUNS_BEFORE_DISKS:
            return False
        is_first = not self._disks
        for folder, level in self._session.allowance.disk_levels().items():
            levels = self._disks.setdefault(folder, array("q", [level]) * _LATEST)
            levels[1:] = array("q", [*levels[2:], level])
        return is_first

    def _usage(self) -> dict[str, tuple[list[int], int, int]]:
        """For each resource: its samples, what the repeats added, and what the first run did."""
        sampler = self._sampler
        usage = {disk: (used.tolist(), used[-1] - used[0], 0) for disk, used in self._disks.items()}
        latest = slice(max(1, sampler.count - _LATEST), sampler.count)
        # The samples leave out traced runs, and a reading has our own snapshots in it.
        runs_per_sampled_run = 1 + self.traced_runs / max(sampler.count - 2, 1)
        largest: dict[str, tuple[tuple[int, int], Column]] = {}
        for channel, column in sampler.columns.items():
            before, after = column.values[0], column.values[1]
            sampled = column.values[sampler.count - 1] - after
            read = sampled - column.figures[Column.OFFSET]
            growth = min(read, round(sampled * runs_per_sampled_run)), after - before
            name = self._session.allowance.resource_of(channel)
            if name and (name not in largest or growth > largest[name][0]):
                largest[name] = growth, column
        for name, (growth, column) in largest.items():
            usage[name] = (column.values[latest].tolist(), *growth)
        return usage

    def charge_the_session(self) -> None:
        """Take what this check has used from what is left for later ones."""
        self._session.budget = self.session_seconds_left()
        usage = self._usage()
        self._session.allowance.charge({name: grown for name, (_, grown, _) in usage.items()})
