"""The HTML report: one page with its data, style and script inside."""

from __future__ import annotations

import base64
import gzip
import json
from importlib import resources
from pathlib import Path
from typing import Any

from pytest_gpuleak.model import Growth, Result
from pytest_gpuleak.report import files, terminal, text
from pytest_gpuleak.report.run import Run

_MOST_PLAIN_BYTES = 4_000_000  # more than this is compressed
_POINTS_IN_ALL, _MOST_POINTS, _FEWEST_POINTS = 100_000, 200, 8
_MOST_PLOTS = 3


def _is_suspect(result: Result) -> bool:
    return result.verdict in ("leak", "inconclusive") or bool(result.findings)


def _plot(growth: Growth, points: int) -> dict[str, Any]:
    samples, last = growth.samples, len(growth.samples) - 1
    count = min(points, last)
    picked = sorted({round(i * last / count) for i in range(count + 1)})
    fitted = range(min(growth.fitted_from, last), last + 1)
    start = sum(samples[i] - growth.per_run * i for i in fitted) / len(fitted) - samples[0]
    name = "heap" if growth.label == "heap" else f"{growth.meter} {growth.label}"
    return {
        "name": name + ("" if growth.device is None else f", device {growth.device}"),
        "reserved": growth.reserved,
        "unit": growth.unit,
        "x": picked,
        "y": [samples[i] - samples[0] for i in picked],
        "fit": [fitted[0], round(start, 2), growth.per_run],
        "threshold": growth.threshold,
    }


def _row(result: Result, points: int) -> dict[str, Any]:
    def peak(place: str) -> int | None:
        figures = result.peak.get(place, {})
        return figures.get("live") or figures.get("reserved")

    row: dict[str, Any] = {
        "id": text.printable(result.nodeid),
        "verdict": result.verdict,
        "runs": result.runs,
        "growth": sum(g.per_run for g in result.leaks if g.unit == "bytes"),
        "what": text.printable(text.summary(result)),
        "host": peak("host"),
        "device": peak("device"),
        "findings": [finding.kind for finding in result.findings],
        "baseline": result.baseline,
    }
    if _is_suspect(result):
        moving = [g for g in result.growth if len(g.samples) > 1 and g.samples[-1] > g.samples[0]]
        moving.sort(key=lambda growth: (growth.kind == "host", growth.resolution))
        shown = [growth for growth in result.leaks if len(growth.samples) > 1] or moving
        row["plots"] = [_plot(growth, points) for growth in shown[:_MOST_PLOTS]]
        row["warmup"] = result.warmup
    if _is_suspect(result) or result.notes:
        row["report"] = text.report(result)
    return {key: value for key, value in row.items() if value or key == "id"}


def render(run: Run) -> str:
    suspects = sum(map(_is_suspect, run))
    points = max(_FEWEST_POINTS, min(_MOST_POINTS, _POINTS_IN_ALL // max(suspects, 1)))
    notes = [*run.problems, *(f"{f.kind}: {f.message}" for f in run.findings)]
    notes += ["The run was interrupted."] if run.interrupted else []
    data = {
        "counts": terminal.counts_line(run),
        "meters": list(map(text.printable, text.meter_lines(list(run.meters.values()), True))),
        "notes": list(map(text.printable, notes)),
        "tests": [_row(result, points) for result in run],
    }
    payload = json.dumps(data, separators=(",", ":"))
    if len(payload) > _MOST_PLAIN_BYTES:
        payload = json.dumps(base64.b64encode(gzip.compress(payload.encode(), mtime=0)).decode())
    assets = resources.files(__package__)
    page, style, script = (
        assets.joinpath(f"page.{ending}").read_text("utf-8") for ending in ("html", "css", "js")
    )
    page = page.replace("/*style*/", style).replace("/*script*/", script)
    # With no "<" in it, the data cannot end its element.
    return page.replace("/*data*/", payload.replace("<", "\\u003c"))


def write(path: Path, run: Run) -> None:
    files.write_atomically(path, [render(run)])
