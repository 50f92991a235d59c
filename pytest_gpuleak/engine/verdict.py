"""The verdict: a pure function of the samples, the settings and why the runs ended."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from statistics import median_low

from pytest_gpuleak.engine import layers, trend
from pytest_gpuleak.engine.layers import Line, Role, Samples
from pytest_gpuleak.engine.trend import Shape, Trend
from pytest_gpuleak.meters.base import HEAP, Channel, Layer
from pytest_gpuleak.model import Finding, Growth, Verdict
from pytest_gpuleak.settings import Settings
from pytest_gpuleak.units import KIB, MIB, format_amount, format_size, plural

_ORDER = ("device", "pinned", "handles", "host")  # the later ones come along with the earlier
_WORTH_A_FINDING = 32 * KIB  # on the host, where small caches fill all the time
_FEW_RUNS = 32  # twice the 16 plans that CuPy's FFT cache takes


class Stop(Enum):
    """Why the runs ended."""

    FLAT = "growth stopped"
    RUNS = "the most runs allowed"
    FIXED = "the runs asked for"
    TIME = "the time limit"
    SAFETY = "the memory-safety stop"


@dataclass
class Judgement:
    verdict: Verdict
    reason: str | None = None
    growth: list[Growth] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    leaks: dict[Channel, Growth] = field(default_factory=dict)

    def withdraw(self, reason: str) -> None:
        """Turn a conviction into `inconclusive`."""
        for growth in self.leaks.values():
            growth.exceeded = False
        self.verdict, self.reason, self.leaks = "inconclusive", reason, {}


def is_settled(samples: Samples, settings: Settings, patience: int) -> bool:
    return all(line.is_flat(patience) for line in layers.compose(samples, settings, patience))


def is_still(samples: Samples, settings: Settings) -> bool:
    """Whether a single run left every meter where it was. A fall could hide a rise."""
    return layers.has_exact_heap(samples) and all(
        abs(line.own[-1] - line.own[0]) <= line.allowed
        or (line.role is Role.BACKSTOP and line.own[-1] - line.own[0] < MIB)
        or (
            line.role is not Role.EXACT
            and min(line.own[-1] - line.own[0], line.raw[-1] - line.raw[0]) <= 0
        )
        for line in layers.compose(samples, settings, 1)
        if line.role is not Role.SHOWN
    )


def describe(channel: Channel) -> str:
    name = channel.label if channel.kind == "handles" else f"{channel.meter} {channel.label}"
    return name if channel.device is None else f"{name} on device {channel.device}"


def _trend(line: Line, stop: Stop, patience: int, alarming: float) -> Trend:
    lenient = stop is not Stop.TIME
    resolution = line.channel.resolution
    if line.is_flat(patience) and not (stop is Stop.SAFETY and line.role is Role.BACKSTOP):
        return trend.rate_of(line.raw)
    found = trend.assess(line.own, line.allowed, resolution, lenient)
    if found.shape is Shape.STEADY and line.own is not line.raw:
        whole = trend.assess(line.raw, line.allowed, resolution, lenient)
        return found if whole.shape is not Shape.FLAT else whole
    grown = min(line.own[-1] - line.own[0], line.raw[-1] - line.raw[0])
    if stop is Stop.SAFETY and found.shape is not Shape.STEADY and grown >= alarming / 2 > 0:
        return Trend(Shape.STEADY, grown / (len(line.own) - 1))
    return found


def _is_shadow(line: Line, rate: float, leaks: Mapping[Channel, Growth]) -> bool:
    """Whether this only comes with a leak elsewhere that is convicted already."""
    channel = line.channel
    elsewhere = [growth for other, growth in leaks.items() if other.kind != "host"]
    size = sum(growth.per_run for growth in elsewhere if growth.unit == "bytes")
    if channel.label == "cuda.event":  # arrays and library handles have events of their own
        return size > 0
    if channel.api == HEAP and elsewhere:  # wrappers, graphs, and addresses that a driver maps
        return line.role is not Role.EXACT or rate <= min(max(size, 16 * KIB), 256 * KIB)
    return False


def _is_explained(line: Line, rate: float, before: Mapping[Channel, tuple[Line, float]]) -> bool:
    """Whether a more exact line that is growing, convicted or not, accounts for this one."""
    channel = line.channel
    if line.role is Role.EXACT:  # two libraries may count the same block
        return any(
            other.meter != channel.meter
            and channel.kind != "handles"
            and layers.overlaps(channel, other)
            and math.isclose(rate, other_rate, rel_tol=0.01)
            for other, (other_line, other_rate) in before.items()
            if other_line.role is Role.EXACT
        )
    related = [
        (o, r) for o, r in before.values() if channel.kind == "host" or o.channel.kind != "host"
    ]
    coarse = [o.channel for o, _ in related if o.role in (Role.COARSE, Role.BACKSTOP)]
    if same_kind := [other for other in coarse if other.kind == channel.kind]:
        # Several coarse meters read one figure; only another device or region adds to it.
        return channel.api == HEAP or any(other.meter != channel.meter for other in same_kind)
    if all(other.channel.api == HEAP for other, _ in related) and line.role is Role.COARSE:
        return False  # nothing else grows, or only the heap, which was taken out exactly
    if any(other.channel.kind == "handles" for other, _ in related):
        return True  # a handle's footprint is the driver's secret
    explained = sum(other_rate for _, other_rate in related)
    return bool(related) and rate <= 2 * explained + max(MIB, channel.resolution)


def _bounded_growth(line: Line, warmup: int) -> Finding | None:
    steps = trend.steps_of(line.own)
    rises = [run for run, step in enumerate(steps, 1) if step > line.allowed]
    total = min(line.own[-1] - line.own[0], line.raw[-1] - line.raw[0])
    least = _WORTH_A_FINDING if line.channel.kind == "host" else 1
    stopped = len(rises) >= 3 and rises[-1] <= len(steps) - 3
    if not stopped or total < max(least, sum(steps[run - 1] for run in rises) / 2):
        return None
    amount = format_amount(total, line.channel.unit)
    message = f"{describe(line.channel)} grew by {amount} and stopped at run {warmup + rises[-1]}"
    return Finding("bounded-growth", message)


def _growth(line: Line, found: Trend, exceeded: bool, settings: Settings) -> Growth:
    channel = line.channel
    return Growth(
        channel.meter,
        channel.kind,
        channel.unit,
        round(float(found.per_run), 3),
        settings.threshold(channel.kind),
        exceeded,
        list(line.own if exceeded else line.raw),
        channel.label,
        channel.device,
        channel.resolution,
        channel.layer is Layer.RESERVED,
        found.fitted_from,
    )


def _still_growing(line: Line, found: Trend, stop: Stop) -> str:
    runs = len(line.raw) - 1
    how = ", more and more slowly," if found.shape is Shape.FADING else ", unevenly," * (runs > 3)
    overall = (line.raw[-1] - line.raw[0]) / runs  # rare steps leave the fitted rate at 0
    rate = format_amount(found.per_run if found.per_run > 0 else overall, line.channel.unit)
    return (
        f"{describe(line.channel)} was still growing by {rate} per run{how} "
        f"after {plural(runs, 'measured run')} ({stop.value})"
    )


def _pool_growth(line: Line, found: Trend) -> Finding:
    return Finding(
        "pool-growth",
        f"{describe(line.channel)} was still growing by {format_size(found.per_run)} per run "
        f"after {len(line.raw) - 1} runs, to {format_size(line.raw[-1])}, "
        "while the pool's live bytes were flat",
    )


def _may_be_chance(leaks: Mapping[Channel, Growth], stop: Stop) -> bool:
    """While a device cache takes in random entries, one figure may look regular for a few runs."""
    return stop is Stop.TIME and all(
        growth.kind != "host" and len(growth.samples) <= _FEW_RUNS for growth in leaks.values()
    )


def _exactness(line: Line) -> tuple[bool, int]:
    return line.role not in (Role.EXACT, Role.RESERVE), _ORDER.index(line.channel.kind)


def judge(
    samples: Samples, settings: Settings, stop: Stop, patience: int, alarming: float = 0
) -> Judgement:
    """`alarming` is the growth that caused a safety stop."""
    judgement = Judgement("clean")
    growing: dict[Channel, tuple[Line, float]] = {}
    bounded = erratic = None
    for line in sorted(layers.compose(samples, settings, patience), key=_exactness):
        channel, exceeded = line.channel, False
        found = _trend(line, stop, patience, alarming)
        if found.shape is Shape.FLAT:
            if line.role is Role.EXACT:
                bounded = bounded or _bounded_growth(line, settings.warmup)
        elif line.role is Role.RESERVE:
            if len(line.raw) > 3 and not any(other.meter == channel.meter for other in growing):
                judgement.findings.append(_pool_growth(line, found))
        elif not (
            _is_shadow(line, found.per_run, judgement.leaks)
            or _is_explained(line, found.per_run, growing)
        ):
            exceeded = found.shape is Shape.STEADY
            if not exceeded and line.role is not Role.BACKSTOP:
                reason = _still_growing(line, found, stop)
                judgement.reason = judgement.reason or reason
                if line.role is Role.EXACT and channel.kind != "host":
                    erratic = erratic or reason
        if exceeded or (found.shape is not Shape.FLAT and line.role in (Role.EXACT, Role.RESERVE)):
            growing[channel] = line, found.per_run
        shown = found if exceeded else trend.rate_of(line.raw)
        if line.role is Role.BACKSTOP and found.shape is Shape.FLAT:  # stray pages are no rate
            shown = shown._replace(per_run=median_low(trend.steps_of(line.raw) or [0]))
        growth = _growth(line, shown, exceeded, settings)
        if exceeded:
            judgement.leaks[channel] = growth
        if any(line.raw) or channel.kind == "device":
            judgement.growth.append(growth)
    if erratic and _may_be_chance(judgement.leaks, stop):
        judgement.withdraw(erratic)
    elif judgement.leaks:
        judgement.verdict, judgement.reason = "leak", None
    elif judgement.reason:
        judgement.verdict = "inconclusive"
    elif bounded:
        judgement.findings.append(bounded)
    judgement.growth.sort(key=lambda growth: not growth.exceeded)
    return judgement
