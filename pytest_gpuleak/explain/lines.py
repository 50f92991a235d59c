"""Finding the line that moved a counter, by reading it between the user's lines."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from time import perf_counter
from types import FrameType
from typing import Any, NamedTuple

from pytest_gpuleak.explain import frames
from pytest_gpuleak.meters.base import Frame, Stack
from pytest_gpuleak.meters.support.stacks import current_stack

_SECONDS = 10.0  # spent reading counters, before a long test is left to finish untraced


class Change(NamedTuple):
    stack: Stack
    before: int
    after: int


class Counter:
    def __init__(self, read: Callable[[], int]) -> None:
        self.read = read
        self.value = 0
        self.changes: list[Change] = []


class _Tracer:
    def __init__(self, counters: Sequence[Counter], home: str | None) -> None:
        self._counters, self._home = counters, home
        self._running: tuple[FrameType, int] | None = None
        self._lock = threading.Lock()
        self.spent = 0.0

    def stop(self) -> None:
        self.spent, self._running = _SECONDS, None

    def on_call(self, frame: FrameType, event: str, _: object) -> Any:
        wanted = self.spent < _SECONDS and frames.is_users(frame.f_code.co_filename, self._home)
        return self._on_event if wanted else None

    def _on_event(self, frame: FrameType, event: str, _: object) -> Any:
        if self.spent >= _SECONDS:
            return None
        began = perf_counter()
        with self._lock:
            try:
                self._poll()
            except Exception:  # an error here would be raised inside the test
                self.stop()
            current: FrameType | None = frame.f_back if event == "return" else frame
            while current and not frames.is_users(current.f_code.co_filename, self._home):
                current = current.f_back
            self._running = (current, current.f_lineno) if current else None
        self.spent += perf_counter() - began
        return self._on_event

    def _poll(self) -> None:
        for counter in self._counters:
            before, counter.value = counter.value, counter.read()
            if counter.value != before and self._running:
                frame, line = self._running
                stack = (Frame(frame.f_code.co_filename, line), *current_stack(frame.f_back))
                counter.changes.append(Change(stack, before, counter.value))
                counter.value = counter.read()  # our own record may have moved it


@contextmanager
def following(counters: Sequence[Counter], home: str | None) -> Iterator[None]:
    if not counters:
        yield
        return
    tracer = _Tracer(counters, home)
    for counter in counters:
        counter.value = counter.read()
    ours, theirs = sys.gettrace(), threading.gettrace()
    threading.settrace(tracer.on_call)
    sys.settrace(tracer.on_call)
    try:
        yield
    finally:
        sys.settrace(ours)
        threading.settrace(theirs)
        tracer.stop()
