"""Known leaks: a sorted file, with one line for each test."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from pytest_gpuleak.model import Result
from pytest_gpuleak.report import files
from pytest_gpuleak.units import KIB, MIB, format_amount

FORMAT = 1
MOST_BYTES = 16 * MIB
_CLEARLY_WORSE = 1.25
_HOST_NOISE = KIB / 2
_MEMORY = ("host", "device", "pinned")


def _key(nodeid: str) -> str:
    """The same on every system. A backslash in a parameter is not a separator."""
    path, separator, rest = nodeid.partition("::")
    return re.sub(r"\\+", "/", path).removeprefix("./") + separator + rest


def amounts(result: Result) -> dict[str, float]:
    """Growth per run by kind of memory or type of handle. Meters differ between machines."""
    found: dict[str, float] = {}
    for growth in result.leaks:
        what = growth.label if growth.kind == "handles" else growth.kind
        found[what] = found.get(what, 0) + growth.per_run
    return {what: round(size, None if size >= 100 else 3) for what, size in sorted(found.items())}


def _is_amount(value: object) -> bool:
    return isinstance(value, (int, float)) and not isinstance(value, bool) and 0 <= value < math.inf


class Baseline:
    def __init__(self, path: Path, may_be_missing: bool = False) -> None:
        self.path = path
        self._leaks: dict[str, dict[str, float]] = {}
        self._other: dict[str, Any] = {}
        if not path.exists():
            if may_be_missing:
                return
            raise files.FileError(
                f"the baseline {path} does not exist: add --gpuleak-update-baseline to create it"
            )
        self._other = files.read_json(path, "the baseline", FORMAT, MOST_BYTES)
        leaks = self._other.pop("leaks", None)
        if not isinstance(leaks, dict):
            raise files.FileError(f'the baseline {path} has no "leaks" table')
        for nodeid, entry in leaks.items():
            if not isinstance(entry, dict) or not all(map(_is_amount, entry.values())):
                raise files.FileError(
                    f"the baseline {path}: the entry for {nodeid!r} must give numbers, "
                    'such as {"host": 2048}'
                )
            known = self._leaks.setdefault(_key(nodeid), {})
            known |= {what: max(size, known.get(what, 0)) for what, size in entry.items()}

    def compare(self, result: Result) -> None:
        """Set the result's standing against the baseline."""
        known = self._leaks.get(_key(result.nodeid))
        if known is None:
            result.baseline = "new" if result.leaks else None
        elif result.verdict == "clean":
            result.baseline = "fixed"
        elif result.leaks:
            result.baseline = "known"
            for what, size in amounts(result).items():
                slack = _HOST_NOISE if what == "host" else 0
                if size > known.get(what, 0) * _CLEARLY_WORSE + slack:
                    was = format_amount(known.get(what, 0), "bytes" if what in _MEMORY else "count")
                    result.baseline = "worse"
                    result.notes.append(f"Worse than the baseline, which has {was} for {what}")

    def update(self, results: Iterable[Result]) -> None:
        """Write this run's leaks, and drop the tests found clean. Other entries stay."""
        current = Baseline(self.path, may_be_missing=True)  # another shard may have written since
        for result in results:
            if result.verdict == "clean":
                current._leaks.pop(_key(result.nodeid), None)
            elif result.leaks and not current._is_close(result):
                current._leaks[_key(result.nodeid)] = amounts(result)
        files.write_atomically(self.path, current._lines())

    def _is_close(self, result: Result) -> bool:
        """A few bytes of noise are not worth a line in a diff."""
        known, now = self._leaks.get(_key(result.nodeid), {}), amounts(result)
        return known.keys() == now.keys() and all(
            math.isclose(known[what], size, rel_tol=0.05) for what, size in now.items()
        )

    def _lines(self) -> Iterator[str]:
        def dump(value: object) -> str:
            return json.dumps(value, sort_keys=True)

        yield "{\n"
        for key, value in sorted((self._other | {"format": FORMAT}).items()):
            yield f"  {dump(key)}: {dump(value)},\n"
        entries = [
            f"\n    {dump(key)}: {dump(entry)}" for key, entry in sorted(self._leaks.items())
        ]
        yield f'  "leaks": {{{",".join(entries)}\n  }}\n}}\n'
