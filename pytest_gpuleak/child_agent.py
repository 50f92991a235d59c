"""In a child of `multiprocessing`: the answers to its parent's questions."""

from __future__ import annotations

import functools
import gc
from collections.abc import Generator
from typing import Any

from pytest_gpuleak import garbage
from pytest_gpuleak.explain import tracing
from pytest_gpuleak.explain.holder import MAPPED
from pytest_gpuleak.explain.roots import Route, Tools
from pytest_gpuleak.explain.scene import Found, Scene
from pytest_gpuleak.explain.survey import LengthAt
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

    def trace(
        self, home: str | None, runs: int, may_patch: bool, is_live: bool, takes_turns: bool
    ) -> None:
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
            takes_turns=takes_turns,
        )
        self._trace = tracing.trace(scene, [c for c in live if c.kind == "device"], may_patch)
        next(self._trace)

    def end_run(self) -> list[tuple[dict[str, Any], Route | None]]:
        """After the last traced run, the holders, each with the route to its length.

        Their amounts are by place, or `MAPPED`.
        """
        try:
            next(self._trace or iter([None]))
        except StopIteration as end:
            self._trace = None
            gc.freeze()
            for holder, _ in end.value:
                amounts = holder.per_run.items()
                holder.per_run = {
                    k if k == MAPPED else self._channels[k].kind: n for k, n in amounts
                }
            return [(one.to_json(), getattr(length, "route", None)) for one, length in end.value]
        return []

    def length(self, route: list[Any]) -> int | None:
        return LengthAt(Route(*route), list)()

    def end_trace(self) -> None:
        if self._trace:
            self._trace.close()
        self._trace = None

    def end_check(self) -> None:
        self.end_trace()
        self._is_checked = False
        garbage.thaw()


agent = functools.cache(Agent)
