"""Adding up surviving blocks by the line that is shown for them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from pytest_gpuleak.explain import frames
from pytest_gpuleak.explain.lines import Change
from pytest_gpuleak.meters.base import Block, Channel, Frame
from pytest_gpuleak.model import Origin

_MOST_ORIGINS = 5


class Tally:
    def __init__(self, blocks: Iterable[Block], home: str | None) -> None:
        self._home = home
        self.amounts: Counter[Frame] = Counter()
        self.largest: dict[Frame, Block] = {}
        for block in blocks:
            if site := frames.lead(block.stack, home):
                self.amounts[site] += block.amount
                if site not in self.largest or block.amount > self.largest[site].amount:
                    self.largest[site] = block

    @property
    def total(self) -> int:
        return sum(self.amounts.values())

    def since(self, earlier: Tally) -> Tally:
        """Leave out what each run only replaces."""
        self.amounts -= earlier.amounts
        return self

    def fit(self, expected: float) -> None:
        """Drop what is too large to be the leak: a full cache's new entries replace unseen ones."""
        possible = Counter({site: n for site, n in self.amounts.items() if n <= 1.5 * expected})
        if possible.total() >= expected / 2:
            self.amounts = possible

    def origins(self, channel: Channel, per_run: float, runs: int) -> list[Origin]:
        found = []
        for site, amount in self.amounts.most_common(_MOST_ORIGINS):
            if amount / runs >= per_run / 20:
                block = self.largest[site]
                found.append(
                    Origin(
                        frames.display_path(site.file),
                        site.line,
                        *frames.source_of(site),
                        per_run=round(amount / runs, 3),
                        unit=channel.unit,
                        meter=channel.meter,
                        native=block.native,
                        stack=frames.short_stack(block.stack, self._home),
                    )
                )
        return found


def from_changes(
    changes: Sequence[Change], expected: float, kept_objects: Collection[Frame], home: str | None
) -> Tally:
    """The rises of a counter that no fall undid.

    A counter does not say which block a fall freed. Falls are matched with rises of their size,
    and where that leaves a choice, a line whose Python objects also survived is preferred.
    """
    falls = Counter(c.before - c.after for c in changes if c.after < c.before)
    rises = [Block(c.stack, c.after - c.before) for c in changes if c.after > c.before]
    rises.sort(key=lambda block: frames.lead(block.stack, home) in kept_objects)
    unmatched = []
    for block in rises:
        if falls[block.amount]:
            falls[block.amount] -= 1
        else:
            unmatched.append(block)
    tally = Tally(unmatched or rises, home)
    ranked = sorted(
        tally.amounts.items(),
        key=lambda entry: (
            entry[1] < expected / 20,
            entry[0] not in kept_objects,
            abs(entry[1] - expected),
        ),
    )
    tally.amounts = Counter()
    for site, amount in ranked:
        if (left := round(expected) - tally.total) > expected / 10:
            tally.amounts[site] = min(amount, left)
    return tally
