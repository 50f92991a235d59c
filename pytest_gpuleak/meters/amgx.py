"""pyamgx's handles, created minus destroyed. AMGX's own pool hides their memory."""

from __future__ import annotations

import atexit
import ctypes
import functools
import gc
import itertools
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from pytest_gpuleak.meters.base import (
    Advisor,
    Block,
    Channel,
    Layer,
    Leftovers,
    Reading,
    Stack,
    Trace,
    Tracer,
)
from pytest_gpuleak.meters.support import cuda_driver, imports
from pytest_gpuleak.meters.support.stacks import current_stack
from pytest_gpuleak.model import Finding
from pytest_gpuleak.settings import HANDLE_TYPES
from pytest_gpuleak.units import KIB

_CHANNELS = {
    name: Channel(
        "amgx",
        f"amgx.{name}",
        "handles",
        Layer.LIVE,
        "amgx",
        host_cost=(4 if name == "Resources" else 64) * KIB,
        accepted=name == "Resources",  # FiPy keeps one per solver, on purpose
    )
    for name in HANDLE_TYPES["amgx"].split()
}
_HOLD_POOL_BLOCKS = ("Matrix", "Vector", "Solver")


class _Handle(NamedTuple):
    type: str
    owner: str | None
    stack: Stack


def _replace_method(cls: type, name: str, method: object) -> None:
    """Patch the class itself, which reaches it under every name that it was imported by."""
    try:
        setattr(cls, name, method)
    except TypeError:  # a Cython class is immutable, but only from Python
        gc.get_referents(cls.__dict__)[0][name] = method
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(cls))


class _Book:
    """Every live handle in the process."""

    def __init__(self) -> None:
        self.handles: dict[int, _Handle] = {}
        self.counts: Counter[str] = Counter()
        self.owner: str | None = None
        self.tracing = False
        self.defers_finalize = False
        self.serials = itertools.count()
        # A wrapper can die without destroying its handle, so its id only points at the newest.
        self._by_wrapper: dict[int, int] = {}
        self._creating: set[int] = set()
        self._deferred: Callable[[], object] | None = None
        imports.AfterImport("pyamgx", self._instrument)

    def _instrument(self, pyamgx: Any) -> None:
        for type_ in _CHANNELS:
            cls = getattr(pyamgx, type_, None)
            for name, method in list(vars(cls).items()) if isinstance(cls, type) else ():
                if name.startswith("create"):
                    _replace_method(cls, name, self._counting(type_, method))  # type: ignore[arg-type]
                elif name == "destroy":
                    _replace_method(cls, name, self._discounting(method))  # type: ignore[arg-type]
        if hasattr(pyamgx, "finalize") and hasattr(pyamgx, "initialize"):
            self._defer_abort(pyamgx)

    def _counting(self, type_: str, create: Callable[..., object]) -> Callable[..., object]:
        @functools.wraps(create)
        def counted(wrapper: object, *args: object, **kwargs: object) -> object:
            if id(wrapper) in self._creating:  # create_from_dict calls create_from_file
                return create(wrapper, *args, **kwargs)
            self._creating.add(id(wrapper))
            try:
                result = create(wrapper, *args, **kwargs)
            finally:
                self._creating.discard(id(wrapper))
            serial = self._by_wrapper[id(wrapper)] = next(self.serials)
            stack = current_stack(sys._getframe(1))[: None if self.tracing else 1]
            self.handles[serial] = _Handle(type_, self.owner, stack)
            self.counts[type_] += 1
            return result

        return counted

    def _discounting(self, destroy: Callable[..., object]) -> Callable[..., object]:
        @functools.wraps(destroy)
        def discounted(wrapper: object, *args: object, **kwargs: object) -> object:
            result = destroy(wrapper, *args, **kwargs)
            if handle := self.handles.pop(self._by_wrapper.pop(id(wrapper), -1), None):
                self.counts[handle.type] -= 1
            return result

        return discounted

    def _defer_abort(self, pyamgx: Any) -> None:
        """With blocks in its pool AMGX aborts in finalize(). Let it, after the reports are out."""
        initialize, finalize = pyamgx.initialize, pyamgx.finalize

        @functools.wraps(finalize)
        def finalize_last() -> None:
            self._deferred = finalize
            if not (self.defers_finalize and any(self.counts[t] for t in _HOLD_POOL_BLOCKS)):
                self.run_deferred()

        @functools.wraps(initialize)
        def initialize_once() -> None:
            if self._deferred:
                self._deferred = None  # it never went down
            else:
                initialize()

        pyamgx.initialize, pyamgx.finalize = initialize_once, finalize_last

    def run_deferred(self) -> None:
        deferred, self._deferred = self._deferred, None
        if deferred:
            deferred()


_book = functools.cache(_Book)


class Amgx(Tracer, Advisor, Leftovers):
    name = "amgx"
    kind = "handles"
    module = "pyamgx"
    waits_for = "the tests did not import pyamgx"

    def open(self) -> None:
        self._book = _book()
        self._since = next(self._book.serials)
        self._in_session = False

    def close(self) -> None:
        if self._in_session:
            self._book.defers_finalize = False
            # Not sooner: a program's exit handlers can be run before its report is written.
            atexit.register(self._book.run_deferred)

    def probe(self) -> bool:
        imports.require_installed("pyamgx")
        cuda_driver.require_device()
        return True

    def owner(self, nodeid: str | None) -> None:
        self._book.owner = nodeid
        self._book.defers_finalize = self._in_session = True

    def read(self) -> Iterable[Reading]:
        imports.imported("pyamgx")
        return [(channel, self._book.counts[name]) for name, channel in _CHANNELS.items()]

    def _newer_than(self, since: int) -> list[_Handle]:
        return [handle for serial, handle in self._book.handles.items() if serial > since]

    @contextmanager
    def trace(self, channel: Channel) -> Iterator[Trace]:
        since = next(self._book.serials)
        self._book.tracing = True
        try:
            yield Trace(
                lambda: [
                    Block(handle.stack, 1, serial=id(handle))
                    for handle in self._newer_than(since)
                    if _CHANNELS[handle.type] == channel
                ]
            )
        finally:
            self._book.tracing = False

    def advice(self, channel: Channel) -> str:
        return "pyamgx frees nothing by itself: call destroy(), or in FiPy use `with solver:`"

    def leftovers(
        self, is_allowed: Callable[[str | None, str], bool]
    ) -> Iterator[tuple[str | None, Finding]]:
        by_owner: dict[str | None, Counter[tuple[str, Stack]]] = {}
        for handle in self._newer_than(self._since):
            if not is_allowed(handle.owner, f"amgx.{handle.type}"):
                by_owner.setdefault(handle.owner, Counter())[handle.type, handle.stack[:1]] += 1
        for owner, counts in by_owner.items():
            message = "alive at the session's end: " + ", ".join(
                f"{count} amgx.{type_} from {stack[0].file}:{stack[0].line}"
                for (type_, stack), count in counts.most_common(8)
            )
            if any(type_ in _HOLD_POOL_BLOCKS for type_, _ in counts):
                message += "; pyamgx.finalize() can abort the process over these"
            yield owner, Finding("live-handles", message)


SOURCES = [Amgx]
