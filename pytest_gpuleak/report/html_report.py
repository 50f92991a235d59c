"""The HTML report: one page with its data, style and script inside."""

from __future__ import annotations

import base64
import gzip
import json
from dataclasses import replace
from importlib import resources
from itertools import islice
from pathlib import Path
from typing import Any

from pytest_gpuleak.model import KINDS, Growth, Result
from pytest_gpuleak.report import (
    account,
    causes,
    files,
    histories,
    ignore,
    terminal,
    text,
    timeline,
)
from pytest_gpuleak.report.causes import Shared
from pytest_gpuleak.report.run import Run
from pytest_gpuleak.report.text import printable

_MOST_PLAIN_BYTES = 4_000_000  # more than this is compressed
_POINTS_IN_ALL, _MOST_POINTS, _FEWEST_POINTS = 100_000, 200, 8
_MOST_LIMITS_ON_TOP = 5
_MOST_PLOTS = 3
_NEARLY_ALL = 0.95


def _plot(growth: Growth, warmup: int, points: int, unit: str) -> dict[str, Any]:
    samples, last = growth.samples, len(growth.samples) - 1
    count = min(points, last)
    picked = sorted({round(i * last / count) for i in range(count + 1)})
    fitted = range(min(max(growth.fitted_from, 0), last), last + 1)
    start = sum(samples[i] - growth.per_run * i for i in fitted) / len(fitted) - samples[0]
    return {
        "name": printable("heap" if growth.label == "heap" else growth.name),
        "reserved": growth.reserved,
        "unit": growth.unit,
        "x": picked,
        "y": [samples[i] - samples[0] for i in picked],
        "fit": [fitted[0], round(start, 2), growth.per_run],
        "threshold": growth.threshold,
        "warmup": warmup,
        "per": unit,
    }


def _plots(shown: list[Growth], result: Result, points: int) -> list[dict[str, Any]]:
    if result.history:  # a program's has plots of its own, in time
        return []
    drawn = (growth for growth in shown if len(growth.samples) > 1)
    return [_plot(growth, result.warmup, points, result.unit) for growth in drawn][:_MOST_PLOTS]


def _spoken_of(result: Result) -> list[Growth]:
    """The series that the result's reason and findings are about: each starts with its name."""
    messages = [result.reason or "", *(finding.message for finding in result.findings)]
    named = (g for g in result.growth if any(m.startswith(f"{g.name} ") for m in messages))
    return [growth for growth in named if not growth.exceeded]


def _sizes(amounts: dict[str, float]) -> dict[str, float]:
    size = sum(amount for what, amount in amounts.items() if what in KINDS)
    return {"bytes": size, "handles": sum(amounts.values()) - size}


def _state(result: Result) -> str | None:
    shares = causes.shares_of(result)
    return "ignored" if shares and all(share.ignored for share in shares) else result.baseline


def _test(result: Result, points: int, cause_numbers: dict[str, int]) -> dict[str, Any]:
    def peak(place: str) -> int | None:
        return result.peak.get(place, {}).get("rise")

    row: dict[str, Any] = {
        "id": printable(result.nodeid),
        "verdict": result.verdict,
        "over": result.is_over_a_limit,
        "failed": result.failed,
        "runs": result.runs,
        "per": result.unit if result.history else "",
        **_sizes(result.amounts()),
        "what": printable(text.summary(result)),
        "host": peak("host"),
        "device": peak("device"),
        "findings": [printable(finding.kind) for finding in result.findings],
        "state": _state(result),
        "fixed": list(map(printable, result.fixed)),
        "causes": [cause_numbers[share.id] for share in causes.shares_of(result)],
        "command": printable(result.command or ""),
        "report": "\n".join(
            filter(None, [text.report(result, with_causes=False), *text.level_lines(result)])
        ),
        "plots": _plots(_spoken_of(result), result, points),
    }
    return {key: value for key, value in row.items() if value or key == "id"}


def _its_part(growth: Growth, size: float, total: float) -> Growth:
    """The test's samples, less what its other causes add."""
    if size >= total * _NEARLY_ALL:
        return growth
    others = growth.per_run * (1 - size / total)
    samples = [round(sample - others * run) for run, sample in enumerate(growth.samples)]
    return replace(growth, per_run=growth.per_run - others, samples=samples)


