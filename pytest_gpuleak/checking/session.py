"""What the checks of one process share: meters, known causes, and what repeats may use up."""

from __future__ import annotations

from collections.abc import Callable
from math import inf
from typing import Any

from pytest_gpuleak.footprint.timeline import Timeline
from pytest_gpuleak.meters.meter_set import MeterSet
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

    def to_json(self) -> dict[str, Any]:
        """What a check in another process can use, and hand back."""
        return {"waited_for": self.waited_for, "budget": self.budget}

    def learn(self, data: dict[str, Any]) -> None:
        self.waited_for |= data["waited_for"]
        self.budget = data["budget"]
