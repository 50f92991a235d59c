"""The verdict: a pure function of the samples, the settings and why the runs ended."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum

from pytest_gpuleak.engine import layers, trend
from pytest_gpuleak.engine.layers import HEAP, Line, Role, Samples
from pytest_gpuleak.engine.trend import Shape, Trend
from pytest_gpuleak.meters.base import Channel, Layer
from pytest_gpuleak.model import Finding, Growth, Verdict
from pytest_gpuleak.settings import Settings
from pytest_gpuleak.units import KIB, MIB, format_amount, format_size, plural

_WORTH_A_FINDING = 32 * KIB  # on the host, where small caches fill all the time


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


def describe(channel: Channel) -> str:
    name = channel.label if channel.kind == "handles" else f"{channel.meter} {channel.label}"
    return name if channel.device is None else f"{name} on device {channel.device}"


def _trend(line: Line, stop: Stop, patience: int, alarming: float) -> Trend:
    fewest = 2 if stop in (Stop.FIXED, Stop.RUNS, Stop.SAFETY) else 3
    resolution = line.channel.resolution
    if line.is_flat(patience) and not (stop is Stop.SAFETY and line.role is Role.BACKSTOP):
        return trend.assess(line.raw, math.inf, resolution, fewest)
    found = trend.assess(line.own, line.allowed, resolution, fewest)
    if found.shape is Shape.STEADY and line.own is not line.raw:
        whole = trend.assess(line.raw, line.allowed, resolution, fewest)
        return found if whole.shape is not Shape.FLAT else whole
    grown = min(line.own[-1] - line.own[0], line.raw[-1] - line.raw[0])
    if stop is Stop.SAFETY and found.shape is not Shape.STEADY and grown >= alarming / 2 > 0:
        return Trend(Shape.STEADY, grown / (len(line.own) - 1))
    return found


def _is_explained(line: Line, rate: float, before: Mapping[Channel, tuple[Line, float]]) -> bool:
    """Whether a more exact line that is growing, convicted or not, accounts for this one."""
    if line.role is Role.EXACT:  # two libraries may count the same block
        return any(
            other.meter != line.channel.meter
            and layers.overlaps(line.channel, other)
            and math.isclose(rate, other_rate, rel_tol=0.01)
            for other, (_, other_rate) in before.items()
        )
    related = [
        (other, other_rate)
        for other, other_rate in before.values()
        if line.channel.kind == "host" or other.channel.kind != "host"
    ]
    if any(o.role is not Role.EXACT and o.channel.kind == line.channel.kind for o, _ in related):
        # Several coarse meters read one figure; only another device or region adds to it.
        return not all(o.channel.meter == line.channel.meter != "rss" for o, _ in related)
    if not related:
        return False
    explained = sum(rate for other, rate in related if other.channel.unit == "bytes")
    if line.role is Role.COARSE and all(other.channel.api == HEAP for other, _ in related):
        return False  # the heap has been taken out of the maps exactly
    if any(other.channel.kind == "handles" for other, _ in related):
        return True  # a handle's footprint is the driver's secret
    return rate <= 2 * explained + max(MIB, line.channel.resolution)


def _bounded_growth(line: Line, warmup: int) -> Finding | None:
    rises = [i for i, step in enumerate(trend.steps_of(line.own), 1) if step > line.allowed]
    total = min(line.own[-1] - line.own[0], line.raw[-1] - line.raw[0])
    least = _WORTH_A_FINDING if line.channel.kind == "host" else 1
    stopped = len(rises) >= 3 and rises[-1] < len(line.own) - 1
    if not stopped or total < max(least, len(rises) * line.allowed):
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


def judge(
    samples: Samples, settings: Settings, stop: Stop, patience: int, alarming: float = 0
) -> Judgement:
    """`alarming` is the growth that caused a safety stop."""
    judgement = Judgement("clean")
    growing: dict[Channel, tuple[Line, float]] = {}
    lines = layers.compose(samples, settings, patience)
    lines.sort(key=lambda line: line.role not in (Role.EXACT, Role.RESERVE))
    for line in lines:
        channel, runs = line.channel, len(line.raw) - 1
        found = _trend(line, stop, patience, alarming)
        flat = found.shape is Shape.FLAT
        counts = not flat and line.role is not Role.RESERVE
        counts = counts and not _is_explained(line, found.per_run, growing)
        exceeded = counts and found.shape is Shape.STEADY
        if not flat and not exceeded:
            whole = trend.assess(line.raw, math.inf, channel.resolution, 0)
            found = found._replace(per_run=whole.per_run)
        growth = _growth(line, found, exceeded, settings)
        if any(line.raw) or channel.kind == "device":
            judgement.growth.append(growth)
        rate = f"{format_amount(found.per_run, channel.unit)} per run"
        if exceeded:
            judgement.leaks[channel] = growth
        elif counts and line.role is not Role.BACKSTOP:
            how = "more and more slowly" if found.shape is Shape.FADING else "unevenly"
            how = "" if runs < 3 else f", {how},"
            judgement.reason = judgement.reason or (
                f"{describe(channel)} was still growing by {rate}{how} "
                f"after {plural(runs, 'measured run')} ({stop.value})"
            )
        elif line.role is Role.RESERVE and not flat and runs >= 3:
            live_is_flat = not any(other.meter == channel.meter for other in growing)
            if live_is_flat:
                message = (
                    f"{describe(channel)} was still growing by {rate} after {runs} runs, to "
                    f"{format_size(line.raw[-1])}, while the pool's live bytes were flat"
                )
                judgement.findings.append(Finding("pool-growth", message))
        elif flat and line.role is Role.EXACT:
            judgement.findings += filter(None, [_bounded_growth(line, settings.warmup)])
        if not flat and (line.role in (Role.EXACT, Role.RESERVE) or exceeded):
            growing[channel] = line, found.per_run
    if judgement.leaks:
        judgement.verdict, judgement.reason = "leak", None
    elif judgement.reason:
        judgement.verdict = "inconclusive"
    judgement.growth.sort(key=lambda growth: not growth.exceeded)
    return judgement
