"""Finding the line that moved a counter, by reading it between lines."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from time import perf_counter
from types import FrameType
from typing import Any, NamedTuple

from pytest_gpuleak.heap import frames
from pytest_gpuleak.meters.base import Channel, Frame, IdleError, Stack
from pytest_gpuleak.meters.meter_set import MeterSet
from pytest_gpuleak.meters.support.stacks import current_stack
from pytest_gpuleak.native import heap

# The counters are read after so many lines, or for so long. A test that takes more finishes
# untraced, and before that its libraries do.
_MOST_LINES, _MOST_SECONDS = 100_000, 5
_FOR_LIBRARIES = 1 / 2
_IDLE_TIMES, _IDLE_SLOTS = 3, 1 << 18  # a library's line that moved nothing so often is passed over
_COST_OF_PASSING = 0.02  # of a line: it still takes a call of the tracer


class Change(NamedTuple):
    stack: Stack
    before: int
    after: int


class Counter:
    """A figure to follow, and the changes seen in it.

    Attributes:
        value: its latest reading.
        was_cut_short: whether the readings stopped before the end of the latest run.
    """

    def __init__(self, read: Callable[[], int]) -> None:
        self.read = read
        self.value = 0
        self.was_cut_short = False
        self.changes: list[Change] = []


class _Tracer:
    def __init__(
        self, counters: Sequence[Counter], home: str | None, opcodes: bool, is_live: bool
    ) -> None:
        self._untraceable = heap.UNTRACEABLE_METHOD if is_live else None
        self._counters, self._home, self._opcodes = counters, home, opcodes
        self._running: tuple[FrameType, int] | None = None
        self._lock = threading.RLock()
        self._spent = 0.0  # of the most lines or seconds
        self._idle = bytearray(_IDLE_SLOTS)  # by a line's hash: a dict would move the heap
        self.on_event = self._on_event  # bound once: while tracemalloc is on, allocating is slow

    def pass_over_libraries(self) -> None:
        self._spent = _FOR_LIBRARIES

    def stop(self) -> None:
        self._spent, self._running = 1, None

    @property
    def has_stopped(self) -> bool:
        return self._spent >= 1

    def _is_users(self, frame: FrameType) -> bool:
        return frames.is_users(frame.f_code.co_filename, self._home)

    def _follows(self, frame: FrameType) -> bool:
        """The user's code, and for a while the libraries that it calls."""
        if self._spent >= _FOR_LIBRARIES:
            return self._spent < 1 and self._is_users(frame)
        is_called = getattr(frame.f_back, "f_trace", None) is self.on_event
        is_library = is_called and not frames.is_machinery(frame.f_code.co_filename)
        return is_library or self._is_users(frame)

    def on_call(self, frame: FrameType, event: str, _: object) -> Any:
        if self._untraceable in frame.f_code.co_names:
            sys.settrace(None)
            return None
        if not self._follows(frame):
            return None
        if self._opcodes and self._is_users(frame):
            frame.f_trace = self.on_event  # since Python 3.13 this must come first
            frame.f_trace_opcodes = True
        return self.on_event

    def _on_event(self, frame: FrameType, event: str, _: object) -> Any:
        if not self._follows(frame):
            return None
        with self._lock:
            began = perf_counter()
            try:
                cost = self._poll()
            except Exception:  # an error here would be raised inside the test
                return self.stop()
            self._spent += max(cost / _MOST_LINES, (perf_counter() - began) / _MOST_SECONDS)
            current: FrameType | None = frame.f_back if event == "return" else frame
            while current and not self._follows(current):
                current = current.f_back
            self._running = (current, current.f_lineno or 0) if current else None
        return self.on_event

    def _poll(self) -> float:
        """Note what the line that has just run changed. Returns its cost, in lines."""
        frame, line = self._running or (None, 0)
        slot = hash((id(getattr(frame, "f_code", None)), line)) % _IDLE_SLOTS
        if frame and self._idle[slot] == _IDLE_TIMES and not self._is_users(frame):
            return _COST_OF_PASSING
        self._idle[slot] += self._idle[slot] < _IDLE_TIMES
        for counter in self._counters:
            before, counter.value = counter.value, counter.read()
            if counter.value != before and frame:
                self._idle[slot] = _IDLE_TIMES + 1
                stack = (Frame(frame.f_code.co_filename, line), *current_stack(frame.f_back))
                counter.changes.append(Change(stack, before, counter.value))
                counter.value = counter.read()  # our own record may have moved it
        return 1


@contextmanager
def following(
    counters: Sequence[Counter],
    home: str | None,
    caller: FrameType | None = None,
    is_live: bool = False,
    opcodes: bool = False,
    with_libraries: bool = True,
) -> Iterator[None]:
    """Follow new frames, and `caller`, which is running already.

    With `opcodes`, the counters are read within the user's lines too, to see their temporaries.
    """
    tracer = _Tracer(counters, home, opcodes, is_live)
    if not with_libraries:
        tracer.pass_over_libraries()
    sys._getframe().f_trace_opcodes = opcodes  # Python 3.12 sends none unless some frame asks first
    for counter in counters:
        counter.value = counter.read()
    with ExitStack() as undo:
        undo.callback(tracer.stop)
        if caller:
            undo.callback(setattr, caller, "f_trace", caller.f_trace)
            caller.f_trace = tracer.on_event
        for module in (threading, sys):
            undo.callback(module.settrace, module.gettrace())
            module.settrace(tracer.on_call)
        yield
        for counter in counters:
            counter.was_cut_short = tracer.has_stopped


class Suspect(NamedTuple):
    """A channel that grows."""

    channel: Channel
    per_run: float
    parts: Sequence[Channel]  # other channels' bytes, which this one's readings include

    def counter(self, meters: MeterSet) -> Counter:
        sources = [meters.sources[name] for name in {c.meter for c in (self.channel, *self.parts)}]
        now: dict[Channel, int] = {}

        def read() -> int:
            with suppress(IdleError):  # a meter that must keep out of a graph capture
                now.update(reading for source in sources for reading in source.read())
            return now.get(self.channel, 0) - sum(now.get(part, 0) for part in self.parts)

        return Counter(read)
