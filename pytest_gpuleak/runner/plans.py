"""What is to be done with one test: from its markers, and from the plugins that run it."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import pytest

from pytest_gpuleak import settings
from pytest_gpuleak.runner.setup import Setup
from pytest_gpuleak.settings import SettingError, Settings


class Plan(NamedTuple):
    settings: Settings | None = None  # None: run it once
    reason: str | None = None  # why not more
    opted_out: bool = False
    error: str | None = None


def _closest_marker(item: pytest.Item) -> pytest.Mark | None:
    for node in reversed(item.listchain()):
        # A parameter's markers follow its function's, and a class's follow its bases'.
        for marker in reversed(node.own_markers):
            if marker.name in ("leakcheck", "no_leakcheck"):
                return marker
    return None


def _opt_out(marker: pytest.Mark) -> Plan:
    for keyword in marker.kwargs.keys() - {"reason"}:
        raise SettingError(f"unknown keyword {keyword!r}; did you mean 'reason'?")
    reason = marker.kwargs.get("reason") or next(iter(marker.args), None)
    return Plan(reason=f"opted out: {reason}" if reason else "opted out", opted_out=True)


def _obstacle(item: pytest.Item) -> str | None:
    config = item.config
    if config.getoption("forked", False) or (
        item.get_closest_marker("forked") and hasattr(config.option, "forked")
    ):
        return "pytest-forked runs it in another process; --gpuleak-isolate can take its place"
    if config.pluginmanager.has_plugin("pytest-benchmark") and {"benchmark", "benchmark_weave"} & {
        *getattr(item, "fixturenames", ())
    }:
        return "pytest-benchmark keeps the timings of every run"
    if config.getoption("trace", False):
        return "--trace would stop in the debugger in each run"
    return None


def plan(item: pytest.Item, setup: Setup, apart: str | None) -> Plan | None:
    """None for a test that the check has nothing to do with. `apart` is why ranks cannot agree."""
    marker = _closest_marker(item)
    if marker is None and not setup.every_test:
        return None
    try:
        if marker and marker.name == "no_leakcheck":
            opted_out = _opt_out(marker)
            return opted_out if setup.every_test or item.get_closest_marker("leakcheck") else None
        if marker and marker.args:
            raise SettingError(f"it takes keywords only, such as threshold={marker.args[0]!r}")
        own = settings.parse(marker.kwargs) if marker else {}
    except SettingError as error:
        name = marker.name if marker else ""
        return Plan(reason="its marker is wrong", error=f"@pytest.mark.{name}: {error}")
    resolved = settings.resolve(*setup.places, own, marked=marker is not None)
    if setup.no_repeats:
        resolved = replace(resolved, may_repeat=False)
    elif apart and resolved.runs is None:
        return Plan(reason=apart)
    obstacle = _obstacle(item)
    return Plan(reason=obstacle) if obstacle else Plan(resolved)
