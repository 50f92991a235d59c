"""Origins of host memory that Python did not allocate: raw malloc and mmap."""

from __future__ import annotations

import importlib.util
import logging
import os
import re
import tempfile
from collections import defaultdict
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from typing import Any

from pytest_gpuleak.explain import frames, lines, native_holders, tally
from pytest_gpuleak.explain.evidence import Site
from pytest_gpuleak.explain.scene import Scene, Suspect
from pytest_gpuleak.meters.base import Block, Frame

INSTALL_MEMRAY = "To see the native function too, pip install memray"
_ROUNDS = 2  # what only one of them left behind is no leak
_MOST_RECORDS, _MOST_NAMED = 2000, 40
_HEADER_BYTES = 16  # that malloc adds to a block, with its rounding
_PLUMBING = re.compile(r"memray|operator new|^(__)?(libc_)?(m|c|re)alloc$|^mmap|strn?dup|<unknown>")
_INTERPRETER = re.compile(r"^_?Py|^ffi_|^_ctypes|^c?function_|^method_|^start_thread|^_*clone")


def has_memray() -> bool:
    return importlib.util.find_spec("memray") is not None


def _native_caller(record: Any) -> str | None:
    for function, file, _ in record.native_stack_trace():
        if _INTERPRETER.search(function):
            break
        if not _PLUMBING.search(function) and "memray" not in file:
            return function if file.startswith("<") else f"{function} ({os.path.basename(file)})"
    return None


@contextmanager
def _recording(found: list[Block], maps: bool) -> Iterator[None]:
    """Afterwards, `found` holds the largest malloc blocks, or maps, that were not freed."""
    import memray

    vars(memray)["set_log_level"](
        logging.CRITICAL
    )  # it would print warnings into the test's output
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
            records.sort(key=lambda record: -record.size)
            by_stack = defaultdict(list)
            for record in records[:_MOST_RECORDS]:
                stack = tuple(Frame(file, line) for _, file, line in record.stack_trace())
                by_stack[stack].append(record)
            for rank, (stack, same) in enumerate(by_stack.items()):
                if (count := sum(record.n_allocations for record in same)) >= _ROUNDS:
                    size = sum(record.size for record in same) + count * _HEADER_BYTES
                    native = _native_caller(same[0]) if rank < _MOST_NAMED else None
                    found.append(Block(stack, size, native))


def locate(scene: Scene, suspect: Suspect, runs: int) -> Generator[None, None, list[Site]]:
    """Yields whenever the code must run once more. `runs` make a round."""

    def one_round() -> Iterator[None]:
        yield from [None] * runs
        scene.settle()

    recorded: list[Block] = []
    if has_memray():
        with _recording(recorded, maps=not suspect.channel.is_live_heap):
            for _ in range(_ROUNDS):
                yield from one_round()
    recorded = [b._replace(amount=b.amount / _ROUNDS) for b in recorded]
    recorded = [block for block in recorded if not frames.made_by_us(block.stack)]
    blocks = [block for block in recorded if frames.lead(block.stack, scene.home)]
    expected = suspect.per_run * runs
    if not expected / 3 <= tally.total(blocks) <= expected * 3:
        # memray misses ctypes calls and a library's constructors, and has no Python stack for a
        # native thread. Its own tables move the counter, so following that needs its own round.
        counter = suspect.counter(scene.meters)
        with lines.following([counter], scene.home, scene.caller):
            yield from one_round()
        natives = (b.native for b in recorded if expected / 2 <= b.amount <= expected * 2)
        native = next(natives, None)
        blocks = tally.from_changes(counter.changes, expected, (), scene.home)
        blocks = [block._replace(native=native) for block in blocks]
    blocks = [block._replace(amount=block.amount / runs) for block in blocks]
    sites = tally.sites(blocks, suspect.channel, scene.home)
    for site in sites:
        site.holder = native_holders.of_blocks(site.origins[0].native)
    return sites
