"""Results and causes in words: what, how much, how sure, where, what next."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise

from pytest_gpuleak.model import KINDS, Cause, Growth, MeterStatus, Origin, Result
from pytest_gpuleak.report import causes, ignore
from pytest_gpuleak.report.causes import Shared
from pytest_gpuleak.units import format_amount, format_size, plural, ranks_in_words

_BARS = "▁▂▃▄▅▆▇█"
_MEMORY = {"host": "host memory", "device": "GPU memory", "pinned": "pinned host memory"}
_BY_LABEL = {
    "mapped": "mapped host memory",
    "locked pages": "locked host memory",
    "shared memory": "shared memory",
    "child processes": "memory in child processes",
    "heap of child processes": "memory in child processes",
    "pools of child processes": "GPU memory in child processes",
}
_NO_MEMORY = re.compile(
    r"MemoryError|out.?of.?memory|RESOURCE_EXHAUSTED|ALLOCATION_FAIL|can(no|.)?t allocate",
    re.IGNORECASE,
)
_INSTALLED = re.compile(r"([^(]*[\\/])?((site|dist)-packages|lib[\\/]python3[.\w]*)[\\/]")
NOT_CONFIRMED = (
    "Not confirmed: the runs ended before a limit could show. If it has one, allow more with "
    "--gpuleak-max-time, or accept it"
)
_PROGRAM_WORDS = {
    ", in 1 test": "",
    ", 1 test:": ":",
    "--gpuleak-": "--",
    "the tests": "the program",
    "no test was measured": "it measured nothing",
    " in a checked test": "",
    "a test uses": "the program uses",
    "the run was cut short": "it was cut short",
}
_ORIGINS_SHOWN = 3
_LEDGERS = {"cupti": "cuda", "rocr": "rocm", "opencl-layer": "opencl"}
_SAME_AMOUNT = 1.1  # tests whose amounts differ by less leak the same


def printable(text: str) -> str:
    """Users' text on one line, with nothing that a terminal or a log would act on."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def is_lack_of_memory(error: str) -> bool:
    return bool(_NO_MEMORY.search(error))


def sparkline(samples: Sequence[int]) -> str:
    count = min(len(samples), len(_BARS))
    picked = [samples[round(i * (len(samples) - 1) / max(count - 1, 1))] for i in range(count)]
    low, span = min(picked, default=0), max(picked, default=0) - min(picked, default=0)
    return "".join(_BARS[round((value - low) * 7 / span) if span else 0] for value in picked)


def _amount(what: str, size: float, label: str = "") -> str:
    if what in KINDS:
        return f"{format_size(size)} of {_BY_LABEL.get(label) or _MEMORY.get(what, what)}"
    figure = format_amount(size, "count")
    return f"{figure} {what} handle{'' if figure == '1' else 's'}"


def amount(growth: Growth) -> str:
    """Such as "4.0 KiB of GPU memory" or "2 cuda.stream handles"."""
    text = _amount(growth.what, growth.per_run, growth.label)
    if growth.resident is None:
        return text
    return f"{text} (address space, of which {format_size(growth.resident)} is resident)"


def amounts(cause: Cause, result: Result) -> str:
    """A cause that is a test's only one has all its leaks, which say more than their sums."""
    own = result.amounts()
    has_each_kind_once = len(own) == len(result.leaks)
    if (
        has_each_kind_once
        and own.keys() == cause.amounts.keys()
        and all(
            1 / _SAME_AMOUNT <= (size + 1) / (own[what] + 1) <= _SAME_AMOUNT
            for what, size in cause.amounts.items()
        )
    ):
        return ", ".join(map(amount, result.leaks))
    return ", ".join(_amount(what, size) for what, size in cause.amounts.items())


def summary(result: Result) -> str:
    if result.leaks:
        return f"{', '.join(map(amount, result.leaks))} per {result.unit}"
    return result.reason or "; ".join(finding.message for finding in result.findings)


def for_a_program(words: str) -> str:
    """`run` has no tests, and its options have no prefix."""
    for of_tests, of_a_program in _PROGRAM_WORDS.items():
        words = words.replace(of_tests, of_a_program)
    return words


def on_ranks(cause: Cause) -> str:
    some = f", on {ranks_in_words(cause.ranks)}" if cause.ranks else ""
    return some if cause.worst_rank is None else f"{some}, the most on rank {cause.worst_rank}"


