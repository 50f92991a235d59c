"""Hooks that a project can implement in its conftest.py."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from pytest_gpuleak.meters.custom import Meter


@pytest.hookspec
def pytest_gpuleak_meters(config: pytest.Config) -> Iterable[Meter] | None:
    """Return the project's own meters. Called once, in each process that checks tests."""


@pytest.hookspec
def pytest_gpuleak_settle() -> None:
    """Finish pending work and flush deferred frees. Called before each sample, perhaps twice."""
