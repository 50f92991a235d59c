"""The session's settings, from the command line and the ini file."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import pytest

from pytest_gpuleak import options, settings, units
from pytest_gpuleak.ranks import launchers
from pytest_gpuleak.report import files
from pytest_gpuleak.runner import internals
from pytest_gpuleak.settings import SettingError

_T = TypeVar("_T")


@dataclass(frozen=True)
class Setup:
    """What applies to the whole session. docs/reference.md gives the meaning of each."""

    off: bool
    every_test: bool
    places: tuple[dict[str, Any], ...]  # per-test settings: the ini file's, the command line's
    fast: bool
    no_repeats: bool
    require: tuple[str, ...]
    meters: tuple[str, ...]
    strict: bool
    report_only: bool
    baseline: Path | None
    update_baseline: bool
    baseline_peaks: bool
    ignore: tuple[str, ...]
    budget: float | None
    isolate: bool
    json: Path | None
    html: Path | None
    opencl_layer: bool

    @property
    def wants_report(self) -> bool:
        """Whether there is something to say even if no test turns out to be marked."""
        asked = (self.every_test, self.require, self.json, self.html, self.update_baseline)
        return any(asked) and not self.off


def _parse_names(value: object) -> tuple[str, ...]:
    if names := units.parse_list(value):
        return names
    raise ValueError("it names no meter")


def _parse_budget(value: object) -> float | None:
    return 0.0 if str(value).strip() in ("0", "0.0") else units.parse_seconds(value)


def _patterns(value: object, spell: Callable[[str], str]) -> list[str]:
    """One a line in an ini file; a list in TOML and on the command line."""
    given = list(filter(str.strip, value.splitlines())) if isinstance(value, str) else value or []
    if not isinstance(given, list) or not all(isinstance(p, str) and p.strip() for p in given):
        raise SettingError(f"{spell('ignore')}: {value!r} is not a pattern, such as 'numba.*'")
    return [pattern.strip() for pattern in given]


def read(config: pytest.Config, arguments: object) -> Setup:
    def on_command_line(name: str) -> object:
        return getattr(arguments, options.ini_key(name), None)

    def in_ini(name: str) -> object:
        value = internals.ini_value(config, options.ini_key(name) if name else "gpuleak")
        return None if value == "" else value

    def parsed(name: str, parse: Callable[[object], _T], default: _T) -> _T:
        for value, spelled in (
            (in_ini(name), options.ini_key(name) if name else "gpuleak"),
            (on_command_line(name), options.flag(name)),
        ):
            try:
                default = default if value is None else parse(value)
            except ValueError as error:
                raise SettingError(f"{spelled}: {error}") from None
        return default

    def switch(name: str) -> bool:
        return parsed(name, units.parse_switch, False)

    def file(name: str) -> Path | None:
        base = config.rootpath if on_command_line(name) is None else config.invocation_params.dir

        def parse(value: object) -> Path | None:
            if not isinstance(value, str) or not value:
                raise ValueError(f"{value!r} is not a file name")
            return base / os.path.expanduser(value)

        return parsed(name, parse, None)

    setup = Setup(
        off=bool(getattr(arguments, "no_gpuleak", False)),
        every_test=switch("") or bool(getattr(arguments, "gpuleak", False)),
        places=(
            settings.parse({name: in_ini(name) for name in options.PER_TEST}, options.ini_key),
            settings.parse({n: on_command_line(n) for n in options.PER_TEST}, options.flag),
        ),
        fast=switch("fast"),
        no_repeats=switch("no_repeats"),
        require=parsed("require", _parse_names, ()),
        meters=parsed("meters", _parse_names, ()),
        strict=switch("strict"),
        report_only=switch("report_only"),
        baseline=file("baseline"),
        update_baseline=switch("update_baseline"),
        baseline_peaks=switch("baseline_peaks"),
        ignore=(
            *_patterns(in_ini("ignore"), options.ini_key),
            *_patterns(on_command_line("ignore"), options.flag),
        ),
        budget=parsed("budget", _parse_budget, None),
        isolate=switch("isolate"),
        json=launchers.own_file(file("json")),
        html=launchers.own_file(file("html")),
        opencl_layer=switch("opencl_layer"),
    )
    if setup.update_baseline and not setup.baseline:
        raise SettingError("--gpuleak-update-baseline needs --gpuleak-baseline FILE")
    if setup.baseline_peaks and not setup.baseline:
        raise SettingError("--gpuleak-baseline-peaks needs --gpuleak-baseline FILE")
    outputs = {"baseline": setup.baseline, "json": setup.json, "html": setup.html}
    files.require_distinct({options.flag(name): path for name, path in outputs.items()})
    return setup
