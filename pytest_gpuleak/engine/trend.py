"""The shape of one series of samples. Pure functions: docs/verdicts.md gives the reasons."""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum, auto
from itertools import accumulate, pairwise
from math import inf
from statistics import median, median_low
from typing import NamedTuple

from pytest_gpuleak.units import KIB

_BLOCKS = 6
_SHORT, _BLOCK_RUNS, _LONG = 12, 24, 100  # measured runs
_LARGE = 16 * KIB  # growth per run that allocators' small caches do not reach


class Shape(Enum):
    FLAT = auto()
    STEADY = auto()
    FADING = auto()
    UNCLEAR = auto()


class Trend(NamedTuple):
    shape: Shape
    per_run: float
    fitted_from: int = 0


def steps_of(samples: Sequence[int]) -> list[int]:
    return [after - before for before, after in pairwise(samples)]


def _without_lone_step(steps: Sequence[int], drops_only: bool = False) -> list[int]:
    """Level the one step that dwarfs all others. A staircase has several, and keeps them."""
    levelled = list(steps)
    if len(steps) >= 3:
        usual = median_low(steps)
        *_, second, first = sorted(range(len(steps)), key=lambda i: abs(steps[i] - usual))
        lone = abs(steps[first] - usual) > 4 * abs(steps[second] - usual)
        if lone and not (drops_only and steps[first] > usual):
            levelled[first] = usual
    return levelled


