"""--gpuleak-ignore: accepting causes by their ids."""

from __future__ import annotations

import glob
import shlex
from collections.abc import Iterable
from fnmatch import fnmatchcase


def matches(cause: str, patterns: Iterable[str]) -> bool:
    """An id matches itself too, though a test's parameters stand in brackets."""
    return any(cause == pattern or fnmatchcase(cause, pattern) for pattern in patterns)


def unused(patterns: Iterable[str], causes: list[str]) -> list[str]:
    return [pattern for pattern in patterns if not any(matches(c, [pattern]) for c in causes)]


def option_for(cause: str) -> str:
    return f"--gpuleak-ignore={shlex.quote(glob.escape(cause))}"
