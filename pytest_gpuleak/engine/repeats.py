"""The driver for a subject that can be called again: a test, or the function given to `check`."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing

from pytest_gpuleak.engine.check import Check
from pytest_gpuleak.model import Result


class RepeatError(Exception):
    """A repeat did not go as the first run did; the message says how."""


def finish(check: Check, repeat: Callable[[bool], None]) -> Result:
    """Make the runs that the check asks for. `repeat` is told whether its run is traced."""
    with closing(check.runs()) as runs:
        while True:
            try:
                traced = next(runs)
            except StopIteration as end:
                return end.value  # type: ignore[no-any-return]
            try:
                repeat(traced)
            except RepeatError as error:
                check.fail(str(error))
