"""Leaving what imports take out of a program's growth.

Installed packages are finitely many, so importing one is start-up whenever it comes.
"""

from __future__ import annotations

import sys
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from importlib.machinery import ModuleSpec
from itertools import repeat
from types import FrameType

from pytest_gpuleak.heap import frames, names
from pytest_gpuleak.meters.base import HEAP, Channel

IMPORTER = "<frozen importlib._bootstrap"
_POINTS_REMEMBERED = 20


def _being_loaded() -> Iterator[ModuleSpec]:
    """Yield the installed modules whose files or bodies some thread is busy with."""
    for top in sys._current_frames().values():
        frame: FrameType | None = top
        while frame:
            code = frame.f_code
            if code.co_name == "_load_unlocked" and code.co_filename.startswith(IMPORTER):
                spec = names.variables_of(frame, lambda _: repeat(True)).get("spec")
                if type(spec) is ModuleSpec and not frames.is_users(spec.origin or "<>", None):
                    yield spec
            frame = frame.f_back


class Imports:
    """Call `left_out` with each new point.

    Attributes:
        taken: what imports have added to each of the host's gauges.
    """

    def __init__(self) -> None:
        self.taken: Counter[Channel] = Counter()
        self._module_count, self._was_under_way = len(sys.modules), False
        self._first_attempts: dict[str, ModuleSpec] = {}  # by name
        # The latest points as they were read, each with what was taken by then.
        self._recent: deque[tuple[Mapping[Channel, int], Counter[Channel]]] = deque(
            maxlen=_POINTS_REMEMBERED
        )

    def is_under_way(self) -> bool:
        """Return whether an installed module is being imported, for the first time.

        A loop may try an import that fails again and again, and that is no start-up.
        """
        specs = list(_being_loaded())
        return sum(self._first_attempts.setdefault(spec.name, spec) is spec for spec in specs) > 0

    def _has_been_any(self) -> bool:
        """Return whether there has been an import since the last point."""
        new = max(len(sys.modules) - self._module_count, 0)
        self._module_count += new  # a module that fails is listed for a moment, in each attempt
        files = map(names.file_of, list(sys.modules)[-new:] if new else [])
        was_under_way, self._was_under_way = self._was_under_way, self.is_under_way()
        is_installed = (file != "None" and not frames.is_users(file, None) for file in files)
        return was_under_way or self._was_under_way or any(is_installed)

    def left_out(self, levels: Mapping[Channel, int]) -> dict[Channel, int]:
        """Return these levels without what imports have taken."""
        has_been_any = self._has_been_any()
        for gauge in (
            g for g in levels if g.api == HEAP and self._recent and g in self._recent[0][0]
        ):
            if has_been_any:
                self.taken[gauge] += max(levels[gauge] - self._recent[-1][0][gauge], 0)
            # What was a step's own, and only came together with an import, soon goes again.
            lowest = min(read[gauge] - taken[gauge] for read, taken in self._recent)
            lately = self.taken[gauge] - self._recent[0][1][gauge]
            self.taken[gauge] -= max(min(lowest - (levels[gauge] - self.taken[gauge]), lately), 0)
        self._recent.append((levels, self.taken.copy()))
        return {gauge: level - self.taken[gauge] for gauge, level in levels.items()}
