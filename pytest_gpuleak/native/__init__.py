"""The C libraries, built at install time where there is a compiler."""

from __future__ import annotations

import ctypes
import functools
import sys
from pathlib import Path


class NotBuiltError(Exception):
    """A C library is missing or does not load; the message says what to do."""


def library_path(name: str) -> Path:
    return Path(__file__).with_name(f"libgpuleak_{name}.so")


@functools.cache
def load(name: str) -> ctypes.CDLL:
    if sys.platform != "linux":
        raise NotBuiltError(f"the {name} ledger exists only on Linux")
    path = library_path(name)
    if not path.exists():
        raise NotBuiltError(
            f"{path.name} was not built: install a C compiler, then reinstall pytest-gpuleak"
        )
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise NotBuiltError(f"{path.name} does not load: {error}") from error
