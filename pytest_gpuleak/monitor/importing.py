"""Leaving what imports take out of a program's growth.

Installed packages are finitely many, so importing one is start-up whenever it comes.
"""

from __future__ import annotations

import sys
from collections import Counter, deque
from collections.abc import Mapping
from types import FrameType

from pytest_gpuleak.heap import frames, names
from pytest_gpuleak.meters.base import HEAP, Channel

IMPORTER = "<frozen importlib._bootstrap"
_POINTS_REMEMBERED = 20


def is_under_way() -> bool:
    """Return whether some thread is running the body of an installed module, or loading one."""
    for top in sys._current_frames().values():
        frame: FrameType | None = top
        is_in_a_package = top.f_code.co_filename.startswith(IMPORTER)
        while frame:
            file = frame.f_code.co_filename
            if file.startswith(IMPORTER) and is_in_a_package:
                return True
            is_in_a_package = frame.f_code.co_name == "<module>" and not frames.is_users(file, None)
            frame = frame.f_back
    return False


class Imports:
    """Call `left_out` with each new point.

    Attributes:
        taken: what imports have added to each of the host's gauges.
    """

    def __init__(self) -> None:
        self.taken: Counter[Channel] = Counter()
        self._module_count, self._was_under_way = len(sys.modules), False
        # The latest points as they were read, each with what was taken by then.
        self._recent: deque[tuple[Mapping[Channel, int], Counter[Channel]]] = deque(
            maxlen=_POINTS_REMEMBERED
        )

    def _has_been_any(self) -> bool:
        """Return whether there has been an import since the last point."""
        new, self._module_count = len(sys.modules) - self._module_count, len(sys.modules)
        files = map(names.file_of, list(sys.modules)[-new:] if new > 0 else [])
        was_under_way, self._was_under_way = self._was_under_way, is_under_way()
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
