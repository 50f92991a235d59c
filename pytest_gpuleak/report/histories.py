"""A program's history as curves for the page: host and device memory, for each process."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from pytest_gpuleak.model import Result
from pytest_gpuleak.report.text import printable

_MOST_POINTS = 400  # in one curve, which is about as many as it is wide
_Points = list[dict[str, float]]


def _thinned(points: _Points) -> _Points:
    """Return the lowest point of each equal stretch of time, with the first and the last."""
    width = (points[-1]["seconds"] - points[0]["seconds"]) / _MOST_POINTS or 1
    stretches: dict[float, _Points] = defaultdict(list)
    for point in points[1:-1]:
        stretches[point["seconds"] // width].append(point)
    lowest = (min(some, key=lambda point: point["live"]) for some in stretches.values())
    return [points[0], *lowest, points[-1]]


def curves(result: Result) -> Iterator[dict[str, Any]]:
    """Yield those of the processes that show a cause first."""
    by_pid: dict[float, _Points] = defaultdict(list)
    for point in result.history:
        by_pid[point.get("pid", 0)].append(defaultdict(int, point))
    leaking = {pid for cause in result.shares for pid in cause.pids}
    for pid in sorted(by_pid, key=lambda pid: pid not in leaking):
        for place, name in (("device", "GPU memory"), ("host", "host memory")):
            points = [
                {"seconds": point["seconds"], "steps": point["steps"], "live": point[place]}
                | {"reserved": point["reserved"] if place == "device" else 0}
                for point in by_pid[pid]
            ]
            began = (
                {"id": printable(cause.id)}
                | min(points, key=lambda p: abs(p["seconds"] - cause.began))  # type: ignore[operator]
                for cause in result.shares
                if pid in cause.pids and cause.began is not None
                if ("device" in cause.amounts) == (place == "device")
            )
            if any(point["live"] or point["reserved"] for point in points):
                title = f"Process {pid:.0f}: {name}"
                yield {"name": title, "points": _thinned(points), "causes": list(began)}
