"""Holding the main thread still for a moment, and keeping our thread out of the program's way."""

from __future__ import annotations

import _thread
import ctypes
import gc
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from threading import main_thread
from time import monotonic
from typing import Any

from pytest_gpuleak.heap import arrays
from pytest_gpuleak.meters.support.imports import AfterImport

# After so many seconds the main thread goes on, whatever we are doing. The longer limit is for a
# snapshot, since an autograd graph must not change while it is weighed.
USUAL_PAUSE, LONGEST_PAUSE = 0.35, 5.0
_WAIT, _LONGEST_WAIT = 0.03, 2.0  # seconds, for the main thread to come out of a native call
_COLLECTIONS_PUT_OFF_BY = 1_000_003  # objects
_collect = gc.collect
_raised_thresholds: set[int] = set()  # that we have set


def hide_from_dynamo(function: Callable[..., object]) -> AfterImport:
    """Keep PyTorch's compiler from taking on a function of ours that runs amid the program's."""

    def hide(module: Any) -> None:
        with suppress(AttributeError):  # another version
            module.skip_code(function.__code__)

    return AfterImport("torch._dynamo.eval_frame", hide)


def _is_the_main_thread() -> bool:
    return _thread.get_ident() == main_thread().ident


def _held_lock() -> _thread.LockType:
    lock = _thread.allocate_lock()
    lock.acquire()
    return lock


class MainThread:
    """The interpreter has its main thread call `__bool__` between two instructions.

    While it waits there it is in no native call, so its tensors can be weighed, and a variable
    that each step replaces keeps its value. An exception from one of the program's signal handlers
    passes through to the program. A main thread that is blocked in native code does not come, and
    is as still.

    Attributes:
        is_traced: whether a debugger or a coverage tool followed it when it last came.
    """

    def __init__(self) -> None:
        self._pid, self._longest = os.getpid(), USUAL_PAUSE
        self.hiding = hide_from_dynamo(MainThread.__bool__)
        self._arrived, self._may_go = _held_lock(), _held_lock()
        self._is_called = self._is_wanted = self._should_collect = self.is_traced = False
        # The interpreter's queue of calls holds no reference, and a forked child inherits it.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def __bool__(self) -> bool:
        self._is_called = False
        if self._is_wanted and os.getpid() == self._pid:
            self._is_wanted = False
            self.is_traced = sys.gettrace() is not None
            arrived, may_go = self._arrived, self._may_go
            if self._should_collect:
                _collect()
            arrived.release()
            may_go.acquire(True, self._longest)
        return False  # as a number, this tells the interpreter that all went well

    def _call(self) -> bool:
        """Return whether the main thread has come."""
        self._arrived, self._may_go, self._is_wanted = _held_lock(), _held_lock(), True
        if not self._is_called:
            self._is_called = True
            api = ctypes.pythonapi
            if api.Py_AddPendingCall(api.PyObject_IsTrue, ctypes.py_object(self)):
                self._is_called = False  # the queue is full
        deadline = monotonic() + _LONGEST_WAIT
        while not self._arrived.acquire(True, _WAIT):
            is_busy = not self._is_wanted or arrays.is_pytorch_busy_on_another_thread()
            if not is_busy or monotonic() > deadline:
                return False
        return True

    @contextmanager
    def paused(self, longest: float = USUAL_PAUSE) -> Iterator[None]:
        if _is_the_main_thread():
            yield
            return
        try:
            self._longest = longest
            self._call()
            yield
        finally:
            self._is_wanted = False
            self._may_go.release()

    def collect_garbage(self) -> None:
        """Have the main thread do it if it can, since a finalizer may be bound to that thread."""
        self._should_collect = True
        try:
            with self.paused():
                if self._is_wanted or _is_the_main_thread():
                    self._should_collect = False
                    _collect()
        finally:
            self._should_collect = False


def allow_collections() -> None:
    """Give the collector its threshold back, after `wait_with_collections` has raised it."""
    young = gc.get_threshold()[0]
    # The program may have read our threshold meanwhile, and set it again or a multiple of it.
    if young and any(young % raised == 0 for raised in tuple(_raised_thresholds)):
        gc.set_threshold(young % _COLLECTIONS_PUT_OFF_BY)


def wait_with_collections(lock: _thread.LockType, seconds: float) -> None:
    """Wait for a lock while the program collects garbage as usual. Then put collections off.

    Our own allocations must not start one, which would run finalizers on our thread. One may be
    overdue as we wake, so until the threshold is raised no container may be made. While lines are
    recorded, calling a method or a Python function makes one. Tuples must come from free lists.
    """
    wait, arguments = lock.acquire, (True, seconds)
    for_the_free_lists = (seconds,), (seconds, seconds, seconds)
    allow_collections()
    wait(*arguments)
    del for_the_free_lists
    young = gc.get_threshold()[0]
    if 0 < young < _COLLECTIONS_PUT_OFF_BY:
        gc.set_threshold(young + _COLLECTIONS_PUT_OFF_BY)
        _raised_thresholds.add(young + _COLLECTIONS_PUT_OFF_BY)


def put_off_collections() -> None:
    """Raise the collector's threshold now, before a thread of ours begins its work."""
    wait_with_collections(_thread.allocate_lock(), 0)