def failure_line(result: Result) -> str:
    """What a leaking test fails with. Each cause has its whole report in the run's summary."""
    shares = [share for share in causes.shares_of(result) if not share.accepted]
    named = [
        f"{amounts(share, result)} per run, from {share.id}{on_ranks(share)}"
        + (" (more than its baseline)" if share.baseline == "worse" else "")
        for share in shares
    ]
    lines = [f"gpuleak: a leak of {'; and of '.join(named)}"]
    for share in shares:
        if line := share.line_to_change:
            lines.append(f"  Look at {_short(line[0])}:{line[1]}. {share.remedy or ''}".rstrip())
    return "\n".join(map(printable, lines))


def stored_lines(cause: Cause) -> Iterator[str]:
    if at := cause.stored_at:
        function = f" in {at['function']}" if at.get("function") else ""
        yield f"  Stored at {_short(str(at.get('file')))}:{at.get('line')}{function}"
        place = at.get("file"), at.get("line")
        is_shown_below = any((o.file, o.line) == place for o in cause.origins[:1])
        if at.get("source") and not is_shown_below:
            yield f"      {at['source']}"


def _in_processes(pids: Sequence[int]) -> str:
    return f"process{'es' * (len(pids) > 1)} {', '.join(map(str, pids))}"


def in_all(cause: Cause) -> str:
    """Such as "Gained 96.0 MiB of host memory in all, since second 3, in process 812"."""
    total = ", ".join(_amount(what, size) for what, size in cause.total.items())
    return f"Gained {total} in all, since second {cause.began:.0f}, in {_in_processes(cause.pids)}"


def level_lines(result: Result) -> Iterator[str]:
    """Yield where a program's memory started, peaked and ended, in its largest process."""
    for name, level in result.levels.items():
        start, peak, end = (format_size(level.get(key, 0)) for key in ("start", "peak", "end"))
        what = _MEMORY.get(name, "GPU memory with reserves")
        yield f"{what}: started at {start}, peaked at {peak}, ended at {end}"


def _evidence(growth: Growth, unit: str) -> str:
    meter = "heap" if growth.label == "heap" else growth.meter
    where = meter if growth.device is None else f"{meter}, device {growth.device}"
    runs = len(growth.samples) - 1
    same = len({after - before for before, after in pairwise(growth.samples)}) == 1
    figure = f"{growth.per_run:+,.0f} B" if growth.unit == "bytes" else f"{growth.per_run:+g}"
    if growth.kind == "handles":
        figure += f" {growth.what}"
    how = f"in each of {plural(runs, unit)}" if same else f"per {unit} over {plural(runs, unit)}"
    allowed = "" if growth.kind == "handles" else f" (allowed: {format_size(growth.threshold)})"
    return f"  {where}   {sparkline(growth.samples)}   {figure} {how}{allowed}"


def _short(text: str) -> str:
    """With an installed file's path from its package on."""
    return _INSTALLED.sub("", text)


def origin_lines(origin: Origin, several: bool, unit: str) -> Iterator[str]:
    place = f"{_short(origin.file)}:{origin.line}"
    line = f"  Allocated at {place}" + (f" in {origin.function}" if origin.function else "")
    yield line + (f" ({format_amount(origin.per_run, origin.unit)} per {unit})" if several else "")
    if origin.source:
        yield f"      {origin.source}"
    if origin.library:
        yield f"    in {_short(origin.library)}"
    if origin.native:
        yield f"    by {origin.native}"
    if place in (stack := list(map(_short, origin.stack))):
        yield from (f"    called from {caller}" for caller in stack[stack.index(place) + 1 :])


def _explanation(cause: Cause, result: Result, most_origins: int | None) -> Iterator[str]:
    own = [growth for growth in result.leaks if growth.what in cause.amounts]
    if cause.began is None:
        yield from (_evidence(growth, result.unit) for growth in own)
    else:
        yield f"  {in_all(cause)}   {' '.join(sparkline(growth.samples) for growth in own[:1])}"
    if result.reason:
        yield f"  {result.reason[0].upper()}{result.reason[1:]}"
    if not cause.confirmed:
        yield f"  {NOT_CONFIRMED}"
    if cause.holder:
        yield f"  Held by {cause.holder}"
    if cause.package:
        yield f"    inside the installed package {cause.package}"
    if cause.kind == "container" and " -> " in cause.path and cause.path != cause.holder:
        yield f"    path: {cause.path}"
    yield from stored_lines(cause)
    for origin in cause.origins[:most_origins]:
        yield from origin_lines(origin, len(cause.origins) > 1, result.unit)
    if more := len(cause.origins) - len(cause.origins[:most_origins]):
        yield f"  And at {plural(more, 'more line')}: the JSON and HTML reports have them"
    if cause.remedy:
        yield f"  Remedy: {cause.remedy}"


