"""Calling the meters. A meter that raises is set aside, and the run goes on."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from pytest_gpuleak.meters.base import (
    Channel,
    IdleError,
    Layer,
    Peaks,
    Source,
    SuspendedError,
    UnavailableError,
)
from pytest_gpuleak.meters.support import captures, waiting
from pytest_gpuleak.model import MeterStatus
from pytest_gpuleak.native import NotBuiltError, signals
from pytest_gpuleak.settings import SettingError, suggest

GPU_GROUPS = ("device", "cuda", "rocm")
GROUPS = ("host", *GPU_GROUPS, "opencl")
_T = TypeVar("_T")
_S = TypeVar("_S", bound=Source)


def _reason(error: Exception) -> str:
    expected = isinstance(error, (UnavailableError, NotBuiltError))
    return str(error) if expected else f"{type(error).__name__}: {error}"


def check_names(option: str, names: Iterable[str], meters: Iterable[str]) -> None:
    known = {*GROUPS, *meters}
    for name in names:
        if name not in known:
            raise SettingError(f"{option}: unknown meter {name!r}; {suggest(name, known)}")


class Selection:
    """--gpuleak-meters: `a,b` is only these; `-a,b` and `-a,-b` are all but these."""

    def __init__(self, words: Sequence[str] = ()) -> None:
        all_but = bool(words) and words[0].startswith("-")
        self.excluded = {word.lstrip("-") for word in words if all_but or word.startswith("-")}
        self.included = {word for word in words if word.lstrip("-") not in self.excluded}

    def __contains__(self, source: Source) -> bool:
        names = {source.name, *source.groups}
        return not names & self.excluded and (not self.included or bool(names & self.included))


class MeterSet:
    """The meters of one process, with the status of each."""

    def __init__(self, selection: Selection | None = None) -> None:
        self.selection = selection or Selection()
        self.sources: dict[str, Source] = {}
        self.statuses: dict[str, MeterStatus] = {}
        self.steps: list[Callable[[], object]] = []  # a project's own settle steps
        self.notes: dict[str, None] = {}  # what the current test's check had to do without
        self.broken: set[str] = set()  # meters that failed during it
        self.on_host: dict[Channel, None] = {}  # the channels that were last read on the host
        self.are_for_a_program = False  # its devices are then never waited for
        self._working: list[Source] = []
        self._opened: list[Source] = []
        self._awaited: list[str] = []  # the modules that some meters wait for
        self._by_role: dict[tuple[type, bool], list[Any]] = {}
        self._by_place: dict[bool, list[Source]] = {}

    def add(self, source: Source) -> None:
        if source.name in self.sources or source.name in GROUPS:
            raise SettingError(f"the meter name {source.name!r} is taken")
        self.sources[source.name] = source
        source.is_named = source.name in self.selection.included
        status = self.statuses[source.name] = MeterStatus(source.name, source.kind, False)
        try:
            if source not in self.selection:
                raise UnavailableError("left out by --gpuleak-meters")
            source.open()
        except Exception as error:
            status.reason = _reason(error)
        else:
            self._set_working([*self._working, source])
            self._opened.append(source)
            status.waiting, status.reason = source.waits_for is not None, source.waits_for
            if not status.waiting:
                status.available, status.resolution = True, source.resolution
        status.groups = list(source.groups)

    def probe(self, name: str) -> str | None:
        """Why a meter cannot measure on this machine, if it cannot."""
        source, status = self.sources[name], self.statuses[name]
        if source not in self._working:
            return status.reason
        try:
            if not source.probe():  # OpenCL or TensorFlow on a CPU
                status.groups = [group for group in status.groups if group not in GPU_GROUPS]
        except Exception as error:
            return _reason(error)
        return None

    def close(self) -> None:
        self.each(self._opened, lambda source: source.close())
        self._opened = []
        self._set_working([])

    def _set_aside(self, source: Source, error: Exception) -> None:
        status = self.statuses[source.name]
        if isinstance(error, IdleError):
            if not status.measured and not status.lost:
                status.reason = str(error)
            return
        if self.are_for_a_program:
            signals.raise_if_from_a_handler(error)
        reason = _reason(error)
        status.available, status.waiting, status.reason = False, False, reason
        status.lost = reason
        self.notes[f"The {source.name} meter could not watch: {reason}"] = None
        self.broken.add(source.name)
        if not isinstance(error, SuspendedError) and source in self._working:
            self._set_working([other for other in self._working if other is not source])
            self.each([source], lambda broken: broken.stop())

    def each(self, sources: Iterable[_S], call: Callable[[_S], _T]) -> list[_T]:
        """The answers of those that did not raise."""
        results = []
        for source in sources:
            try:
                results.append(call(source))
            except Exception as error:
                self._set_aside(source, error)
        return results

    def working(self, role: type[_S]) -> list[_S]:
        if (found := self._by_role.get((role, False))) is None:
            found = self._by_role[role, False] = [s for s in self._working if isinstance(s, role)]
        return found

    def awake(self, role: type[_S]) -> list[_S]:
        """The working meters, less those whose library is not even imported."""
        if not sys.modules.keys().isdisjoint(self._awaited):
            self._set_working(self._working)
        if (found := self._by_role.get((role, True))) is None:
            found = [source for source in self.working(role) if source.module not in self._awaited]
            self._by_role[role, True] = found
        return found

    def awake_on(self, device: bool) -> list[Source]:
        """Those of the awake meters that are read on a device, or else those on the host."""
        awake = self.awake(Source)
        if device not in self._by_place:
            self._by_place[device] = [source for source in awake if source.on_device == device]
        return self._by_place[device]

    def _set_working(self, sources: list[Source]) -> None:
        self._working, self._by_role, self._by_place = sources, {}, {}
        self._awaited = [s.module for s in sources if s.module and s.module not in sys.modules]

    def begin(self) -> None:
        self.notes, self.broken = {}, set()
        self.each(self.awake(Source), lambda source: source.begin())

    def settle(self) -> str | None:
        """Run every settle step; returns what could not be finished."""
        if captures.is_under_way():
            return captures.UNDER_WAY
        for step in self.steps:
            try:
                step()
            except Exception as error:
                self.notes[f"A settle step raised {_reason(error)}"] = None
        waiting.answers, waiting.is_for_a_program = {}, self.are_for_a_program
        try:
            unfinished = self.each(self.awake(Source), lambda source: source.settle())
        finally:
            waiting.answers, waiting.is_for_a_program = None, False
        return next(filter(None, unfinished), None)

    def read(self, sources: Iterable[Source]) -> dict[Channel, int]:
        readings: dict[Channel, int] = {}
        is_capturing = captures.is_under_way()
        for source in sources:
            if is_capturing and source.kind == "device":
                continue
            try:
                readings.update(source.read())
            except Exception as error:
                self._set_aside(source, error)
        return readings

    def credit(self, channels: Iterable[Channel]) -> None:
        """Record that these channels measured this process in a checked test."""
        for name, kind in {(c.meter, c.kind) for c in channels if c.layer is not Layer.SHARED}:
            status = self.statuses[name]
            status.measured, status.resolution = True, self.sources[name].resolution
            if kind not in status.kinds:
                status.kinds = sorted([*status.kinds, kind])
            if not status.lost:
                status.available, status.waiting, status.reason = True, False, None

    def observe(self, sources: Iterable[Peaks]) -> Callable[[], object]:
        """Have these follow their peaks closely, until the returned function is called."""
        observers: dict[Peaks, AbstractContextManager[None]] = {}

        def enter(source: Peaks) -> None:
            if observer := source.observe():
                observer.__enter__()
                observers[source] = observer

        self.each(sources, enter)
        return lambda: self.each(observers, lambda s: observers[s].__exit__(None, None, None))
