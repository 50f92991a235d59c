"""Measuring what importing installed packages takes, which is neither a test's nor a fixture's."""

from __future__ import annotations

import sys
import weakref
from contextlib import suppress
from typing import Any

from pytest_gpuleak.footprint import levels
from pytest_gpuleak.heap import frames, kinds
from pytest_gpuleak.meters.base import HEAP, Source
from pytest_gpuleak.meters.meter_set import MeterSet


class Imports(kinds.Unseen):
    """A finder on `sys.meta_path` that finds nothing, and so adds no frame to any import.

    It is asked as an import begins. That import's lock is dropped as it ends.

    Attributes:
        taken: the host bytes so far.
    """

    def __init__(self, meters: MeterSet) -> None:
        self._meters, self.taken = meters, 0
        self._open: dict[str, tuple[int, Any]] = {}  # the level before, and a weak reference

    def start(self) -> None:
        sys.meta_path.insert(0, self)

    def stop(self) -> None:
        with suppress(ValueError):
            sys.meta_path.remove(self)

    def _level(self) -> int:
        sources = (source for source in self._meters.awake(Source) if "host" in source.groups)
        readings = {c: size for c, size in self._meters.read(sources).items() if c.api == HEAP}
        return levels.live(readings, "host") or 0

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name not in self._open and all(map(frames.is_users_module, list(self._open))):
            with suppress(Exception):  # another Python's import system, or a test's mock
                lock = sys.modules["_frozen_importlib"]._module_locks[name]()
                ending = weakref.ref(lock, lambda _: self._end(name))
                self._open[name] = 0, ending  # so that the reading's own imports are passed over
                self._open[name] = self._level(), ending

    def _end(self, name: str) -> None:
        with suppress(Exception):
            before, _ = self._open.pop(name)
            if name in sys.modules and not frames.is_users_module(name):
                self.taken += max(self._level() - before, 0)
