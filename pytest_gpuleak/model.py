"""The result model that every report reads. Its fields are the keys of the JSON report."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from operator import attrgetter
from typing import Any, ClassVar, Literal, TypeVar

Kind = Literal["host", "device", "pinned", "handles"]
Verdict = Literal["clean", "leak", "inconclusive", "unmeasured"]
KINDS: tuple[Kind, ...] = ("host", "device", "pinned", "handles")
VERDICTS: tuple[Verdict, ...] = ("leak", "inconclusive", "unmeasured", "clean")

_R = TypeVar("_R", bound="Record")


@dataclass(kw_only=True)
class Record:
    """Converts to and from plain data. Keys that it does not know are kept."""

    _NESTED: ClassVar[dict[str, type[Record]]] = {}
    extra: dict[str, Any] = field(default_factory=dict, repr=False)

    @classmethod
    @functools.cache
    def field_names(cls) -> tuple[str, ...]:
        return tuple(f.name for f in fields(cls) if f.name != "extra")

    @classmethod
    @functools.cache
    def _field_getter(cls) -> Callable[[Record], tuple[Any, ...]]:
        return attrgetter(*cls.field_names())

    def to_json(self) -> dict[str, Any]:
        data = dict(zip(self.field_names(), self._field_getter()(self), strict=True))
        for name in self._NESTED:
            data[name] = [record.to_json() for record in data[name]]
        return data | self.extra

    @classmethod
    def from_json(cls: type[_R], data: dict[str, Any]) -> _R:
        known, extra = dict(data), {}
        if unknown := data.keys() - cls.field_names():
            extra = {key: known.pop(key) for key in data if key in unknown}
        for name, record in cls._NESTED.items():
            known[name] = [record.from_json(entry) for entry in known.get(name, ())]
        return cls(**known, extra=extra)


@dataclass
class MeterStatus(Record):
    name: str
    kind: Kind
    available: bool
    reason: str | None = None
    resolution: int | None = None
    groups: list[str] = field(default_factory=list)
    waiting: bool = False  # it starts to work when the tests use its library
    measured: bool = False  # it read this process in some checked test
    lost: str | None = None  # why it stopped working midway
    kinds: list[str] = field(default_factory=list)  # of what it has measured

    def merge(self, other: MeterStatus) -> None:
        """Add what another process, or a later moment, knows of the same meter."""
        self.measured |= other.measured
        self.lost = other.lost or self.lost
        self.kinds = sorted({*self.kinds, *other.kinds})
        if other.measured or not self.measured:
            self.available, self.waiting = other.available, other.waiting
            self.reason, self.resolution = other.reason, other.resolution
        if self.lost:
            self.available, self.waiting, self.reason = False, False, self.lost


@dataclass
class Growth(Record):
    meter: str
    kind: Kind
    unit: str
    per_run: float
    threshold: int
    exceeded: bool
    samples: list[int]  # one before the first measured run, then one after each
    label: str = ""
    device: int | str | None = None
    resolution: int = 1
    reserved: bool = False  # a pool's reserve, not live memory
    fitted_from: int = 0  # the first sample that `per_run` rests on
    resident: int | None = None  # for mapped memory, the bytes per run that are not only addresses

    @property
    def name(self) -> str:
        """As findings and reasons call it."""
        name = self.label if self.kind == "handles" else f"{self.meter} {self.label}"
        return name if self.device is None else f"{name} on device {self.device}"

    @property
    def what(self) -> str:
        """The kind of memory or type of handle: the same on every machine, unlike the meter."""
        return self.label or self.meter if self.kind == "handles" else self.kind


@dataclass
class Origin(Record):
    file: str
    line: int
    function: str = ""
    source: str = ""
    per_run: float = 0.0
    unit: str = "bytes"
    meter: str = ""
    native: str | None = None
    stack: list[str] = field(default_factory=list)  # innermost first
    library: str | None = None  # the installed library's function that allocated, with its place
    what: str = ""  # the kind of memory or type of handle


@dataclass
class Finding(Record):
    kind: str
    message: str
    about: str | None = None  # the id of a cache, which is told once for all its tests

    @property
    def is_an_exceeded_limit(self) -> bool:
        return self.kind in ("peak", "kept")


@dataclass
class Cause(Record):
    """One reason for growth, as one test shows it or summed up over all that do."""

    _NESTED: ClassVar[dict[str, type[Record]]] = {"origins": Origin}

    id: str
    kind: str = "test"  # what the id names: a "container", a "function" or the "test"
    amounts: dict[str, float] = field(default_factory=dict)  # per run, by `Origin.what`
    holder: str = ""  # in words
    path: str = ""  # from a root to one leaked object
    origins: list[Origin] = field(default_factory=list)
    baseline: str | None = None  # "known", "worse" or "new"
    ignored: bool = False
    names: list[str] = field(default_factory=list)  # other ids that mean the same cause
    ranks: list[int] = field(default_factory=list)  # that show it, unless all do
    package: str | None = None  # the installed one that it lies in
    confirmed: bool = True  # false if the wait for a stop was cut short
    renamed_from: list[str] = field(default_factory=list)  # its ids in the baseline, if others
    stored_at: dict[str, Any] | None = None  # the project's line that fills the holder
    remedy: str | None = None  # for a well-known mistake
    worst_rank: int | None = None  # where the ranks leak unevenly
    total: dict[str, float] = field(default_factory=dict)  # that a program gained, by kind
    began: float | None = None  # the second of the program at which it did
    pids: list[int] = field(default_factory=list)  # the program's processes that show it

    @property
    def line_to_change(self) -> tuple[str, int, str] | None:
        """The file, line and function that stores, or else that allocates the most."""
        if at := self.stored_at:
            return str(at.get("file")), at.get("line", 1), str(at.get("function"))
        return next(((o.file, o.line, o.function) for o in self.origins), None)

    @property
    def all_names(self) -> list[str]:
        return [self.id, *self.names]

    @property
    def accepted(self) -> bool:
        return self.ignored or self.baseline == "known"

    def rank(self) -> tuple[bool, float, float, str]:
        """Sorts the worst first: what is not accepted, then bytes, then handles."""
        size = sum(n for what, n in self.amounts.items() if what in KINDS)
        return self.accepted, -size, -sum(self.amounts.values()), self.id


@dataclass
class Result(Record):
    _NESTED: ClassVar[dict[str, type[Record]]] = {
        "growth": Growth,
        "origins": Origin,
        "findings": Finding,
        "shares": Cause,
    }

    nodeid: str
    verdict: Verdict
    reason: str | None = None
    runs: int = 1
    growth: list[Growth] = field(default_factory=list)
    origins: list[Origin] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    holders: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    peak: dict[str, dict[str, int | None]] = field(default_factory=dict)
    warmup: int = 0
    baseline: str | None = None  # "known", "worse", "new" or "fixed"
    failed: bool = False  # the check, not the test itself, made it fail
    file: str | None = None
    line: int | None = None
    rule: str | None = None  # of the decision, that gave the verdict
    causes: list[str] = field(default_factory=list)  # their ids
    shares: list[Cause] = field(default_factory=list)  # this test's part in each
    command: str | None = None  # that checks this test alone
    pytest_id: str | None = None  # where pytest's own id does not tell tests apart
    kept: dict[str, int | None] = field(default_factory=lambda: {"host": None, "device": None})
    fixtures: dict[str, dict[str, int]] = field(default_factory=dict)  # what wider ones took
    before: dict[str, int | None] = field(default_factory=dict)  # live bytes as it began
    after: dict[str, dict[str, int | None]] = field(default_factory=dict)  # the session's timeline
    worker: str | None = None  # whose timeline that is
    shard: str | None = None  # and in a merged report, from which file
    started_device: bool = False  # so what it kept is mostly the driver's
    facts: list[str] = field(default_factory=list)  # that the verdict rests on, in words
    fixed: list[str] = field(default_factory=list)  # its baseline's causes that are gone
    run_is: Literal["test", "step", "second"] = "test"  # the unit of `per_run` and `amounts`
    history: list[dict[str, float]] = field(default_factory=list)  # of each process of a program
    levels: dict[str, dict[str, int]] = field(default_factory=dict)  # its start, peak and end
    account: dict[str, Any] | None = None  # of its memory, if it ran out

    def take_causes(self, shares: list[Cause]) -> None:
        self.shares, self.causes = shares, [cause.id for cause in shares]
        self.holders = [cause.path for cause in shares if cause.path]

    @property
    def is_over_a_limit(self) -> bool:
        return any(finding.is_an_exceeded_limit for finding in self.findings)

    @property
    def unit(self) -> str:
        """What an amount is per, in words."""
        return "run" if self.run_is == "test" else self.run_is

    @property
    def leaks(self) -> list[Growth]:
        return [growth for growth in self.growth if growth.exceeded]

    def amounts(self) -> dict[str, float]:
        """What it leaks per run, by `Growth.what`."""
        found: dict[str, float] = {}
        for growth in self.leaks:
            found[growth.what] = found.get(growth.what, 0) + growth.per_run
        return found
