"""What the checks of one process share: meters, known causes, and what repeats may use up."""

from __future__ import annotations

from collections.abc import Callable
from math import inf
from typing import Any

from pytest_gpuleak.footprint.timeline import Timeline
from pytest_gpuleak.meters.meter_set import MeterSet
from pytest_gpuleak.meters.support import process
from pytest_gpuleak.sampling.allowance import Allowance


class Session:
    """A cause is waited for once. That is all that one test's check passes on to the next.

    Attributes:
        waited_for: for each convicted holder, the runs that its test had time for; infinite if
            the wait was complete.
        budget: the seconds that repeats may still take.
    """

    def __init__(
        self,
        meters: MeterSet,
        accepts: Callable[[str], bool] = lambda cause: False,
        budget: float | None = None,
        workers: int = 1,
    ) -> None:
        """`accepts` says whether a cause is ignored or in the baseline."""
        self.meters, self.accepts = meters, accepts
        self.allowance = Allowance(meters, workers)
        self.timeline = Timeline()
        self.waited_for: dict[str, float] = {}
        self.budget = inf if budget is None else budget
        self._latest_file: str | None = None

    def return_free_pages_before(self, file: str | None) -> None:
        """Have malloc hand its free pages back to the system, if this file's tests are beginning.

        A leak into a buffer's spare room shows only in the resident set, as each page is first
        touched. If the buffer is made of pages that earlier tests touched and freed, nothing shows.

        Doing this before every test would make a suite with large temporaries several times slower:
        each test would touch its pages anew, and be repeated until the resident set was still.
        """
        if file != self._latest_file:
            self._latest_file = file
            process.return_free_memory()

    def to_json(self) -> dict[str, Any]:
        """What a check in another process can use, and hand back."""
        return {"waited_for": self.waited_for, "budget": self.budget}

    def learn(self, data: dict[str, Any]) -> None:
        self.waited_for |= data["waited_for"]
        self.budget = data["budget"]
