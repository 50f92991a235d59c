"""The driver for a subject that can be called again: a test, or the function given to `check`."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing

from pytest_gpuleak.engine.check import Check
from pytest_gpuleak.engine.watchdog import BlockedError, Watchdog
from pytest_gpuleak.model import Result

_TRACING_SLOWDOWN = 10


class RepeatError(Exception):
    """A repeat did not go as the first run did; the message says how."""


def finish(check: Check, repeat: Callable[[bool], None], watchdog: Watchdog) -> Result:
    """Make the runs that the check asks for. `repeat` is told whether its run is traced."""
    check.end_first_run()
    with watchdog.installed(), closing(check.runs()) as runs:
        while True:
            try:
                traced = next(runs)
            except StopIteration as end:
                return end.value  # type: ignore[no-any-return]
            seconds = check.longest_run * (_TRACING_SLOWDOWN if traced else 1)
            try:
                with watchdog.watching(check.executions, seconds):
                    repeat(traced)
            except RepeatError as error:
                if not watchdog.fired:
                    check.fail(str(error))
            except BlockedError:
                if not watchdog.fired:  # an outer check's
                    raise
            if watchdog.fired:
                check.fail(f"blocked, and was interrupted after {seconds:.3g} s")