def _cause(shared: Shared, points: int, is_program: bool) -> dict[str, Any]:
    cause, example = shared.cause, shared.example
    several = len(cause.origins) > 1
    origins = (line for o in cause.origins for line in text.origin_lines(o, several, example.unit))
    details = [cause.began is not None and text.in_all(cause), example.reason, *example.notes]
    own = next(share for share in causes.shares_of(example) if share.id == cause.id).amounts
    parts = (g for g in example.leaks if g.what in own)
    shown = [_its_part(g, own[g.what], example.amounts()[g.what]) for g in parts]
    holder, _, links = cause.holder.partition(": " if cause.holder.startswith("a cycle") else "\0")
    worded = text.for_a_program if is_program else str
    return {
        "id": printable(cause.id),
        "state": "ignored" if cause.ignored else cause.baseline,
        "headline": worded(printable(text.headline(shared))),
        "holder": printable(holder),
        "links": list(map(printable, filter(None, links.split(" -> ")))),
        "package": printable(cause.package or ""),
        "ranks": text.on_ranks(cause).removeprefix(", ").removeprefix("on "),
        "path": printable(cause.path if cause.path != cause.holder else ""),
        "origins": "\n".join(
            printable(line.removeprefix("  ")) for line in (*text.stored_lines(cause), *origins)
        ),
        "notes": [printable(detail) for detail in details if detail],
        "remedy": printable(cause.remedy or ""),
        "command": printable(example.command or ""),
        "accept": "" if cause.accepted else worded(printable(ignore.option_for(cause.id))),
        "plots": _plots(shown, example, points),
    }


def render(run: Run) -> str:
    found = run.causes()
    plotted = len(found) + sum(bool(_spoken_of(result)) for result in run.noteworthy())
    points = max(_FEWEST_POINTS, min(_MOST_POINTS, _POINTS_IN_ALL // max(plotted, 1)))
    numbers = {shared.cause.id: number for number, shared in enumerate(found)}
    meters = list(run.meters.values())
    limits = (
        f"{r.nodeid} is over a limit: {f.message}"
        for r in run.noteworthy()
        for f in r.findings
        if f.is_an_exceeded_limit
    )
    warnings = [
        *run.problems,
        *islice(limits, _MOST_LIMITS_ON_TOP),
        *(f"{f.kind}: {f.message}" for f in run.findings),
    ]
    warnings += [f"Meter {line}" for line in text.lost_lines(meters)]
    warnings += [f"The pattern {pattern} matched no cause." for pattern in run.unused_ignores]
    if run.interrupted:
        by = f" by {run.cut_short_by}" if run.cut_short_by else ""
        if run.is_program:
            warnings.insert(
                0,
                f"The program was cut short{by}."
                if by
                else "The program had not ended when this was written.",
            )
        else:
            warnings.insert(0, f"The run was cut short{by}: some tests are missing.")
    worded = text.for_a_program if run.is_program else str
    data = {
        "project": printable(run.project),
        "program": run.is_program,
        "date": printable(run.date[:16].replace("T", " ")),
        "counts": worded(printable(terminal.counts_line(run))),
        "meters": [
            worded(printable(line)) for line in text.meter_lines(meters, True, in_full=True)
        ],
        "warnings": [worded(printable(warning)) for warning in warnings],
        "causes": [_cause(shared, points, run.is_program) for shared in found],
        "tests": [_test(result, points, numbers) for result in run],
        "timeline": [] if run.is_program else timeline.curves(run),
        "accounts": [
            account.for_the_page(r.account) | {"id": printable(r.nodeid)}
            for r in run.noteworthy()
            if r.account
        ],
        "histories": [curve for result in run for curve in histories.curves(result)],
    }
    payload = json.dumps(data, separators=(",", ":"))
    if len(payload) > _MOST_PLAIN_BYTES:
        payload = json.dumps(base64.b64encode(gzip.compress(payload.encode(), mtime=0)).decode())
    assets = resources.files(__package__)
    page, style, plots, script = (
        assets.joinpath(f"page.{ending}").read_text("utf-8")
        for ending in ("html", "css", "plots.js", "js")
    )
    page = page.replace("/*style*/", style).replace("/*script*/", plots + script)
    # With no "<" in it, the data cannot end its element.
    return page.replace("/*data*/", payload.replace("<", "\\u003c"))


def write(path: Path, run: Run) -> None:
    files.write_atomically(path, [render(run)])
