"""`python -m pytest_gpuleak run`: watching a program that nobody edits."""

from __future__ import annotations

import argparse
import functools
import os
import signal
import sys
import threading
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from pytest_gpuleak import api, options, settings, units
from pytest_gpuleak.checking.session import Session
from pytest_gpuleak.meters.base import Leftovers
from pytest_gpuleak.meters.meter_set import check_names
from pytest_gpuleak.meters.support import requirements
from pytest_gpuleak.model import Cause, Result
from pytest_gpuleak.native.termination import Termination
from pytest_gpuleak.programs import command, finding_steps
from pytest_gpuleak.programs.holding import holders
from pytest_gpuleak.programs.hooking import Stepper
from pytest_gpuleak.programs.script import Script
from pytest_gpuleak.programs.watching import Program, Watch
from pytest_gpuleak.ranks import channels, crew, launchers, merging
from pytest_gpuleak.report import files, html_report, ignore, json_report, terminal, text
from pytest_gpuleak.report.baseline import Baseline
from pytest_gpuleak.report.run import Run
from pytest_gpuleak.settings import SettingError

USAGE_ERROR = 4
_SECONDS_FOR_OTHER_RANKS = 120
_HOW_TO_NAME_ONE = "name the function that makes one, as in --step __main__.train_step"


def _status_of(ending: BaseException | None) -> int:
    """Also shows the exception, as Python would."""
    if isinstance(ending, SystemExit):
        if ending.code is None or isinstance(ending.code, int):
            return ending.code or 0
        print(ending.code, file=sys.stderr)
    elif ending:
        sys.excepthook(type(ending), ending, ending.__traceback__)
    return 128 + signal.SIGINT if isinstance(ending, KeyboardInterrupt) else int(bool(ending))


