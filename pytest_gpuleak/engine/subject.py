"""What the engine needs of the thing that it checks."""

from __future__ import annotations

from collections.abc import Iterable

from pytest_gpuleak.engine.keepers import Keeper


class RepeatError(Exception):
    """A repeat did not go as the first run did; the message says how."""


class Subject:
    name: str
    file: str | None = None  # counts as the user's own code, wherever it is installed

    def repeat(self, traced: bool = False) -> None:
        """Run once more, or raise `RepeatError`."""
        raise NotImplementedError

    def roots(self) -> Iterable[tuple[str, object]]:
        """Named objects, beside modules and threads, that may hold what leaked."""
        return ()

    def keepers(self) -> Iterable[Keeper]:
        return ()

    def overhead(self) -> int:
        """Host bytes that the first run left behind on our own account."""
        return 0

    def progress(self, runs: int, seconds: float) -> None:
        """Called between the runs of a confirmation."""
