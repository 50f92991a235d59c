"""`watch`: the check for a loop that calls back."""

from __future__ import annotations

import gc
import logging
import os
import sys
import threading
from collections.abc import Generator, Iterable
from contextlib import suppress
from dataclasses import replace
from types import FrameType
from typing import Any

from pytest_gpuleak import api, garbage, settings
from pytest_gpuleak.checking.budget import End
from pytest_gpuleak.checking.check import Check
from pytest_gpuleak.checking.session import Session
from pytest_gpuleak.heap import frames
from pytest_gpuleak.meters.custom import Meter
from pytest_gpuleak.meters.opening import open_meters
from pytest_gpuleak.meters.support import captures, cuda_driver
from pytest_gpuleak.model import Origin, Result
from pytest_gpuleak.native import signals
from pytest_gpuleak.programs import own_checks
from pytest_gpuleak.programs.announcing import Announcer
from pytest_gpuleak.programs.screen import Screen, Suspicion
from pytest_gpuleak.sampling.allowance import rates_of
from pytest_gpuleak.settings import Settings
from pytest_gpuleak.subject import Subject

_STEPS_TO_JUDGE = 32  # by the screen alone
_IN_FLIGHT = 8  # steps, where they can overlap
_STEPS_FOR_EACH_IN_FLIGHT = 4  # in a run, so that those of one run have ended by the next


class Program(Subject):
    is_live = True

    def __init__(self, name: str, file: str | None, caller: FrameType | None = None) -> None:
        self.name, self.file, self.caller = name, file, caller

    @classmethod
    def at(cls, caller: FrameType, is_the_loop: bool) -> Program:
        frame: FrameType | None = caller
        while frame and not frames.is_users(frame.f_code.co_filename, None):  # a progress bar's
            frame = frame.f_back
        file = (frame := frame or caller).f_code.co_filename
        name = f"{frames.display_path(file)}:{frame.f_lineno}"
        return cls(name, file, frame if is_the_loop else None)


def _per_step(result: Result, steps: int) -> Result:
    """From a result whose runs each had so many steps."""

    def origins(some: list[Origin]) -> list[Origin]:
        return [replace(origin, per_run=round(origin.per_run / steps, 3)) for origin in some]

    for growth in result.growth:
        first = growth.samples[0]
        growth.samples = [first + round((sample - first) / steps) for sample in growth.samples]
        growth.per_run = round(growth.per_run / steps, 3)
        growth.threshold //= steps
        growth.resident = growth.resident and growth.resident // steps
    for cause in result.shares:
        cause.amounts = {what: round(size / steps, 3) for what, size in cause.amounts.items()}
        cause.origins = origins(cause.origins)
    result.origins, result.run_is = origins(result.origins), "step"
    if steps > 1:
        result.notes.append(f"Each sample is the mean of {steps:,} steps")
    return result


def _log(story: str) -> None:
    logging.getLogger("pytest_gpuleak").warning("gpuleak: %s", story)


