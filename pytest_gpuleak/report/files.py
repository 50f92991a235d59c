"""Reading users' JSON files with care, and writing files so that a crash loses nothing."""

from __future__ import annotations

import json
import os
import re
import secrets
import shutil
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn

from pytest_gpuleak.units import MIB, format_size

MOST_NESTING = 16
_TOO_DEEP = f"is nested deeper than the limit of {MOST_NESTING} levels"
_CONFLICT = re.compile(r"^(<{7}|={7}|>{7})", re.MULTILINE)
_NUMBERED_DESCRIPTOR = re.compile(r"/(?:dev|proc/self)/fd/(\d{1,9})")
_NAMED_DESCRIPTORS = {"/dev/stdout": 1, "/dev/stderr": 2}
_LONGEST_TEXT = 4 * MIB  # characters
_LARGEST_NUMBER, _DIGITS_SHOWN = 1e30, 20


class FileError(Exception):
    """A file cannot be used; the message names it and the cause."""


def _may_be_excessive(value: object) -> bool:
    return len(value) > _LONGEST_TEXT if type(value) is str else type(value) in (dict, list)


def _excess(value: object, levels: int = MOST_NESTING) -> str | None:
    """How the data is too deep or too long to be one of our files."""
    if isinstance(value, str) and len(value) > _LONGEST_TEXT:
        return f"has a text of over {_LONGEST_TEXT:,} characters"
    if isinstance(value, (dict, list)):
        if not levels:
            return _TOO_DEEP
        parts = [*value, *value.values()] if isinstance(value, dict) else value
        nested = (_excess(part, levels - 1) for part in parts if _may_be_excessive(part))
        return next(filter(None, nested), None)
    return None


def _whole_number(digits: str) -> int:
    _number(digits)
    return int(digits)


def _number(digits: str) -> float:
    if abs(number := float(digits)) > _LARGEST_NUMBER:
        raise ValueError(f"the number {digits[:_DIGITS_SHOWN]}... is too large")
    return number


def _no_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a number")


def _no_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for key, value in pairs:
        if merged.setdefault(key, value) != value:
            raise ValueError(f"{key[:200]!r} stands twice, with different values")
    return merged


def read_json(path: Path, what: str, newest_format: int, most_bytes: int) -> dict[str, Any]:
    def refuse(why: str) -> NoReturn:
        raise FileError(f"{what} {path} {why}") from None

    try:
        if path.exists() and not path.is_file():
            refuse("is not a file")
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            raw = file.read() if size <= most_bytes else None
    except OSError as error:
        refuse(f"cannot be read: {error.strerror}")
    if raw is None:
        refuse(f"is larger than the size limit of {format_size(most_bytes)}")
    try:
        data = json.loads(
            raw,
            parse_int=_whole_number,
            parse_float=_number,
            parse_constant=_no_constant,
            object_pairs_hook=_no_duplicates,
        )
    except RecursionError:
        refuse(_TOO_DEEP)
    except UnicodeDecodeError as error:
        refuse(f"is not UTF-8 or UTF-16 text: {error}")
    except json.JSONDecodeError as error:
        if _CONFLICT.search(error.doc):
            refuse(f"has git's conflict markers, from line {error.lineno}: resolve the merge")
        refuse(f"is truncated or not valid JSON: {error}")
    except ValueError as error:
        refuse(f"is truncated or not valid JSON: {error}")
    if excess := _excess(data):
        refuse(excess)
    number = data.get("format") if isinstance(data, dict) else None
    if not isinstance(data, dict) or type(number) not in (int, float) or data["format"] < 1:
        refuse('has no "format" number, so it is not a pytest-gpuleak file')
    if data["format"] > newest_format:
        refuse(
            f"has format {data['format']}, newer than the {newest_format} that this release "
            "reads: upgrade pytest-gpuleak"
        )
    return data


def _descriptor(path: Path) -> int | None:
    """Return the number of the open file that a path such as /dev/stdout stands for."""
    if match := _NUMBERED_DESCRIPTOR.fullmatch(str(path)):
        return int(match[1])
    return _NAMED_DESCRIPTORS.get(str(path))


def is_stream(path: Path) -> bool:
    """Return whether it can only be added to. Standard output may lead to a log with other text."""
    return _descriptor(path) is not None or path.is_char_device() or path.is_fifo()


def require_distinct(paths: Mapping[str, Path | None]) -> None:
    """Refuse two options that name one file, since one would overwrite the other's."""
    real = [os.path.realpath(path) for path in paths.values() if path]
    if len(set(real)) < len(real):
        *others, last = paths
        raise FileError(f"{', '.join(others)} and {last} need a file each")


def _beside(path: Path) -> Path:
    return path.with_name(f".gpuleak-{secrets.token_hex(6)}.tmp")


def require_writable(path: Path, what: str) -> None:
    try:
        if is_stream(path):
            return
        target = Path(os.path.realpath(path))
        if target.is_dir():
            raise FileError(f"{what} {path} cannot be written: it is a directory")
        if target.exists() and not os.access(target, os.W_OK):
            raise FileError(f"{what} {path} cannot be written: it is read-only")
        target.parent.mkdir(parents=True, exist_ok=True)
        trial = _beside(target)
        trial.touch()
        trial.unlink()
    except (OSError, ValueError) as error:
        raise FileError(f"{what} {path} cannot be written: {error}") from None


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Against other processes that update it. The lock is on its folder, so it leaves no file."""
    with ExitStack() as stack:
        if sys.platform != "win32":
            import fcntl

            with suppress(OSError):  # this file system has no locks
                folder = os.open(os.path.dirname(os.path.realpath(path)), os.O_RDONLY)
                stack.callback(os.close, folder)
                fcntl.flock(folder, fcntl.LOCK_EX)
        yield


def write_atomically(path: Path, chunks: Iterable[str]) -> None:
    """Readers see the old file or the new one, never a part."""
    stream = is_stream(path)
    target = path if stream else Path(os.path.realpath(path))
    draft = target if stream else _beside(target)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        descriptor = _descriptor(path)  # opening it by name would empty a file that it leads to
        where = draft if descriptor is None else os.dup(descriptor)
        # A lone surrogate becomes \udcxx, which is also how JSON writes it.
        with open(where, "w", encoding="utf-8", errors="backslashreplace", newline="\n") as file:
            file.writelines(chunks)
            file.flush()
            if not stream:
                os.fsync(file.fileno())
        if not stream:
            with suppress(OSError):
                shutil.copymode(target, draft)
            os.replace(draft, target)
    except OSError as error:
        raise FileError(f"{path} could not be written: {error}") from None
    finally:
        if not stream:
            with suppress(OSError):
                draft.unlink()
