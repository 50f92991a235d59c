"""PyTorch's caching allocators, on CUDA and on ROCm."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import accumulate, count
from typing import Any

from pytest_gpuleak import garbage
from pytest_gpuleak.meters.base import (
    Block,
    Caches,
    Channel,
    Frame,
    IdleError,
    NativeCache,
    PeakLines,
    Peaks,
    Pools,
    Reading,
    Segment,
    Segments,
    Trace,
    Tracer,
)
from pytest_gpuleak.meters.support import captures, imports, torch_segments, waiting
from pytest_gpuleak.meters.support.gpu_library import GpuLibrary
from pytest_gpuleak.meters.support.high_water import HighWater
from pytest_gpuleak.units import KIB, MIB

_HISTORY_ENTRIES = 100_000
_POOLED_STREAMS = 33  # 32 and the default one; each has its own reserve and cuBLAS workspace
_SMALLEST_WORKSPACE = MIB
_PINNED_SCALARS = 4 * KIB  # each `item()` borrows a few pinned bytes, which no tensor holds
_STEPS = {"alloc": 1, "free_requested": -1}
_FLIGHT_RECORDS, _LARGEST_FLIGHT_RECORD = 2000, 8 * KIB  # one holds a Python stack
_FLIGHT_SETTINGS = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")
_FLIGHT_RECORDERS = {
    "flight_recorder": "_dump_fr_trace_json",
    "nccl_flight_recorder": "_dump_nccl_trace_json",
}


def _flight_recorders(torch: Any) -> Iterator[NativeCache]:
    """torch.distributed keeps its latest collectives in rings, which outlive their groups."""

    def records(dump: Any) -> int:
        return int(dump(True, False).count(b'"record_id"'))

    setting = next(filter(os.environ.get, _FLIGHT_SETTINGS), _FLIGHT_SETTINGS[0])
    limit = int(os.environ.get(setting, _FLIGHT_RECORDS))
    for name, function in _FLIGHT_RECORDERS.items():
        if limit and (dump := getattr(getattr(torch._C, "_distributed_c10d", 0), function, None)):
            yield NativeCache(
                f"torch.distributed.{name}",
                partial(records, dump),
                limit,
                lambda channel: channel.is_live_heap,
                setting,
                _LARGEST_FLIGHT_RECORD,
            )


class _PinnedTensors:
    """PyTorch's own count of pinned bytes in use misses most frees, so storages are followed."""

    def __init__(self) -> None:
        self._handed_out = 0
        self._storages: dict[Any, int] = {}  # sizes, by weak reference

    def find(self, objects: Iterable[Any]) -> None:
        if not self._handed_out:
            return
        torch = imports.imported("torch")
        weak = imports.imported("torch.multiprocessing.reductions").StorageWeakRef
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            for tensor in (found for found in objects if type(found) is torch.Tensor):
                with suppress(RuntimeError):  # it has no storage
                    if tensor.is_cpu and tensor.is_pinned():
                        storage = tensor.untyped_storage()
                        self._storages[weak(storage)] = storage.nbytes()

    def live_bytes(self, handed_out: int) -> int:
        """New tensors are looked for only if the pool has handed out more bytes."""
        if handed_out != self._handed_out:
            is_much = handed_out - self._handed_out > _PINNED_SCALARS
            self._handed_out = handed_out
            self.find(garbage.unfrozen() if is_much else garbage.recent())
        for storage in [storage for storage in self._storages if storage.expired()]:
            del self._storages[storage]
        return sum(self._storages.values())


