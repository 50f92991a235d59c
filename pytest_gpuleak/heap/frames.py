"""Telling the user's own frames from those of libraries and of the test machinery."""

from __future__ import annotations

import functools
import glob
import os
import re
import sys
import sysconfig
from itertools import chain, takewhile

from pytest_gpuleak.heap import names
from pytest_gpuleak.meters.base import Frame, Stack

_TRACER = os.path.dirname(__file__)
_PLUGIN = os.path.dirname(_TRACER)
_DOCTOR = os.path.join(_PLUGIN, "doctor", "")
_STANDARD = tuple(sysconfig.get_path(name) + os.sep for name in ("stdlib", "platstdlib"))
_INSTALLED = re.compile(r"[\\/](site|dist)-packages[\\/]")
_MACHINERY = re.compile(r"[\\/](_pytest|pluggy)[\\/]|[\\/]tracemalloc\.py$")
_CACHED_CODE = re.compile(r"torchinductor_|__autograph_generated_|[\\/]\.(triton|cupy)[\\/]")
_GENERATED = Frame("<string>", 1)
_MOST_SHOWN = 8
# Of the frame that counts a step. With this name, warnings and logging pass over that frame.
FORWARDERS_FILE = "<gpuleak, passed over as importlib._bootstrap>"


def is_ours(file: str) -> bool:
    """The doctor's leaks are not: they stand in for a user's."""
    return file.startswith(_PLUGIN + os.sep) and not file.startswith(_DOCTOR)


@functools.lru_cache(maxsize=4096)
def is_machinery(file: str) -> bool:
    return is_ours(file) or bool(_MACHINERY.search(file))


@functools.cache
def _holds_packages(folder: str) -> bool:
    """Such as a folder that `pip install --target` has filled."""
    return bool(glob.glob(f"{glob.escape(folder)}/*.dist-info")) and folder != os.getcwd()


@functools.lru_cache(maxsize=4096)
def _is_library(file: str) -> bool:
    if file.startswith("<"):
        return not file.startswith(("<doctest", "<ipython", "<stdin", "<python-input"))
    if _CACHED_CODE.search(file):
        return True
    if file.startswith(_STANDARD) or _INSTALLED.search(file) or is_machinery(file):
        return True
    folders = (entry for entry in filter(None, sys.path) if file.startswith(f"{entry}{os.sep}"))
    return any(map(_holds_packages, folders))


def is_users(file: str, home: str | None) -> bool:
    return file == home or not _is_library(file)


def is_users_module(name: str) -> bool:
    """Return whether a module was loaded from one of the user's own files."""
    file = (names.attributes_of(sys.modules.get(name)) or {}).get("__file__")
    return type(file) is str and not _is_library(file)


def installed_package(cause: str) -> str | None:
    """The one that a cause's id starts with."""
    package = cause.partition(".")[0]
    file = names.file_of(package)
    return package if _is_library(file) and not _is_anonymous(file) else None


def trim(stack: Stack) -> Stack:
    """The frames between the allocation and the test machinery."""
    inner = takewhile(lambda frame: not frame.file.startswith(_TRACER + os.sep), stack)
    return tuple(frame for frame in inner if not is_machinery(frame.file))


def lead(stack: Stack, home: str | None) -> Frame | None:
    """The frame to show first: the user's innermost, or failing that a package's."""
    trimmed = trim(stack)
    users = (frame for frame in trimmed if is_users(frame.file, home))
    caller = next((frame.file for frame in stack if is_machinery(frame.file)), "")
    library_code = trimmed and stack[0] == trimmed[0] and not is_ours(caller)
    packages = (frame for frame in trimmed if library_code and _INSTALLED.search(frame.file))
    return next(users, None) or next(packages, None)


def made_by_us(stack: Stack) -> bool:
    """Our hooks run under the user's frames. A named tuple adds a frame of its own."""
    return any(is_ours(frame.file) for frame in stack[: 2 if stack[:1] == (_GENERATED,) else 1])


def is_of_another_thread(stack: Stack) -> bool:
    """Return whether a test's machinery neither called this code nor started its thread."""
    return not any(is_machinery(frame.file) for frame in stack)


class Shown:
    from_folder = os.curdir  # under pytest, where it was started: a fixture may change directory


def display_path(file: str) -> str:
    """Return it relative to the user's working directory, where it lies below that."""
    try:
        relative = os.path.relpath(file, Shown.from_folder)
    except (OSError, ValueError):
        return file
    return file if relative.startswith(os.pardir) else relative


def place(frame: Frame | None) -> str:
    return f"{display_path(frame.file)}:{frame.line}" if frame else ""


def short_stack(stack: Stack, home: str | None) -> list[str]:
    trimmed = tuple(frame for frame in trim(stack) if frame.file != FORWARDERS_FILE)
    users = [index for index, frame in enumerate(trimmed) if is_users(frame.file, home)]
    shown = trimmed[: max(users, default=len(trimmed)) + 1]
    if len(shown) > _MOST_SHOWN:
        shown = (*shown[:3], *shown[max([3, *users[:1]]) :][: _MOST_SHOWN - 3])
    return list(map(place, shown))


def _is_anonymous(file: str) -> bool:
    standard = file.startswith(_STANDARD) and not _INSTALLED.search(file)
    return standard or (file.startswith("<") and _is_library(file))


def innermost(stack: Stack) -> Frame | None:
    """The Python function that allocated, a library's too.

    Generated code has no name to keep, and the standard library's would not tell causes apart.
    """
    trimmed = trim(stack)
    named = (frame for frame in trimmed if not _is_anonymous(frame.file))
    return next(chain(named, trimmed), None)
