"""The account of a test or a program that has just run out of memory."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import closing, suppress
from itertools import repeat
from traceback import walk_tb
from typing import Any

from pytest_gpuleak import units
from pytest_gpuleak.account import holding
from pytest_gpuleak.heap import frames, names
from pytest_gpuleak.heap.roots import Root
from pytest_gpuleak.meters.base import Frame
from pytest_gpuleak.meters.opening import open_for_an_account
from pytest_gpuleak.report import text

_ASKED_FOR = re.compile(r"allocat(?:e|ing) ([\d.,]+) ?(bytes|[KMGTPE]i?B|B)\b", re.IGNORECASE)
_ON_A_DEVICE = re.compile(
    r"CUDA|HIP|GPU|RESOURCE_EXHAUSTED|OutOfMemoryError|clCreate|ALLOCATION_FAIL"
)
_LONGEST_MESSAGE = 300
# These quote the program's own names and values, which may well speak of memory.
_MISTAKES = (AssertionError, AttributeError, LookupError, NameError, TypeError)


def _message(error: BaseException) -> str:
    """An exception's `str` can be the user's code, so its arguments are read if they will do."""
    texts = [argument for argument in error.args if type(argument) is str]
    is_users = frames.is_users_module(names.module_of(type(error)))
    return f"{type(error).__name__}: {' '.join(texts) if texts or is_users else error}"


def is_one(error: BaseException | None) -> bool:
    if isinstance(error, _MISTAKES):
        return False
    return isinstance(error, Exception) and text.is_lack_of_memory(_message(error))


def _variables(error: BaseException) -> Iterator[Root]:
    """Yield the variables of the calls that failed. A library's go by the user's line above it."""
    line = None
    for frame, number in walk_tb(error.__traceback__):
        file, function = frame.f_code.co_filename, frame.f_code.co_name
        is_users = frames.is_users(file, None)
        line = frames.place(Frame(file, number)) if is_users else line
        if function != "<module>" and not frames.is_machinery(file):
            for name, value in names.variables_of(frame, lambda _: repeat(True)).items():
                own = f"{frame.f_globals.get('__name__')}.{function}.{name}"
                called = own if is_users or not line else f"the call at {line}"
                yield Root(
                    called,
                    f"{function}(), at {line or file}: {name}",
                    value,
                    is_of_a_call=not is_users,
                )


def _asked_for(message: str) -> int | None:
    if found := _ASKED_FOR.search(message):
        with suppress(ValueError):
            return units.parse_size(found[1].replace(",", "") + found[2].replace("bytes", ""))
    return None


def account_of(error: BaseException) -> dict[str, Any] | None:
    """Return `holders().to_json()` with what was asked for; None if even that is too much."""
    message = _message(error)
    with suppress(MemoryError), closing(open_for_an_account()) as meters:
        found = holding.of_everything(meters, _variables(error)).to_json()
        place = "device" if _ON_A_DEVICE.search(message) and found["devices"] else "host"
        request = {"size": _asked_for(message), "place": place, "error": message[:_LONGEST_MESSAGE]}
        return found | {"asked_for": request}
    return None
