"""PyTorch's caching allocators, on CUDA and on ROCm."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from pytest_gpuleak.meters.base import Channel, IdleError, Reading, Stamped, Trace
from pytest_gpuleak.meters.support import imports, waiting
from pytest_gpuleak.meters.support.gpu_library import GpuLibrary
from pytest_gpuleak.units import MIB

_HISTORY_ENTRIES = 100_000
_POOLED_STREAMS = 32
_STEPS = {"alloc": 1, "free_requested": -1}


class Torch(GpuLibrary):
    name = "torch"
    runs_on_rocm = True

    def open(self) -> None:
        self._marks: dict[Channel, int] = {}
        self._peaks: dict[Channel, int] = {}

    def _cuda(self) -> Any:
        cuda = getattr(imports.imported("torch"), "cuda", None)
        if cuda is None or not cuda.is_initialized():
            raise IdleError(self.waits_for)
        return cuda

    def _figures(self, which: str) -> dict[Channel, int]:
        cuda = self._cuda()
        caching = cuda.get_allocator_backend() == "native"  # else the driver's own pool
        figures = {}
        for device in range(cuda.device_count()):
            stats = cuda.memory_stats_as_nested_dict(device)
            figures[self.live(device, drawn=not caching)] = stats["allocated_bytes"]["all"][which]
            figures[self.reserved(device, drawn=caching)] = stats["reserved_bytes"]["all"][which]
        return figures

    def settle(self) -> str | None:
        cuda = self._cuda()
        if self.api == "cuda":
            return super().settle()
        used = [device for device in range(cuda.device_count()) if cuda.memory_reserved(device)]
        finished = waiting.finishes(lambda: [cuda.synchronize(device) for device in used])
        return None if finished else "a ROCm device was still busy at a sample"

    def read(self) -> Iterable[Reading]:
        figures = self._figures("current")
        host: Any = getattr(self._cuda(), "host_memory_stats_as_nested_dict", dict)()
        if "active_bytes" in host:
            reserved = host["allocated_bytes"]["current"]
            sizes = min(host["active_bytes"]["current"], reserved), reserved
            figures.update(zip(self.pinned(), sizes, strict=True))
        return figures.items()

    def begin(self) -> None:
        self._peaks, self._marks = {}, {}
        self._marks = self._figures("peak")

    @contextmanager
    def _history(self) -> Iterator[bool]:
        """Record the allocator's history, unless the tests are recording it themselves.

        It is recorded without stacks, because reading those back imports torch._dynamo.
        """
        torch = imports.imported("torch")
        memory = self._cuda().memory
        in_use = getattr(torch._C, "_cuda_isHistoryEnabled", lambda: True)()
        if in_use or torch.cuda.get_allocator_backend() != "native":
            yield False
            return
        memory._record_memory_history("all", context=None, max_entries=_HISTORY_ENTRIES)
        try:
            yield True
        finally:
            memory._record_memory_history(None)

    @contextmanager
    def observe(self) -> Iterator[None]:
        # The peak counter belongs to the tests and is never reset, so replay the history.
        with self._history() as recording:
            yield
            if recording:
                now = self._figures("current")
                for device, events in enumerate(self._cuda().memory._snapshot()["device_traces"]):
                    level = peak = now.get(self.live(device), 0)
                    for event in reversed(events):
                        level -= _STEPS.get(event["action"], 0) * event.get("size", 0)
                        peak = max(peak, level)
                    self._peaks[self.live(device)] = peak

    def peaks(self) -> Mapping[Channel, int]:
        marks = self._figures("peak")
        return self._peaks | {c: mark for c, mark in marks.items() if mark > self._marks.get(c, 0)}

    @contextmanager
    def trace(self, channel: Channel) -> Iterator[Trace | None]:
        def allocations() -> int:
            stats = self._cuda().memory_stats_as_nested_dict(channel.device)
            return int(stats["allocation"]["all"]["allocated"])

        def survivors() -> Iterator[Stamped]:
            snapshot, serial = self._cuda().memory._snapshot(), allocations()
            blocks = (block for segment in snapshot["segments"] for block in segment["blocks"])
            live = {b["address"]: b["size"] for b in blocks if b["state"] == "active_allocated"}
            for event in reversed(snapshot["device_traces"][channel.device]):
                if event["action"] == "alloc":
                    if event["addr"] in live:
                        yield Stamped(serial, live.pop(event["addr"]))
                    serial -= 1

        if channel.kind != "device":
            yield None
            return
        with self._history() as recording:
            yield Trace(survivors, allocations) if recording else None

    def excuse(self, channel: Channel, grown: float, runs: int) -> str | None:
        if channel.kind != "device" or runs > 2 * _POOLED_STREAMS or grown < runs * MIB:
            return None
        # Workspaces could be cleared, but a captured graph may still write to one.
        streams = {
            s["stream"] for s in self._cuda().memory_snapshot() if s["allocated_size"] >= MIB
        }
        if len(streams) > runs:
            return f"PyTorch keeps a cuBLAS workspace for each of its {_POOLED_STREAMS} streams"
        return None


SOURCES = [Torch]
