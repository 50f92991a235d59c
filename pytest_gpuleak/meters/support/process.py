"""This process as /proc shows it, and the shared libraries around it."""

from __future__ import annotations

import ctypes
import functools
import glob
import os
import re
import subprocess
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

from pytest_gpuleak.meters.base import UnavailableError
from pytest_gpuleak.meters.support import host_helper

# Tests replace these with mocks, and a wider fixture's mock is still in place when we sample.
_open, _read, _close = os.open, os.read, os.close
_HIGH_DESCRIPTOR = 900  # the usual limit is 1,024
_SHORT = 2048  # /proc hands out a page of lines at a time, so less than this is all there is


def read_file(path: str) -> bytes:
    descriptor = _open(path, os.O_RDONLY)
    try:
        start = _read(descriptor, 1 << 15)
        if len(start) < _SHORT:
            return start
        return b"".join([start, *iter(lambda: _read(descriptor, 1 << 15), b"")])
    finally:
        _close(descriptor)


def out_of_the_way(descriptor: int) -> int:
    """Move it to a high number, so that a program gets the numbers that it would without us."""
    with suppress(OSError, ImportError):
        import fcntl

        moved = fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, _HIGH_DESCRIPTOR)
        os.close(descriptor)
        return moved
    return descriptor


class Pages(NamedTuple):
    mapped: int
    resident: int
    data: int  # private and writable


def page_counts() -> Pages:
    mapped, resident, _, _, _, data, _ = map(int, read_file("/proc/self/statm").split())
    return Pages(mapped, resident, data)


def status_bytes(*keys: str) -> list[int | None]:
    """Sizes from /proc/self/status; None for a key that this kernel lacks."""
    status = read_file("/proc/self/status")
    rests = (status.partition(f"\n{key}:".encode())[2] for key in keys)
    return [int(rest.partition(b"kB")[0]) << 10 if rest else None for rest in rests]


def loaded_libraries() -> frozenset[str]:
    """Reading the map takes a millisecond, so that is done only when it may have changed."""
    try:
        if (changes := host_helper.library_changes()) is None:
            pages = page_counts()
            changes = pages.mapped - pages.data
        return _libraries(changes)
    except OSError:
        return frozenset()


@functools.lru_cache(maxsize=1)
def _libraries(changes: int) -> frozenset[str]:
    paths = re.findall(rb" (/[^\n]*\.so(?:\.\d[\w.-]*)?)\n", read_file("/proc/self/maps"))
    return frozenset(map(os.fsdecode, paths))


def loaded_library(pattern: str) -> str | None:
    """The path of a loaded library whose file name starts with the regular expression."""
    return _first_match(pattern, loaded_libraries())


@functools.lru_cache(maxsize=16)
def _first_match(pattern: str, paths: frozenset[str]) -> str | None:
    return min((path for path in paths if re.match(pattern, os.path.basename(path))), default=None)


def library_candidates(name: str, folders: Iterable[str], versions: Sequence[object]) -> list[str]:
    """Where a library may be: in the folders (globs), then wherever the linker looks."""
    found = [path for folder in folders for path in sorted(glob.glob(f"{folder}/{name}.so*"))]
    return [*found, *(f"{name}.so.{version}" for version in versions), f"{name}.so"]


def prefixes(*variables: str) -> list[str]:
    """Installation roots named by environment variables, then this environment's own."""
    named = [os.environ.get(variable) for variable in (*variables, "CONDA_PREFIX")]
    return [glob.escape(root) for root in (*named, sys.prefix) if root]


def append_to_paths(variable: str, path: str) -> None:
    paths = [known for known in os.environ.get(variable, "").split(os.pathsep) if known]
    if path not in paths:
        os.environ[variable] = os.pathsep.join([*paths, path])


def load_first(candidates: Iterable[str], missing: str) -> ctypes.CDLL:
    for candidate in candidates:
        with suppress(OSError):
            return ctypes.CDLL(candidate)
    raise UnavailableError(missing)


def try_in_child(what: str, program: str, *arguments: str) -> str:
    """Run a few lines in another process, for a driver that may crash, hang or print."""
    try:
        done = subprocess.run(
            [sys.executable, "-I", "-S", "-c", program, *arguments],
            capture_output=True,
            text=True,
            errors="replace",
            timeout=60,
        )
    except subprocess.TimeoutExpired:
        raise UnavailableError(f"{what} did not answer within 60 s") from None
    if done.returncode < 0:
        raise UnavailableError(f"{what} crashes on this machine (signal {-done.returncode})")
    if done.returncode:
        raise UnavailableError(f"{what}: {done.stderr.strip().rpartition(chr(10))[2]}")
    return done.stdout.strip().rpartition("\n")[2]


@contextmanager
def silenced() -> Iterator[None]:
    """Discard what is written to standard output and error, by native code too."""
    _flush()
    saved = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    null = _open(os.devnull, os.O_WRONLY)
    try:
        for descriptor in saved:
            os.dup2(null, descriptor)
        yield
    finally:
        _flush()
        for descriptor, copy in saved.items():
            os.dup2(copy, descriptor)
            _close(copy)
        _close(null)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError, OSError, ValueError):
            stream.flush()
    if sys.platform != "win32":
        libc().fflush(None)


@functools.cache
def libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


@functools.cache
def libc_with_the_gil() -> ctypes.PyDLL:
    return ctypes.PyDLL(None)


def return_free_memory() -> None:
    """Have malloc hand the free pages of its heaps back to the system."""
    if sys.platform == "linux" and hasattr(libc(), "malloc_trim"):
        libc().malloc_trim(0)
    with suppress(AttributeError, TypeError):  # jemalloc, where 4096 stands for all arenas
        libc().mallctl(b"arena.4096.purge", None, None, None, ctypes.c_size_t(0))
    with suppress(AttributeError, TypeError):  # tcmalloc
        libc().MallocExtension_ReleaseFreeMemory()
