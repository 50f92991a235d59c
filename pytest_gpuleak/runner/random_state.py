"""Giving later tests the random numbers that they would get without the repeats.

Python's own `random` is left to go on: it makes names, which a repeat may have taken.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from pytest_gpuleak.meters.support import imports

_Restore = Callable[[], object]
_latest: list[_Restore] = []  # kept until the next test, so that the heap's level stays the same


def _numpy(random: Any) -> Iterator[_Restore]:
    yield partial(random.set_state, random.get_state(legacy=False))


def _torch(torch: Any) -> Iterator[_Restore]:
    for generator in (torch.default_generator, *torch.cuda.default_generators):
        yield partial(generator.set_state, generator.get_state())


def save() -> list[_Restore]:
    """The global generators of the libraries that the tests have imported."""
    _latest.clear()
    for name, states in (("numpy.random", _numpy), ("torch", _torch)):
        with suppress(Exception):  # it is not imported, or a wider fixture has patched it
            _latest.extend(states(imports.imported(name)))
    return _latest[:]


def restore(saved: list[_Restore]) -> None:
    for put_back in saved:
        with suppress(Exception):
            put_back()
