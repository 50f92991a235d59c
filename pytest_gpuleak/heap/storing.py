"""The project's line that puts things into a holder, or that declares its cache.

Where the holder has a length, a run is watched for the line at which that rises. Otherwise the
lines that ran are searched for one that stores into a variable of the holder's name.

A holder is the container that keeps what leaks. `home` is the test's or the script's own file,
which counts as the project's wherever it lies.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from types import FunctionType
from typing import Any

from pytest_gpuleak.heap import frames, names, sizes, source
from pytest_gpuleak.heap.lines import Change
from pytest_gpuleak.meters.base import Frame

Place = dict[str, Any]  # as `stored_at` in the JSON report
_MOST_DECORATOR_LINES = 20
# An assignment to the name or to one of its items, or a call that adds to it, outside comments.
_STORES = r"""(?x) ^[^#]*? \b{name}\b (?: \[.*\] )* \s* (?:
    [-+|]?= (?!=)
    | \. (?:append|appendleft|extend|insert|add|update|setdefault|put|put_nowait|write|register) \(
)"""


def _place(frame: Frame) -> Place:
    function = source.function_at(frame).rpartition(".")[2]
    text = source.text_at(frame)
    return {
        "file": frames.display_path(frame.file),
        "line": frame.line,
        "function": function,
        "source": text,
    }


def declaration(path: Iterable[Any], home: str | None) -> Place | None:
    """Return the decorator of the project's `lru_cache` in this chain of references, if any."""
    for item in (item for item in path if sizes.is_native_cache(type(item))):
        function = (names.attributes_of(item) or {}).get("__wrapped__")
        if type(function) is FunctionType and frames.is_users(function.__code__.co_filename, home):
            file, first = function.__code__.co_filename, function.__code__.co_firstlineno
            for line in range(first, first + _MOST_DECORATOR_LINES):
                text = source.text_at(Frame(file, line))
                if text.startswith("@") and "cache" in text.lower():
                    return _place(Frame(file, line))
                if text.startswith(("def ", "async def ")):
                    break
    return None


def from_changes(changes: Sequence[Change], home: str | None) -> Place | None:
    """Return the project's line at which a container's length had the largest net gain."""
    gains: Counter[Frame | None] = Counter()
    for change in changes:
        gains[frames.lead(change.stack, home)] += change.after - change.before
    return next((_place(line) for line, gain in gains.most_common() if line and gain > 0), None)


def among_lines(ran: Iterable[Frame], holder: str, home: str | None) -> Place | None:
    """Return the one line of the project that has run and that adds to a variable of this name."""
    name = re.escape(holder.rpartition(".")[2])
    stores, resets = (
        re.compile(_STORES.format(name=name)),
        re.compile(rf"\b{name}\s*=(?!.*\b{name}\b)"),
    )
    own = [line for line in ran if frames.is_users(line.file, home)]
    files = {file: source.lines_of(file) for file in {line.file for line in own}}
    texts = {line: "".join(files[line.file][line.line - 1 : line.line]) for line in own}
    found = [line for line, text in texts.items() if stores.match(text) and not resets.search(text)]
    return _place(found[0]) if len(found) == 1 else None
