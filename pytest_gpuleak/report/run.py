"""The results of a whole run."""

from __future__ import annotations

import json
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from pytest_gpuleak.model import VERDICTS, Finding, MeterStatus, Result


class Run:
    """Results are held compressed, so that a large suite costs little memory."""

    def __init__(self) -> None:
        self.meters: dict[str, MeterStatus] = {}
        self.findings: list[Finding] = []  # those that belong to no test
        self.problems: list[str] = []  # why the run fails, beside its tests
        self.interrupted = False
        self.extra: dict[str, Any] = {}
        self._results: dict[str, tuple[int, bytes]] = {}

    def __len__(self) -> int:
        return len(self._results)

    def __iter__(self) -> Iterator[Result]:
        return (self._unpack(packed) for _, packed in self._results.values())

    @staticmethod
    def _unpack(packed: bytes) -> Result:
        return Result.from_json(json.loads(zlib.decompress(packed)))

    def get(self, nodeid: str) -> Result | None:
        return self._unpack(self._results[nodeid][1]) if nodeid in self._results else None

    def put(self, result: Result) -> None:
        packed = zlib.compress(json.dumps(result.to_json()).encode(), 1)
        self._results[result.nodeid] = VERDICTS.index(result.verdict), packed

    def add(self, result: Result) -> None:
        """A test that ran twice keeps its worse result, and a measured one over an unmeasured."""
        order = ("leak", "inconclusive", "clean", "unmeasured")
        known = self._results.get(result.nodeid)
        if known is None or order.index(result.verdict) <= order.index(VERDICTS[known[0]]):
            self.put(result)

    def add_meters(self, meters: Iterable[MeterStatus]) -> None:
        for meter in meters:
            self.meters.setdefault(meter.name, replace(meter)).merge(meter)

    def counts(self) -> dict[str, int]:
        counts = Counter(VERDICTS[verdict] for verdict, _ in self._results.values())
        return {verdict: counts[verdict] for verdict in VERDICTS}

    def absorb(self, other: Run) -> None:
        self.add_meters(other.meters.values())
        for result in other:
            self.add(result)
        self.findings += [finding for finding in other.findings if finding not in self.findings]
        self.problems += [problem for problem in other.problems if problem not in self.problems]
        self.interrupted |= other.interrupted
        self.extra |= other.extra
