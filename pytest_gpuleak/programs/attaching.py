"""`gpuleak attach`, on the user's side. attached.py is what then runs in the process."""

from __future__ import annotations

import argparse
import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import psutil

from pytest_gpuleak import options, settings, units
from pytest_gpuleak.meters import opening
from pytest_gpuleak.programs import attached, command, injecting
from pytest_gpuleak.programs.injecting import AttachError
from pytest_gpuleak.programs.job import Job, ProcessReport
from pytest_gpuleak.programs.reporting import Reporter
from pytest_gpuleak.report import files

_SECONDS_UNTIL_BLOCKED, _SECONDS_TO_ANSWER = 2, 60
_POLL = 0.05
_OUR_PACKAGES = ("pytest_gpuleak", "psutil", "pynvml")
# `threading` takes the thread that first imports it for the main one.
_ON_THE_MAIN_THREAD = """
try:
    __import__("threading")
    __import__("_thread").start_new_thread(exec, ({on_our_thread!r}, {{}}))
except Exception:
    pass
"""
_ON_OUR_THREAD = """
import os, sys, _signal
_signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
try:
    os.mkdir({folder!r} + "/" + {claim!r})
except OSError:
    sys.exit()  # the user has given up, or this was asked for twice
added = [path for path in {paths!r} if path not in sys.path]
try:
    sys.path += added
    try:
        from pytest_gpuleak.programs import attached
    finally:
        sys.path[:] = [path for path in sys.path if path not in added]
    attached.serve({folder!r}, {seconds!r})
except BaseException as error:
    try:
        with open({folder!r} + "/" + {failure!r}, "w") as file:
            file.write(type(error).__name__ + ": " + str(error))
    except OSError:
        pass
"""
_CLAIM, _FAILURE = "claimed", "failure"


class _Visit:
    """The job's folder lies in the process's own /tmp, and belongs to its user."""

    def __init__(self, pid: int, job: Job) -> None:
        self._root, self._process, self.job = injecting.root_of(pid), psutil.Process(pid), job
        try:
            job.create(inside=str(self._root / "tmp"))
        except OSError as error:
            raise AttachError(
                f"cannot write to the /tmp of process {pid}: {error.strerror}"
            ) from None
        self.folder = Path(job.folder)

    def _is_alive(self) -> bool:
        with suppress(psutil.Error):
            return self._process.is_running() and self._process.status() != psutil.STATUS_ZOMBIE
        return False

    def wait_for(self, name: str, seconds: float, meanwhile: Callable[[], object] = bool) -> bool:
        """Return whether the process has made this file in time."""
        deadline, failure = time.monotonic() + seconds, self.folder / _FAILURE
        while not (self.folder / name).exists():
            if failure.exists() and (why := failure.read_text()):
                hint = "; install pytest-gpuleak for its Python" * (
                    "Import" in why or "Module" in why
                )
                raise AttachError(f"process {self._process.pid} could not be read: {why}{hint}")
            if time.monotonic() > deadline or not self._is_alive():
                return False
            meanwhile()
            time.sleep(_POLL)
        return True

    def begin(self, seconds: float | None) -> None:
        pid, code = self._process.pid, self.folder / "entry.py"
        specs = filter(None, map(find_spec, _OUR_PACKAGES))
        paths = [
            str(Path(s.origin or "").parents[bool(s.submodule_search_locations)]) for s in specs
        ]
        theirs = f"/{self.folder.relative_to(self._root)}"
        names = {"folder": theirs, "claim": _CLAIM, "failure": _FAILURE}
        on_our_thread = _ON_OUR_THREAD.format(paths=paths, seconds=seconds, **names)
        code.write_text(_ON_THE_MAIN_THREAD.format(on_our_thread=on_our_thread))
        for path in (self.folder, *self.folder.iterdir()):
            os.chown(path, self._process.uids().effective, -1)
        injecting.at_its_next_instruction(pid, code)
        states: set[str] = set()
        if self.wait_for(
            _CLAIM, _SECONDS_UNTIL_BLOCKED, lambda: states.add(self._process.status())
        ):
            return
        if states == {psutil.STATUS_SLEEPING}:
            injecting.while_it_waits(pid, code)
        if not self.wait_for(_CLAIM, _SECONDS_TO_ANSWER):
            raise AttachError(f"process {pid} has ended, is stopped, or stays in one native call")


def _show_the_account(visit: _Visit, given: argparse.Namespace) -> int:
    if not visit.wait_for(attached.DONE, _SECONDS_TO_ANSWER):
        raise AttachError(f"process {given.pid} did not answer")
    words = (visit.folder / attached.ACCOUNT_IN_WORDS).read_text("utf-8")
    print(words.encode(sys.stdout.encoding, "backslashreplace").decode(sys.stdout.encoding))
    if given.json:
        files.write_atomically(Path(given.json), [(visit.folder / attached.ACCOUNT).read_text()])
    return 0


def _watch(visit: _Visit, reporter: Reporter, seconds: float) -> int:
    job, cut_short_by = visit.job, ""
    latest: list[ProcessReport] = []

    def follow() -> None:
        is_news = job.has_news()
        latest[:] = list(job.reports()) or latest  # the folder goes with a process's container
        if latest and (is_news or reporter.is_a_refresh_due()):
            reporter.so_far(replace(latest[0].result), latest[0].meters)
        time.sleep(4 * _POLL)

    try:
        if not visit.wait_for(attached.DONE, seconds + _SECONDS_TO_ANSWER, follow):
            cut_short_by = "the end of the process"
    except KeyboardInterrupt:
        cut_short_by = "KeyboardInterrupt"
    if not (reports := list(job.reports()) or latest):
        raise AttachError("the process ended before it could be read")
    return int(reporter.at_the_end(*reports[0], cut_short_by, is_silent=False))


def main(given: argparse.Namespace) -> int:
    """Return the exit status. Raises SettingError or FileError for bad input."""
    written = {name: getattr(given, name) for name in options.PER_TEST}
    settings.parse(written, command.flag)
    opening.open_for_a_program(given.meters or "").close()  # which checks their names
    try:
        seconds = None if given.seconds is None else units.parse_seconds(given.seconds)
    except ValueError as error:
        raise settings.SettingError(f"--for: {error}") from None
    if given.html and seconds is None:
        raise settings.SettingError("--html needs --for SECONDS")
    reporter = Reporter(given)
    visit = _Visit(given.pid, Job(f"process {given.pid}", None, written, given.meters or ""))
    try:
        visit.begin(seconds)
        return (
            _show_the_account(visit, given) if seconds is None else _watch(visit, reporter, seconds)
        )
    finally:
        visit.job.remove()  # at which our thread in the process ends, if it has not
