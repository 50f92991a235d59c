"""A bound on calls that can block for ever, such as waiting for a device."""

from __future__ import annotations

import _thread
import functools
import os
from collections.abc import Callable

from pytest_gpuleak.meters.support import captures

SECONDS = 10.0


class _Waiter:
    """One parked thread. A thread per call would come and go while the heap is being read.

    It is not a `threading.Thread`, so that tests which count threads do not see it.
    """

    def __init__(self) -> None:
        self.pid = os.getpid()
        self.work: Callable[[], object] | None = None
        self.error: Exception | None = None
        self.wanted, self.done = _thread.allocate_lock(), _thread.allocate_lock()
        self.wanted.acquire()
        _thread.start_new_thread(self._serve, ())

    def _serve(self) -> None:
        while self.wanted.acquire():
            try:
                if self.work:
                    self.work()
            except Exception as error:
                self.error = error
            self.work = None
            self.done.release()


_waiter: _Waiter | None = None


def finishes(work: Callable[[], object]) -> bool:
    """Run `work` on another thread. False if it, or an earlier one, is still blocked."""
    global _waiter
    if _waiter is None or _waiter.pid != os.getpid():
        _waiter = _Waiter()
    if not _waiter.done.acquire(blocking=False):
        return False
    _waiter.work, _waiter.error = work, None
    _waiter.wanted.release()
    if not _waiter.done.acquire(timeout=SECONDS):
        return False
    _waiter.done.release()
    if _waiter.error:
        raise _waiter.error
    return True


answers: dict[object, str | None] | None = None  # of the waits made for the sample being settled
is_for_a_program = False  # whether that sample is taken in the middle of a program's own work


def is_safe() -> bool:
    """Return whether a whole device may be waited for, which would end any capture on it."""
    return not (is_for_a_program or captures.is_possible_on_another_thread())


def once_per_sample(wait: Callable[[], str | None]) -> Callable[[], str | None]:
    """Several meters wait for the same device, and the first does it for all."""

    @functools.wraps(wait)
    def shared() -> str | None:
        known = {} if answers is None else answers
        if wait not in known:
            known[wait] = wait()
        return known[wait]

    return shared
