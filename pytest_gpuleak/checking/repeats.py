"""The driver for a subject that can be called again: a test, or the function given to `check`."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing
from typing import NamedTuple

from pytest_gpuleak import garbage
from pytest_gpuleak.checking.check import Check
from pytest_gpuleak.checking.watchdog import BlockedError, Watchdog
from pytest_gpuleak.model import Result

_TRACING_SLOWDOWN = 10


class RepeatError(Exception):
    """A repeat did not go as the first run did; the message says how."""


class Vote(NamedTuple):
    """On whether to make one more run."""

    wants: bool
    traced: bool
    seconds: float  # after which it counts as blocked
    veto: str = ""  # why there must be none
    has_failed: bool = False
    was_blocked: bool = False


class RankGroup:
    """The processes that must make each run together. By default there is only this one."""

    def after_own_run(self, trouble: str | None) -> str | None:
        """Why there can be no repeats, in any of them."""
        return trouble

    def one_result(self, own: Result, is_postponed: bool) -> tuple[Result, bool]:
        """And whether any has put its long run off."""
        return own, is_postponed

    def agree(self, own: Vote) -> Vote:
        return own._replace(veto="")  # the check has drawn its own conclusions


def _failure_of(repeat: Callable[[bool], None], vote: Vote, run: int, watchdog: Watchdog) -> str:
    try:
        with watchdog.watching(run, vote.seconds):
            repeat(vote.traced)
    except RepeatError as error:
        if not watchdog.fired:
            return str(error)
    except BlockedError:
        if not watchdog.fired:  # an outer check's
            raise
    return f"blocked, and was interrupted after {vote.seconds:.3g} s" if watchdog.fired else ""


def finish(
    check: Check, repeat: Callable[[bool], None], watchdog: Watchdog, group: RankGroup
) -> Result:
    """Make the runs that the check asks for, and then those that its group still does."""
    result, failure = None, ""
    check.end_first_run()
    with watchdog.installed(), closing(check.steps()) as steps:
        while True:
            try:
                traced = False if result else next(steps)
            except StopIteration as end:
                result, traced = end.value, False
            seconds = check.budget.longest_run * (_TRACING_SLOWDOWN if traced else 1)
            veto = failure or (check.objection(result) if result else "")
            vote = Vote(not result, traced, seconds, veto, bool(failure), watchdog.fired)
            if (vote := group.agree(vote)).veto or not vote.wants:
                if not result:
                    check.runs.executions -= 1  # it had counted the run that it asked for
                return result or check.without_another_run(steps, vote.veto)
            if result:
                check.runs.executions += 1
            if failure := _failure_of(repeat, vote, check.runs.executions, watchdog):
                check.fail(failure, watchdog.fired)
                failure = f"run {check.runs.executions} {failure}"
            elif result:
                garbage.collect()  # as the others do now
            del vote, seconds  # they would be on the heap at the sample
