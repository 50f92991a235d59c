"""Judging a program's result by the user's options, and writing it to the log and the reports."""

from __future__ import annotations

import argparse
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from time import monotonic

from pytest_gpuleak import units
from pytest_gpuleak.meters.support import process, requirements
from pytest_gpuleak.model import MeterStatus, Result
from pytest_gpuleak.programs import command
from pytest_gpuleak.programs.announcing import Announcer
from pytest_gpuleak.ranks import launchers
from pytest_gpuleak.report import files, html_report, ignore, json_report, terminal, text
from pytest_gpuleak.report.baseline import Baseline
from pytest_gpuleak.report.run import Run
from pytest_gpuleak.settings import SettingError

_STANDARD_ERROR = 2
_REFRESH_EVERY = 10  # seconds between two reports with no new cause, at the least
_WRITERS = {"json": json_report.write, "html": html_report.write}


class Log:
    """Standard error as it was at the start. The program may close or reuse any descriptor."""

    def __init__(self) -> None:
        self._copy, self._file = -1, None
        with suppress(OSError):  # it is closed
            self._copy = process.out_of_the_way(os.dup(_STANDARD_ERROR))
            self._file = os.fstat(self._copy)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._close_the_copy)

    def _close_the_copy(self) -> None:
        """A daemon lets go of standard error, and whatever reads that must then see its end."""
        if self.descriptor() == self._copy != -1:
            os.close(self._copy)
        self._copy = -1

    def descriptor(self) -> int:
        """Return one that still leads there, or -1."""
        for candidate in (self._copy, _STANDARD_ERROR):
            with suppress(OSError):
                if self._file and os.path.samestat(os.fstat(candidate), self._file):
                    return candidate
        return -1

    def say(self, story: str) -> None:
        rank = launchers.rank()
        start = "gpuleak" if rank is None else f"gpuleak, rank {rank}"
        with suppress(OSError):
            os.write(self.descriptor(), f"{start}: {story}\n".encode(errors="replace"))


class Reporter:
    """Creating it raises SettingError or FileError for bad options."""

    def __init__(self, given: argparse.Namespace) -> None:
        self._given, self.log = given, Log()
        if given.update_baseline and not given.baseline:
            raise SettingError("--update-baseline needs --baseline FILE")
        self._files = {
            option: Path(os.path.abspath(path))
            for option in ("json", "html", "baseline")
            if (path := getattr(given, option))
        }
        files.require_distinct({command.flag(o): path for o, path in self._files.items()})
        for option in (o for o in self._files if o != "baseline" or given.update_baseline):
            files.require_writable(self._files[option], command.flag(option))
        baseline = self._files.get("baseline")
        self._baseline = Baseline(baseline, given.update_baseline) if baseline else None
        self.required = units.parse_list(given.require or "")
        self._refresh_at = monotonic() + _REFRESH_EVERY
        self._announcer = Announcer(lambda story: self.log.say(text.for_a_program(story)))

    def _judged(self, result: Result, meters: Iterable[MeterStatus]) -> Run:
        given, run = self._given, Run()
        run.project, run.is_program = Path(result.nodeid).name, True
        run.date = datetime.now().astimezone().isoformat(timespec="seconds")
        for share in result.shares:
            share.ignored = ignore.accepts(share, result.nodeid, given.ignore)
        if self._baseline:
            self._baseline.compare(result)
        leaks = not given.update_baseline and any(not share.accepted for share in result.shares)
        doubtful = bool(result.findings) or result.verdict in ("inconclusive", "unmeasured")
        fails = leaks or result.is_over_a_limit or (given.strict and doubtful)
        result.failed = fails and not given.report_only
        run.add(result)
        run.add_meters(meters)
        return run

    def _write(self, run: Run, options: Iterable[str]) -> None:
        for option in options:
            path = self._files[option]
            try:
                _WRITERS[option](launchers.own_file(path) or path, run)
            except files.FileError as error:
                run.problems.append(str(error))

    def is_a_refresh_due(self) -> bool:
        return monotonic() > self._refresh_at

    def so_far(self, result: Result, meters: Sequence[MeterStatus]) -> None:
        """Leave a log and reports that stand if the program is killed."""
        run = self._judged(result, meters)
        run.interrupted, self._refresh_at = True, monotonic() + _REFRESH_EVERY
        # A pipe or a terminal cannot be written anew.
        self._write(
            run, [o for o in _WRITERS if o in self._files and not files.is_stream(self._files[o])]
        )
        self._announcer.tell(result)
        self._announcer.withdraw_all_but(result.shares)

    def at_the_end(
        self, result: Result, meters: Sequence[MeterStatus], cut_short_by: str, is_silent: bool
    ) -> bool:
        """Return whether the check fails the program."""
        run = self._judged(result, meters)
        run.interrupted, run.cut_short_by = bool(cut_short_by), cut_short_by
        run.note_unused(self._given.ignore)
        run.problems += requirements.unmet(self.required, list(run.meters.values()))
        try:
            if self._baseline and self._given.update_baseline and not launchers.rank():
                self._baseline.update(run)
        except files.FileError as error:
            run.problems.append(str(error))
        self._write(run, [option for option in _WRITERS if option in self._files])
        self._announcer.withdraw_all_but(result.shares)
        if not is_silent:
            self.log.say("\n".join(line for line, _ in terminal.summary(run, 0)))
        return result.failed or bool(run.problems)
