"""Origins of raw malloc and mmap, through memray where it is installed."""

from __future__ import annotations

import importlib.util
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pytest_gpuleak.meters.base import Block, Frame

_MOST_RECORDS = 10
_PLUMBING = re.compile(r"memray|operator new|^(__)?(libc_)?(m|c|re)alloc$|^mmap|strn?dup|<unknown>")
_INTERPRETER = re.compile(r"^_?Py|^ffi_|^_ctypes|^c?function_|^method_|^start_thread|^_*clone")


def is_available() -> bool:
    return importlib.util.find_spec("memray") is not None


def _native_caller(record: Any) -> str | None:
    for function, file, _ in record.native_stack_trace():
        if _INTERPRETER.search(function):
            break
        if not _PLUMBING.search(function) and "memray" not in file:
            return function if file.startswith("<") else f"{function} ({os.path.basename(file)})"
    return None


@contextmanager
def recording(found: list[Block], maps: bool) -> Iterator[None]:
    """Afterwards, `found` holds the largest malloc blocks, or maps, that were not freed."""
    import memray

    with tempfile.TemporaryDirectory(prefix="gpuleak-") as folder:
        path = os.path.join(folder, "allocations.bin")
        aggregated = memray.FileFormat.AGGREGATED_ALLOCATIONS
        tracker = memray.Tracker(path, native_traces=True, file_format=aggregated)
        try:
            tracker.__enter__()
        except RuntimeError:  # the tests are running memray themselves
            yield
            return
        try:
            yield
        finally:
            tracker.__exit__(None, None, None)
        with memray.FileReader(path) as reader:
            records = [
                record
                for record in reader.get_leaked_allocation_records()
                if (record.allocator == memray.AllocatorType.MMAP) == maps
            ]
            for record in sorted(records, key=lambda record: -record.size)[:_MOST_RECORDS]:
                stack = tuple(Frame(file, line) for _, file, line in record.stack_trace())
                found.append(Block(stack, record.size, _native_caller(record)))
