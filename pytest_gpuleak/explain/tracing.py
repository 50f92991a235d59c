"""Two traced rounds of a convicted test, and what they show."""

from __future__ import annotations

import bisect
import tracemalloc
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import NamedTuple, TypeVar

from pytest_gpuleak.explain import frames, holders, lines, names, native_heap
from pytest_gpuleak.explain.tally import Tally, from_changes
from pytest_gpuleak.meters.base import HEAP, Block, Channel, Frame, Stamped, Trace
from pytest_gpuleak.meters.panel import Panel
from pytest_gpuleak.meters.support import stacks
from pytest_gpuleak.model import Origin, Result

_T = TypeVar("_T")
_SECONDS_WANTED, _FEWEST_FRAMES = 10, 6
_INSTALL_MEMRAY = "To see the native function too, pip install 'pytest-gpuleak[memray]'"


class Rounds(NamedTuple):
    """How to run the convicted test again."""

    run: Callable[[], None]  # one round, ending settled and collected
    runs: int  # of the test, in one round
    seconds: float  # that a round takes untraced
    home: str | None  # the test's own file
    roots: Callable[[], Iterable[tuple[str, object]]]


class Suspect(NamedTuple):
    channel: Channel
    per_run: float
    parts: Sequence[Channel]  # other channels' bytes, which this one's readings include


@contextmanager
def _python_tracing(seconds_per_round: float) -> Iterator[None]:
    # Each frame recorded adds up to a round's own time again, so a slow test gets fewer.
    depth = min(
        stacks.DEPTH, max(_FEWEST_FRAMES, int(_SECONDS_WANTED / (seconds_per_round + 1e-6)))
    )
    theirs = tracemalloc.is_tracing()
    if not theirs:
        tracemalloc.start(depth)
    try:
        yield
    finally:
        if not theirs:
            tracemalloc.stop()