def headline(shared: Shared) -> str:
    cause, example = shared.cause, shared.example
    own = next(share for share in causes.shares_of(example) if share.id == cause.id).amounts
    varies = any(size > own.get(what, 0) * _SAME_AMOUNT for what, size in cause.amounts.items())
    tests = plural(len(shared.tests), "test")
    size = f"up to {amounts(cause, example)}" if varies else amounts(cause, example)
    rate = f"{size} per {example.unit}{on_ranks(cause)}"
    return f"{rate}, in {tests}" if example.run_is == "test" else rate


def cause_report(shared: Shared, most_origins: int | None = _ORIGINS_SHOWN) -> str:
    """The whole story of one cause."""
    cause, example = shared.cause, shared.example
    state = {"new": " (not in the baseline)", "worse": " (worse than the baseline)"}
    lines = [f"Leak: {headline(shared)}{state.get(cause.baseline or '', '')}"]
    lines += _explanation(cause, example, most_origins)
    lines += [f"  {note}" for note in example.notes]
    if example.command:
        lines.append(f"  Check it alone: {example.command}")
    lines.append(f"  Accept it: {ignore.option_for(cause.id)}")
    return "\n".join(map(printable, lines))


def report(result: Result, with_causes: bool = True) -> str:
    """The whole story of one result."""
    lines = []
    for cause in causes.shares_of(result) if with_causes else ():
        lines.append(f"Leak: {amounts(cause, result)} per {result.unit}{on_ranks(cause)}")
        lines += _explanation(cause, result, _ORIGINS_SHOWN)
    if result.verdict in ("inconclusive", "unmeasured"):
        lines.append(f"{result.verdict.capitalize()}: {result.reason}")
    elif result.verdict == "clean" and result.reason:
        lines.append(f"Clean, but {result.reason}")
    limits = [
        f"Finding ({found.kind}): {found.message}"
        for found in result.findings
        if found.is_an_exceeded_limit
    ]
    indent = "  " if lines else ""
    others = (found for found in result.findings if not found.is_an_exceeded_limit)
    lines = [
        *limits,
        *lines,
        *(f"{indent}Finding ({found.kind}): {found.message}" for found in others),
    ]
    lines += [f"  {note}" for note in result.notes]
    return "\n".join(map(printable, lines))


def _with_resolution(meter: MeterStatus) -> str:
    coarse = meter.resolution and meter.resolution > 1
    return f"{meter.name} ({format_size(meter.resolution or 0)} steps)" if coarse else meter.name


def lost_lines(meters: Sequence[MeterStatus]) -> list[str]:
    return [f"lost midway: {m.name} ({m.lost})" for m in meters if m.lost and m.measured]


def _is_missed(meter: MeterStatus, working: Sequence[MeterStatus]) -> bool:
    """Whether it would have been the exact one for something that is in use."""
    if meter.available or "--gpuleak-meters" in (meter.reason or ""):
        return False
    if meter.name == "malloc":
        return not any(other.name in ("jemalloc", "tcmalloc") for other in working)
    apis = {group for other in working if set(other.kinds) - {"host"} for group in other.groups}
    return not working or _LEDGERS.get(meter.name) in apis


def meter_lines(meters: Sequence[MeterStatus], finished: bool, in_full: bool) -> Iterator[str]:
    """Which meters watch, or watched, and why others do not: all, or those that are missed."""
    working = [m for m in meters if (m.measured if finished else m.available)]
    watching = [m for m in working if not m.lost]
    waiting = [m for m in meters if m.waiting and m not in working]
    tense = "watched" if finished else "watching"
    yield f"{tense}: {', '.join(map(_with_resolution, watching)) or 'nothing'}"
    if waiting and in_full:
        names = ", ".join(meter.name for meter in waiting)
        yield f"{'had nothing to measure' if finished else 'if the tests use them'}: {names}"
    by_reason: dict[str, list[str]] = {}
    for meter in meters:
        if meter not in working + waiting and (in_full or _is_missed(meter, working)):
            by_reason.setdefault(meter.reason or "no test was measured", []).append(meter.name)
    if by_reason:
        others = "; ".join(f"{', '.join(names)} ({why})" for why, names in by_reason.items())
        yield f"not {tense}: {others}"
    yield from lost_lines(meters)
