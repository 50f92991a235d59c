"""Python's objects where mimalloc holds them: free-threaded builds and PYTHONMALLOC=mimalloc.

CPython counts its blocks there, but not their bytes. Traced runs supply the size.
"""

from __future__ import annotations

import functools
import os
import sys
import sysconfig
from collections.abc import Iterable

from pytest_gpuleak.meters.base import HEAP, Channel, Layer, Reading, Source, UnavailableError

_BLOCKS = Channel("mimalloc", "heap", "host", Layer.LIVE, HEAP, counts_blocks=True)


@functools.cache
def is_in_use() -> bool:
    asked = not sys.flags.ignore_environment and "mimalloc" in os.getenv("PYTHONMALLOC", "")
    return bool(asked or sysconfig.get_config_var("Py_GIL_DISABLED"))


class Mimalloc(Source):
    name = "mimalloc"
    kind = "host"
    groups = ("host",)

    def open(self) -> None:
        if not is_in_use() or not sys.getallocatedblocks():
            raise UnavailableError("this Python does not allocate through mimalloc")

    def read(self) -> Iterable[Reading]:
        return [(_BLOCKS, sys.getallocatedblocks())]


SOURCES = [Mimalloc]