def _on_a_short_stack(work: Callable[..., _T], *arguments: object) -> _T:
    """Our own allocations are traced too, at a cost that grows with the stack's depth."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(work, *arguments).result()


def _python_survivors(home: str | None) -> Tally:
    blocks = (
        Block(tuple(Frame(f.filename, f.lineno) for f in reversed(entry.traceback)), entry.size)
        for entry in tracemalloc.take_snapshot().statistics("traceback")
    )
    return Tally((b for b in blocks if not frames.made_by_us(b.stack)), home)


def _counter(panel: Panel, suspect: Suspect) -> lines.Counter:
    sources = [panel.sources[name] for name in {c.meter for c in (suspect.channel, *suspect.parts)}]

    def read() -> int:
        now = {channel: value for source in sources for channel, value in source.read()}
        return now.get(suspect.channel, 0) - sum(now.get(part, 0) for part in suspect.parts)

    return lines.Counter(read)


def _survivors(trace: Trace, serials: lines.Counter | None, home: str | None) -> Tally:
    changes = serials.changes if serials else []
    ends = [change.after for change in changes]

    def located(block: Block | Stamped) -> Block:
        if isinstance(block, Block):
            return block
        index = bisect.bisect_left(ends, block.serial)
        known = index < len(changes) and changes[index].before < block.serial
        return Block(changes[index].stack if known else (), block.amount, block.native)

    return Tally(map(located, trace.survivors()), home)


class _Tracing:
    def __init__(self, panel: Panel, rounds: Rounds) -> None:
        self._panel = panel
        self._run, self._runs, self._seconds, self._home, _ = rounds
        self.tallies: dict[Channel, Tally] = {}
        self._kept_at: set[Frame] = set()  # lines whose Python objects survived
        self._objects: list[tuple[object, Frame]] = []
        self._saw_all = True

    def with_python(self, suspects: Sequence[Suspect]) -> None:
        """Trace Python's objects, and each meter's own allocations or counter."""
        home = self._home
        with _python_tracing(self._seconds):
            with ExitStack() as stack:
                traces, counters = {}, {}
                for suspect in suspects:
                    channel = suspect.channel
                    trace = stack.enter_context(self._panel.sources[channel.meter].trace(channel))
                    if trace:
                        traces[channel] = trace
                        if trace.serial:
                            counters[channel] = lines.Counter(trace.serial)
                    elif channel.api != HEAP:
                        counters[channel] = _counter(self._panel, suspect)

                def traced_round() -> tuple[Tally, dict[Channel, Tally]]:
                    with lines.following(list(counters.values()), home):
                        self._run()
                    found = {c: _survivors(t, counters.get(c), home) for c, t in traces.items()}
                    return _on_a_short_stack(_python_survivors, home), found

                first_objects, first = traced_round()
                if all(self._is_native(suspect, first_objects) for suspect in suspects):
                    self._find_targets(first_objects, None)
                    return
                for channel in counters.keys() - traces.keys():
                    counters[channel].changes.clear()
                objects, second = traced_round()
            objects.since(first_objects)
            for suspect in suspects:
                channel = suspect.channel
                if channel in traces:
                    self.tallies[channel] = second[channel].since(first[channel])
                elif channel in counters:
                    expected = suspect.per_run * self._runs
                    changes = counters[channel].changes
                    self.tallies[channel] = from_changes(changes, expected, objects.amounts, home)
                elif not self._is_native(suspect, objects):
                    self.tallies[channel] = objects
            for suspect in suspects:
                if tally := self.tallies.get(suspect.channel):
                    tally.fit(suspect.per_run * self._runs)
            self._find_targets(objects, self.first_origin())

    def _is_native(self, suspect: Suspect, objects: Tally) -> bool:
        return suspect.channel.api == HEAP and objects.total < suspect.per_run * self._runs / 2

    def _find_targets(self, objects: Tally, first_origin: Frame | None) -> None:
        self._kept_at = set(objects.amounts)
        if sites := self._kept_at | {first_origin} - {None}:
            self._objects, self._saw_all = _on_a_short_stack(
                holders.traced_objects, sites, self._home
            )

    def first_origin(self) -> Frame | None:
        tops = (tally.amounts.most_common(1) for tally in self.tallies.values())
        return next((site for top in tops for site, _ in top), None)

    def holder(self, on_host: bool, roots: Iterable[tuple[str, object]]) -> str:
        """A wrapper made on another line can own the block too, as a view does its buffer."""
        origin = self.first_origin()
        there = [item for item, site in self._objects if site == origin]
        choices = [there]
        if origin and not on_host:
            beside = {site for site in self._kept_at if frames.in_one_function(site, origin)}
            choices = [
                list(filter(names.is_gpu_object, there)),
                there,
                [item for item, _ in self._objects if names.is_gpu_object(item)],
                [item for item, site in self._objects if site in beside],
            ]
        return holders.describe(next(filter(None, choices), []), self._saw_all, roots)

    def without_python(self, suspect: Suspect) -> None:
        """Host memory that Python did not allocate. tracemalloc's own tables would hide it."""
        found: list[Block] = []
        if native_heap.is_available():
            with native_heap.recording(found, maps=not suspect.channel.is_live_heap):
                self._run()
        expected = suspect.per_run * self._runs
        found = [block for block in found if not frames.made_by_us(block.stack)]
        tally = Tally(found, self._home)
        if not expected / 2 <= tally.total <= expected * 2:
            # memray misses ctypes calls and a library's constructors, and has no Python stack
            # for a native thread. Its own tables move the counter, so that needs its own round.
            counter = _counter(self._panel, suspect)
            with lines.following([counter], self._home):
                self._run()
            tally = from_changes(counter.changes, expected, self._kept_at, self._home)
            natives = [b.native for b in found if expected / 2 <= b.amount <= expected * 2]
            for site, _ in tally.amounts.most_common(1):
                tally.largest[site] = tally.largest[site]._replace(native=next(iter(natives), None))
        self.tallies[suspect.channel] = tally


def explain(result: Result, panel: Panel, suspects: Sequence[Suspect], rounds: Rounds) -> None:
    """Fill in the result's origins and holders."""
    tracing = _Tracing(panel, rounds)
    tracing.with_python(suspects)
    for suspect in [s for s in suspects if s.channel not in tracing.tallies][:1]:
        tracing.without_python(suspect)
        if not native_heap.is_available() and len(suspects) == 1:
            result.notes.append(_INSTALL_MEMRAY)
    origins: dict[tuple[str, int], Origin] = {}
    for channel, per_run, _ in suspects:
        tally = tracing.tallies.get(channel)
        for origin in tally.origins(channel, per_run, rounds.runs) if tally else ():
            origins.setdefault((origin.file, origin.line), origin)
    result.origins = sorted(origins.values(), key=lambda o: (o.unit != "bytes", -o.per_run))
    if result.origins:
        result.holders = [tracing.holder(suspects[0].channel.kind == "host", rounds.roots())]
    else:
        result.notes.append("The traced runs did not show where it was allocated")
