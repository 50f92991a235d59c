"""Python's view of signals.c."""

from __future__ import annotations

import ctypes
import functools
import signal
import threading
import traceback
from ctypes import c_char_p, c_double, c_int

from pytest_gpuleak import native

# Real-time signals, from the end that programs seldom use. Only Linux has them, and the library.
TERMINATING, INTERRUPT, STUCK, PEAK = (getattr(signal, "SIGRTMAX", 0) - n for n in (3, 4, 5, 6))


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


def raise_if_from_a_handler(error: Exception) -> None:
    """A program's signal handler can run in the midst of our work. Its exception is not ours."""
    handlers = map(signal.getsignal, signal.valid_signals())
    functions = (getattr(handler, "func", handler) for handler in handlers)  # past a partial
    codes = {getattr(function, "__code__", None) for function in functions}
    if any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__)):
        raise error
