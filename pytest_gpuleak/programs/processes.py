"""Watching each process of a program: the first, those that it forks, and the Pythons it starts."""

from __future__ import annotations

import atexit
import os
import re
import sys
import warnings
from collections.abc import Callable, Collection
from contextlib import suppress
from time import monotonic
from typing import Any

from pytest_gpuleak.account import out_of_memory
from pytest_gpuleak.heap import kinds
from pytest_gpuleak.meters import opening
from pytest_gpuleak.meters.meter_set import MeterSet
from pytest_gpuleak.meters.support import children
from pytest_gpuleak.meters.support.imports import AfterImport
from pytest_gpuleak.monitor.monitor import Monitor, Watched
from pytest_gpuleak.programs import finding_steps, own_checks, script
from pytest_gpuleak.programs.counting import Steps
from pytest_gpuleak.programs.job import Job, ProcessReport
from pytest_gpuleak.settings import SettingError

_FIRST_REPORT = 1.0  # seconds: a process that ends sooner leaves none
_REPORT_AFTER = 1 / 10  # of its age, it leaves a new one
_LAST_OF_ALL = -1000  # among the exit priorities of `multiprocessing`


class Process(kinds.Unseen):
    """This process's part in a job. A forked child carries on with the same object.

    Attributes:
        deliver: is given each new report, and whether its causes have changed.
        has_news: says whether one is wanted for another reason.
    """

    current: Process | None = None

    def __init__(self, job: Job, meters: MeterSet) -> None:
        self.job, self.meters, self.steps = job, meters, Steps()
        self.deliver: Callable[[ProcessReport, bool], object] = job.leave
        self.has_news: Callable[[], bool] = bool
        self.named_step: finding_steps.NamedStep | None = None
        self._monitor: Monitor | None = None
        self._filter: Any = None

    def count_steps(self, fail: Callable[[str], None]) -> None:
        """Raises SettingError for a name that cannot be right. `fail` is told of one later."""
        own_checks.count = self.steps.new_count(own_checks)
        if self.job.step:
            self.named_step = finding_steps.NamedStep(self.job.step, self.steps, fail)
        else:
            finding_steps.in_libraries(self.steps)

    def start(self, may_touch_devices: bool = True) -> None:
        job = self.job
        watched = Watched(job.name, job.home, job.epoch, self.steps, own_checks.is_any_under_way)
        self._monitor = Monitor(self.meters, job.settings, watched, may_touch_devices)
        self._began = monotonic()
        self._report_at = self._began + _FIRST_REPORT
        self._told: object = None
        self._monitor.start(self._after_review)
        self._threads_with_ours = len(children.threads(os.getpid()))

    def follow_forks(self) -> None:
        if Process.current:  # `gpuleak run` was itself started by a watched program
            Process.current.leave_the_job()
        Process.current = self
        os.register_at_fork(before=self._before_fork, after_in_child=self._after_fork)
        AfterImport("multiprocessing.util", self._report_at_a_workers_end)

    def _before_fork(self) -> None:
        """Python warns of a fork with threads. Ours, which is safe, must not be why."""
        with suppress(ValueError):
            warnings.filters.remove(self._filter)  # type: ignore[attr-defined]
        has_only_ours = len(children.threads(os.getpid())) <= self._threads_with_ours
        if self._monitor and has_only_ours and sys.version_info >= (3, 12):
            words = re.compile(rf"This process \(pid={os.getpid()}\) is multi-threaded")
            self._filter = "ignore", words, DeprecationWarning, None, 0
            warnings.filters.insert(0, self._filter)  # type: ignore[attr-defined]

    def abandon(self) -> None:
        """In a forked child, to which our thread has not come along."""
        parents, self._monitor = self._monitor, None
        if parents:
            parents.abandon()

    def _after_fork(self) -> None:
        if parents := self._monitor:
            self.deliver, self.has_news = self.job.leave, bool
            with suppress(Exception):
                self.abandon()
                self.steps.start_afresh()
                own_checks.forget()
                self.start(may_touch_devices=not parents.has_used_a_device)
                atexit.register(self.leave_the_job)

    def _report_at_a_workers_end(self, util: Any) -> None:
        """A forked worker of `multiprocessing` runs no exit handlers but that module's own."""

        def arrange(process: Process) -> None:
            util.Finalize(None, process.leave_the_job, exitpriority=_LAST_OF_ALL)

        util.register_after_fork(self, arrange)

    def _what_there_is_to_tell(self) -> object:
        monitor = self._monitor
        return monitor and (monitor.what_there_is_to_tell(), own_checks.causes())

    def report(self, ran_out_of_memory: bool = False) -> ProcessReport:
        assert self._monitor
        result = own_checks.added_to(self._monitor.result(ran_out_of_memory))
        return ProcessReport(result, list(self.meters.statuses.values()))

    def _after_review(self) -> None:
        if self.named_step:
            self.named_step.look_again()
        earlier, self._told = self._told, self._what_there_is_to_tell()
        is_news = self.has_news() or earlier not in (None, self._told)
        if is_news or monotonic() >= self._report_at:
            age = monotonic() - self._began
            self._report_at = monotonic() + max(_FIRST_REPORT, age * _REPORT_AFTER)
            with suppress(OSError):  # the job has ended, or its disk is full
                self.deliver(self.report(), is_news)

    def finish(self, ending: BaseException | None, is_the_first: bool = False) -> ProcessReport:
        assert self._monitor
        self._monitor.finish(names_start_up=is_the_first)
        try:
            report = self.report(ran_out := out_of_memory.is_one(ending))
            report.result.account = out_of_memory.account_of(ending) if ending and ran_out else None
            return report
        finally:
            self._monitor = None

    def stop(self) -> None:
        """End the monitor, if there is one, without a report."""
        monitor, self._monitor = self._monitor, None
        if monitor:
            monitor.finish()

    def leave_the_job(self) -> None:
        """At the end of a process other than the first."""
        with suppress(Exception):
            if self._monitor:
                report = self.finish(getattr(sys, "last_value", None))
                has_lived = monotonic() - self._began > _FIRST_REPORT
                if has_lived or report.result.runs or report.is_telling:
                    self.job.leave(report, is_news=report.is_telling)
            self.steps.unhook()


def watch_a_new_python(earlier_modules: Collection[str]) -> None:
    """Called as that Python starts, before its own program. `earlier_modules` are not ours."""
    job = Job.inherited()
    process = Process(job, opening.open_for_a_program(job.meters))
    with suppress(SettingError):  # this process may be another program altogether
        process.count_steps(fail=lambda message: None)
    process.start()
    process.follow_forks()
    atexit.register(process.leave_the_job)
    is_a_script = not sys.argv[0].startswith("-")
    folders = [os.path.dirname(os.path.realpath(sys.argv[0])) if is_a_script else os.getcwd()]
    script.make_way_for([*folders, os.path.dirname(job.home or "")], earlier_modules)
