"""Named shared memory that this process made. It outlives its mapping, and even the process."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import Any

from pytest_gpuleak.meters.base import (
    Advisor,
    Block,
    Channel,
    Layer,
    Reading,
    Stack,
    Trace,
    Tracer,
    UnavailableError,
)
from pytest_gpuleak.meters.support import process
from pytest_gpuleak.meters.support.stacks import current_stack

_POSIX = Channel(
    "shm", "shared memory", "host", Layer.LIVE, "shm", held_by="its name, until that is unlinked"
)
_SYSTEM_V = _POSIX._replace(device="System V", held_by="its id, until that is removed")
_stat = os.stat  # a test's mock may be in place when we sample


class SharedMemory(Tracer, Advisor):
    """/dev/shm does not say who made a file, so `multiprocessing` is watched as it makes them."""

    name = "shm"
    kind = "host"

    def open(self) -> None:
        if sys.platform != "linux":
            raise UnavailableError("it needs Linux's /dev/shm")
        self._module: Any = import_module("_posixshmem")
        self._original: Callable[..., int] = self._module.shm_open
        self._made: dict[str, Stack] = {}
        self._tracing = False

    def _shm_open(self, path: str, flags: int, *args: Any, **kwargs: Any) -> int:
        descriptor = self._original(path, flags, *args, **kwargs)
        if flags & os.O_CREAT:
            self._made[path] = current_stack(sys._getframe(1)) if self._tracing else ()
        return descriptor

    def start(self) -> None:
        if self._module.shm_open is self._original:
            self._module.shm_open = self._shm_open

    def stop(self) -> None:
        if self._module.shm_open == self._shm_open:
            self._module.shm_open = self._original
        self._made.clear()

    def _blocks(self) -> Iterator[Block]:
        for name, stack in list(self._made.items()):
            try:
                yield Block(stack, _stat(f"/dev/shm/{name}").st_size, serial=hash(name))
            except FileNotFoundError:
                del self._made[name]

    def read(self) -> Iterable[Reading]:
        readings = [(_POSIX, int(sum(block.amount for block in self._blocks())))]
        with suppress(OSError):  # a kernel without it
            rows = map(bytes.split, process.read_file("/proc/sysvipc/shm").splitlines()[1:])
            readings.append((_SYSTEM_V, sum(int(r[3]) for r in rows if int(r[4]) == os.getpid())))
        return readings

    @contextmanager
    def trace(self, channel: Channel) -> Iterator[Trace | None]:
        self._tracing = True
        try:
            yield Trace(self._blocks) if channel == _POSIX else None
        finally:
            self._tracing = False

    def advice(self, channel: Channel) -> str | None:
        return "close() only unmaps it: call unlink() too" if channel == _POSIX else None


SOURCES = [SharedMemory]
