"""One result in words: what, how much, how sure, where, what next."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Sequence
from itertools import pairwise

from pytest_gpuleak.model import Growth, MeterStatus, Origin, Result
from pytest_gpuleak.units import format_amount, format_size, plural

_BARS = "▁▂▃▄▅▆▇█"
_MEMORY = {"host": "host memory", "device": "GPU memory", "pinned": "pinned host memory"}
_BY_LABEL = {"mapped": "mapped host memory", "locked pages": "locked host memory"}
_ORIGINS_SHOWN = 3


def printable(text: str) -> str:
    """Users' text on one line, with nothing that a terminal or a log would act on."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def sparkline(samples: Sequence[int]) -> str:
    count = min(len(samples), len(_BARS))
    picked = [samples[round(i * (len(samples) - 1) / max(count - 1, 1))] for i in range(count)]
    low, span = min(picked, default=0), max(picked, default=0) - min(picked, default=0)
    return "".join(_BARS[round((value - low) * 7 / span) if span else 0] for value in picked)


def amount(growth: Growth) -> str:
    """Such as "4.0 KiB of GPU memory" or "2 cuda.stream handles"."""
    figure = format_amount(growth.per_run, growth.unit)
    if growth.kind == "handles":
        return f"{figure} {growth.label or growth.meter} handle{'' if figure == '1' else 's'}"
    return f"{figure} of {_BY_LABEL.get(growth.label) or _MEMORY.get(growth.kind, growth.kind)}"


def summary(result: Result) -> str:
    if result.leaks:
        return f"{', '.join(map(amount, result.leaks))} per run"
    return result.reason or "; ".join(finding.message for finding in result.findings)


def _evidence(growth: Growth) -> str:
    meter = "heap" if growth.label == "heap" else growth.meter
    where = meter if growth.device is None else f"{meter}, device {growth.device}"
    runs = len(growth.samples) - 1
    same = len({after - before for before, after in pairwise(growth.samples)}) == 1
    figure = f"{growth.per_run:+,.0f} B" if growth.unit == "bytes" else f"{growth.per_run:+g}"
    how = f"in each of {plural(runs, 'run')}" if same else f"per run over {plural(runs, 'run')}"
    return f"  {where}   {sparkline(growth.samples)}   {figure} {how}"


def _origin(origin: Origin, several: bool) -> Iterator[str]:
    place = f"{origin.file}:{origin.line}"
    line = f"  Allocated at {place}" + (f" in {origin.function}" if origin.function else "")
    yield line + (f" ({format_amount(origin.per_run, origin.unit)} per run)" if several else "")
    if origin.source:
        yield f"      {origin.source}"
    if origin.native:
        yield f"    by {origin.native}"
    if len(origin.stack) > 1:
        yield f"    stack: {' < '.join(origin.stack)}"


def report(result: Result, rerun_with: str | None = None) -> str:
    """The whole story of a leak, or of whatever else the check has to say."""
    lines = []
    for growth in result.leaks:
        allowed = "" if growth.kind == "handles" else f" (allowed: {format_size(growth.threshold)})"
        lines += [f"Leak: {amount(growth)} per run{allowed}", _evidence(growth)]
    if result.verdict in ("inconclusive", "unmeasured"):
        lines.append(f"{result.verdict.capitalize()}: {result.reason}")
    elif result.reason:
        lines.append(f"  {result.reason[0].upper()}{result.reason[1:]}")
    for origin in result.origins[:_ORIGINS_SHOWN]:
        lines += _origin(origin, len(result.origins) > 1)
    lines += [f"  Held by {holder}" for holder in result.holders]
    indent = "  " if lines else ""
    lines += [f"{indent}Finding ({found.kind}): {found.message}" for found in result.findings]
    lines += [f"  {note}" for note in result.notes]
    if rerun_with:
        lines.append(f"  Check it alone: pytest --gpuleak {shlex.quote(rerun_with)}")
    return "\n".join(map(printable, lines))


def _with_resolution(meter: MeterStatus) -> str:
    coarse = meter.resolution and meter.resolution > 1
    return f"{meter.name} ({format_size(meter.resolution or 0)} steps)" if coarse else meter.name


def meter_lines(meters: Sequence[MeterStatus], finished: bool) -> Iterator[str]:
    """Which meters watch, or watched, and why the others do not."""
    watching = [m for m in meters if (m.measured if finished else m.available)]
    waiting = [m for m in meters if m.waiting and m not in watching]
    tense = "watched" if finished else "watching"
    yield f"{tense}: {', '.join(map(_with_resolution, watching)) or 'nothing'}"
    if waiting:
        names = ", ".join(meter.name for meter in waiting)
        yield f"{'not used by the tests' if finished else 'if the tests use them'}: {names}"
    by_reason: dict[str, list[str]] = {}
    for meter in meters:
        if meter not in watching and meter not in waiting:
            by_reason.setdefault(meter.reason or "no test was measured", []).append(meter.name)
    if by_reason:
        others = "; ".join(f"{', '.join(names)} ({why})" for why, names in by_reason.items())
        yield f"not {tense}: {others}"
    yield from (f"lost midway: {m.name} ({m.lost})" for m in watching if m.lost)
    if {"rss", "malloc"} & {meter.name for meter in watching} == {"rss"}:
        yield "native leaks show only in RSS, which is coarse: a small one can hide in freed memory"
