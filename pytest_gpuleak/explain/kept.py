"""Finding the container that holds what one run left alive, with no second run."""

from __future__ import annotations

import gc
from collections import deque
from collections.abc import Iterable
from itertools import islice
from types import FunctionType, GetSetDescriptorType, ModuleType
from typing import Any

from pytest_gpuleak.explain import climbing, graph, known_types, names, naming, sizes
from pytest_gpuleak.explain.roots import Root, Tools

_MOST_OBJECTS, _MOST_FOR_ONE = 500_000, 5_000  # that are weighed
_MOST_CANDIDATES = 20


def _everything() -> list[Any]:
    tracked = gc.get_objects()
    return tracked + graph.untracked_containers(tracked)


def _newest(container: Any, count: int) -> list[Any]:
    if issubclass(type(container), dict):
        return list(islice(reversed(dict.values(container)), count))
    if issubclass(type(container), (list, deque)):
        return graph.parts([container])[:count] + graph.parts([container])[-count:]
    return graph.parts([container])[-count:]


def _bytes_of(item: Any, place: str, payloads: known_types.Payloads) -> int:
    load = payloads.of(item)
    if place == "host":
        return sizes.own_bytes(item) + load.host_bytes
    size = names.class_attribute(type(item), "nbytes")  # of a device array, where C code has it
    has_size = (load.on_device or load.opaque) and type(size) is GetSetDescriptorType
    return known_types.native_figure(size, item) if has_size else 0


class Finder:
    """Create it before the run: it notes how long every container is."""

    def __init__(self) -> None:
        self._lengths = sizes.census(_everything())

    def holder(self, kept: int, place: str, own: Iterable[Root], tools: Tools) -> str | None:
        """The container whose new entries weigh about as much as was kept."""
        gc.unfreeze()
        objects, payloads = _everything(), known_types.Payloads()
        lengths, work, fitting = sizes.census(objects), _MOST_OBJECTS, []
        for container in objects:
            gain = lengths.get(id(container), 0) - self._lengths.get(id(container), 0)
            if gain <= 0 or work <= 0:
                continue
            seen: dict[int, Any] = {}
            level = _newest(container, gain)
            while level and len(seen) < _MOST_FOR_ONE:
                shared = set(map(id, graph.instances(level, (ModuleType, FunctionType, type))))
                new = {id(x): x for x in level if id(x) not in seen and id(x) not in shared}
                seen |= new
                level = graph.parts(list(new.values()))[:_MOST_FOR_ONE]
            work -= len(seen)
            weight = sum(_bytes_of(item, place, payloads) for item in seen.values())
            if kept / 3 <= weight <= kept * 2.5:  # both ends of a list are weighed
                fitting.append(container)
        found = climbing.ways(fitting[:_MOST_CANDIDATES], objects, own, tools)
        users = (ways[0] for ways in found.values() if ways and not ways[0].is_tools)
        named = min(users, key=lambda named: len(named.path), default=None)
        return naming.dotted(named) if named else None
