"""The ranks of one job, which tell each other what they need at each step."""

from __future__ import annotations

import json
import os
import signal
import zlib
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import Any

from pytest_gpuleak.ranks import channels, launchers
from pytest_gpuleak.report.text import printable

_LEAVING = "the end of its run"


class ApartError(Exception):
    """The ranks are no longer in step; the message says why."""


class Crew:
    """Every wait has a limit, and raises TimeoutError there.

    Attributes:
        apart: why nothing more can be agreed on.
    """

    def __init__(self, channel: channels.Channel, log: int) -> None:
        """`log` is a descriptor that reaches the user."""
        self._channel, self.rank, self.size, self._log = channel, channel.rank, channel.size, log
        self.apart: str | None = None

    def exchange(self, occasion: str, own: object, seconds: float) -> list[Any]:
        """What each rank says on this occasion, by rank."""
        if self.apart:
            raise ApartError(self.apart)
        said, deadline, rank = [], monotonic() + seconds, self.rank
        try:
            self._channel.send(message := zlib.compress(json.dumps([occasion, own]).encode(), 1))
            for rank in range(self.size):
                receive = partial(self._channel.receive, rank)
                theirs = message if rank == self.rank else channels.wait_for(receive, deadline)
                said.append(json.loads(zlib.decompress(theirs)))
        except TimeoutError:
            self.apart = f"rank {rank} did not reach {occasion} within {seconds:.0f} s"
            raise TimeoutError(self.apart) from None
        except (OSError, EOFError, RuntimeError):
            self.apart = f"rank {rank} was gone before {occasion}"
            raise TimeoutError(self.apart) from None
        for rank, (theirs, _) in enumerate(said):
            if theirs != occasion:
                self.apart = f"rank {rank} was at {theirs}, and rank {self.rank} at {occasion}"
                raise ApartError(self.apart)
        return [what for _, what in said]

    def say(self, message: str) -> None:
        line = printable(f"gpuleak, rank {self.rank}: {message}")
        os.write(self._log, f"\n{line}\n".encode(errors="replace"))

    def abort(self, why: str) -> None:
        """A rank that is left waiting could hang in any tear-down. The launcher ends the others."""
        self.say(f"{why}, so the run ends here. Mark that test no_leakcheck.")
        signal.raise_signal(signal.SIGTERM)

    def leave(self) -> None:
        """So that no rank waits for this one."""
        if not self.apart:
            self.apart = "the run has ended"
            with suppress(Exception):
                self._channel.send(zlib.compress(json.dumps([_LEAVING, None]).encode()))


def join(log: int, seconds: float) -> Crew | None:
    """None where there is no channel. Raises TimeoutError if some rank does not come."""
    place = launchers.place()
    channel = place and channels.connect(*place, monotonic() + seconds)
    return Crew(channel, log) if channel else None
