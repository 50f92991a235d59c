"""Memory over the session: what the tests' own runs left, without what repeats added."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import zip_longest
from typing import Any

from pytest_gpuleak.model import Result
from pytest_gpuleak.report.run import Run
from pytest_gpuleak.report.text import printable
from pytest_gpuleak.units import MIB, format_size, plural

_WORTH_NAMING, _MOST_NAMED = 32 * MIB, 5
_LEAST_STEP, _MOST_STEPS = MIB // 2, 20
_DRAWN = ("before", "after", "kept", "fixtures", "started_device")
_PLACES = {"host": "host memory", "device": "GPU memory"}


def lines(run: Run) -> Iterator[str]:
    """The few tests, families of parameters and fixtures that kept the most."""
    kept: Counter[tuple[str, str]] = Counter()
    members: Counter[tuple[str, str]] = Counter()
    holders: dict[tuple[str, str], str] = {}
    for name, place, size, holder in run.keepers:
        family = name.partition("[")[0]
        kept[family, place] += size
        members[family, place] += 1
        holders[family, place] = holder or holders.get((family, place), "")
    for (family, place), size in kept.most_common(_MOST_NAMED):
        if size > _WORTH_NAMING:
            count, holder = members[family, place], holders[family, place]
            many = count > 1 and not family.startswith("fixture ")
            who = f"{family}[...], over {plural(count, 'test')}" if many else family
            remark = f" ({holder})" if holder else ""
            yield f"kept {format_size(size)} of {_PLACES.get(place, place)}: {who}{remark}"


def _curve(name: str, place: str, tests: list[tuple[int, Result]]) -> dict[str, Any]:
    """A point is a test's number, and live and reserved bytes. The first is from before any test.

    A step is a point's index, the bytes, and the fixture that took them if the test did not. A test
    that was not measured gets what was added by the time that the next one began.
    """
    points: list[list[Any]] = []
    steps: list[list[Any]] = []
    for (number, result), following in zip_longest(tests, tests[1:]):
        after, before = result.after.get(place, {}), result.before.get(place)
        live, kept = after.get("live"), result.kept.get(place)
        if not after and following and before is not None:
            live = following[1].before.get(place)
            kept = live and live - before
        if live is None and not after.get("reserved"):
            continue
        taken = {f"fixture {n}": sizes.get(place, 0) for n, sizes in result.fixtures.items()}
        if kept is None and live and points:  # an older report has only the levels
            kept = live - (points[-1][1] or live)
        if not points:
            start = (live or 0) - (kept or 0) - sum(taken.values()) if before is None else before
            points.append([number, max(start, 0), None])
        is_the_drivers = result.started_device and place == "host"
        parts = {"the GPU driver's start-up" if is_the_drivers else "": kept or 0} | taken
        steps += ([len(points), size, who] for who, size in parts.items() if size >= _LEAST_STEP)
        points.append([number, live, after.get("reserved")])
    steps = sorted(steps, key=lambda step: -step[1])[:_MOST_STEPS]
    return {
        "name": printable(name),
        "points": points,
        "steps": [[*s[:2], printable(s[2])] for s in steps],
    }


def curves(run: Run) -> list[dict[str, Any]]:
    """One for each process and place."""
    by_process: dict[str, list[tuple[int, Result]]] = defaultdict(list)
    for number, result in enumerate(run):
        slim = Result("", "clean", **{name: getattr(result, name) for name in _DRAWN})
        by_process[", ".join(filter(None, [result.shard, result.worker]))].append((number, slim))
    found = (
        _curve(", ".join(filter(None, [words, process])), place, tests)
        for place, words in _PLACES.items()
        for process, tests in sorted(by_process.items())
    )
    drawn = (c for c in found if len(c["points"]) > 2 or c["steps"])
    return [curve for curve in drawn if any(any(point[1:]) for point in curve["points"])]
