"""`gpuleak run`: the first process of a program, which also reports for all the others."""

from __future__ import annotations

import argparse
import atexit
import functools
import os
import signal
import sys
import threading
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from pytest_gpuleak import options, settings
from pytest_gpuleak.meters import opening
from pytest_gpuleak.meters.base import Leftovers
from pytest_gpuleak.meters.meter_set import check_names
from pytest_gpuleak.meters.support import requirements
from pytest_gpuleak.model import Finding, MeterStatus, Result
from pytest_gpuleak.native.termination import Termination
from pytest_gpuleak.programs import combining, command, processes, script
from pytest_gpuleak.programs.job import Job, ProcessReport
from pytest_gpuleak.programs.reporting import Reporter
from pytest_gpuleak.ranks import channels, crew, launchers, merging
from pytest_gpuleak.report import text
from pytest_gpuleak.settings import SettingError

_SECONDS_FOR_OTHER_RANKS = 120


def _status_of(ending: BaseException | None) -> int:
    """Also shows the exception, as Python would."""
    if isinstance(ending, SystemExit):
        if ending.code is None or isinstance(ending.code, int):
            return ending.code or 0
        print(ending.code, file=sys.stderr)
    elif ending:
        try:
            sys.excepthook(type(ending), ending, ending.__traceback__)
        except SystemExit as exit_of_the_hook:
            return _status_of(exit_of_the_hook)
        except BaseException as error:
            sys.__excepthook__(type(error), error, error.__traceback__)
            sys.__excepthook__(type(ending), ending, ending.__traceback__)
    return 128 + signal.SIGINT if isinstance(ending, KeyboardInterrupt) else int(bool(ending))


def _wait_for_the_threads() -> None:
    """Wait as Python does at its exit, since threads are part of the program."""
    with suppress(KeyboardInterrupt):
        threading._shutdown()  # type: ignore[attr-defined]


def _has_workers_to_join() -> bool:
    workers = sys.modules.get("multiprocessing.process")
    return workers is not None and not all(one.daemon for one in workers.active_children())


