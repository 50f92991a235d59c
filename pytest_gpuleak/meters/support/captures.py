"""Keeping out of the way of CUDA and HIP graph captures.

Before a sample, the meters wait for the device, so that pending frees are done. That wait makes
every capture in its context fail, and the driver cannot list the captures that are under way. So
this module tells the meters when one is known of, and when one is merely possible.
"""

from __future__ import annotations

import functools
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any

from pytest_gpuleak.meters.support import imports

UNDER_WAY = "a GPU graph was being captured at a sample"  # the reason that users read
# These packages keep idle helper threads, which must not count as possible captures.
_PACKAGES_THAT_NEVER_CAPTURE = sys.stdlib_module_names | {
    "execnet",
    "pytest_gpuleak",
    "pytest_rerunfailures",
    "tqdm",
}
_capturing_graphs: weakref.WeakSet[Any] = weakref.WeakSet()


class TorchCaptures:
    """While one is open, it notes the captures that PyTorch begins on any thread."""

    def __init__(self) -> None:
        self._patches: list[tuple[type, str, object, object]] = []  # class, name, original, wrapper
        self._hook = imports.AfterImport("torch.cuda.graphs", self._patch)

    def _patch(self, graphs: Any) -> None:
        begin, end = graphs.CUDAGraph.capture_begin, graphs.CUDAGraph.capture_end

        @functools.wraps(begin)
        def capture_begin(graph: Any, *arguments: object, **keywords: object) -> None:
            _capturing_graphs.add(graph)
            try:
                begin(graph, *arguments, **keywords)
            except BaseException:
                _capturing_graphs.discard(graph)
                raise

        @functools.wraps(end)
        def capture_end(graph: Any) -> None:
            try:
                end(graph)
            finally:
                _capturing_graphs.discard(graph)

        self._replace(graphs.CUDAGraph, "capture_begin", capture_begin)
        self._replace(graphs.CUDAGraph, "capture_end", capture_end)

    def _replace(self, cls: type, name: str, wrapper: Callable[..., None]) -> None:
        self._patches.append((cls, name, getattr(cls, name), wrapper))
        setattr(cls, name, wrapper)

    def close(self) -> None:
        self._hook.cancel()
        for cls, name, original, wrapper in self._patches:
            if getattr(cls, name) is wrapper:
                setattr(cls, name, original)


def is_under_way() -> bool:
    """Return whether PyTorch is capturing on any thread, or CuPy on this one."""
    if _capturing_graphs:
        return True
    if "torch.cuda" in sys.modules:  # a capture may be older than the patches
        with suppress(Exception):
            cuda = imports.imported("torch.cuda")
            if cuda.is_initialized() and cuda.is_current_stream_capturing():
                return True
    if "cupy_backends.cuda.stream" in sys.modules:
        with suppress(Exception):
            # The default stream is never captured, and asking about it would start CUDA.
            if stream := imports.imported("cupy_backends.cuda.stream").get_current_stream_ptr():
                runtime = imports.imported("cupy_backends.cuda.api.runtime")
                return bool(runtime.streamIsCapturing(stream))
    return False


def is_possible_on_another_thread() -> bool:
    """Return whether another thread is inside code that could be capturing, or about to."""
    for thread, top in sys._current_frames().items():
        frame: FrameType | None = None if thread == threading.get_ident() else top
        while frame:
            package = str(frame.f_globals.get("__name__")).partition(".")[0]
            if package not in _PACKAGES_THAT_NEVER_CAPTURE:
                return True
            frame = frame.f_back
    return False
