"""CPython's count of the bytes in small objects, which never go through malloc."""

from __future__ import annotations

import ctypes
import re
import sys
import tracemalloc
from collections.abc import Iterable

from pytest_gpuleak.meters.base import (
    HEAP,
    Channel,
    IdleError,
    Layer,
    Reading,
    Source,
    SuspendedError,
    UnavailableError,
)
from pytest_gpuleak.meters.support.printout import Printout
from pytest_gpuleak.native.heap import HostLedger

_IN_USE = Channel("pymalloc", "heap", "host", Layer.LIVE, HEAP)
_RESERVED = Channel("pymalloc", "heap", "host", Layer.RESERVED, HEAP, in_allocator=True)
_FIGURES = re.compile(
    rb"bytes/arena +=\s*([\d,]+).*?# bytes in allocated blocks +=\s*([\d,]+)", re.DOTALL
)


class Pymalloc(Source):
    name = "pymalloc"
    kind = "host"
    groups = ("host",)

    def open(self) -> None:
        if sys.platform == "win32" or sys.implementation.name != "cpython":
            raise UnavailableError("it needs CPython on Linux or macOS")
        try:
            self._print = ctypes.pythonapi["_PyObject_DebugMallocStats"]
        except AttributeError:
            raise UnavailableError("this Python does not export pymalloc's statistics") from None
        self._printout = Printout(1 << 14)
        try:
            self.read()
        except SuspendedError:
            pass
        except UnavailableError:
            self.close()
            raise

    def close(self) -> None:
        self._printout.close()

    def read(self) -> Iterable[Reading]:
        match = _FIGURES.search(self._printout.of(self._print))
        if not match and HostLedger.is_any_open:
            raise IdleError("pymalloc keeps its figures to itself while the ledger is on")
        if not match and tracemalloc.is_tracing():
            raise SuspendedError("pymalloc keeps its figures to itself while tracemalloc is on")
        if not match:
            raise UnavailableError("this Python does not allocate through pymalloc")
        reserved, in_use = (int(figure.replace(b",", b"")) for figure in match.groups())
        return [(_IN_USE, in_use), (_RESERVED, reserved)]


SOURCES = [Pymalloc]