class Torch(GpuLibrary, Peaks, PeakLines, Segments, Tracer, Caches, Pools):
    name = "torch"
    rocm_build = "torch/lib/libtorch_hip.so"

    def open(self) -> None:
        self._marks: dict[Channel, int] = {}
        self._peaks = HighWater()
        self._records_lines = False
        self._pinned = _PinnedTensors()
        self._captures = captures.TorchCaptures()

    def close(self) -> None:
        self._captures.close()

    def _cuda(self, only_reads: bool = False) -> Any:
        cuda = getattr(imports.imported("torch"), "cuda", None)
        if cuda is None or not cuda.is_initialized():
            raise IdleError(self.waits_for)
        # The native allocator's figures are its own. Asking a driver's pool would break a capture.
        is_harmless = only_reads and cuda.get_allocator_backend() == "native"
        if not is_harmless and captures.is_under_way():
            raise IdleError(captures.UNDER_WAY)
        return cuda

    def _figures(self, which: str) -> dict[Channel, int]:
        cuda = self._cuda(only_reads=True)
        if (backend := cuda.get_allocator_backend()) == "pluggable":
            raise IdleError(
                "the tests gave PyTorch an allocator of their own, which has no figures"
            )
        caching = backend == "native"  # else the driver's own pool
        figures = {}
        for device in range(cuda.device_count()):
            stats = cuda.memory_stats_as_nested_dict(device)
            figures[self.live(device, in_allocator=not caching)] = stats["allocated_bytes"]["all"][
                which
            ]
            reserve = self.reserved(device, in_allocator=caching)
            figures[reserve._replace(warmup=_POOLED_STREAMS)] = stats["reserved_bytes"]["all"][
                which
            ]
        return figures

    def settle(self) -> str | None:
        cuda = self._cuda()
        if self.api == "cuda":
            return super().settle()
        if not waiting.is_safe():
            return None
        used = [device for device in range(cuda.device_count()) if cuda.memory_reserved(device)]
        finished = waiting.finishes(lambda: [cuda.synchronize(device) for device in used])
        return None if finished else "a ROCm device was still busy at a sample"

    def read(self) -> Iterable[Reading]:
        cuda = self._cuda(only_reads=True)
        figures = self._figures("current")
        host: Any = getattr(cuda, "host_memory_stats_as_nested_dict", dict)()
        if "active_bytes" in host:
            live = self._pinned.live_bytes(host["active_bytes"]["allocated"])
            sizes = live, host["allocated_bytes"]["current"]
            figures.update(zip(self.pinned(), sizes, strict=True))
        return figures.items()

    def glance(self) -> Iterable[Reading]:
        figures = self._figures("current")
        host: Any = getattr(self._cuda(only_reads=True), "host_memory_stats_as_nested_dict", dict)()
        if "allocated_bytes" in host:
            figures[self.pinned()[1]] = host["allocated_bytes"]["current"]
        return figures.items()

    def segments(self) -> dict[int, list[Segment]]:
        cuda = self._cuda()
        return torch_segments.by_device(cuda) if cuda.get_allocator_backend() == "native" else {}

    def rescan(self, objects: Sequence[object]) -> None:
        self._pinned.find(objects)

    def begin(self) -> None:
        self._peaks.reset()
        self._marks = {}
        self._marks = self._figures("peak")

    def _start_history(self) -> None:
        """With no entries. It has no stacks, because reading those back imports torch._dynamo."""
        record = self._cuda().memory._record_memory_history
        record(None)
        record("all", context=None, max_entries=_HISTORY_ENTRIES)

    @contextmanager
    def _history(self) -> Iterator[bool]:
        """Record the allocator's history, unless the tests are recording it themselves."""
        torch = imports.imported("torch")
        memory = self._cuda().memory
        is_in_use = getattr(torch._C, "_cuda_isHistoryEnabled", lambda: True)
        if torch.cuda.get_allocator_backend() != "native" or is_in_use():
            yield False
            return
        self._start_history()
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
                    self._peaks.note({self.live(device): peak})

    def peaks(self) -> Mapping[Channel, int]:
        marks = self._figures("peak")
        moved = {c: mark for c, mark in marks.items() if mark > self._marks.get(c, 0)}
        return self._peaks.marks() | moved

    def record_lines(self) -> None:
        """The history must be switched on by the program's own thread, as that starts CUDA."""

        def record() -> None:
            torch = imports.imported("torch")
            is_in_use = getattr(torch._C, "_cuda_isHistoryEnabled", lambda: True)
            if torch.cuda.get_allocator_backend() == "native" and not is_in_use():
                self._records_lines = True
                start = torch.cuda.memory._record_memory_history
                start("all", context="alloc", stacks="python", max_entries=_HISTORY_ENTRIES)

        if "torch" not in sys.modules:
            imports.AfterImport("torch", lambda torch: torch.cuda._lazy_call(record))

    def blocks_at_the_peak(self) -> Iterator[Block]:
        for events in (
            self._cuda().memory._snapshot()["device_traces"] if self._records_lines else ()
        ):
            changes = (_STEPS.get(event["action"], 0) * event.get("size", 0) for event in events)
            heights = list(accumulate(changes, initial=0))
            alive = {}
            for event in events[: heights.index(max(heights))]:
                if event["action"] in _STEPS:
                    alive[event["addr"]] = event
            for event in (event for event in alive.values() if event["action"] == "alloc"):
                frames = event.get("frames", ())
                yield Block(tuple(Frame(f["filename"], f["line"]) for f in frames), event["size"])

    @contextmanager
    def trace(self, channel: Channel) -> Iterator[Trace | None]:
        def allocations() -> int:
            stats = self._cuda().memory_stats_as_nested_dict(channel.device)
            return int(stats["allocation"]["all"]["allocated"])

        serials: dict[int, int] = {}  # of the latest block at each address

        def survivors() -> list[Block]:
            snapshot = self._cuda().memory._snapshot()
            events = snapshot["device_traces"][channel.device]
            addresses = [event["addr"] for event in events if event["action"] == "alloc"]
            serials.update(zip(addresses, count(allocations() - len(addresses) + 1)))
            self._start_history()  # or its entries would pass for a leak on the host
            blocks = (block for segment in snapshot["segments"] for block in segment["blocks"])
            live = {b["address"]: b["size"] for b in blocks if b["state"] == "active_allocated"}
            return [Block((), live[at], None, at, serials[at]) for at in live.keys() & serials]

        if channel != self.live(channel.device):  # type: ignore[arg-type]
            yield None
            return
        with self._history() as recording:
            yield Trace(survivors, allocations) if recording else None

    def _streams_with_a_workspace(self) -> int:
        segments = self._cuda().memory_snapshot()
        return len({s["stream"] for s in segments if s["allocated_size"] >= _SMALLEST_WORKSPACE})

    def caches(self) -> Iterator[NativeCache]:
        torch = imports.imported("torch")
        yield from _flight_recorders(torch)
        if not torch.cuda.is_initialized():
            return
        cuda = self._cuda()
        used = [device for device in range(cuda.device_count()) if cuda.memory_reserved(device)]
        for device in used:
            plans = torch.backends.cuda.cufft_plan_cache[device]
            yield NativeCache(
                "torch.backends.cuda.cufft_plan_cache",
                partial(getattr, plans, "size"),
                plans.max_size,
                lambda channel: channel.meter != self.name,
                f"torch.backends.cuda.cufft_plan_cache[{device}].max_size",
            )
        if used and cuda.get_allocator_backend() == "native":
            # Workspaces could be cleared, but a captured graph may still write to one.
            yield NativeCache(
                "torch.cuda.cublas_workspaces",
                self._streams_with_a_workspace,
                _POOLED_STREAMS * len(used),
                lambda channel: channel.kind != "pinned",
                "CUBLAS_WORKSPACE_CONFIG",
            )


SOURCES = [Torch]