def rate_of(samples: Sequence[int]) -> Trend:
    """How fast a series grows, with no judgement of whether it will go on."""
    return Trend(Shape.FLAT, _rate(_without_lone_step(steps_of(samples))), (len(samples) - 1) // 2)


def _gaps(steps: Sequence[int], above: float) -> list[int]:
    return steps_of([index for index, step in enumerate(steps) if step > above])


def _period(samples: Sequence[int]) -> int:
    """The usual number of runs from one large step to the next."""
    steps = _without_lone_step(steps_of(samples))
    return median_low(_gaps(steps, max(steps, default=0) / 2) or [1])


def runs_per_rise(samples: Sequence[int]) -> int:
    """How many runs it takes to be sure of seeing the growth."""
    steps = steps_of(samples)
    return 1 if median_low(steps) >= _rate(steps) / 2 else _period(samples)


def is_flat(samples: Sequence[int], allowed: float, patience: int) -> bool:
    """Whether growth has stopped. Once a run has grown, `patience` flat runs are asked for."""
    steps = steps_of(samples)
    telling = [max(step, 0) for step in steps if step >= -allowed]  # a drop may hide a rise
    if sum(telling) <= allowed * len(telling):
        return True
    stretch = max(patience, 2 * max(_gaps(steps, allowed), default=0), len(steps) // 4)
    tail = _without_lone_step(steps, drops_only=True)[-stretch:]
    return len(steps) >= stretch and sum(tail) <= allowed * stretch


def is_quiet(samples: Sequence[int], allowed: float) -> bool:
    """`is_flat` for a figure that wanders by itself: only growth in most runs counts."""
    steps = steps_of(samples[-7:])
    return sum(step > allowed for step in steps) < max(2, len(steps) / 2)


def recent_rate(samples: Sequence[int], runs: int) -> float:
    runs = min(max(runs, len(samples) // 4), len(samples) - 1)
    return (samples[-1] - samples[-1 - runs]) / runs if runs > 0 else 0.0


def _block_rates(steps: Sequence[int], blocks: int, length: int) -> list[float]:
    """Growth per run in each of the last `blocks` stretches."""
    starts = range(len(steps) - blocks * length, len(steps), length)
    return [sum(steps[start : start + length]) / length for start in starts]


def _rate(steps: Sequence[int]) -> float:
    """Growth per run over the later half."""
    if len(steps) >= _SHORT:
        return median(_block_rates(steps, 3, len(steps) // 6))
    tail = steps[len(steps) // 2 :]
    return sum(tail) / len(tail) if tail else 0.0


def _regular(
    samples: Sequence[int], allowed: float, resolution: int, lenient: bool
) -> tuple[float, int] | None:
    """The rate and period of growth that is the same in every run, or every few runs."""
    runs = len(samples) - 1
    mean = _rate(_without_lone_step(steps_of(samples)))
    best, best_share = None, 0.74
    for lag in (*range(1, 13), _period(samples)):
        if best_share >= 0.95 or (lag > 1 and 3 * lag > runs):
            continue
        window = samples[-1 - min(runs, max(runs // 2, 3 * lag, 4)) :]
        rises = [after - before for before, after in zip(window, window[lag:], strict=False)]
        usual = median_low(rises)
        if lenient and runs <= 4 and usual < rises[0] <= usual * (1.5 if runs == 2 else inf):
            rises[0] = usual  # the first repeat still warms up
        tolerance = usual / 10
        if not (lenient or runs >= _LONG or usual >= _LARGE):
            tolerance = min(tolerance, 64)
        if resolution > 1 and usual > 2 * resolution:
            tolerance = max(tolerance, resolution)
        share = sum(abs(rise - usual) <= tolerance for rise in rises) / len(rises)
        if (
            usual > allowed * lag
            and share > best_share
            and rises[-1] >= usual - tolerance
            and (lag > 1 or mean <= 1.1 * usual or runs < _SHORT)
        ):
            best, best_share = (usual / lag, lag), share
    return best


def _fades(steps: Sequence[int], blocks: Sequence[float], regular: bool) -> bool:
    earlier, later = blocks[: _BLOCKS // 2], blocks[_BLOCKS // 2 :]
    before, now = median(earlier), median(later)
    if regular and max(later) - min(later) <= now / 50:
        return False  # whatever stopped before, this part is constant
    first = sum(steps[: len(steps) // 4]) / (len(steps) // 4)
    return (
        now < 0.75 * before
        or (now < 0.92 * before and max(later) < min(earlier))
        or (not regular and first > 1.5 * now and before > now)
    )


def _wanders(steps: Sequence[int], allowed: float) -> bool:
    """Whether it often falls, and has lately been back at a level that it had before."""
    runs, levels = len(steps), list(accumulate(steps, initial=0))
    falls = sum(step < -allowed for step in steps[runs // 2 :])
    return (
        runs >= _BLOCK_RUNS
        and falls >= runs / 8
        and min(levels[-(runs // 4) :]) <= max(levels[runs // 8 : runs // 2 + 1])
    )


def _outgrows_its_swings(steps: Sequence[int]) -> bool:
    """What rises and falls at random can climb for a long while, but not far."""
    levels = list(accumulate(steps[len(steps) // 4 :], initial=0))
    deepest_fall = max(top - now for top, now in zip(accumulate(levels, max), levels, strict=True))
    return levels[-1] >= deepest_fall * (8 if len(steps) >= _LONG else 16)


def assess(samples: Sequence[int], allowed: float, resolution: int, lenient: bool) -> Trend:
    """Judge a series that will get no more samples.

    `lenient`: the user chose to have so few, or more would fill the machine.
    """
    raw = steps_of(samples)
    steps, runs = _without_lone_step(raw), len(raw)
    rate, half = _rate(steps), runs // 2
    if is_flat(samples, allowed, 2) or (
        runs >= 3 and sum(steps) <= allowed * runs and (raw[-1] <= allowed or runs >= _SHORT)
    ):
        return Trend(Shape.FLAT, rate, half)
    if runs < (2 if lenient else 3):
        return Trend(Shape.UNCLEAR, rate, half)

    regular = _regular(samples, allowed, resolution, lenient)
    rate, lag = regular or (rate, 1)
    length = runs // 8 // lag * lag
    steady, wanders = regular is not None, _wanders(steps, allowed)
    if runs >= _BLOCK_RUNS and length:
        blocks = _block_rates(steps, _BLOCKS, length)
        if _fades(steps, blocks, steady):
            faded = rate <= allowed and 4 * sum(steps[half:]) <= sum(steps[:half])
            return Trend(Shape.FLAT if faded or wanders else Shape.FADING, rate, half)
        # Clean code can grow unevenly by a few kB for a hundred runs.
        floor = allowed if runs >= _LONG or not allowed else max(allowed, _LARGE)
        pairs = _block_rates(steps, _BLOCKS // 2, 2 * length)
        if not steady and min(pairs) > floor and sorted(blocks)[1] > floor:
            steady, rate = _outgrows_its_swings(steps), median(pairs)
    elif lenient and not steady and runs >= 8:
        earlier, later = _block_rates(steps, 2, runs * 3 // 8)
        steady = min(steps[runs // 4 :]) > max(allowed, _LARGE) and later >= 0.9 * earlier
    elif not lenient and runs < _BLOCK_RUNS and rate < 1.9 * allowed:
        steady = False  # small lists that are emptied now and then
    # A sawtooth is steady between its drops, but gets nowhere.
    kept = samples[-1] - samples[runs // 4]
    if steady and kept >= 0.5 * rate * (runs - runs // 4):
        return Trend(Shape.STEADY, rate, half)
    return Trend(Shape.FLAT if wanders else Shape.UNCLEAR, rate, half)
