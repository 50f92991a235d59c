"""`holders` and `assert_freed`."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from contextlib import closing
from typing import Any

from pytest_gpuleak import garbage
from pytest_gpuleak.account import devices, host
from pytest_gpuleak.heap import keepers, names
from pytest_gpuleak.heap.keepers import Census, Keeper
from pytest_gpuleak.heap.roots import Root, Roots
from pytest_gpuleak.meters.meter_set import MeterSet
from pytest_gpuleak.meters.opening import open_for_an_account
from pytest_gpuleak.report import account
from pytest_gpuleak.units import KIB, format_size

_WORTH_SHOWING = 64 * KIB
_NAMELESS = "No variable leads to it: native code has it, or a cycle that waits for a collection"


class Holders(list[Keeper]):
    """Largest first. Its `str` is the report. It keeps none of the objects alive."""

    def __init__(self, found: Iterable[Keeper], if_none: str) -> None:
        super().__init__(found)
        self._if_none = if_none
        self._parts: dict[str, Any] = {"devices": [], "host": None}
        self._census: Census | None = None

    def to_json(self) -> dict[str, Any]:
        return {"holders": [keeper.to_json() for keeper in self], **self._parts}

    def __str__(self) -> str:
        return "\n".join([*[self._if_none] * (not self), *account.lines(self.to_json())])

    __repr__ = __str__

    def _repr_pretty_(self, printer: Any, is_cycle: bool) -> None:
        printer.text(str(self))


def _large(found: list[Keeper]) -> list[Keeper]:
    least = max([_WORTH_SHOWING, *(keeper.total // 100 for keeper in found[:1])])
    return [keeper for keeper in found if keeper.total >= least or keeper.only["device"]]


def of_everything(meters: MeterSet, own_roots: Iterable[Root] = ()) -> Holders:
    """Return the whole account. `own_roots` have names that no module or running frame gives."""
    on_host = host.Reading(meters)
    found, census = keepers.of_everything(Roots(own_roots))
    whole = Holders(_large(found), f"Nothing holds {format_size(_WORTH_SHOWING)} or more")
    whole._parts = {"devices": list(devices.of(meters, found)), "host": on_host.in_parts(whole)}
    whole._census = census
    for keeper in found:
        keeper.charged = []
    return whole


def _since(earlier: Census) -> Holders:
    new, census = keepers.since(earlier, Roots())
    nothing = f"Nothing has gained {format_size(_WORTH_SHOWING)} or more"
    added = Holders(_large(new), nothing)
    added._census = census
    return added


def holders(obj: object = None, *, since: Holders | None = None) -> Holders:
    """What keeps `obj` alive; with no argument, what holds the device's and the host's memory.

    With `since`, an earlier result, only what has been added. It frees nothing, runs none of your
    code, and keeps nothing alive.
    """
    if since is not None:
        if obj is not None or not isinstance(since, Holders) or since._census is None:
            raise TypeError(
                "since= takes an earlier result of holders() with no object, and no object"
            )
        return _since(since._census)
    if obj is not None:
        return Holders(keepers.of_one_object(obj, Roots()), _NAMELESS)
    with closing(open_for_an_account()) as meters:
        return of_everything(meters)


def assert_freed(reference: weakref.ref[Any]) -> None:
    """Collect garbage. If the object still lives, raise AssertionError with what keeps it."""
    __tracebackhide__ = True
    if not isinstance(reference, weakref.ref):
        kind = names.type_name(reference)
        del reference  # or the traceback would keep it
        raise TypeError(f"assert_freed() takes a weakref.ref, not the {kind} itself")
    garbage.collect_everything()
    if reference() is not None:
        garbage.collect_everything()  # a finalizer may have let go of more
    if reference() is not None:
        raise AssertionError(
            f"The {names.type_name(reference())} is still alive.\n{holders(reference())}"
        )
