"""In a child of `multiprocessing`: the answers to its parent's questions."""

from __future__ import annotations

import functools
import gc
from collections.abc import Generator
from typing import Any

from pytest_gpuleak import garbage
from pytest_gpuleak.explain import tracing
from pytest_gpuleak.explain.holder import MAPPED
from pytest_gpuleak.explain.roots import Tools
from pytest_gpuleak.explain.scene import Found, Scene
from pytest_gpuleak.meters import built_in
from pytest_gpuleak.meters.base import HEAP, Channel, Layer, Source
from pytest_gpuleak.meters.meter_set import MeterSet, Selection

_ON_HOST = ("malloc", "pymalloc", "jemalloc", "tcmalloc")
_ON_DEVICE = ("torch", "cupy", "jax")  # a forked child must not touch its parent's device


def _place(channel: Channel) -> str | None:
    return channel.kind if channel.layer is Layer.LIVE and channel.kind != "pinned" else None


class Agent:
    """Each public method is a question. Arguments and answers are plain data."""

    def __init__(self, is_forked: bool) -> None:
        self._meters = MeterSet(Selection(_ON_HOST + _ON_DEVICE * (not is_forked)))
        for source in built_in():
            self._meters.add(source)
        self._is_checked = False
        self._trace: Generator[None, None, list[Found]] | None = None
        self._found: list[Found] = []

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

    def trace(self, home: str | None, runs: int, may_patch: bool, is_live: bool) -> None:
        live = [channel for channel in self._readings() if _place(channel)]
        self._channels = {channel.key: channel for channel in live}
        self._channels[MAPPED] = self._channels[HEAP]
        scene = Scene(
            self._meters,
            home,
            list,
            Tools,
            None,
            self._settle,
            runs,
            self._channels,
            {},
            frozenset(),
            is_live=is_live,
        )
        self._trace = tracing.trace(scene, [c for c in live if c.kind == "device"], may_patch)
        next(self._trace)

    def end_run(self) -> list[dict[str, Any]]:
        """After the last traced run, the holders. Their amounts are by place, or `MAPPED`."""
        try:
            next(self._trace or iter([None]))
        except StopIteration as end:
            self._trace, self._found = None, end.value
            gc.freeze()
            for holder, length in self._found:
                holder.lengths = [0] if length else []
                amounts = holder.per_run.items()
                holder.per_run = {
                    k if k == MAPPED else self._channels[k].kind: n for k, n in amounts
                }
            return [holder.to_json() for holder, _ in self._found]
        return []

    def length(self, holder: str) -> int | None:
        return next((read() for one, read in self._found if read and one.id == holder), None)

    def end_trace(self) -> None:
        if self._trace:
            self._trace.close()
        self._trace = None

    def end_check(self) -> None:
        self.end_trace()
        self._is_checked, self._found = False, []
        garbage.thaw()


agent = functools.cache(Agent)
