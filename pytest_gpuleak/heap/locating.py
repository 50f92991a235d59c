"""Finding the source line of a leak that no ledger recorded, by reading its meter between lines."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack

from pytest_gpuleak.heap import frames, lines, source, tally, tracing
from pytest_gpuleak.heap.context import TraceContext
from pytest_gpuleak.heap.holder import Holder
from pytest_gpuleak.heap.lines import Suspect
from pytest_gpuleak.meters.base import HEAP, Block, Trace

_TOKEN_BYTES = 256  # per run: entries this small may be mere numbers that stand for handles
# The end of a long run is not followed. If a meter moves there by over this fraction of its growth,
# no line is named. What the earlier lines allocated may have been freed since, and the line that
# leaks may be one of those that were not followed.
_MOST_UNSEEN = 1 / 2


def _by_serial(trace: Trace, counter: lines.Counter) -> Iterator[Block]:
    ends = [change.after for change in counter.changes]
    for block in trace.survivors():
        index = bisect.bisect_left(ends, block.serial)
        if index < len(ends) and counter.changes[index].before < block.serial:
            yield block._replace(stack=counter.changes[index].stack)


def _by_function(key: str, blocks: list[Block], context: TraceContext) -> Iterator[Holder]:
    functions = defaultdict(list)
    for block in blocks:
        if frames.lead(block.stack, context.home) and (
            frame := source.allocator(block.stack, context.home)
        ):
            functions[source.dotted_name(frame)].append(block)
    for function, some in functions.items():
        holder = Holder(function, "counter", per_run={key: tally.total(some)})
        context.note_lines(holder, {key: some})
        yield holder


def _may_own(holder: Holder, located: Holder) -> bool:
    """Return whether the located growth may belong to this holder, because one line makes both.

    One function is enough if the holder's entries are so small that they may be integer handles.
    """
    functions = [{(o.file, o.function) for o in one.origins} for one in (holder, located)]
    has_tokens = bool(holder.entries_per_run) and holder.per_run.get(HEAP, 0) < _TOKEN_BYTES
    shares_a_line = not set(holder.lines).isdisjoint(located.lines)
    return shares_a_line or (has_tokens and not functions[0].isdisjoint(functions[1]))


def locate(
    context: TraceContext, suspects: dict[str, Suspect], holders: Sequence[Holder]
) -> Generator[None, None, list[Holder]]:
    """Return the functions that raised these meters. This yields whenever the code must run.

    If a line also makes the objects of one of the known `holders`, it joins that holder's group.
    """
    if not context.may_follow_lines:
        return []
    holders = [holder for holder in holders if not holder.is_tools]
    busy_lines = {line for holder in holders for line in holder.lines}
    found: list[Holder] = []
    with ExitStack() as undo:
        traces = tracing.open_traces(context, [s.channel for s in suspects.values()], undo)
        serials = {key: lines.Counter(t.serial) for key, t in traces.items() if t.serial}
        counters = {k: serials.get(k) or s.counter(context.meters) for k, s in suspects.items()}
        unseen = dict.fromkeys(counters, 0)  # how far each moved after its readings had stopped
        for _ in range(context.runs):
            with lines.following(
                list(counters.values()), context.home, context.caller, context.is_live
            ):
                yield
            for key, counter in counters.items():
                if counter.was_cut_short:
                    unseen[key] += abs(counter.read() - counter.value)
        context.settle()
        for key, counter in counters.items():
            expected = suspects[key].per_run * context.runs
            if key in serials:
                blocks = list(_by_serial(traces[key], counter))
            elif unseen[key] > expected * _MOST_UNSEEN:
                continue
            else:
                blocks = tally.from_changes(counter.changes, expected, busy_lines, context.home)
            blocks = [block._replace(amount=block.amount / context.runs) for block in blocks]
            found += _by_function(key, blocks, context)
    for located in found:
        owners = (holder.group for holder in holders if _may_own(holder, located))
        located.group = next(owners, located.group)
    return found
