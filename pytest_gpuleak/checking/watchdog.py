"""Interrupting a repeat that blocks, and saying what happened if one is stuck or crashes."""

from __future__ import annotations

import faulthandler
import signal
from collections.abc import Iterator
from contextlib import contextmanager

from pytest_gpuleak.native import signals

_GRACE_SECONDS = 2.0  # between two tries, and for clean-up after the first
_LONGEST_NAME = 500
_LONGEST_WAIT = 1e8  # seconds


class BlockedError(BaseException):
    """Raised inside the repeat. It is no Exception, so that a retry loop does not swallow it."""


class Watchdog:
    """Watches the repeats of one check. Inside another check's repeat, that one's watchdog does."""

    _is_watching = False

    def __init__(self, name: str, log: int, remedy: str, terminates: bool = False) -> None:
        """`log` is a descriptor that reaches the user, whatever a test has redirected. With
        `terminates`, a repeat that is stuck ends the process."""
        self._terminates = terminates
        self._name, self._log, self._remedy = ascii(name[:_LONGEST_NAME])[1:-1], log, remedy
        self._library = None if Watchdog._is_watching else signals.library()
        self.fired = False

    def _interrupt(self, number: int, frame: object) -> None:
        if Watchdog._is_watching:
            self.fired = True
            raise BlockedError

    @contextmanager
    def installed(self) -> Iterator[None]:
        if self._library is None:
            yield
            return
        earlier = signal.signal(signals.INTERRUPT, self._interrupt)
        faulthandler.register(signals.STUCK, self._log)
        try:
            yield
        finally:
            faulthandler.unregister(signals.STUCK)
            signal.signal(signals.INTERRUPT, earlier or signal.SIG_DFL)

    @contextmanager
    def watching(self, run: int, seconds: float) -> Iterator[None]:
        self.fired = False
        if self._library is None:
            yield
            return
        which = f"run {run} of {self._name}, a repeat for the leak check"
        crashed = f"\ngpuleak: the process crashed in {which}. {self._remedy}\n"
        stuck = f"\ngpuleak: {which}, is stuck and cannot be interrupted. {self._remedy}\n"
        Watchdog._is_watching = True
        texts, numbers = (crashed.encode(), stuck.encode()), (signals.INTERRUPT, signals.STUCK)
        waits = min(seconds, _LONGEST_WAIT), _GRACE_SECONDS
        self._library.gpuleak_watch_repeat(self._log, *texts, *numbers, *waits, self._terminates)
        try:
            yield
        finally:
            Watchdog._is_watching = False
            self._library.gpuleak_end_repeat()
