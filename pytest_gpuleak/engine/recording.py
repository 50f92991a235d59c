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


@dataclass
class Recording:
    """One check, as far as it has come.

    Attributes:
        name: the test's id.
        samples: one before the first measured run, then one after each. What traced runs added
            is left out.
        runs_before: executions before the first sample.
        traced_runs: executions between the samples, and `traced_at` the sample before them.
        first_run: the samples before and after the test's own run.
        seconds_per_run: how long a run takes, and `seconds_left` how long they may go on.
        stop: why no run can follow, with `stop_detail` in words.
        runaway: the bytes that a safety stop saw added, by several runs alike.
        doubt: why the samples cannot be trusted to convict.
        can_trace: whether a traced run is possible.
        surveyed_at: the measured runs before the latest traced ones.
        runs_per_round: how long each of the latest two traced rounds was.
        located, rechecked: the steps taken since, as `plan.Step` describes them.
        holders: what those steps found.
        known: the holders that need no confirming, by id.
        lockstep: other processes repeat along with this one, so no run may be added or left out.
        has_idle_meters: whether a library's meter may yet wake.
        others_follow, is_live, is_suspected, steps_per_run: as `Subject` has them.
        runs_to_drain: after so many, a program's steps that are in flight have ended.
        coarse_bytes: resident in child processes that no exact meter reads.
    """

    name: str
    samples: dict[Channel, list[int]]
    runs_before: int = 1
    traced_runs: int = 0
    traced_at: int = 0
    first_run: dict[Channel, list[int]] | None = None
    fast: bool = False
    seconds_per_run: float = 0
    seconds_left: float = 0
    stop: Stop | None = None
    stop_detail: str = ""
    runaway: int = 0
    doubt: str | None = None
    can_trace: bool = False
    surveyed_at: int | None = None
    runs_per_round: int = 1
    located: bool = False
    rechecked: bool = False
    holders: list[Holder] = field(default_factory=list)
    known: dict[str, Known] = field(default_factory=dict)
    lockstep: bool = False
    has_idle_meters: bool = False
    others_follow: bool = False
    is_live: bool = False
    is_suspected: bool = False
    steps_per_run: int = 1
    runs_to_drain: int = 1
    coarse_bytes: int = 0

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
        def columns(samples: dict[Channel, list[int]]) -> list[dict[str, Any]]:
            return [
                channel._asdict() | {"layer": channel.layer.name, "samples": values}
                for channel, values in samples.items()
            ]

        return vars(self) | {
            "samples": columns(self.samples),
            "first_run": self.first_run and columns(self.first_run),
            "stop": self.stop and self.stop.name,
            "holders": [holder.to_json() for holder in self.holders],
        }

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Recording:
        def samples(columns: list[dict[str, Any]]) -> dict[Channel, list[int]]:
            parts: list[Any] = [column | {"layer": Layer[column["layer"]]} for column in columns]
            values = [part.pop("samples") for part in parts]
            return {Channel(**part): found for part, found in zip(parts, values, strict=True)}

        nested: dict[str, Any] = {
            "samples": samples(data["samples"]),
            "first_run": data["first_run"] and samples(data["first_run"]),
            "stop": data["stop"] and Stop[data["stop"]],
            "holders": list(map(Holder.from_json, data["holders"])),
        }
        return cls(**data | nested)
