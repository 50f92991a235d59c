"""Finding the lines of a running program's growth: the ledger is on for two short rounds."""

from __future__ import annotations

import sys
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack

from pytest_gpuleak.heap import blocks, kinds, storing, tally, tracing, unheld
from pytest_gpuleak.heap.arrays import Buffer
from pytest_gpuleak.heap.blocks import ROOTED, UNHELD, Allocation
from pytest_gpuleak.heap.context import TraceContext
from pytest_gpuleak.heap.growth import LongAgo
from pytest_gpuleak.heap.holder import MAPPED, Holder
from pytest_gpuleak.heap.ledger_recorder import LedgerRecorder
from pytest_gpuleak.heap.roots import Roots
from pytest_gpuleak.heap.snapshot import Snapshot, positions_of
from pytest_gpuleak.meters.base import HEAP, Block, Channel, Layer
from pytest_gpuleak.meters.meter_set import MeterSet
from pytest_gpuleak.monitor.gauges import LIVE_HEAP
from pytest_gpuleak.monitor.looks import Suspect
from pytest_gpuleak.native import heap

_ON_A_DEVICE = Channel("arrays", "live", "device", Layer.LIVE)


def why_impossible(main_is_traced: bool) -> str | None:
    """A thread has one trace function, and ours must not displace another tool's."""
    if main_is_traced or threading.gettrace() or sys.gettrace():
        return "a debugger or a coverage tool is following the program"
    return heap.why_missing()


class Recording(kinds.Unseen):
    """Every allocation is recorded from its creation until `find_owners`. Always `close` it."""

    def __init__(self, meters: MeterSet, home: str | None, channels: Sequence[Channel]) -> None:
        """`channels` are those of other ledgers, which record their own blocks meanwhile."""
        by_key = {HEAP: LIVE_HEAP, MAPPED: LIVE_HEAP} | {
            channel.key: channel for channel in channels
        }
        self._context = TraceContext(meters, by_key, home, Roots, lambda: None, 1, LongAgo(0), True)
        self._undo, self._following = ExitStack(), ExitStack()
        self._live_blocks: dict[str, list[list[Block]]] = defaultdict(list)
        try:
            self._traces = tracing.open_traces(self._context, channels, self._undo)
            if not (ledger := heap.HostLedger()).open():
                raise RuntimeError("another check is using the host's ledger")
            self._recorder = LedgerRecorder(ledger)
            self._undo.callback(self._recorder.close)
            self._note_live_blocks()
            self._following.enter_context(ledger.recording_other_threads())
        except BaseException:
            self.close()
            raise

    def _note_live_blocks(self) -> None:
        for key, trace in self._traces.items():
            self._live_blocks[key].append(list(trace.survivors()))

    def end_first_round(self) -> None:
        self._note_live_blocks()
        self._recorder.end_round(0)

    def end_second_round(self) -> None:
        self._following.close()
        self._note_live_blocks()
        self._recorder.end_round(1)

    def find_owners(self, snapshot: Snapshot) -> None:
        """Call it with a snapshot that directly follows the second round."""
        lists = self._live_blocks.items()
        of_meters = [block for key, three in lists for block in blocks.new_in_meter(key, three)]
        self._recorder.find_owners(snapshot, of_meters)

    def _give_lines(self, holder: Holder, allocations: Sequence[Allocation]) -> None:
        holder.origins = []
        self._context.note_lines(holder, blocks.per_run(allocations, 1))

    def _add_lines_of_arrays(
        self, holder: Holder, buffers: Iterable[Buffer], snapshot: Snapshot
    ) -> None:
        """A device's memory was allocated with its library's record of it, or else its array."""
        made = ((b, b.record or snapshot.table.addresses[b.row]) for b in buffers if b.key != HEAP)
        found = [Block(stack, b.size) for b, at in made if (stack := self._recorder.stack_at(at))]
        holder.origins += tally.origins(found, _ON_A_DEVICE, self._context.home)

    def explain(
        self, snapshot: Snapshot, suspects: Mapping[int, Suspect], rounds: Sequence[float]
    ) -> Iterator[Holder]:
        """Give the suspects their lines, and yield the functions whose blocks no object retains.

        `suspects` are by row, and `rounds` the seconds that each took. Amounts are per second.
        """
        tops = positions_of({0}, snapshot.table.parents[: snapshot.first_unnamed_row])
        given = dict.fromkeys(tops, ROOTED) | {0: UNHELD} | {row: row for row in suspects}
        labels = snapshot.handed_down(given)
        allocations = self._recorder.allocations(labels)
        for row, suspect in suspects.items():
            ran, holder = self._recorder.lines_that_ran(), suspect.holder
            holder.stored_at = holder.stored_at or storing.among_lines(
                ran, holder.id, self._context.home
            )
            if owned := [one for one in allocations if one.owner == row]:
                piled = blocks.piled_up(owned)
                self._give_lines(suspect.holder, piled or owned)
                own = (buffer for buffer in snapshot.buffers if labels[buffer.row] == row)
                self._add_lines_of_arrays(suspect.holder, own, snapshot)
                entries = suspect.entries / suspect.seconds * min(rounds)
                on_heap = blocks.weight(one for one in piled if one.key == HEAP)
                suspect.entry_bytes = on_heap / max(entries, 1) if entries else 0
        lost, held = (self._recorder.labelled(labels, some) for some in ({UNHELD}, suspects))
        graph = unheld.Graph(lost, held, snapshot.table.addresses)
        for some in unheld.by_function(allocations, graph, self._recorder, self._context):
            if some.function != unheld.RUNTIME:
                holder = Holder(some.function, "cycle" if some.cycle else "lost", some.rivals)
                holder.path, holder.noun = some.cycle, some.lost_type
                for one in some.kept:
                    holder.take_in({one.key: one.total / min(rounds)})
                self._give_lines(holder, some.kept)
                yield holder

    def close(self) -> None:
        self._following.close()
        self._undo.close()
