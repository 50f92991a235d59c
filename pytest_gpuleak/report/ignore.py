"""--gpuleak-ignore: accepting causes by their ids."""

from __future__ import annotations

import glob
import shlex
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from pytest_gpuleak.model import Cause


def matches(cause: str, patterns: Iterable[str]) -> bool:
    """An id matches itself too, though a test's parameters stand in brackets."""
    return any(cause == pattern or fnmatchcase(cause, pattern) for pattern in patterns)


def accepts(cause: Cause, test: str, patterns: Sequence[str]) -> bool:
    """By any of its names. A test's own id, written in full, stands for whatever it leaks."""
    by_test = not {test, glob.escape(test)}.isdisjoint(patterns)
    return by_test or any(matches(name, patterns) for name in cause.all_names)


def unused(patterns: Iterable[str], causes: list[str]) -> list[str]:
    return [pattern for pattern in patterns if not any(matches(c, [pattern]) for c in causes)]


def option_for(cause: str) -> str:
    return f"--gpuleak-ignore={shlex.quote(glob.escape(cause))}"
