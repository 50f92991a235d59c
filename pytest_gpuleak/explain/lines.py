"""Finding the line that moved a counter, by reading it between lines."""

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

# Lines after which the counters are read. A long test finishes untraced, and before that its
# libraries do.
_MOST_LINES, _MOST_LIBRARY_LINES = 100_000, 20_000
_IDLE_TIMES, _IDLE_SLOTS = 3, 1 << 18  # a library's line that moved nothing so often is passed over
_COST_OF_PASSING = 0.02  # of a line: it still takes a call of the tracer
_MOST_SECONDS = 5  # spent reading, for a counter that is slow to read


class Change(NamedTuple):
    stack: Stack
    before: int
    after: int


class Counter:
    """A figure to follow, and the changes seen in it."""

    def __init__(self, read: Callable[[], int]) -> None:
        self.read = read
        self.value = 0
        self.changes: list[Change] = []


class _Tracer:
    def __init__(self, counters: Sequence[Counter], home: str | None, opcodes: bool) -> None:
        self._counters, self._home, self._opcodes = counters, home, opcodes
        self._running: tuple[FrameType, int] | None = None
        self._lock = threading.RLock()
        self._lines_left = _MOST_LINES if counters else 0
        self._library_lines_left: float = _MOST_LIBRARY_LINES
        self._seconds = 0.0
        self._idle = bytearray(_IDLE_SLOTS)  # by a line's hash: a dict would move the heap
        self.on_event = self._on_event  # bound once: while tracemalloc is on, allocating is slow

    def stop(self) -> None:
        self._lines_left, self._running = 0, None

    def _is_users(self, frame: FrameType) -> bool:
        return frames.is_users(frame.f_code.co_filename, self._home)

    def _follows(self, frame: FrameType) -> bool:
        """The user's code, and for a while the libraries that it calls."""
        return self._is_users(frame) or bool(
            self._library_lines_left > 0
            and frame.f_back
            and frame.f_back.f_trace is self.on_event
            and not frames.is_machinery(frame.f_code.co_filename)
        )

    def on_call(self, frame: FrameType, event: str, _: object) -> Any:
        if self._lines_left <= 0 or not self._follows(frame):
            return None
        if self._opcodes and self._is_users(frame):
            frame.f_trace = self.on_event  # since Python 3.13 this must come first
            frame.f_trace_opcodes = True
        return self.on_event

    def _on_event(self, frame: FrameType, event: str, _: object) -> Any:
        if self._lines_left <= 0 or not self._follows(frame):
            return None
        with self._lock:
            self._after_a_line()
            current: FrameType | None = frame.f_back if event == "return" else frame
            while current and current is not frame and not self._follows(current):
                current = current.f_back
            self._running = (
                (current, current.f_lineno or 0) if current and self._lines_left else None
            )
        return self.on_event

    def _after_a_line(self) -> None:
        frame, line = self._running or (None, 0)
        in_library = frame is not None and not self._is_users(frame)
        slot = hash((id(frame and frame.f_code), line)) % _IDLE_SLOTS
        if in_library and self._idle[slot] == _IDLE_TIMES:
            self._library_lines_left -= _COST_OF_PASSING
            return
        began = perf_counter()
        self._lines_left -= 1
        self._library_lines_left -= in_library
        try:
            moved = self._poll()
        except Exception:  # an error here would be raised inside the test
            return self.stop()
        if in_library and self._idle[slot] < _IDLE_TIMES:
            self._idle[slot] = _IDLE_TIMES + 1 if moved else self._idle[slot] + 1
        self._seconds += perf_counter() - began
        if self._seconds > _MOST_SECONDS / 2:
            self._library_lines_left = 0
        if self._seconds > _MOST_SECONDS:
            self.stop()

    def _poll(self) -> bool:
        moved = False
        for counter in self._counters:
            before, counter.value = counter.value, counter.read()
            if counter.value != before and self._running:
                frame, line = self._running
                stack = (Frame(frame.f_code.co_filename, line), *current_stack(frame.f_back))
                counter.changes.append(Change(stack, before, counter.value))
                counter.value = counter.read()  # our own record may have moved it
                moved = True
        return moved


@contextmanager
def following(
    counters: Sequence[Counter],
    home: str | None,
    caller: FrameType | None = None,
    opcodes: bool = False,
) -> Iterator[None]:
    """Follow new frames, and `caller`, which is running already.

    With `opcodes`, the counters are read within the user's lines too, to see their temporaries.
    """
    tracer = _Tracer(counters, home, opcodes)
    sys._getframe().f_trace_opcodes = opcodes  # Python 3.12 sends none unless some frame asks first
    for counter in counters:
        counter.value = counter.read()
    earlier = sys.gettrace(), threading.gettrace(), caller.f_trace if caller else None
    threading.settrace(tracer.on_call)
    sys.settrace(tracer.on_call)
    if caller:
        caller.f_trace = tracer.on_event
    try:
        yield
    finally:
        sys.settrace(earlier[0])
        threading.settrace(earlier[1])
        if caller:
            caller.f_trace = earlier[2]
        tracer.stop()
