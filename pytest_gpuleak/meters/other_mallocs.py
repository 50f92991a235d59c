"""The bytes that jemalloc or tcmalloc has handed out, where one has replaced glibc's malloc."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Iterable
from ctypes import byref, c_size_t, c_uint64

from pytest_gpuleak.meters.base import HEAP, Channel, Layer, Reading, Source, UnavailableError


class _Replacement(Source):
    kind = "host"
    groups = ("host",)
    symbol: str

    def open(self) -> None:
        libc = ctypes.CDLL(None) if sys.platform == "linux" else None
        if libc is None or not hasattr(libc, self.symbol):
            raise UnavailableError("it is not the process's malloc")
        self._ask = libc[self.symbol]
        self._live = Channel(
            self.name, "heap", "host", Layer.LIVE, HEAP, native_heap=True, rounds_up=True
        )
        self._reserved = Channel(self.name, "heap", "host", Layer.RESERVED, HEAP, in_allocator=True)
        libc.malloc.restype = ctypes.c_void_p
        size, before = 1 << 20, self._figures()[0]
        block = ctypes.c_void_p(libc.malloc(c_size_t(size)))
        seen = self._figures()[0] - before
        libc.free(block)
        if seen < size // 2:
            raise UnavailableError("it is not the process's malloc")

    def _figures(self) -> tuple[int, int]:
        """The bytes in use, and those mapped."""
        raise NotImplementedError

    def read(self) -> Iterable[Reading]:
        return zip((self._live, self._reserved), self._figures(), strict=True)


class Jemalloc(_Replacement):
    name = "jemalloc"
    symbol = "mallctl"

    def _figure(self, name: bytes) -> int:
        value = c_size_t()
        if self._ask(name, byref(value), byref(c_size_t(ctypes.sizeof(value))), None, c_size_t(0)):
            raise UnavailableError("this jemalloc was built without statistics")
        return value.value

    def _figures(self) -> tuple[int, int]:
        # A thread's cache counts as in use, and the figures are those of the last epoch.
        self._ask(b"thread.tcache.flush", None, None, None, c_size_t(0))
        self._ask(b"epoch", None, None, byref(c_uint64(1)), c_size_t(ctypes.sizeof(c_uint64)))
        mapped = self._figure(b"stats.mapped") + self._figure(b"stats.retained")
        return self._figure(b"stats.allocated"), mapped


class Tcmalloc(_Replacement):
    name = "tcmalloc"
    symbol = "MallocExtension_GetNumericProperty"

    def _figures(self) -> tuple[int, int]:
        in_use, mapped = c_size_t(), c_size_t()
        self._ask(b"generic.current_allocated_bytes", byref(in_use))
        self._ask(b"generic.heap_size", byref(mapped))
        return in_use.value, mapped.value


SOURCES = [Jemalloc, Tcmalloc]
