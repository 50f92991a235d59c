"""Keeping repeats from other plugins, and what particular ones need for it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import pytest

from pytest_gpuleak.heap import frames

_SEED = 0


def _file_of(implementation: Any) -> str:
    return getattr(getattr(implementation.function, "__code__", None), "co_filename", "")


def is_pytests(implementation: Any) -> bool:
    """Only pytest makes a repeat's reports: others would record its outcome as the test's."""
    return frames.is_machinery(_file_of(implementation))


def leaves_the_run_to_pytest(implementation: Any) -> bool:
    """A plugin that runs tests itself would rerun a repeat, or count it."""
    wraps = implementation.wrapper or implementation.hookwrapper
    return wraps or is_pytests(implementation) or frames.is_users(_file_of(implementation), None)


def session_records(config: pytest.Config) -> list[list[Any]]:
    """Lists to which a plugin's fixture adds in each run, and which its summary counts."""
    assertions = getattr(getattr(config, "_syrupy", None), "_assertions", None)
    return [assertions] if isinstance(assertions, list) else []


@contextmanager
def same_examples(item: pytest.Item) -> Iterator[None]:
    """Have a Hypothesis test draw the same examples in each repeat, and store none."""
    function = getattr(item, "function", None)
    if not hasattr(function, "_hypothesis_internal_use_settings"):
        yield
        return
    hypothesis, attributes = import_module("hypothesis"), vars(function)
    earlier = {key: value for key, value in attributes.items() if key.startswith("_hypothesis")}
    attributes["_hypothesis_internal_use_seed"] = _SEED
    attributes["_hypothesis_internal_use_settings"] = hypothesis.settings(
        earlier["_hypothesis_internal_use_settings"],
        database=None,
        deadline=None,
        phases=(hypothesis.Phase.explicit, hypothesis.Phase.generate),
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    try:
        yield
    finally:
        attributes.update(earlier)
