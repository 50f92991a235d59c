"""What the checks of one process share: meters, known causes, and what repeats may use up."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from math import inf
from typing import Any

from pytest_gpuleak.engine.allowance import Allowance
from pytest_gpuleak.engine.recording import Known
from pytest_gpuleak.engine.timeline import Timeline
from pytest_gpuleak.explain.memory import Memory
from pytest_gpuleak.meters.meter_set import MeterSet
from pytest_gpuleak.model import Cause


class Session:
    """A cause is confirmed once; later tests that show it are decided in a few runs.

    Attributes:
        memory: the containers that searches have found.
        known: what became of each cause that was met.
        first_seen: each leak's cause as it was confirmed, with the fullest explanation.
        budget: seconds that repeats may still take.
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
        self.memory = Memory()
        self.allowance = Allowance(meters, workers)
        self.timeline = Timeline()
        self.known: dict[str, Known] = {}
        self.first_seen: dict[str, Cause] = {}
        self.knows_functions = False
        self.budget = inf if budget is None else budget

    def to_json(self) -> dict[str, Any]:
        """What a check in another process can use, and hand back."""
        return {"known": self.known, "knows_functions": self.knows_functions, "budget": self.budget}

    def learn(self, data: dict[str, Any]) -> None:
        self.known |= data["known"]
        self.knows_functions, self.budget = data["knows_functions"], data["budget"]

    def known_among(self, ids: Mapping[str, str]) -> dict[str, Known]:
        """`ids` gives each cause's id by what it is known as. Users accept a cause by its id."""
        return {
            known_as: "accepted" if self.accepts(cause) else self.known[known_as]
            for known_as, cause in ids.items()
            if known_as in self.known or self.accepts(cause)
        }
