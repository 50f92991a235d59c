"""The limits on a run's peak and on what a test keeps, and the findings when one is passed."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from pytest_gpuleak.engine.footprint import PLACES
from pytest_gpuleak.model import Finding, Result
from pytest_gpuleak.settings import Settings
from pytest_gpuleak.units import format_size

_MEMORY = {"host": "host memory", "device": "GPU memory"}


class Limit(NamedTuple):
    kind: str  # "peak" or "kept"
    place: str
    most: int
    from_baseline: bool = False

    @property
    def setting(self) -> str:
        if self.from_baseline:
            return f"the baseline's limit on the {self.place} peak"
        return f"max_{self.place}_{self.kind}"

    def figure(self, result: Result) -> int | None:
        if self.kind == "kept":
            return result.kept[self.place]
        return result.peak[self.place]["rise"]

    def is_passed(self, result: Result) -> bool:
        # Which test imports a module or makes a workspace depends on the order of the tests.
        warm_up = (result.kept[self.place] or 0) * self.from_baseline
        return (self.figure(result) or 0) - warm_up > self.most

    def finding(self, result: Result, holder: str | None, lines: list[str]) -> Finding:
        size = f"{format_size(self.figure(result) or 0)} of {_MEMORY[self.place]}"
        what = (
            f"its first run left {size} alive" if self.kind == "kept" else f"a run rose by {size}"
        )
        message = f"{what} ({self.setting} is {format_size(self.most)})"
        if holder:
            message += f", held by {holder}"
        if lines:
            message += f"; the most at the peak was from {', '.join(lines)}"
        return Finding(self.kind, message)

    def outlived(self, fixture: str, size: int, holder: str | None) -> Finding:
        left = f"left {format_size(size)} of {_MEMORY[self.place]} alive after its tear-down"
        message = f"{fixture} {left} ({self.setting} is {format_size(self.most)})"
        return Finding(self.kind, f"{message}, held by {holder}" if holder else message)

    def unmeasured(self) -> Finding:
        message = f"{self.setting} is set, but no meter could measure that in this test"
        return Finding("unmeasured-limit", message)


def given(settings: Settings) -> Iterator[Limit]:
    for kind in ("peak", "kept"):
        for place in PLACES:
            if (most := getattr(settings, f"max_{place}_{kind}")) is not None:
                yield Limit(kind, place, most)
    for place, most in (settings.baseline_peaks or {}).items():
        yield Limit("peak", place, most, from_baseline=True)
