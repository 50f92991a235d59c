"""A last step on SIGTERM, with which CI cancels a job, and which pytest does not catch."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Callable

from pytest_gpuleak.native import signals

_GRACE_SECONDS = 5  # for a native call to return; `docker stop` allows 10


class Termination:
    """Takes the last step, then lets the signal end the process.

    The C library catches SIGTERM unseen by Python, and passes it on as another signal. Without
    the library, a Python handler stands in, which a test can see and a native call can hold up.

    Within `with`, the last step is put off: it cannot be taken in the middle of its own work.
    """

    def __init__(self, last_step: Callable[[], object]) -> None:
        self._last_step, self._pid = last_step, os.getpid()
        self._library = signals.library()
        self._number = signals.TERMINATING if self._library else signal.SIGTERM
        in_main_thread = threading.current_thread() is threading.main_thread()
        if in_main_thread and signal.getsignal(self._number) == signal.SIG_DFL:
            signal.signal(self._number, self._handle)
        self._thread, self._is_busy, self._has_come = threading.get_ident(), False, False
        self.is_open = True
        self.renew()

    def __enter__(self) -> None:
        if threading.get_ident() == self._thread:
            self._is_busy = True

    def __exit__(self, *error: object) -> None:
        if threading.get_ident() == self._thread:
            self._is_busy = False
            if self._has_come:
                self._handle(self._number, None)

    def renew(self) -> None:
        """A test that swaps the handler, and puts the default back, has removed ours."""
        if self._library:
            self._library.gpuleak_catch_termination(signals.TERMINATING, _GRACE_SECONDS)

    def close(self) -> None:
        self.is_open = False
        if self._library:
            self._library.gpuleak_release_termination()
        if signal.getsignal(self._number) == self._handle:
            signal.signal(self._number, signal.SIG_DFL)

    def _handle(self, number: int, frame: object) -> None:
        self._has_come = self._is_busy
        if self._is_busy:
            return
        signal.signal(self._number, signal.SIG_IGN)  # it often comes twice
        try:
            if os.getpid() == self._pid:
                self._last_step()
        finally:
            self.is_open = False
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTERM)
