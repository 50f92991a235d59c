"""Python's view of heap.h: the host's ledger, and the searches for pointers."""

from __future__ import annotations

import ctypes
import functools
import os
import sys
import sysconfig
import threading
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from pytest_gpuleak import native

NATIVE, PYTHON, MAPPED = 1, 2, 3
_FILENAME = "co_filename"
UNTRACEABLE_METHOD = "resize" if sys.version_info < (3, 12) else None  # see heap_sites.c
_LEADS_A_REPEAT, _LEADS_A_PROGRAM = 1, 2
_WORD = ctypes.c_uint64
_SIZE_CLASSES = 8192


class Record(NamedTuple):
    address: int
    size: int
    serial: int
    type: int
    site: int
    caller: int  # the code that called the allocator


class _Site(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_uint32) for name in ("caller", "file", "line", "next"))


class _Tables(ctypes.Structure):
    _fields_ = (
        ("files", ctypes.py_object * (1 << 13)),
        ("buckets", ctypes.c_uint32 * (1 << 17)),
        ("sites", _Site * (1 << 22)),
    )


class Mark(ctypes.Structure):
    """The thread and the site at which the heap's peak rose, and by how much."""

    _fields_ = (("thread", _WORD), ("site", _WORD), ("gain", ctypes.c_int64))


class Level(ctypes.Structure):
    _fields_ = (("peak", ctypes.c_int64), ("count", ctypes.c_int64), ("marks", Mark * 256))


class Ranges(ctypes.Structure):
    """Sorted ranges of addresses that do not overlap."""

    _fields_ = (("starts", ctypes.c_void_p), ("sizes", ctypes.c_void_p), ("count", ctypes.c_size_t))

    def __init__(self, starts: Sequence[int], sizes: Sequence[int]) -> None:
        self._arrays = array("Q", starts), array("Q", sizes)
        super().__init__(*(numbers.buffer_info()[0] for numbers in self._arrays), len(starts))


@functools.cache
def _library() -> ctypes.PyDLL:
    """Its functions are called with the GIL held."""
    native.load("heap")
    library = ctypes.PyDLL(str(native.library_path("heap")))
    pointer, size, anything = ctypes.c_void_p, ctypes.c_size_t, ctypes.py_object
    signatures: dict[str, tuple[Any, list[Any]]] = {
        "heap_blocks": (size, [pointer, size]),
        "pointers": (size, [pointer, pointer, pointer, size]),
        "sites_open": (ctypes.POINTER(_Tables), [anything, anything]),
        "level_start": (ctypes.c_int, [ctypes.c_int64]),
        "size_class": (size, [size]),
        "sites_follow": (None, [anything, ctypes.c_int]),
    }
    for name, (result, arguments) in signatures.items():
        function = getattr(library, f"gpuleak_{name}")
        function.restype, function.argtypes = result, arguments
    return library


def why_missing() -> str | None:
    """Why there can be no ledger in this process."""
    if sysconfig.get_config_var("Py_GIL_DISABLED"):
        return "a free-threaded Python does not allow it"
    try:
        library = _library()
    except native.NotBuiltError as error:
        return str(error)
    return None if library.gpuleak_can_read_memory() else "process_vm_readv is not permitted"


def site_function() -> int | None:
    """For the other ledgers, to stamp their records with."""
    return ctypes.cast(_library().gpuleak_site, ctypes.c_void_p).value


def size_class(size: float) -> int:
    """The same for a block's usable size as for the size in its record."""
    return int(_library().gpuleak_size_class(int(size)))


def start_counting(least_mark: int = sys.maxsize) -> bool:
    """Count what the allocators give out from now on. False if that cannot be done."""
    try:
        return bool(_library().gpuleak_level_start(least_mark))
    except native.NotBuiltError:
        return False


def stop_counting() -> Level:
    _library().gpuleak_level_stop()
    return Level.in_dll(_library(), "gpuleak_level")


def counted_peak() -> int:
    return int(Level.in_dll(_library(), "gpuleak_level").peak)


def count_new_libraries() -> None:
    """Count the calls of the libraries that were loaded since `start_counting`, too."""
    _library().gpuleak_level_cover()


def write_marks(descriptor: int, signal: int) -> None:
    """At each mark, have the allocating thread write "+" and its gain, and raise this signal."""
    _library().gpuleak_level_write_marks(descriptor, signal)


@contextmanager
def uncounted(is_counting: bool) -> Iterator[None]:
    """Keep what this thread allocates meanwhile from making a peak."""
    if is_counting:
        _library().gpuleak_level_leave_out(True)
    try:
        yield
    finally:
        if is_counting:
            _library().gpuleak_level_leave_out(False)


