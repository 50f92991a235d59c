"""pyopencl's memory pools, and its objects where the layer could not be loaded."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from pytest_gpuleak.meters.base import Channel, IdleError, Layer, Peaks, Pools, Reading
from pytest_gpuleak.meters.support import imports, opencl
from pytest_gpuleak.meters.support.high_water import HighWater
from pytest_gpuleak.units import KIB, MIB

_LIVE = Channel("pyopencl", "pool", "device", Layer.LIVE, "opencl", host_cost=1.5)
_HELD = Channel(
    "pyopencl", "pool", "device", Layer.RESERVED, "opencl", in_allocator=True, host_cost=1.5
)
_WRAPPERS = {
    cls: Channel("pyopencl", f"opencl.{name}", "handles", Layer.LIVE, "opencl", host_cost=cost)
    for cls, name, cost in (
        ("Buffer", "buffer", MIB),
        ("Context", "context", 16 * MIB),
        ("CommandQueue", "queue", MIB),
        ("_Program", "program", 16 * MIB),
        ("Kernel", "kernel", 64 * KIB),
        ("Event", "event", 4 * KIB),
        ("Sampler", "sampler", 4 * KIB),
    )
}


class Pyopencl(Peaks, Pools):
    name = "pyopencl"
    kind = "device"
    groups = ("device", "opencl")
    module = "pyopencl"
    waits_for = "the tests used no pyopencl pool"

    def open(self) -> None:
        # Pools take no weak references, so they are held, and let go once no one else has them.
        self._pools: dict[int, Any] = {}
        self._patched: list[tuple[type, str, object]] = []
        self._seen = False
        self._peaks = HighWater()

    def probe(self) -> bool:
        imports.require_installed("pyopencl")
        return opencl.require_device()

    def close(self) -> None:
        self._pools.clear()

    def begin(self) -> None:
        self._seen = bool(self._pools)
        self._peaks.reset()

    def start(self) -> None:
        imports.imported("pyopencl")
        core = imports.imported("pyopencl._cl")
        for cls in () if self._patched else (core.MemoryPool, getattr(core, "SVMPool", None)):
            for name in ("__call__", "allocate"):
                if cls and name in vars(cls):
                    self._patched.append((cls, name, vars(cls)[name]))
                    setattr(cls, name, self._noticing(vars(cls)[name]))

    def stop(self) -> None:
        while self._patched:
            setattr(*self._patched.pop())

    def _noticing(self, allocate: Callable[..., object]) -> Callable[..., object]:
        @functools.wraps(allocate)
        def noticed(pool: object, *args: object, **kwargs: object) -> object:
            if id(pool) not in self._pools:
                self.idle()
                self._pools[id(pool)], self._seen = pool, True
            block = allocate(pool, *args, **kwargs)
            self._peaks.note(self._sizes())
            return block

        return noticed

    def idle(self) -> None:
        self._pools[0] = object()  # shows the count of something that only we hold
        counts = {key: sys.getrefcount(self._pools[key]) for key in self._pools}
        for key, count in counts.items():
            if count <= counts[0]:
                del self._pools[key]

    def settle(self) -> None:
        self.idle()

    def _sizes(self) -> dict[Channel, int]:
        return {
            _LIVE: sum(pool.active_bytes for pool in self._pools.values()),
            _HELD: sum(pool.managed_bytes for pool in self._pools.values()),
        }

    def read(self) -> Iterable[Reading]:
        imports.imported("pyopencl")
        readings = self._sizes() if self._seen else {}
        if not opencl.layer_is_active() and opencl.is_started():
            # Each instance holds a reference to its class, and asking one its size can crash.
            core = imports.imported("pyopencl._cl")
            for name, channel in _WRAPPERS.items():
                readings[channel] = sys.getrefcount(getattr(core, name))
        if not readings:
            raise IdleError(self.waits_for)
        return readings.items()

    def peaks(self) -> Mapping[Channel, int]:
        return self._peaks.marks()


SOURCES = [Pyopencl]
