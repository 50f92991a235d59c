"""All that the plan and the verdict rest on, as plain data that can be saved and replayed."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Literal

from pytest_gpuleak.explain.holder import Holder
from pytest_gpuleak.meters.base import HEAP, Channel, Layer

# What is known of a cause from an earlier test, a baseline or an ignore pattern.
Known = Literal["leak", "undecided", "postponed", "accepted"]


class Stop(Enum):
    """Why there can be no more runs, however many the settings allow."""

    TIME = "the time limit"
    SAFETY = "the memory-safety stop"
    ALLOWANCE = "the memory-safety stop, at the session's allowance for repeats"
    BUDGET = "the time budget"
    FAILURE = "a repeat that failed"
    END = "the end of the loop"
    POSTPONED = "the wait for the other tests"


NO_MORE_RUNS = (Stop.FAILURE, Stop.BUDGET, Stop.END)  # the others still allow traced ones


@dataclass
class Recording:
    """One check, as far as it has come."""

    name: str  # the test's id
    # One before the first measured run, then one after each. What traced runs added is left out.
    samples: dict[Channel, list[int]]
    runs_before: int = 1  # executions before the first sample
    traced_runs: int = 0  # executions between the samples
    traced_at: int = 0  # the sample before those
    first_run: dict[Channel, list[int]] = field(default_factory=dict)  # around the test's own run
    fast: bool = False
    seconds_per_run: float = 0
    seconds_left: float = 0
    stop: Stop | None = None
    stop_detail: str = ""
    runaway: int = 0  # the bytes that a safety stop saw added, by several runs alike
    doubt: str | None = None  # why the samples cannot be trusted to convict
    can_trace: bool = False
    surveyed_at: int | None = None  # the measured runs before the latest traced ones
    runs_per_round: int = 1  # in each of the latest two traced rounds
    located: bool = False  # whether `Step.LOCATE` has been taken since
    rechecked: bool = False  # the same for `Step.RECHECK`
    holders: list[Holder] = field(default_factory=list)  # that those steps found
    known: dict[str, Known] = field(default_factory=dict)  # holders that need no confirming, by id
    has_idle_meters: bool = False  # a library's meter may yet wake, in the first repeat
    coarse_bytes: int = 0  # resident in child processes that no exact meter reads
    runs_to_drain: int = 1  # after so many, a program's steps that are in flight have ended
    # As `Subject` has them:
    lockstep: bool = False
    others_follow: bool = False
    is_live: bool = False
    is_suspected: bool = False
    steps_per_run: int = 1

    @property
    def unexplained(self) -> Holder:
        """Stands for the growth that nothing was found for."""
        return Holder(self.name, "unseen", group=-1)

    @property
    def traced_per_run(self) -> float | None:
        """The bytes of the heap that piled up in the traced runs."""
        sizes = (h.per_run.get(HEAP, 0) for h in self.holders if h.state != "unseen")
        return None if self.surveyed_at is None else sum(sizes)

    @property
    def measured(self) -> int:
        return max(map(len, self.samples.values()), default=1) - 1

    def run_number(self, sample: int) -> int:
        """Of the execution after which that sample was taken."""
        return self.runs_before + sample + self.traced_runs * (sample > self.traced_at)

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {
            "samples": _columns(self.samples),
            "first_run": _columns(self.first_run),
            "stop": self.stop and self.stop.name,
            "holders": [holder.to_json() for holder in self.holders],
        }

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Recording:
        found = cls(**data)
        found.samples, found.first_run = _samples(data["samples"]), _samples(data["first_run"])
        found.stop = Stop.__members__.get(data["stop"])
        found.holders = list(map(Holder.from_json, data["holders"]))
        return found


def _columns(samples: dict[Channel, list[int]]) -> list[dict[str, Any]]:
    return [c._asdict() | {"layer": c.layer.name, "samples": n} for c, n in samples.items()]


def _samples(columns: list[dict[str, Any]]) -> dict[Channel, list[int]]:
    parts: list[Any] = [column | {"layer": Layer[column["layer"]]} for column in columns]
    values = [part.pop("samples") for part in parts]
    return {Channel(**part): found for part, found in zip(parts, values, strict=True)}
