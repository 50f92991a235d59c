"""`holders`: what keeps memory alive now."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from pytest_gpuleak.heap import keepers
from pytest_gpuleak.heap.keepers import Keeper
from pytest_gpuleak.report.text import printable
from pytest_gpuleak.units import KIB, format_size

_MOST_SHOWN, _WORTH_SHOWING = 10, 64 * KIB
_PLACES = {"device": "GPU memory", "host": "host memory"}


def _amounts(sizes: Counter[str]) -> str:
    return ", ".join(
        f"{format_size(sizes[p])} of {what}" for p, what in _PLACES.items() if sizes[p]
    )


class Holders(list[Keeper]):
    """Largest first. Its `str` is the report."""

    def __init__(self, found: Iterable[Keeper], if_none: str) -> None:
        super().__init__(found)
        self._if_none = if_none

    def to_json(self) -> dict[str, Any]:
        places = ("host", "device")
        sizes = ({place: one.only[place] + one.shared[place] for place in places} for one in self)
        return {
            "holders": [{"id": k.id, "path": k.path} | n for k, n in zip(self, sizes, strict=True)]
        }

    def _lines(self) -> Iterator[str]:
        for keeper in self[:_MOST_SHOWN]:
            only, shared = _amounts(keeper.only), _amounts(keeper.shared)
            parts = [f"{only} that only it keeps"] if only else []
            if shared:
                parts.append(f"{shared} that others keep too")
            yield ": ".join(filter(None, [keeper.id, "; ".join(parts)]))
            yield f"    {keeper.path}"
        if more := self[_MOST_SHOWN:]:
            yield f"and {len(more):,} more, of up to {format_size(more[0].total)} each"

    def __str__(self) -> str:
        return "\n".join(map(printable, self._lines())) or self._if_none

    __repr__ = __str__

    def _repr_pretty_(self, printer: object, is_cycle: bool) -> None:
        printer.text(str(self))  # type: ignore[attr-defined]


def holders(obj: object = None) -> Holders:
    """What keeps `obj` alive; with no argument, what holds the most device and host memory now.

    It frees nothing, runs none of your code, and keeps nothing alive.
    """
    if obj is None:
        found = keepers.search()
        least = max([_WORTH_SHOWING, *(keeper.total // 100 for keeper in found[:1])])
        large = (keeper for keeper in found if keeper.total >= least or keeper.only["device"])
        return Holders(large, f"Nothing holds {format_size(_WORTH_SHOWING)} or more")
    nameless = "No variable leads to it: native code has it, or a cycle that waits for a collection"
    return Holders(keepers.search(obj), nameless)
