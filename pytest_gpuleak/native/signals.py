"""Python's view of signals.c."""

from __future__ import annotations

import ctypes
import functools
import signal
import threading
from ctypes import c_char_p, c_double, c_int

from pytest_gpuleak import native

# Real-time signals, from the end that programs seldom use. Only Linux has them, and the library.
TERMINATING, INTERRUPT, STUCK = (getattr(signal, "SIGRTMAX", 0) - n for n in (3, 4, 5))


@functools.cache
def _load() -> ctypes.CDLL | None:
    try:
        found = native.load("host")
    except native.NotBuiltError:
        return None
    found.gpuleak_catch_termination.argtypes = c_int, c_double
    found.gpuleak_watch_repeat.argtypes = (
        c_int,
        c_char_p,
        c_char_p,
        c_int,
        c_int,
        c_double,
        c_double,
        c_int,
    )
    return found


def library() -> ctypes.CDLL | None:
    """None where it was not built, or where Python handles no signals: off the main thread."""
    return _load() if threading.current_thread() is threading.main_thread() else None