class Watch:
    """Checks the first steps one by one. From then on a screen says when to check again.

    Attributes:
        result: what is known so far. It is final after `close`.
    """

    def __init__(self, session: Session, given: Settings, program: Program) -> None:
        self._session, self._program, self._announcer = session, program, Announcer(_log)
        self._settings = given
        session.meters.are_for_a_program = True
        self._screen = Screen(session.meters, given)
        self._lock, self._pid = threading.Lock(), os.getpid()
        self._next_run = self._thread = 0
        self._is_open, self.is_unsafe = True, False
        self._check: Check | None = None
        self._suspicion: Suspicion | None = None
        self.result = api.Outcome(program.name, "inconclusive", "the loop has not run", runs=0)
        own_checks.enlist(self)

    @property
    def is_checking(self) -> bool:
        return self._check is not None

    def __enter__(self) -> Watch:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def begin(self) -> None:
        """Call it before the first step."""
        self._start(self._settings, 1)

    def _start(self, given: Settings, steps: int) -> None:
        self._program.steps_per_run = steps
        gc.callbacks.append(garbage.thaw_for_the_program)
        self._check = Check(self._session, given, self._program)
        self._check.on_suspicion = lambda found: self._announcer.tell(_per_step(found, steps))
        self._runs: Generator[bool, None, Result] | None = None
        self._next_run = self._program.steps + steps

    def step(self) -> None:
        """Call it at the end of each step, from any thread. It never waits, and raises only
        what the program's own signal handlers do."""
        self._program.steps += 1
        own_checks.note_step()
        if self._program.steps >= self._next_run and self._lock.acquire(blocking=False):
            try:
                if self._is_open and os.getpid() == self._pid and not captures.is_under_way():
                    with cuda_driver.sparing_captures():
                        self._advance()
            except Exception as error:
                self._give_up(error)
                signals.raise_if_from_a_handler(error)
            finally:
                self._lock.release()

    def _note_overlap(self) -> None:
        """Steps from several threads, or from an event loop, may be in flight together."""
        asyncio, thread = sys.modules.get("asyncio"), threading.get_ident()
        self._thread = self._thread or thread
        may_overlap = thread != self._thread or (asyncio and asyncio._get_running_loop())
        if may_overlap:
            self._program.steps_to_drain = _STEPS_FOR_EACH_IN_FLIGHT * _IN_FLIGHT

    def _advance(self) -> None:
        self._note_overlap()
        if self._check:
            if not self._runs:
                self._check.end_first_run()
                self._runs = self._check.steps()
            try:
                next(self._runs)
                self._next_run = self._program.steps + self._program.steps_per_run
            except StopIteration as end:
                self._conclude(end.value)
        elif suspicion := self._screen.look(self._program.steps):
            self._suspicion, given = suspicion, self._settings
            steps = max(suspicion.steps, self._program.steps_to_drain)
            changes: dict[str, Any] = {"warmup": 0, "min_runs": Settings.min_runs, "runs": None}
            changes |= {"is_marked": False, "is_min_runs_given": False}
            changes |= {
                n: getattr(given, n) * steps for n in ("host_threshold", "device_threshold")
            }
            self._start(replace(given.without_limits(), **changes), steps)

    def _end_check(self) -> None:
        check, self._check, self._runs = self._check, None, None
        if check:
            gc.callbacks.remove(garbage.thaw_for_the_program)
            check.close()

    def _conclude(self, found: Result) -> None:
        self._end_check()
        earlier, found = self.result, _per_step(found, self._program.steps_per_run)
        if suspicion := self._suspicion:
            self._screen.examined(suspicion, self._program.steps)
            if found.verdict == "inconclusive":
                found.reason = f"{suspicion.words}, and {found.reason}"
        self.is_unsafe |= bool(found.leaks) and End.SAFETY.value in (found.reason or "")
        if new := [cause for cause in found.shares if cause.id not in earlier.causes]:
            self._announcer.tell(found)
            found.take_causes([*earlier.shares, *new])
        if new or earlier.verdict != "leak":
            self.result = api.Outcome(**vars(found))
            if suspicion:  # the first check alone measures a step's peak, and what it keeps
                self.result.peak, self.result.kept = earlier.peak, earlier.kept
                kinds = {finding.kind for finding in found.findings}
                self.result.findings += (f for f in earlier.findings if f.kind not in kinds)
        self._announcer.withdraw_all_but(self.result.shares)
        self.result.runs = self._program.steps

    def _give_up(self, error: Exception) -> None:
        self._is_open = False
        with suppress(Exception):
            self._end_check()
        if self.result.verdict != "leak":
            self.result.verdict = "inconclusive"
            self.result.reason = f"the check itself failed: {type(error).__name__}: {error}"

    def _judge_the_whole(self) -> None:
        too_few = "the loop had too few steps to judge"
        if self._check and self._runs:
            self._conclude(self._check.without_another_run(self._runs, too_few))
        elif self._check and self._suspicion:
            self._conclude(Result(self._program.name, "inconclusive", too_few))
        elif self._program.steps and not self.result.runs:
            self.result.reason = too_few
        result = self.result
        if result.verdict in ("leak", "unmeasured"):
            return
        if suspicion := self._screen.over_the_whole_length(self._program.steps):
            result.verdict, result.reason = "inconclusive", f"{suspicion.words}, and {too_few}"
        elif (
            result.rule == "unclear"
            and not self._suspicion
            and self._program.steps >= _STEPS_TO_JUDGE
        ):
            result.verdict, result.rule, result.reason = "clean", "excused", None

    def close(self) -> api.Outcome:
        """Stop watching, and return the result."""
        with self._lock:
            try:
                if self._is_open and os.getpid() == self._pid:
                    self._judge_the_whole()
                self._end_check()
            except Exception as error:
                self._give_up(error)
            self._is_open, self._program.caller = False, None
            self.result.runs = self._program.steps
            self._session.meters.close()
        return self.result

    def would_fill_memory(self) -> bool:
        """Whether two more steps of a known leak would take half of what is free."""
        return self.is_unsafe or not self._session.allowance.fits(rates_of(self.result), 2)


def watch(*, meters: str | Iterable[str | Meter] = (), **keywords: object) -> Watch:
    """Watch a loop that calls `step()` after each of its steps, until `close()`.

    A leak is logged when it is confirmed, and stands in `result`. The keywords are `check`'s.
    """
    given = settings.resolve(settings.parse(keywords), marked=True)
    found = Watch(Session(open_meters(meters)), given, Program.at(sys._getframe(1), False))
    found.begin()
    return found
