"""What the interpreter and the C library keep for ever, whoever asks."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pytest_gpuleak.explain import source
from pytest_gpuleak.meters.base import Stack

_BYTES_BESIDE_A_VALUE = 64  # glibc's record of each value


def is_interned(stack: Stack) -> bool:
    """Python 3.12 never frees an interned string, and pathlib interns each part of a path."""
    return sys.version_info[:2] == (3, 12) and "intern(" in source.line_at(stack[0])


class Environment:
    """Adds up the values given to `setenv`: glibc keeps a copy of each different one."""

    def __init__(self) -> None:
        self.kept = 0
        self._seen: set[int] = set()

    @contextmanager
    def counting(self) -> Iterator[None]:
        putenv = os.putenv

        def counted(name: Any, value: Any) -> None:
            putenv(name, value)
            entry = os.fsencode(name) + os.fsencode(value)
            if hash(entry) not in self._seen:
                self._seen.add(hash(entry))
                self.kept += len(entry) + _BYTES_BESIDE_A_VALUE

        os.putenv = counted
        try:
            yield
        finally:
            if os.putenv is counted:
                os.putenv = putenv