def _table(function: Any, width: int, *arguments: object) -> array[int]:
    """Call a function that fills a table and returns how many rows it needed."""
    capacity = 1 << 14
    while True:
        table = array("Q", [0]) * (width * capacity)
        count = function(*arguments, table.buffer_info()[0], capacity)
        if count <= capacity:
            del table[width * count :]
            return table
        capacity = count + count // 8


def pointers(blocks: Ranges, is_searched: bytes) -> Iterator[tuple[int, ...]]:
    """For each word of a block that points into another: both their indices, and its value."""
    table = _table(_library().gpuleak_pointers, 3, ctypes.byref(blocks), is_searched)
    return zip(table[::3], table[1::3], table[2::3], strict=True)


def word_at(address: int) -> int:
    """Read it through the kernel, so that memory which has gone gives 0 and no crash."""
    with suppress(OSError), open("/proc/self/mem", "rb", buffering=0) as memory:
        return int.from_bytes(os.pread(memory.fileno(), 8, address), sys.byteorder)
    return 0


class HostLedger:
    """Has a record of each live block that was allocated inside `recording()`."""

    is_any_open = False

    def __init__(self) -> None:
        self._library = _library()
        self.serial = _WORD.in_dll(self._library, "gpuleak_serial")
        self._tables: Any = None
        self.is_intact = True  # no other tool took the hooks away, so no free was missed

    def open(self) -> bool:
        """Patch the allocators. Returns False, with nothing left to undo, if that cannot be."""
        self._tables = self._library.gpuleak_sites_open(
            _FILENAME, UNTRACEABLE_METHOD or ctypes.py_object()
        )
        if self._tables and not self._install():
            self.close()
        HostLedger.is_any_open |= bool(self._tables)
        return bool(self._tables)

    def _install(self) -> bool:
        library = self._library
        return bool(library.gpuleak_heap_install() and library.gpuleak_heap_install_in_python())

    def close(self) -> None:
        self.stop()
        self._library.gpuleak_sites_close()
        self._tables, HostLedger.is_any_open = None, False

    def stop(self) -> None:
        """Undo the patches, and forget the blocks. `stack` works until `close`."""
        self._library.gpuleak_sites_stop()
        self.is_intact &= bool(self._library.gpuleak_heap_remove_from_python())
        self._library.gpuleak_heap_remove()

    def blocks(self) -> array[int]:
        """Return those that are alive now: the fields of one `Record` after another."""
        return _table(self._library.gpuleak_heap_blocks, len(Record._fields))

    def older_frees(self) -> Counter[int]:
        """By size class, how many native blocks with no record have been freed in all runs."""
        counts = (_WORD * _SIZE_CLASSES).in_dll(self._library, "gpuleak_older_frees")
        return Counter({index: count for index, count in enumerate(counts) if count})

    def _follow_thread(self, *event: object) -> None:
        """As a trace function, this hands its thread over to the one in C."""
        if self._tables:
            self._library.gpuleak_sites_follow(self._follow_thread, False)

    @contextmanager
    def recording(self, is_a_repeat: bool = True) -> Iterator[None]:
        self.is_intact &= self._install()
        earlier, for_threads = sys.gettrace(), threading.gettrace()
        if for_threads is None:  # else it is a coverage tool's, which must see all threads
            threading.settrace(self._follow_thread)
            if earlier is None:
                self._library.gpuleak_sites_follow_all()
        self._library.gpuleak_sites_follow(
            self._follow_thread, _LEADS_A_REPEAT if is_a_repeat else _LEADS_A_PROGRAM
        )
        self._library.gpuleak_heap_record(True)
        try:
            yield
        finally:
            self._library.gpuleak_heap_record(False)
            sys.settrace(earlier)
            threading.settrace(for_threads)

    @contextmanager
    def recording_other_threads(self) -> Iterator[None]:
        """For a thread of ours beside a running program. No other trace function may be in use."""
        threading.settrace(self._follow_thread)
        self._library.gpuleak_sites_follow_all()
        self._library.gpuleak_sites_follow(None, False)  # so that our own blocks are told apart
        self._library.gpuleak_heap_record(True)
        try:
            yield
        finally:
            self._library.gpuleak_heap_record(False)
            sys.settrace(None)
            if threading.gettrace() == self._follow_thread:
                threading.settrace(None)

    def lines(self) -> Iterator[tuple[str, int]]:
        """Yield each file and line that was followed."""
        tables, width = self._tables.contents, len(_Site._fields_)
        size = self._library.gpuleak_site_count() * ctypes.sizeof(_Site)
        words = array("I", ctypes.string_at(ctypes.addressof(tables.sites), size))
        seen = set(zip(words[1::width], words[2::width], strict=True))
        return ((tables.files[file], line) for file, line in seen if file)

    def stack(self, site: int) -> Iterator[tuple[str, int]]:
        """Files and lines, innermost first."""
        tables = self._tables.contents
        while site:
            entry = tables.sites[site]
            if entry.file:
                yield tables.files[entry.file], entry.line
            site = entry.caller
