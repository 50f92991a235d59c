"""In a child of `multiprocessing`: the answers to its parent's questions."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Generator
from typing import Any

from pytest_gpuleak import garbage
from pytest_gpuleak.heap import kinds, tracing
from pytest_gpuleak.heap.context import TraceContext
from pytest_gpuleak.heap.growth import LongAgo
from pytest_gpuleak.heap.holder import MAPPED, Holder
from pytest_gpuleak.heap.roots import Roots
from pytest_gpuleak.meters import built_in
from pytest_gpuleak.meters.base import HEAP, Channel, Layer, Source
from pytest_gpuleak.meters.meter_set import MeterSet, Selection

_ON_HOST = ("malloc", "pymalloc", "jemalloc", "tcmalloc")
_ON_DEVICE = ("torch", "cupy", "jax")  # a forked child must not touch its parent's device


def _place(channel: Channel) -> str | None:
    return channel.kind if channel.layer is Layer.LIVE and channel.kind != "pinned" else None


class Agent(kinds.Unseen):
    """Each public method is a question. Arguments and answers are plain data."""

    def __init__(self, is_forked: bool) -> None:
        self._meters = MeterSet(Selection(_ON_HOST + _ON_DEVICE * (not is_forked)))
        for source in built_in():
            self._meters.add(source)
        self._is_checked = False
        self._trace: Generator[None, None, tracing.Explanation] | None = None

    def _settle(self) -> None:
        if not self._is_checked:  # what is older may be the parent's, and is not for us to collect
            self._is_checked = True
            garbage.freeze_as_it_is()
        garbage.collect()
        garbage.clear_caches()

    def _readings(self) -> dict[Channel, int]:
        return self._meters.read(self._meters.awake(Source))

    def read(self) -> dict[str, int]:
        """Live bytes, by place."""
        self._settle()
        readings, sizes = self._readings(), dict[str, int]()
        for channel, size in readings.items():
            if place := _place(channel):
                sizes[place] = sizes.get(place, 0) + size
        if not any(channel.native_heap for channel in readings):
            sizes.pop("host", None)
        return sizes

    def trace(self, home: str | None, runs: int, runs_so_far: int, may_patch: bool) -> None:
        live = [channel for channel in self._readings() if _place(channel)]
        self._channels = {channel.key: channel for channel in live}
        self._channels[MAPPED] = self._channels[HEAP]
        context = TraceContext(
            self._meters,
            self._channels,
            home,
            Roots,
            self._settle,
            runs,
            LongAgo(runs_so_far),
            may_patch,
        )
        on_devices = [channel for channel in live if channel.kind == "device"]
        # Other workers share the runs, so one round may pass this one by.
        self._trace = tracing.trace(context, on_devices, compares_each_round=False)
        next(self._trace)

    def _by_place(self, holder: Holder) -> dict[str, float]:
        amounts: Counter[str] = Counter({MAPPED: holder.per_run.get(MAPPED, 0)})
        for key, channel in self._channels.items():
            if key != MAPPED:
                amounts[channel.kind] += channel.amount_in(holder.per_run)  # type: ignore[assignment]
        return dict(+amounts)

    def end_run(self) -> list[dict[str, Any]]:
        """After the last traced run, return the holders. Their amounts are by place or `MAPPED`."""
        try:
            next(self._trace or iter([None]))
        except StopIteration as end:
            self._trace = None
            for holder in end.value.holders:
                holder.per_run = self._by_place(holder)
            return [holder.to_json() for holder in end.value.holders]
        return []

    def end_trace(self) -> None:
        if self._trace:
            self._trace.close()
        self._trace = None

    def end_check(self) -> None:
        self.end_trace()
        self._is_checked = False
        garbage.thaw()


agent = functools.cache(Agent)
