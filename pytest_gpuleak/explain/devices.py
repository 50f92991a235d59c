"""Following device memory and handles through traced runs, to the objects that own them."""

from __future__ import annotations

import bisect
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack
from typing import NamedTuple

from pytest_gpuleak.explain import frames, known_types, lines, source, tally
from pytest_gpuleak.explain.piles import Pile
from pytest_gpuleak.explain.scene import Scene, Suspect
from pytest_gpuleak.explain.survivors import stack_of
from pytest_gpuleak.meters.base import Block, Frame, Stamped, Tracer

_TOKEN_BYTES = 256  # per run: entries this small may be mere numbers that stand for handles


class Follower:
    """Follows one channel: by its meter's own records, or else by reading it after each line."""

    def __init__(self, scene: Scene, suspect: Suspect, undo: ExitStack) -> None:
        self.suspect, self._home = suspect, scene.home
        meter = scene.meters.sources[suspect.channel.meter]
        self._trace = None
        if isinstance(meter, Tracer):
            self._trace = undo.enter_context(meter.trace(suspect.channel))
        self.counters = [] if self._trace else [suspect.counter(scene.meters)]
        if self._trace and self._trace.serial:
            self.counters.append(lines.Counter(self._trace.serial))
        self._rounds: list[list[Block]] = []
        self._changes_before = [0]

    def _located(self, blocks: Iterator[Block | Stamped]) -> Iterator[Block]:
        changes = self.counters[0].changes if self.counters else []
        ends = [change.after for change in changes]
        for block in blocks:
            if isinstance(block, Stamped):
                index = bisect.bisect_left(ends, block.serial)
                known = index < len(changes) and changes[index].before < block.serial
                block = Block(changes[index].stack if known else (), block.amount, block.native)
            yield block

    def end_round(self) -> None:
        if self._trace:
            self._rounds.append(list(self._located(iter(self._trace.survivors()))))
        else:
            self._changes_before.append(len(self.counters[0].changes))

    def survivors(self, runs: int, kept_objects: Collection[Frame]) -> list[Block]:
        """What the last round of so many runs added, per run."""
        if self._trace:
            blocks = tally.since(self._rounds[-1], self._rounds[-2], self._home)
        else:
            changes = self.counters[0].changes[self._changes_before[-2] :]
            expected = self.suspect.per_run * runs
            blocks = tally.from_changes(changes, expected, kept_objects, self._home)
        return [block._replace(amount=block.amount / runs) for block in blocks]


class Owner(NamedTuple):
    """The lines that made those of a pile's objects that could own a block."""

    pile: Pile
    lines: set[Frame]
    functions: set[source.Function]

    @classmethod
    def of(cls, pile: Pile, home: str | None) -> Owner:
        survivors, payloads = pile.survivors, known_types.Payloads()
        keys = [key for key in pile.claimed if key in survivors.births]
        loads = {key: payloads.of(survivors.objects[key]) for key in keys}
        wrappers = [key for key, load in loads.items() if load.opaque or load.on_device]
        if not wrappers and pile.container.policy == "keeps" and pile.weight < _TOKEN_BYTES:
            wrappers = keys
        births = {id(birth): birth for birth in map(survivors.births.__getitem__, wrappers)}
        found = {line for b in births.values() if (line := frames.lead(stack_of(b), home))}
        functions = set(filter(None, map(source.function_at, found)))
        return cls(pile, found, set() if pile.container.library else functions)


def owner_of(block: Block, owners: Sequence[Owner], home: str | None) -> Pile | None:
    """The pile with an object from the block's line, from a line that called it, or from nearby."""
    line = frames.lead(block.stack, home)
    if line is None:
        return None
    function = source.function_at(line)
    matches = (
        *(owner for owner in owners if line in owner.lines),
        *(owner for owner in owners if not owner.lines.isdisjoint(block.stack)),
        *(owner for owner in owners if function in owner.functions),
    )
    return matches[0].pile if matches else None
