"""A C stream into memory, for figures that a library only ever prints."""

from __future__ import annotations

import ctypes
from collections.abc import Callable

from pytest_gpuleak.meters.base import UnavailableError
from pytest_gpuleak.meters.support import process


class Printout:
    def __init__(self, capacity: int) -> None:
        self._libc = process.libc_with_the_gil()
        self._libc.fmemopen.restype = ctypes.c_void_p
        self._text = ctypes.create_string_buffer(capacity)
        self._file = ctypes.c_void_p(
            self._libc.fmemopen(self._text, ctypes.c_size_t(capacity), b"w")
        )
        if not self._file:
            raise UnavailableError("fmemopen failed")

    def close(self) -> None:
        if self._file:
            self._libc.fclose(self._file)
            self._file = ctypes.c_void_p()

    def of(self, print_to: Callable[[ctypes.c_void_p], object]) -> bytes:
        """What the function prints to the stream that it is given, up to the capacity."""
        self._libc.rewind(self._file)
        print_to(self._file)
        self._libc.fflush(self._file)
        return ctypes.string_at(self._text, max(self._libc.ftell(self._file), 0))
