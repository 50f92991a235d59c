"""What a check needs of the thing that it checks."""

from __future__ import annotations

from collections.abc import Iterable
from types import FrameType

from pytest_gpuleak.heap.roots import Root, Roots, Tools


class Subject:
    """A test, a function or the body of a loop."""

    name: str
    file: str | None = None  # counts as the user's own code, wherever it is installed
    caller: FrameType | None = None  # the frame whose loop makes the runs
    lockstep = False  # other processes repeat along with this one, so no run may be added
    others_follow = False  # tests are still to run in this process
    is_live = False  # its runs are a program's own steps, which must not be held up
    steps = 0  # that a program has made so far
    steps_per_run = 1
    steps_to_drain = 1  # after so many, the steps that are in flight now have ended

    def roots(self) -> Iterable[Root]:
        """Named objects, beside modules and threads, that may hold what leaked."""
        return ()

    def tools(self) -> Tools:
        return Tools()

    def all_roots(self) -> Roots:
        return Roots(self.roots(), self.tools())

    def overhead(self) -> int:
        """Host bytes that the first run left behind on our own account."""
        return 0

    def doubt(self, repeats: int) -> str | None:
        """Why growth in so many repeats may end in later ones."""
        return None

    def before_repeats(self) -> None:
        """Called once. What it allocates is not measured."""

    def progress(self, runs: int, seconds: float) -> bool:
        """Called before each repeat. Returns whether it said anything."""
        return False