class _Job:
    """Creating it raises SettingError or FileError for bad input."""

    def __init__(self, given: argparse.Namespace) -> None:
        self._given, self._log, self._pid = given, os.dup(2), os.getpid()
        own = settings.parse(
            {name: getattr(given, name) for name in options.PER_TEST}, command.flag
        )
        self._settings = settings.resolve(own, marked=True)
        name, *arguments = given.program[given.program[:1] == ["--"] :] or [""]
        if not name:
            raise SettingError("name a script, or a module after -m")
        if given.update_baseline and not given.baseline:
            raise SettingError("--update-baseline needs --baseline FILE")
        self._files = {
            option: Path(os.path.abspath(path))
            for option in ("json", "html", "baseline")
            if (path := getattr(given, option))
        }
        for option in (o for o in self._files if o != "baseline" or given.update_baseline):
            files.require_writable(self._files[option], command.flag(option))
        baseline = self._files.get("baseline")
        self._baseline = Baseline(baseline, given.update_baseline) if baseline else None
        self._meters = api.open_meters(given.meters or ())
        self._required = units.parse_list(given.require or "")
        check_names("--require", self._required, self._meters.sources)
        requirements.check_possible(self._required, self._meters)
        self._stepper = Stepper(self._step)
        if not given.step:
            finding_steps.in_libraries(self._stepper)
        self._script = Script(name, given.is_module, arguments)
        if given.step:
            step = finding_steps.NamedStep(given.step, self._stepper, self._refuse)
            step.prepare(self._script.tree, self._script.module_name)
        self._session = Session(self._meters, self._accepts)
        program = Program(name, self._script.file)
        self._watch = Watch(self._session, self._settings, program, self._announce)
        self._meters.each(self._meters.working(Leftovers), lambda meter: meter.owner(name))
        self._termination, self._has_reported = self._catch_termination(), False

    def _say(self, story: str) -> None:
        rank = launchers.rank()
        start = "gpuleak" if rank is None else f"gpuleak, rank {rank}"
        with suppress(OSError):
            os.write(self._log, f"{start}: {story}\n".encode(errors="replace"))

    def _refuse(self, message: str) -> None:
        self._say(f"error: {text.printable(message)}")
        raise SystemExit(USAGE_ERROR)

    def _accepts(self, cause: str) -> bool:
        in_baseline = self._baseline is not None and self._baseline.knows(cause)
        return in_baseline or ignore.matches(cause, self._given.ignore)

    def _step(self) -> None:
        self._watch.in_flight = self._stepper.most_in_flight
        with self._termination:
            self._watch.step()

    def _announce(self, story: str, cause: Cause) -> None:
        if not any(map(self._accepts, cause.all_names)):
            self._say(story)

    @functools.cached_property
    def _result(self) -> Result:
        meters, allowed = self._meters, self._settings.allow
        leftovers = meters.each(
            meters.working(Leftovers),
            lambda meter: list(meter.leftovers(lambda _, handle: handle.lower() in allowed)),
        )
        result = self._watch.close()
        result.findings += (finding for some in leftovers for _, finding in some)
        result.file = self._script.name if not self._given.is_module else None
        if not result.runs:
            why = f"{self._given.step} was never called" if self._given.step else "it made no steps"
            result.verdict, result.reason = "unmeasured", f"{why}: {_HOW_TO_NAME_ONE}"
        return result

    def _with_other_ranks(self, own: Result) -> Result:
        try:
            if joined := crew.join(self._log, _SECONDS_FOR_OTHER_RANKS):
                said = joined.exchange("its end", own.to_json(), _SECONDS_FOR_OTHER_RANKS)
                return merging.merged(list(map(Result.from_json, said)), joined.rank)
        except (OSError, RuntimeError, crew.ApartError) as error:
            self._say(f"this verdict is for this rank alone: {error or 'another did not end'}")
        return own

    def _judged(self, result: Result) -> Run:
        given, run = self._given, Run()
        run.project, run.is_program = Path(self._script.name).name, True
        run.date = datetime.now().astimezone().isoformat(timespec="seconds")
        for share in result.shares:
            share.ignored = ignore.accepts(share, result.nodeid, given.ignore)
        if self._baseline:
            self._baseline.compare(result)
        leaks = not given.update_baseline and any(not share.accepted for share in result.shares)
        passed_a_limit = any(finding.kind in ("peak", "kept") for finding in result.findings)
        doubtful = bool(result.findings) or result.verdict in ("inconclusive", "unmeasured")
        fails = leaks or passed_a_limit or (given.strict and doubtful)
        result.failed = fails and not given.report_only
        run.add(result)
        run.add_meters(self._meters.statuses.values())
        run.note_unused(given.ignore)
        run.problems += requirements.unmet(self._required, list(run.meters.values()))
        return run

    def _report(self, cut_short_by: str, with_others: bool = False) -> bool:
        """Returns whether the check fails the program."""
        with self._termination:
            result = self._result
        result = self._with_other_ranks(result) if with_others else result
        with self._termination:
            self._has_reported = True
            return self._deliver(result, cut_short_by, with_others)

    def _deliver(self, result: Result, cut_short_by: str, with_others: bool) -> bool:
        run = self._judged(result)
        run.interrupted, run.cut_short_by = bool(cut_short_by), cut_short_by
        writers = {"json": json_report.write, "html": html_report.write}
        for option, path in self._files.items():
            try:
                if option in writers:
                    writers[option](launchers.own_file(path) or path, run)
                elif self._baseline and self._given.update_baseline and not launchers.rank():
                    self._baseline.update(run)
            except files.FileError as error:
                run.problems.append(str(error))
        if not (with_others and launchers.rank()):
            self._say("\n".join(line for line, _ in terminal.summary(run, 0)))
        return result.failed or bool(run.problems)

    def _catch_termination(self) -> Termination:
        """A server that handles SIGTERM puts the default back, and then raises it again."""
        termination = Termination(lambda: self._has_reported or self._report("SIGTERM"))
        set_handler = signal.signal

        @functools.wraps(set_handler)
        def set_and_renew(number: int, handler: Any) -> Any:
            earlier = set_handler(number, handler)
            if number == signal.SIGTERM and termination.is_open:
                termination.renew()
            return earlier

        signal.signal = set_and_renew  # type: ignore[assignment]
        return termination

    def run(self) -> int:
        try:
            return self._run_and_report()
        finally:
            self._stepper.unhook()

    def _run_and_report(self) -> int:
        ending = self._script.run()
        status = _status_of(ending)
        if os.getpid() != self._pid:  # a forked child has come to the script's end
            return status
        if ending and text.is_lack_of_memory(f"{type(ending).__name__}: {ending}"):
            sys.last_value = ending  # so that its frames count as holders
            with suppress(MemoryError):
                self._say(f"the program ran out of memory. The largest holders:\n{holders()}")
        if launchers.rank() is not None:
            channels.prepare_for_use_at_exit()
        with suppress(KeyboardInterrupt):
            threading._shutdown()  # type: ignore[attr-defined]  # its threads are the program too
        with suppress(Exception):
            sys.stdout.flush()
        crashed = ending and not isinstance(ending, SystemExit)
        fails = self._report(type(ending).__name__ if crashed else "", with_others=not status)
        self._termination.close()
        return status or int(fails)


def main(given: argparse.Namespace) -> int:
    try:
        job = _Job(given)
    except (SettingError, files.FileError) as error:
        message = str(error).replace("--gpuleak-", "--")
        print(f"gpuleak: error: {message}", file=sys.stderr)
        return USAGE_ERROR
    return job.run()
