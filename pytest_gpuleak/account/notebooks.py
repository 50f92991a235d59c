"""`%load_ext pytest_gpuleak`: after a cell that leaves much more memory, say what holds that."""

from __future__ import annotations

from collections import Counter
from typing import Any

from pytest_gpuleak.account.holding import holders
from pytest_gpuleak.footprint import levels
from pytest_gpuleak.heap import kinds
from pytest_gpuleak.meters.base import Channel, Source
from pytest_gpuleak.meters.opening import open_for_an_account
from pytest_gpuleak.report import account
from pytest_gpuleak.units import MIB

_WORTH_TELLING = 32 * MIB
_WORTH_A_NEW_CENSUS = 8 * MIB  # by which memory has moved, without a cell that was told of


class Cells(kinds.Unseen):
    """A cell that changes little costs only a reading of the meters."""

    def __init__(self) -> None:
        self._meters = open_for_an_account()
        self._take_a_census()

    def _read(self) -> dict[Channel, int]:
        found: dict[Channel, int] = {}
        self._meters.each(self._meters.awake(Source), lambda meter: found.update(meter.glance()))
        return found

    def _take_a_census(self) -> None:
        self._census = holders()
        self._before = self._at_the_census = self._read()

    def _since(self, earlier: dict[Channel, int], now: dict[Channel, int]) -> Counter[str]:
        change = levels.change(earlier, now)
        return Counter({place: levels.live(change, place) or 0 for place in levels.PLACES})

    def after_a_cell(self, result: object = None) -> None:
        now = self._read()
        left, self._before = +self._since(self._before, now), now
        if left.total() > _WORTH_TELLING:
            self._census = holders(since=self._census)
            self._before = self._at_the_census = self._read()
            found = [one for one in self._census if one.total > left.total() / 20]
            lines = account.lines({"holders": [one.to_json() for one in found]})
            nobody = "No Python object holds most of it: imports, or native code." * (not found)
            print(
                f"gpuleak: this cell left {account.amounts(left)} more",
                *filter(None, [*lines, nobody]),
                sep="\n",
            )
        elif any(
            abs(n) > _WORTH_A_NEW_CENSUS for n in self._since(self._at_the_census, now).values()
        ):
            self._take_a_census()

    def close(self) -> None:
        self._meters.close()


_loaded: dict[int, Cells] = {}  # by the id of their shell


def load_ipython_extension(shell: Any) -> None:
    cells = _loaded[id(shell)] = Cells()
    shell.events.register("post_run_cell", cells.after_a_cell)


def unload_ipython_extension(shell: Any) -> None:
    cells = _loaded.pop(id(shell))
    shell.events.unregister("post_run_cell", cells.after_a_cell)
    cells.close()
