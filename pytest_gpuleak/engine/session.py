"""What the checks of one process share: meters, known causes, and what repeats may use up."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from math import inf
from typing import Any

from pytest_gpuleak.engine.allowance import Allowance
from pytest_gpuleak.engine.outliving import Taken
from pytest_gpuleak.engine.recording import Known
from pytest_gpuleak.engine.timeline import Timeline
from pytest_gpuleak.explain.holder import Holder
from pytest_gpuleak.explain.naming import Naming
from pytest_gpuleak.explain.scene import Found
from pytest_gpuleak.meters.meter_set import MeterSet


class Session:
    """A cause is confirmed once; later tests that show it are decided in a few runs."""

    def __init__(
        self,
        meters: MeterSet,
        accepts: Callable[[str], bool] = lambda cause: False,
        budget: float | None = None,
        workers: int = 1,
    ) -> None:
        """`accepts` says whether a cause is ignored or in the baseline."""
        self.meters, self.accepts = meters, accepts
        self.namings: dict[int, Naming] = {}  # of the containers that were met, by their `id()`
        self.allowance = Allowance(meters, workers)
        self.timeline = Timeline()
        self.known: dict[str, Known] = {}  # what became of each holder that was met
        self.watched: dict[str, Found] = {}  # containers whose lengths each check reads at once
        self.taken: list[Taken] = []  # the wider fixtures that are up, and took much
        self.budget = inf if budget is None else budget  # seconds that repeats may still take

    def to_json(self) -> dict[str, Any]:
        """What a check in another process can use, and hand back."""
        return {"known": self.known, "budget": self.budget}

    def learn(self, data: dict[str, Any]) -> None:
        self.known |= data["known"]
        self.budget = data["budget"]

    def known_among(self, holders: Iterable[Holder]) -> dict[str, Known]:
        """Users accept a cause by any of its names."""
        found: dict[str, Known] = {}
        for holder in holders:
            if any(map(self.accepts, holder.all_names)):
                found[holder.known_as] = "accepted"
            elif holder.known_as in self.known:
                found[holder.known_as] = self.known[holder.known_as]
        return found
