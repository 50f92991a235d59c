"""What earlier searches in this process found, so that later tests need no new one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from pytest_gpuleak.explain import frames
from pytest_gpuleak.explain.containers import Watch
from pytest_gpuleak.explain.evidence import Container
from pytest_gpuleak.explain.survivors import Survivors, Traceback
from pytest_gpuleak.meters.base import HEAP

FEWEST_FRAMES = 10  # that are traced: enough to tell lines apart; each slows every allocation
_MOST_WATCHES, _MOST_STACKS = 200, 20_000  # so that no test costs more than the last
_HEADER_BYTES = 64  # of a container, beside the storage for its entries

_Line = tuple[str, int]


def _written_line(birth: Traceback) -> _Line:
    """The innermost that is not in generated code."""
    return next((line for line in birth if not line[0].startswith("<")), birth[0])


class Memory:
    """Containers, and the lines that were seen to fill none.

    Attributes:
        watches: by id, policy and place: the entries of one list share an id.
    """

    def __init__(self) -> None:
        self.watches: dict[tuple[str, str, object], Watch] = {}
        self._unheld_stacks: set[int] = set()  # as hashes
        self._unheld_in_libraries: set[_Line] = set()  # whichever test calls them
        self._table_lines: set[_Line] = set()  # they allocate storage, and no object

    def remember(self, watch: Watch, weighed: Container) -> None:
        # Without a search the stacks are short, and may not show which blocks it owns.
        owned = [key for key in weighed.per_run if key != HEAP]
        watch.container = replace(watch.container, may_own=owned, in_place=weighed.in_place)
        watch.grows = bool(weighed.gain)
        key = watch.container.id, watch.container.policy, watch.routes[0].place
        self.watches.pop(key, None)
        self.watches[key] = watch
        if len(self.watches) > _MOST_WATCHES:
            del self.watches[next(iter(self.watches))]

    def remember_lines(
        self, found: Survivors, unheld: dict[Traceback, float], home: str | None
    ) -> None:
        if len(self._unheld_stacks) > _MOST_STACKS:
            self._unheld_stacks.clear()
        self._unheld_stacks.update(hash(birth[:FEWEST_FRAMES]) for birth in unheld)
        lines = set(map(_written_line, unheld))
        self._unheld_in_libraries |= {line for line in lines if not frames.is_users(line[0], home)}
        self._table_lines |= {b[0] for b in found.growth} - {b[0] for b in found.births.values()}

    def new_lines(
        self, found: Survivors, unheld: dict[Traceback, float], storage: Sequence[float]
    ) -> dict[Traceback, float]:
        """Those that no search has met. A known container's `storage` may just have been moved."""
        has_objects = set(found.births.values())

        def is_known(birth: Traceback) -> bool:
            moved = any(abs(unheld[birth] - size) < _HEADER_BYTES for size in storage)
            return (
                hash(birth[:FEWEST_FRAMES]) in self._unheld_stacks
                or _written_line(birth) in self._unheld_in_libraries
                or (birth not in has_objects and (moved or birth[0] in self._table_lines))
            )

        return {birth: amount for birth, amount in unheld.items() if not is_known(birth)}
