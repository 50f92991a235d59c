"""What one series of samples shows, as pure functions. docs/verdicts.md has examples."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import Enum, auto
from itertools import pairwise
from math import inf, sqrt
from statistics import median_low
from typing import NamedTuple

_BLOCKS = 12  # stretches whose slopes are compared: enough to estimate their scatter
# Student's t by degrees of freedom, one-sided, for 1 false alarm in 10,000. Two slopes are judged
# as three, or no jitter at all would be allowed.
_T_VALUES = (70.7, 70.7, 22.2, 13.0, 9.7, 8.0, 7.1, 6.4, 6.0, 5.7, 5.5)
_DWARFS = 4  # a step this many times as far from the usual as any other stands alone
_SLOWER = 0.93  # than the stretch before; noise seldom does that twice in a row
_CONSTANT = 0.02  # slopes this close together are the same
_FEWEST_TO_FIT, _ALIKE = 3, 0.75  # in fewer runs, steps that are this alike are steady
RUNS_TO_SEE_SWINGS = 24  # a leak of a tenth of the swings has outgrown them by then


class Shape(Enum):
    LEVEL = auto()  # it has stopped, or swings around a level
    STEADY = auto()  # it grows, beyond doubt
    FADING = auto()  # it grows more and more slowly
    UNCLEAR = auto()


class Trend(NamedTuple):
    shape: Shape
    per_run: float
    at_most: float = inf  # the upper confidence bound of `per_run`
    scatter: float = 0  # the standard deviation of single steps
    fitted_from: int = 0


def steps_of(samples: Sequence[int]) -> list[int]:
    return [after - before for before, after in pairwise(samples)]


def _mean(values: Sequence[float]) -> float:
    return sum(values) / len(values)


def _deviation(values: Sequence[float]) -> float:
    mean = _mean(values)
    return sqrt(sum((value - mean) ** 2 for value in values) / max(len(values) - 1, 1))


def _without_lone_step(steps: list[int]) -> list[int]:
    """Level the one step that dwarfs all others: a table that doubles once is no leak."""
    if len(steps) < 3:
        return steps
    usual = median_low(steps)
    *_, second, first = sorted(range(len(steps)), key=lambda i: abs(steps[i] - usual))
    may_be_stopping = first == len(steps) - 1 and steps[first] < usual
    if abs(steps[first] - usual) > _DWARFS * abs(steps[second] - usual) and not may_be_stopping:
        return [*steps[:first], usual, *steps[first + 1 :]]
    return steps


def _gaps(steps: Sequence[int], above: float) -> list[int]:
    return steps_of([index for index, step in enumerate(steps) if step > above])


def runs_per_rise(samples: Sequence[int], pick: Callable[[list[int]], int] = median_low) -> int:
    """The usual runs from one tall step to the next, if those are most of the growth. Else 1."""
    steps = _without_lone_step(steps_of(samples))
    tall = max(steps, default=0) / 2
    has_stairs = 2 * sum(step for step in steps if step > tall) > sum(steps)
    if not has_stairs or min(steps) < -max(steps) / _DWARFS:
        return 1
    return pick(_gaps(steps, tall) or [1])


def is_still(samples: Sequence[int], allowed: float, patience: int, final: bool) -> bool:
    """Whether the latest samples stay together, within `allowed` for each run. A fall is a move.

    A series that never moved needs two runs to show it. One that did needs `patience` runs, and
    twice its longest pause.
    """
    steps = steps_of(samples)
    # The first two runs are taken together. The first often adds a little that later runs only
    # replace, such as a temporary folder's path or the stack that `torch.manual_seed` saves.
    opening = steps[:2]
    opens_still = sum(map(abs, opening)) <= allowed * len(opening)
    if opens_still and all(abs(step) <= allowed for step in steps[1:]):
        # Two swings can be small by chance, so with only two the second must be smaller still.
        return final or len(steps) != 2 or abs(steps[1]) <= allowed / 4
    fewest = max(patience, 2 * max(_gaps(steps, allowed), default=0))
    low = high = samples[-1]
    for runs, value in enumerate(reversed(samples[:-1]), start=1):
        low, high = min(low, value), max(high, value)
        if runs >= fewest and high - low <= allowed * runs:
            return True
    return False


def recent_rate(samples: Sequence[int], runs: int) -> float:
    recent = samples[-max(runs, len(samples) // 4) - 1 :]
    return (recent[-1] - recent[0]) / max(len(recent) - 1, 1)


def rate_of_troughs(samples: Sequence[int]) -> float:
    """Return the slope from the lowest point of the first quarter to that of the last.

    Memory that a run happens to leave until the next one does not move it.
    """
    runs, quarter = range(len(samples)), max(len(samples) // 4, 1)
    early, late = (min(part, key=samples.__getitem__) for part in (runs[:quarter], runs[-quarter:]))
    return (samples[late] - samples[early]) / max(late - early, 1)


def _slopes(steps: Sequence[int], period: int) -> list[float]:
    """The growth per run in equal stretches, each a whole number of a staircase's steps."""
    length = max(1, len(steps) // _BLOCKS)
    if 3 * period <= len(steps):
        length = max(period, length - length % period)
    starts = range(len(steps) % length, len(steps), length)
    return [_mean(steps[start : start + length]) for start in starts]


def _fades(first: float, slopes: Sequence[float]) -> bool:
    """Whether each third is slower than the one before, or the last far slower than the start."""
    third = len(slopes) // 3
    early, middle, late = map(_mean, (slopes[:third], slopes[third:-third], slopes[-third:]))
    if max(slopes[-third:]) - min(slopes[-third:]) <= _CONSTANT * late:
        return False  # whatever stopped before, this part goes on
    is_far_slower = late < min(_SLOWER**2 * early, _SLOWER**4 * first)
    return is_far_slower or late < _SLOWER * middle < _SLOWER**2 * early


def _came_back(samples: Sequence[int], allowed: float) -> bool:
    """Return whether the last quarter has been as low as the first, or as a trough of the second.

    Troughs are compared with troughs, so that a buffer's flush does not hide a leak beside it.
    """
    quarter = len(samples) // 4
    second = range(quarter, 2 * quarter)
    troughs = [samples[run] for run in second if samples[run] < samples[run - 1] - allowed]
    earlier = max(min(samples[:quarter]), min(troughs, default=-inf))
    return min(samples[-quarter:]) <= earlier + allowed * 2 * quarter


def fit(samples: Sequence[int], allowed: float, final: bool) -> Trend:
    """The one statistical test: a slope with confidence bounds, over the last three quarters.

    Growth is steady if the slope is above `allowed`, and its lower bound above half of that.
    With `final`, no more samples will come.
    """
    raw = steps_of(samples)
    runs, skipped = len(raw), len(samples) // 4
    if not any(raw):
        return Trend(Shape.LEVEL, 0.0, 0.0, fitted_from=skipped)
    steps = _without_lone_step(raw)
    pairs = zip(steps[skipped:], raw[skipped:], strict=True)
    window = [step for step, real in pairs if step == real]  # a levelled step is no evidence
    slopes = _slopes(window, runs_per_rise(samples))
    rate, error = _mean(slopes), inf
    if runs < _FEWEST_TO_FIT and min(raw) > max(allowed, _ALIKE * max(raw)):
        return Trend(Shape.STEADY, min(raw), scatter=_deviation(raw))
    if len(slopes) > 1:
        t_value = _T_VALUES[min(len(slopes) - 2, len(_T_VALUES) - 1)]
        error = t_value * _deviation(slopes) / sqrt(len(slopes))
    usual = median_low(slopes)
    if 3 * sum(abs(slope - usual) <= _CONSTANT * usual for slope in slopes) >= 2 * len(slopes):
        rate = usual  # most agree, so the others are disturbances
    shape = Shape.STEADY if rate > allowed and rate - error > allowed / 2 else Shape.UNCLEAR
    if shape is Shape.STEADY:
        if samples[-1] - samples[skipped] < rate * len(window) / 2:
            shape = Shape.UNCLEAR  # one fall gave most of it back: it may be a sawtooth
    elif runs >= RUNS_TO_SEE_SWINGS / (2 if final else 1) and _came_back(samples, allowed):
        # A staircase stays level too, between its steps.
        if final or min(raw) < -allowed:
            shape = Shape.LEVEL
    elif final and sum(steps) <= allowed * runs and abs(raw[-1]) <= allowed:
        shape = Shape.LEVEL
    long_enough = runs >= RUNS_TO_SEE_SWINGS and len(slopes) >= _BLOCKS // 2
    if shape is not Shape.LEVEL and long_enough and _fades(_mean(steps[:skipped]), slopes):
        died_out = final and median_low(slopes[len(slopes) // 2 :]) <= allowed
        died_out = died_out and _DWARFS * sum(steps[runs // 2 :]) <= sum(steps[: runs // 2])
        shape = Shape.LEVEL if died_out else Shape.FADING
    return Trend(shape, rate, rate + error, _deviation(window), skipped)
