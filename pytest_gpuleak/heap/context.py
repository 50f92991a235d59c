"""What tracing needs to know of the code that it runs."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from types import FrameType
from typing import NamedTuple

from pytest_gpuleak.heap import frames, tally
from pytest_gpuleak.heap.growth import LongAgo
from pytest_gpuleak.heap.holder import Holder
from pytest_gpuleak.heap.roots import Roots
from pytest_gpuleak.meters.base import Block, Channel
from pytest_gpuleak.meters.meter_set import MeterSet
from pytest_gpuleak.native import heap


class TraceContext(NamedTuple):
    meters: MeterSet
    channels: Mapping[str, Channel]  # by the key that amounts have
    home: str | None  # the test's own file, which is the user's code wherever it is installed
    roots: Callable[[], Roots]
    settle: Callable[[], None]  # ends a round of runs: waits for devices, and collects
    runs: int  # in a round
    long_ago: LongAgo  # since when the growth has gone on
    may_patch: bool  # whether the host's ledger may be used
    caller: FrameType | None = None  # the frame that runs the code, if that is the body of a loop
    is_live: bool = False  # the runs are a program's own steps, which must go as they would

    @property
    def may_follow_lines(self) -> bool:
        """A thread has one trace function. A coverage tool's may be displaced only in a repeat."""
        if not self.is_live:
            return True
        names = self.caller.f_code.co_names if self.caller else ()
        return sys.gettrace() is None and heap.UNTRACEABLE_METHOD not in names

    def note_lines(self, holder: Holder, blocks: Mapping[str, Sequence[Block]]) -> None:
        """Give a holder the lines that allocated these blocks, which are per run and by key."""
        for key, some in blocks.items():
            holder.origins += tally.origins(some, self.channels[key], self.home)
        stacks = {block.stack for some in blocks.values() for block in some}
        leads = {frames.lead(stack, self.home) for stack in stacks} - {None}
        holder.lines = sorted(map(frames.place, leads))
