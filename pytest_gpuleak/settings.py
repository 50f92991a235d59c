"""One test's settings, resolved from marker, command line and ini file in one place."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from pytest_gpuleak import units

HANDLE_TYPES = {
    "amgx": "Config Resources Matrix Vector Solver",
    "cuda": "stream event module graph context texture surface pool address-range link-state "
    "import multicast green-context",
    "opencl": "context queue program kernel event sampler sub-buffer buffer sub-device mapping "
    "command-buffer",
    "rocm": "queue import",
    "os": "fd thread process",
}

MARKED_MIN_RUNS = 8


class SettingError(ValueError):
    """A bad setting; the message names it and says what to write."""


@dataclass(frozen=True)
class Settings:
    """docs/reference.md gives the meaning of each."""

    host_threshold: int = units.KIB
    device_threshold: int = 0
    warmup: int = 1
    min_runs: int = 2
    max_runs: int = 400
    runs: int | None = None
    max_time: float = 20.0
    max_growth: int | None = None
    allow: frozenset[str] = frozenset()
    max_cache: int = 256 * units.MIB
    max_host_peak: int | None = None
    max_device_peak: int | None = None
    max_host_kept: int | None = None
    max_device_kept: int | None = None
    baseline_peaks: dict[str, int] | None = None  # the rises that pass; empty while recording
    baseline_amounts: dict[str, float] | None = None  # the most it accepts; empty for an update
    baseline_cause: tuple[str, dict[str, float]] | None = None  # if the test has only one
    host_ledger: bool = True
    may_repeat: bool = True
    is_marked: bool = False
    is_min_runs_given: bool = False  # by the user or the marker, so there is no shortcut
    may_run_long: bool = True  # no count of runs was given, so a cache may be outlasted

    def without_limits(self) -> Settings:
        """For a check whose first run is not the subject's own."""
        limits: dict[str, Any] = {n: None for n in vars(self) if n.endswith(("_peak", "_kept"))}
        return replace(self, baseline_peaks=None, **limits)

    @property
    def fewest_runs(self) -> int:
        return self.runs or self.min_runs

    @property
    def most_runs(self) -> int:
        """But for a long run."""
        return self.runs or self.max_runs

    def threshold(self, kind: str) -> int:
        if kind == "handles":
            return 0
        return self.host_threshold if kind == "host" else self.device_threshold


def suggest(word: str, choices: Iterable[str]) -> str:
    known = sorted(choices)
    nearest = difflib.get_close_matches(word, known, n=1, cutoff=0.5)
    return f"did you mean {nearest[0]!r}?" if nearest else f"choose from {', '.join(known)}"


def _parse_allow(value: object) -> frozenset[str]:
    known = [f"{family}.{name}" for family, names in HANDLE_TYPES.items() for name in names.split()]
    names = units.parse_list(value)
    for name in names:
        # Any other prefix may name a project's own meter, which is not known yet.
        built_in = name.lower().partition(".")[0] in HANDLE_TYPES
        if built_in and name.lower() not in map(str.lower, known):
            raise ValueError(f"{name!r} is not a handle type; {suggest(name, known)}")
    return frozenset(map(str.lower, names))


_PARSERS: dict[str, Callable[[object], Any]] = {
    "threshold": units.parse_size,
    "host_threshold": units.parse_size,
    "device_threshold": units.parse_size,
    "warmup": lambda value: units.parse_count(value, 0),
    "min_runs": lambda value: units.parse_count(value, 1),
    "max_runs": lambda value: units.parse_count(value, 1),
    "runs": lambda value: units.parse_count(value, 1),
    "max_time": units.parse_seconds,
    "max_growth": units.parse_size,
    "allow": _parse_allow,
    "max_cache": units.parse_size,
    "host_ledger": units.parse_switch,
    "max_host_peak": units.parse_size,
    "max_device_peak": units.parse_size,
    "max_host_kept": units.parse_size,
    "max_device_kept": units.parse_size,
}


def parse(given: Mapping[str, object], spell: Callable[[str], str] = str) -> dict[str, Any]:
    """Check the settings from one place; `spell` gives a name as it is written there."""
    parsed = {}
    for name, value in given.items():
        if name not in _PARSERS:
            raise SettingError(f"unknown keyword {name!r}; {suggest(name, _PARSERS)}")
        if value is not None:
            try:
                parsed[name] = _PARSERS[name](value)
            except ValueError as error:
                raise SettingError(f"{spell(name)}: {error}") from None
    if "threshold" in parsed:
        both = parsed.pop("threshold")
        parsed = {"host_threshold": both, "device_threshold": both} | parsed
    if parsed.get("min_runs", 0) > parsed.get("max_runs", float("inf")):
        raise SettingError(
            f"{spell('min_runs')} ({parsed['min_runs']}) is more than "
            f"{spell('max_runs')} ({parsed['max_runs']})"
        )
    return parsed


def resolve(*places: Mapping[str, Any], marked: bool = False) -> Settings:
    """Merge parsed settings. Later places win, also where two of them disagree on run counts."""
    merged: dict[str, Any] = {
        "min_runs": MARKED_MIN_RUNS if marked else Settings.min_runs,
        "max_runs": Settings.max_runs,
    }
    for place in places:
        if "min_runs" in place or "max_runs" in place:
            merged.pop("runs", None)
        merged |= place
        if "max_runs" in place:
            merged["min_runs"] = min(merged["min_runs"], merged["max_runs"])
        merged["max_runs"] = max(merged["min_runs"], merged["max_runs"])
    counted = any("max_runs" in place for place in places) or "runs" in merged
    is_given = marked or "runs" in merged or any("min_runs" in place for place in places)
    return Settings(
        **merged, is_marked=marked, is_min_runs_given=is_given, may_run_long=not counted
    )
