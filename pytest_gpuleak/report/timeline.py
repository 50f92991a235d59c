"""Memory over the session: what the tests' own runs left, without what repeats added."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Any

from pytest_gpuleak.report.run import Run
from pytest_gpuleak.units import MIB, format_size, plural

_WORTH_NAMING, _MOST_NAMED = 32 * MIB, 5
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


def curves(run: Run) -> list[dict[str, Any]]:
    """For each process and place: the tests' numbers, and live and reserved bytes after each."""
    found: dict[tuple[str, str], dict[str, Any]] = {}
    for number, result in enumerate(run):
        for place, level in result.after.items():
            if level.get("live") or level.get("reserved"):
                name = ", ".join(filter(None, [_PLACES.get(place, place), result.worker]))
                empty = {"name": name, "tests": [], "live": [], "reserved": []}
                curve = found.setdefault((place, result.worker or ""), empty)
                curve["tests"].append(number)
                for key in ("live", "reserved"):
                    curve[key].append(level.get(key))
    return [curve for _, curve in sorted(found.items()) if len(curve["tests"]) > 1]
