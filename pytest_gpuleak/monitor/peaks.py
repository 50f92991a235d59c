"""The limits on a program's peaks, which hold for its whole run, and the lines of those peaks."""

from __future__ import annotations

import faulthandler
import os
import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import pairwise

from pytest_gpuleak.footprint.limits import Limit
from pytest_gpuleak.heap import frames, kinds
from pytest_gpuleak.meters.base import Frame, Stack
from pytest_gpuleak.meters.support import process
from pytest_gpuleak.model import Finding
from pytest_gpuleak.monitor.importing import IMPORTER
from pytest_gpuleak.native import heap, signals
from pytest_gpuleak.units import KIB, format_size

_MEMORY = {"host": "host memory", "device": "GPU memory"}
_LINES_NAMED = 3
_MARKS_IN_A_LIMIT, _LEAST_MARK = 32, 256 * KIB
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in ', re.MULTILINE)


def _is_an_import(stack: Stack, home: str | None) -> bool:
    """Return whether an installed package was being imported."""
    imported = (inner for inner, outer in pairwise(stack) if outer.file.startswith(IMPORTER))
    return any(not frames.is_users(frame.file, home) for frame in imported if frame.file[0] != "<")


def in_words(sizes: Iterable[tuple[Stack, int]], home: str | None) -> str:
    """Return the user's lines that have the most of these sizes."""
    by_line: Counter[str] = Counter()
    for stack, size in sizes:
        by_line[frames.place(frames.lead(stack, home))] += size
    del by_line[""]
    least = by_line.total() / 10
    largest = (pair for pair in by_line.most_common(_LINES_NAMED) if pair[1] >= least)
    return ", ".join(f"{line} ({format_size(size)})" for line, size in largest)


class HostPeak(kinds.Unseen):
    """The allocators' hooks count the heap. At each new height they have Python write the stack of
    the thread that allocates, so that even a peak too brief for any reading has its line."""

    def __init__(self, limit: int, home: str | None) -> None:
        """Raises OSError if the heap cannot be counted."""
        self._home, self._read_to = home, 0
        self._by_stack: Counter[Stack] = Counter()
        self._imported, self._has_new_library, self._is_open = 0, False, True
        if heap.why_missing():
            raise OSError(heap.why_missing())
        self._file = process.out_of_the_way(os.memfd_create("gpuleak"))
        faulthandler.register(signals.PEAK, self._file, all_threads=False)
        heap.write_marks(self._file, signals.PEAK)
        if not heap.start_counting(max(limit // _MARKS_IN_A_LIMIT, _LEAST_MARK)):
            self.close()
            raise OSError("the allocators could not be patched")
        self._libraries = process.loaded_libraries()
        sys.addaudithook(self._on_event)

    def _on_event(self, event: str, arguments: tuple[object, ...]) -> None:
        """A library's calls are counted from the import that follows its own."""
        if event == "import" and self._is_open:
            if self._has_new_library:
                heap.count_new_libraries()
            self._has_new_library = arguments[1] is not None  # the file of an extension module

    def update(self) -> None:
        if not self._is_open:
            return
        if (libraries := process.loaded_libraries()) != self._libraries:
            self._libraries = libraries
            heap.count_new_libraries()
        with suppress(OSError):  # the program has closed the descriptor
            size = os.fstat(self._file).st_size
            new = os.pread(self._file, max(size - self._read_to, 0), self._read_to)
            self._read_to += len(new)
            for gain, stack in re.findall(
                r"^\+(\d+)\n([^+]*(?:\+(?!\d+\n)[^+]*)*)", new.decode(), re.M
            ):
                self._note(
                    tuple(Frame(file, int(n)) for file, n in _FRAME.findall(stack)), int(gain)
                )

    def _note(self, stack: Stack, gain: int) -> None:
        if _is_an_import(stack, self._home):
            self._imported += gain
        else:
            self._by_stack[stack] += gain

    @property
    def rise(self) -> int:
        return max(heap.counted_peak() - self._imported, 0)

    @property
    def lines(self) -> str:
        return in_words(self._by_stack.items(), self._home)

    def close(self) -> None:
        if self._is_open:
            self._is_open = False
            heap.stop_counting()
            heap.write_marks(-1, 0)
            faulthandler.unregister(signals.PEAK)


def findings(limit: Limit, figure: int | None, why: str) -> Iterator[Finding]:
    """`why` has the lines of a peak, or the holder of what was kept."""
    if figure is None:
        yield Finding(
            "unmeasured-limit", f"{limit.setting} is set, but no meter could measure that"
        )
    elif figure > limit.most:
        size = f"{format_size(figure)} of {_MEMORY[limit.place]}"
        what, because = f"it rose by {size}", f"; the most at the peak was from {why}"
        if limit.kind == "kept":
            what, because = f"it ended with {size} more than it began with", f", held by {why}"
        message = f"{what} ({limit.setting} is {format_size(limit.most)})"
        yield Finding(limit.kind, message + because if why else message)
