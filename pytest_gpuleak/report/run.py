"""The results of a whole run."""

from __future__ import annotations

import json
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from pytest_gpuleak.model import VERDICTS, Finding, MeterStatus, Result, Verdict
from pytest_gpuleak.report import causes, ignore
from pytest_gpuleak.report.causes import Shared

_LEAST_KEPT = 64 << 10
_WINDOW_BITS, _MEMORY_LEVEL = 11, 4  # a result is small, and zlib's usual tables are slow to clear


class _Stored(NamedTuple):
    verdict: Verdict
    failed: bool
    noteworthy: bool
    packed: bytes


def _gravity(result: Result | _Stored) -> tuple[bool, int]:
    return result.failed, ("unmeasured", "clean", "inconclusive", "leak").index(result.verdict)


class Run:
    """The results of a run, held compressed so that a large suite costs little memory.

    Attributes:
        findings: those that belong to no test.
        problems: why the run fails, beside its tests.
        interrupted: whether it ended before its last test, and `cut_short_by` what.
        every_test: whether --gpuleak was given.
        is_program: whether its tests are programs, watched by `run`.
        keepers: the tests and fixtures that left much alive: name, place, bytes and a remark.
        extra: the keys of a stored report that this release does not know.
    """

    def __init__(self) -> None:
        self.project = self.date = self.cut_short_by = ""
        self.meters: dict[str, MeterStatus] = {}
        self.findings: list[Finding] = []
        self.problems: list[str] = []
        self.unused_ignores: list[str] = []
        self.interrupted = self.every_test = self.is_program = False
        self.extra: dict[str, Any] = {}
        self.keepers: list[tuple[str, str, int, str]] = []
        self._results: dict[str, _Stored] = {}
        self._causes: list[Shared] | None = None

    def __len__(self) -> int:
        return len(self._results)

    def __iter__(self) -> Iterator[Result]:
        return map(self._unpack, list(self._results.values()))

    def as_json(self) -> Iterator[str]:
        return (zlib.decompress(stored.packed).decode() for stored in self._results.values())

    def noteworthy(self) -> Iterator[Result]:
        """All but the results that are simply clean."""
        return (self._unpack(stored) for stored in self._results.values() if stored.noteworthy)

    def causes(self) -> list[Shared]:
        if self._causes is None:
            self._causes = causes.gather(self.noteworthy())
        return self._causes

    @staticmethod
    def _unpack(stored: _Stored) -> Result:
        return Result.from_json(json.loads(zlib.decompress(stored.packed)))

    def get(self, nodeid: str) -> Result | None:
        return self._unpack(self._results[nodeid]) if nodeid in self._results else None

    def put(self, result: Result) -> None:
        result.causes = result.causes or [share.id for share in causes.shares_of(result)]
        packer = zlib.compressobj(1, wbits=_WINDOW_BITS, memLevel=_MEMORY_LEVEL)
        packed = packer.compress(json.dumps(result.to_json()).encode()) + packer.flush()
        plain = result.verdict == "clean" and not (result.failed or result.reason)
        noteworthy = not plain or bool(
            result.findings or result.notes or result.baseline or result.account
        )
        self._results[result.nodeid] = _Stored(result.verdict, result.failed, noteworthy, packed)
        self._causes = None

    def _note_keepers(self, result: Result) -> None:
        sizes = {result.nodeid: result.kept} | {
            f"fixture {n}": s for n, s in result.fixtures.items()
        }
        for name, by_place in sizes.items():
            holder = "" if name == result.nodeid else "held until its tear-down"
            for place, size in by_place.items():
                is_the_drivers = result.started_device and place == "host"
                if size and size >= _LEAST_KEPT and not is_the_drivers:
                    self.keepers.append((name, place, size, holder))

    def note_outlived(self, test: str, fixture: str, finding: Finding | None, fails: bool) -> None:
        """A fixture that this test set up has left memory alive after its tear-down."""
        self.keepers = [
            (
                name,
                place,
                size,
                "outlives its tear-down" if name == f"fixture {fixture}" else remark,
            )
            for name, place, size, remark in self.keepers
        ]
        if finding and (result := self.get(test)):
            result.findings.append(finding)
            result.failed |= fails
            self.put(result)

    def add(self, result: Result) -> None:
        """A test that ran twice keeps its worse result, and a measured one over an unmeasured."""
        known = self._results.get(result.nodeid)
        if known is None:
            self._note_keepers(result)
        if known is None or _gravity(result) >= _gravity(known):
            self.put(result)

    def add_meters(self, meters: Iterable[MeterStatus]) -> None:
        for meter in meters:
            self.meters.setdefault(meter.name, replace(meter)).merge(meter)

    def counts(self) -> dict[str, int]:
        counts = Counter(stored.verdict for stored in self._results.values())
        return {verdict: counts[verdict] for verdict in VERDICTS}

    def note_unused(self, patterns: Iterable[str]) -> None:
        names = [name for s in self.causes() for name in (*s.cause.all_names, *s.tests)]
        self.unused_ignores = ignore.unused(patterns, names)

    def absorb(self, other: Run, shard: str | None = None) -> None:
        self.add_meters(other.meters.values())
        self.is_program = other.is_program and (self.is_program or not self)
        for result in other:
            result.shard = result.shard or shard
            self.add(result)
        self.findings += [finding for finding in other.findings if finding not in self.findings]
        self.problems += [problem for problem in other.problems if problem not in self.problems]
        self.interrupted |= other.interrupted
        self.project, self.date = self.project or other.project, max(self.date, other.date)
        self.cut_short_by = self.cut_short_by or other.cut_short_by
        self.note_unused(dict.fromkeys([*self.unused_ignores, *other.unused_ignores]))
        self.extra |= other.extra