class WatchedRun:
    """Creating it raises SettingError or FileError for bad input, and runs none of the program."""

    def __init__(self, given: argparse.Namespace, earlier_modules: Collection[str]) -> None:
        """`earlier_modules` were imported before any of ours."""
        written = {name: getattr(given, name) for name in options.PER_TEST}
        self._settings = settings.resolve(settings.parse(written, command.flag))
        name, *arguments = given.program[given.program[:1] == ["--"] :] or [""]
        if not name:
            raise SettingError("name a script, or a module after -m")
        self._reporter, self._pid = Reporter(given), os.getpid()
        self._meters = meters = opening.open_for_a_program(given.meters or "")
        check_names("--require", self._reporter.required, meters.sources)
        requirements.check_possible(self._reporter.required, meters)
        self._script = script.Script(name, given.is_module, arguments)
        script.make_way_for(sys.path[:1], earlier_modules)
        step = given.step and self._script.name_of_step(given.step)
        self._job = Job(name, self._script.file, written, given.meters or "", step)
        self._process = processes.Process(self._job, meters)
        self._process.count_steps(self._refuse)
        if self._process.named_step:
            self._process.named_step.prepare(self._script.tree)
        meters.each(meters.working(Leftovers), lambda meter: meter.owner(name))
        self._own: ProcessReport | None = None  # this process's final report
        self._has_reported = False

    def _refuse(self, message: str) -> None:
        self._reporter.log.say(f"error: {text.printable(message)}")
        raise SystemExit(command.USAGE_ERROR)

    def _with_other_processes(self, own: ProcessReport) -> tuple[Result, list[MeterStatus]]:
        reports = [own, *self._job.reports()]
        result = combining.of_processes([report.result for report in reports])
        result.file = None if self._script.is_module else self._script.name
        result.notes += self._job.unwatched()
        return result, [meter for report in reports for meter in report.meters]

    def _report_so_far(self, own: ProcessReport, is_news: bool) -> None:
        if is_news or self._reporter.is_a_refresh_due():
            self._reporter.so_far(*self._with_other_processes(own))

    def _leftovers(self) -> list[Finding]:
        meters, allowed = self._meters, self._settings.allow
        found = meters.each(
            meters.working(Leftovers),
            lambda meter: list(meter.leftovers(lambda _, handle: handle.lower() in allowed)),
        )
        return [finding for some in found for _, finding in some]

    def _with_other_ranks(self, own: Result) -> Result:
        log = self._reporter.log
        try:
            if joined := crew.join(log.descriptor(), _SECONDS_FOR_OTHER_RANKS):
                said = joined.exchange("its end", own.to_json(), _SECONDS_FOR_OTHER_RANKS)
                results = list(map(Result.from_json, said))
                return merging.merged(combining.in_one_unit(results))
        except (OSError, RuntimeError, crew.ApartError) as error:
            log.say(f"this verdict is for this rank alone: {error or 'another did not end'}")
        return own

    def _judge_this_process(self, ending: BaseException | None) -> ProcessReport:
        """Do it once, and before any exit handler, which may free what has leaked."""
        if self._own is None:
            self._own = self._process.finish(ending, is_the_first=True)
            self._own.result.findings += self._leftovers()
        return self._own

    def _join_the_workers(self, own: ProcessReport) -> None:
        """`multiprocessing` joins them in an exit handler, after others that may stop them.

        Meanwhile the monitor runs again, only to pass on the causes that the workers find.
        """
        self._process.deliver = lambda _, is_news: self._report_so_far(own, is_news)
        with suppress(RuntimeError):  # no thread can be started
            self._process.start()
        with suppress(KeyboardInterrupt):
            atexit._run_exitfuncs()

    def _conclude(self, ending: BaseException | None) -> None:
        own = self._judge_this_process(ending)
        self._process.stop()
        self._result, self._statuses = self._with_other_processes(own)
        if self._job.step and not self._result.runs:
            self._result.notes.append(f"No call of {self._job.step} was counted")
        self._meters.close()
        self._job.remove()

    def _report(self, cut_short_by: str, is_silent: bool = False) -> bool:
        self._has_reported = True
        return self._reporter.at_the_end(self._result, self._statuses, cut_short_by, is_silent)

    def _on_termination(self) -> None:
        if not self._has_reported:
            if not hasattr(self, "_result"):
                self._conclude(None)
            self._report("SIGTERM")

    def _catch_termination(self) -> Termination:
        """A server that handles SIGTERM puts the default back, and then raises it again."""
        termination, set_handler = Termination(self._on_termination), signal.signal

        @functools.wraps(set_handler)
        def set_and_renew(signalnum: int, handler: Any) -> Any:
            earlier = set_handler(signalnum, handler)
            if signalnum == signal.SIGTERM and termination.is_open and os.getpid() == self._pid:
                termination.renew()
            return earlier

        signal.signal = set_and_renew
        return termination

    def run(self) -> int:
        """Return the exit status."""
        self._job.create()
        self._job.hand_down()
        self._process.deliver, self._process.has_news = self._report_so_far, self._job.has_news
        self._process.start()
        self._process.follow_forks()
        termination = self._catch_termination()
        ending = self._script.run()
        status = _status_of(ending)
        if os.getpid() != self._pid:  # a forked child has come to the script's end
            return status
        try:
            status = self._end(ending, status, termination)
        finally:
            self._process.steps.unhook()
            termination.close()
        if type(ending) is KeyboardInterrupt and status == 128 + signal.SIGINT:
            # Python then ends by the signal itself, which is what stops a shell's loop.
            sys.excepthook = lambda *shown_already: None
            raise ending
        return status

    def _end(self, ending: BaseException | None, status: int, termination: Termination) -> int:
        if launchers.rank() is not None:
            channels.prepare_for_use_at_exit()
        _wait_for_the_threads()
        if _has_workers_to_join():
            with termination:
                own = self._judge_this_process(ending)
            self._join_the_workers(own)
        with suppress(Exception):
            sys.stdout.flush()
        with termination:
            self._conclude(ending)
        if not status:
            self._result = self._with_other_ranks(self._result)
        crashed = ending and not isinstance(ending, SystemExit)
        with termination:
            is_silent = not status and bool(launchers.rank())
            fails = self._report(type(ending).__name__ if crashed else "", is_silent)
        return status or int(fails)
