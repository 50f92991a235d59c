"""CPython's count of the bytes in small objects, which never go through malloc."""

from __future__ import annotations

import ctypes
import re
import sys
import tracemalloc
from collections.abc import Iterable

from pytest_gpuleak.meters.base import (
    Channel,
    Layer,
    Reading,
    Source,
    SuspendedError,
    UnavailableError,
)

_IN_USE = Channel("pymalloc", "heap", "host", Layer.LIVE, "heap")
_RESERVED = Channel("pymalloc", "heap", "host", Layer.RESERVED, "heap", drawn=True)
_FIGURES = re.compile(
    rb"bytes/arena +=\s*([\d,]+).*?# bytes in allocated blocks +=\s*([\d,]+)", re.DOTALL
)


class Pymalloc(Source):
    name = "pymalloc"
    kind = "host"
    groups = ("host",)

    def open(self) -> None:
        # The statistics are only ever printed, so print them into memory.
        if sys.platform == "win32" or sys.implementation.name != "cpython":
            raise UnavailableError("it needs CPython on Linux or macOS")
        try:
            self._print = ctypes.pythonapi["_PyObject_DebugMallocStats"]
        except AttributeError:
            raise UnavailableError("this Python does not export pymalloc's statistics") from None
        self._libc = ctypes.PyDLL(None)
        self._libc.fmemopen.restype = ctypes.c_void_p
        self._text = ctypes.create_string_buffer(1 << 14)
        self._file = ctypes.c_void_p(
            self._libc.fmemopen(self._text, ctypes.c_size_t(len(self._text)), b"w")
        )
        if not self._file:
            raise UnavailableError("fmemopen failed")
        try:
            self.read()
        except SuspendedError:
            pass
        except UnavailableError:
            self.close()
            raise

    def close(self) -> None:
        if self._file:
            self._libc.fclose(self._file)
            self._file = ctypes.c_void_p()

    def read(self) -> Iterable[Reading]:
        self._libc.rewind(self._file)
        self._print(self._file)
        self._libc.fflush(self._file)
        match = _FIGURES.search(self._text)
        if not match and tracemalloc.is_tracing():
            raise SuspendedError("pymalloc keeps its figures to itself while tracemalloc is on")
        if not match:
            raise UnavailableError("this Python does not allocate through pymalloc")
        reserved, in_use = (int(bytes(figure).replace(b",", b"")) for figure in match.groups())
        return [(_IN_USE, in_use), (_RESERVED, reserved)]


SOURCES = [Pymalloc]
