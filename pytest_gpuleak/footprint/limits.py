"""The limits on a run's peak and on what a test keeps, and the findings when one is exceeded."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from pytest_gpuleak.footprint.levels import PLACES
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
        return result.kept[self.place] if self.kind == "kept" else result.peak[self.place]["rise"]

    def is_passed(self, result: Result) -> bool:
        # Which test imports a module or makes a workspace depends on the order of the tests.
        warm_up = (result.kept[self.place] or 0) * self.from_baseline
        return (self.figure(result) or 0) - warm_up > self.most

    def finding(self, figure: int, why: str, fixture: str = "") -> Finding:
        """`why` is the holder, or the lines of a peak. A wider `fixture` may stand for the test."""
        size = f"{format_size(figure)} of {_MEMORY[self.place]}"
        what, because = f"its first run left {size} alive", f", held by {why}"
        if self.kind == "peak":
            what, because = f"a run rose by {size}", f"; the most at the peak was from {why}"
        elif fixture:
            what = f"{fixture} left {size} alive after its tear-down"
        message = f"{what} ({self.setting} is {format_size(self.most)})"
        return Finding(self.kind, message + because if why else message)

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
