"""What a container's lengths show: whether it gains, and whether that has ended."""

from __future__ import annotations

from itertools import accumulate
from typing import NamedTuple

from pytest_gpuleak.engine.trend import steps_of
from pytest_gpuleak.explain.holder import Holder

_SLOWER = 0.8  # than the third before


class Course(NamedTuple):
    gain: float  # entries per run, for as long as it gained
    stopped_since: int | None = None  # the runs that it has not been any longer for
    is_slowing: bool = False

    @property
    def gains(self) -> bool:
        return self.stopped_since is None


def course(holder: Holder, patience: int) -> Course:
    """Until there are lengths to go by, a container is taken to keep what it takes in."""
    lengths = holder.lengths
    if holder.limit and lengths[:1] == lengths[-1:] == [holder.limit]:
        return Course(0, len(lengths) - 1)
    steps = steps_of(lengths)
    if not any(steps):
        return Course(0, len(steps)) if len(steps) * holder.intake >= 2 else Course(holder.intake)
    highs = list(accumulate(lengths, max))
    records = [run for run, step in enumerate(steps_of(highs), 1) if step]
    peak = max(records, default=0)
    gain = holder.intake * bool(records)
    if records[1:]:
        gain = (highs[-1] - highs[records[0]]) / (peak - records[0])
    after = lengths[peak:]
    waited = len(after) > max(patience, 2 * max(steps_of(records), default=0))
    # One that is trimmed now and then has stopped once it is trimmed again, no longer than before.
    came_back = min(after) <= lengths[0] or sum(step < 0 for step in steps_of(after)) > 1
    if waited and (came_back or min(after) == max(after)):
        return Course(gain, len(after) - 1)
    third = len(steps) // 3
    early, middle, late = (highs[(i + 1) * third] - highs[i * third] for i in range(3))
    is_slowing = third >= patience and late < _SLOWER * middle < _SLOWER**2 * early
    return Course(gain or holder.intake, None, is_slowing or len(after) > patience)
