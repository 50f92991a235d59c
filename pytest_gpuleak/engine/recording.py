"""Everything that a decision rests on, as plain data that can be saved and replayed."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Literal

from pytest_gpuleak.explain.evidence import Container, Site, Unsearched
from pytest_gpuleak.meters.base import Channel, Layer

# What is known of a cause from an earlier test, a baseline or an ignore pattern.
Known = Literal["leak", "bounded", "undecided", "accepted"]


class Stop(Enum):
    """Why there can be no more runs, however many the settings allow."""

    TIME = "the time limit"
    SAFETY = "the memory-safety stop"
    ALLOWANCE = "the memory-safety stop, at the session's allowance for repeats"
    BUDGET = "the time budget"
    FAILURE = "a repeat that failed"
    END = "the end of the loop"


@dataclass
class LongRun:
    """How the growth that nothing holds went on in a fresh process."""

    outcome: Literal["grew", "stopped", "undecided", "not seen"]
    runs: int = 0
    message: str = ""


@dataclass
class Recording:
    """One check, as far as it has come.

    Attributes:
        name: the test's id.
        samples: one before the first measured run, then one after each. What traced runs added
            is left out.
        runs_before: executions before the first sample.
        traced_runs: executions between the samples, and `traced_at` the sample before them.
        first_run: with --gpuleak-fast, the samples before and after the test's own run.
        seconds_per_run: how long a run takes, and `seconds_left` how long they may go on.
        stop: why no run can follow, with `stop_detail` in words.
        runaway: the bytes that a safety stop saw added, by several runs alike.
        doubt: why the samples cannot be trusted to convict.
        can_trace: whether a traced run is possible.
        can_skip_search: whether earlier searches found anything, so that one may be spared.
        traced, searched, located: the steps taken, as `decision.Step` describes them.
        containers, sites, unsearched: their evidence.
        python_per_run: the bytes of all Python objects that piled up in the traced runs.
        known: the causes in that evidence that need no confirming, by id or `Site.known_as`.
        knows_functions: whether any known cause is a function, and no container.
        alone: whether thousands of runs would harm no other test.
        can_run_elsewhere: whether a fresh process could make those runs, and `long_run` its result.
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
    can_skip_search: bool = False
    traced: bool = False
    searched: bool = False
    located: bool = False
    containers: list[Container] = field(default_factory=list)
    sites: list[Site] = field(default_factory=list)
    unsearched: Unsearched = field(default_factory=Unsearched)
    python_per_run: float | None = None
    known: dict[str, Known] = field(default_factory=dict)
    knows_functions: bool = False
    alone: bool = False
    can_run_elsewhere: bool = False
    long_run: LongRun | None = None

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
            "containers": [container.to_json() for container in self.containers],
            "sites": [site.to_json() for site in self.sites],
            "unsearched": vars(self.unsearched),
            "long_run": self.long_run and vars(self.long_run),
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
            "containers": list(map(Container.from_json, data["containers"])),
            "sites": list(map(Site.from_json, data["sites"])),
            "unsearched": Unsearched(**data["unsearched"]),
            "long_run": data["long_run"] and LongRun(**data["long_run"]),
        }
        return cls(**data | nested)
