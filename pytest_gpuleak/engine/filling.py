"""What each container in a recording is doing by now, going by its length."""

from __future__ import annotations

from enum import Enum, auto
from math import ceil, inf
from typing import NamedTuple

from pytest_gpuleak.engine import trend
from pytest_gpuleak.engine.trend import Shape
from pytest_gpuleak.explain.evidence import Container


class Phase(Enum):
    GAINING = auto()
    SLOWING = auto()  # as a table of random keys does when most are in it
    TURNING = auto()  # it is full, and this test's entries are still replacing other tests'
    EMPTIED = auto()  # it was seen to let go of many entries at once
    STOPPED = auto()


class Filling(NamedTuple):
    """A container's present state.

    Attributes:
        gain: entries per run, lately.
        runs_to_go: until it is full, or has turned over.
        stopped_at: the sample from which on it has explained no growth.
    """

    container: Container
    phase: Phase
    gain: float = 0
    runs_to_go: float = inf
    stopped_at: int = 0

    def bytes_per_run(self, key: str) -> float:
        """What it adds to a channel for certain."""
        container = self.container
        if self.phase not in (Phase.GAINING, Phase.SLOWING) or not container.intake:
            return 0
        return container.per_run.get(key, 0) * self.gain / container.intake

    def at_most_per_run(self, key: str) -> float:
        """What it may add beyond that: what it lets go of may weigh less than what it takes in."""
        container = self.container
        if container.largest_entry:
            return container.largest_entry * max(self.gain, container.intake)
        if self.phase is Phase.EMPTIED and container.intake:
            return 2 * container.per_run.get(key, 0) * max(1, self.gain / container.intake)
        if self.phase is Phase.STOPPED:
            return 0
        if container.policy == "keeps":  # a chain has no length to show that it grows
            return 2 * container.per_run.get(key, 0) if self.phase is Phase.TURNING else 0
        return max(0, container.per_run.get(key, 0) - self.bytes_per_run(key))


def assess(container: Container, measured: int, patience: int) -> Filling:
    lengths, limit = container.lengths, container.limit
    steps = trend.steps_of(lengths)
    gain = container.gain
    if len(steps) >= patience:
        shape = trend.fit(lengths, 0, final=False).shape
        rises = [step for step in steps if step > 0]
        if trend.is_still(lengths, 0, patience):
            gain = 0
        elif shape is not Shape.STEADY and min(steps) < -sum(rises) / max(len(rises), 1):
            return Filling(container, Phase.EMPTIED, sum(rises) / max(len(rises), 1))
        elif shape is Shape.FADING:
            return Filling(container, Phase.SLOWING, trend.recent_rate(lengths, patience))
        else:
            gain = max(0, lengths[-1] - lengths[0]) / len(steps)
    if gain:
        room = limit - lengths[-1] if limit and lengths else limit or inf
        return Filling(container, Phase.GAINING, gain, max(room, 0) / gain)
    moves = [index for index, step in enumerate(steps, measured - len(steps) + 1) if step]
    turned_over = ceil(limit / container.intake) if limit and container.intake else 0
    if turned_over > measured or not (limit or container.gain or moves):
        return Filling(container, Phase.TURNING, 0, turned_over - measured if turned_over else inf)
    return Filling(container, Phase.STOPPED, stopped_at=max([turned_over, *moves]))
