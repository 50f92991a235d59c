"""One more run, to name the lines that held the most at a peak."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing

from pytest_gpuleak.heap import frames, lines, source, tally
from pytest_gpuleak.heap.lines import Suspect
from pytest_gpuleak.meters.base import CHILDREN, HEAP, Channel, Frame, Layer
from pytest_gpuleak.meters.meter_set import MeterSet
from pytest_gpuleak.native import heap
from pytest_gpuleak.subject import Subject
from pytest_gpuleak.units import format_size

_LINES_NAMED, _MARKS = 3, 20
Run = Callable[[], Iterator[bool]]


def by_counters(
    channels: Iterable[Channel], rise: int, run: Run, subject: Subject, meters: MeterSet
) -> Generator[bool, None, str]:
    """They are read within each line, so this sees the test's thread and those that it starts."""
    exact = (c for c in channels if c.layer in (Layer.LIVE, Layer.ALLOCATOR) and c.api != CHILDREN)
    quick = (c for c in exact if c.api != HEAP or (c.native_heap and c.is_live_heap))
    counters = {c: Suspect(c, rise, ()).counter(meters) for c in quick}
    with lines.following(
        list(counters.values()), subject.file, subject.caller, subject.is_live, opcodes=True
    ):
        yield from run()
    tops: list[tuple[bool, int, Channel, list[lines.Change]]] = []
    for channel, counter in counters.items():
        heights = [change.after - counter.changes[0].before for change in counter.changes]
        if (height := max(heights, default=0)) > rise / 4:
            to_the_top = counter.changes[: heights.index(height) + 1]
            tops.append((channel.layer is Layer.LIVE, height, channel, to_the_top))
    # A pool's own figure is better than the ledger's, which also sees its reserve grow.
    for _, height, channel, changes in sorted(tops, key=lambda top: top[:2])[-1:]:
        found = tally.from_changes(changes, height, (), subject.file)
        origins = tally.origins(found, channel, subject.file)[:_LINES_NAMED]
        return ", ".join(f"{o.file}:{o.line} ({format_size(o.per_run)})" for o in origins)
    return ""


def on_any_thread(rise: int, run: Run, subject: Subject) -> Generator[bool, None, str]:
    """For the host: the ledger knows each thread's line as the peak rises."""
    gains: Counter[str] = Counter()
    if heap.why_missing() or not (ledger := heap.HostLedger()).open():
        return ""
    with closing(ledger):
        with ledger.recording(is_a_repeat=not subject.is_live):
            heap.start_counting(rise // _MARKS)
            try:
                yield from run()
            finally:
                level = heap.stop_counting()
        threads = {thread.ident: thread.name for thread in threading.enumerate()}
        for mark in level.marks[: level.count]:
            stack = tuple(map(Frame._make, ledger.stack(mark.site)))
            if line := frames.lead(stack, subject.file):
                function = source.function_at(line).rpartition(".")[2] or "<module>"
                thread = threads.get(mark.thread, "of its own")
                gains[f"{frames.place(line)} in {function}, on thread {thread}"] += mark.gain
    return ", ".join(f"{line} ({format_size(n)})" for line, n in gains.most_common(_LINES_NAMED))
