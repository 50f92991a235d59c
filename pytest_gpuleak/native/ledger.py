"""Python's view of ledger.h."""

from __future__ import annotations

import ctypes
import os
from contextlib import suppress
from typing import NamedTuple

from pytest_gpuleak import native

_TYPES, _DEVICES, _FRAMES = 20, 64, 32
_MOST_SURVIVORS = 100_000
# Frames that stand between the caller and the ledger, and so say nothing about the caller.
_PLUMBING = (
    *("libgpuleak", "libffi", "libOpenCL", "libomp"),
    *("libcupti", "libcuda.", "libcudart", "libhsa-runtime", "libamdhip64"),
)
_INTERPRETER = ("_ctypes", "libpython", "python", "libc.so", "libpthread")


class _Survivor(ctypes.Structure):
    _fields_ = (
        ("address", ctypes.c_uint64),
        ("serial", ctypes.c_uint64),
        ("amount", ctypes.c_int64),
        ("type", ctypes.c_int32),
        ("device", ctypes.c_int32),
        ("site", ctypes.c_uint32),
        ("frames", ctypes.c_void_p * _FRAMES),
    )


class _Symbol(ctypes.Structure):
    _fields_ = (
        ("file", ctypes.c_char_p),
        ("base", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("address", ctypes.c_void_p),
    )


class Survivor(NamedTuple):
    serial: int
    amount: int
    native: str | None
    address: int  # or the handle's value
    site: int  # the Python stack that made it, if the host's ledger was following


class Ledger:
    def __init__(self, name: str) -> None:
        self.library = native.load(name)
        self.library.gpuleak_devices.restype = ctypes.c_uint64
        self.library.gpuleak_survivors.restype = ctypes.c_size_t
        self._serial = ctypes.c_uint64.in_dll(self.library, "gpuleak_serial")
        self._totals = (ctypes.c_int64 * _TYPES)()
        self._peaks = (ctypes.c_int64 * _TYPES)()

    def number(self, name: str) -> ctypes.c_uint32:
        """A variable that the library exports."""
        return ctypes.c_uint32.in_dll(self.library, name)

    def serial(self) -> int:
        return self._serial.value

    def devices(self) -> list[int]:
        seen = self.library.gpuleak_devices()
        return [device for device in range(min(seen.bit_length(), _DEVICES)) if seen >> device & 1]

    def totals(self, device: int = 0) -> list[int]:
        """The amount alive, by type."""
        self.library.gpuleak_read(device, self._totals, self._peaks)
        return self._totals[:]

    def peaks(self, device: int = 0) -> list[int]:
        self.library.gpuleak_read(device, self._totals, self._peaks)
        return self._peaks[:]

    def survivors(self, since: int, type_: int, device: int) -> list[Survivor]:
        """Live objects of one type that were added after serial number `since`."""
        start = ctypes.c_uint64(since)
        count = self.library.gpuleak_survivors(start, None, ctypes.c_size_t(0))
        rows = (_Survivor * min(count, _MOST_SURVIVORS))()
        self.library.gpuleak_survivors(start, rows, ctypes.c_size_t(len(rows)))
        caller = Callers()
        return [
            Survivor(row.serial, row.amount, caller[tuple(row.frames)], row.address, row.site)
            for row in rows
            if row.type == type_ and row.device == device
        ]


def _demangled(name: str) -> str:
    """Return a C++ function's name as it is written. Such code has loaded the library for that."""
    with suppress(OSError, AttributeError):
        demangle = ctypes.CDLL("libstdc++.so.6", mode=os.RTLD_NOLOAD)["__cxa_demangle"]
        demangle.restype = ctypes.c_void_p
        if name.startswith("_Z") and (text := demangle(name.encode(), None, None, None)):
            name = ctypes.string_at(text).decode(errors="replace")
            ctypes.CDLL(None).free(ctypes.c_void_p(text))
    return name


class Callers(dict[tuple[int | None, ...], str | None]):
    """Names the native code behind a backtrace: its library, and a function if one is exported."""

    def __missing__(self, frames: tuple[int | None, ...]) -> str | None:
        dladdr = ctypes.pythonapi.dladdr
        library = function = None
        for address in filter(None, frames):
            symbol = _Symbol()
            if not dladdr(ctypes.c_void_p(address - 1), ctypes.byref(symbol)) or not symbol.file:
                continue
            name = os.path.basename(os.fsdecode(symbol.file))
            if name.startswith(_INTERPRETER) or (library and name != library):
                break
            if name.startswith(_PLUMBING):
                continue
            library = name
            if symbol.name:
                function = symbol.name.decode(errors="replace")
                if not function.startswith("cuda"):  # else a static runtime: look for its caller
                    break
        self[frames] = f"{_demangled(function)} ({library})" if function else library
        return self[frames]
