"""What tracing needs to know of the code that it runs, and what it hands back."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from types import FrameType
from typing import NamedTuple

from pytest_gpuleak.explain import lines
from pytest_gpuleak.explain.holder import Holder
from pytest_gpuleak.explain.naming import Naming
from pytest_gpuleak.explain.roots import Root, Tools
from pytest_gpuleak.meters.base import Channel
from pytest_gpuleak.meters.meter_set import MeterSet


class Scene(NamedTuple):
    meters: MeterSet
    home: str | None  # the test's own file, which is the user's code wherever it is installed
    roots: Callable[[], Iterable[Root]]
    tools: Callable[[], Tools]
    caller: FrameType | None  # the frame that runs the code, if that is the body of a loop
    settle: Callable[[], None]  # ends a round of runs: waits for devices, and collects
    runs: int  # in a round
    channels: Mapping[str, Channel]  # by the key that amounts have
    namings: dict[int, Naming]  # from earlier tests, by the container's id
    stopped: frozenset[str]  # the containers that were seen to stop growing
    leaks: frozenset[str] = frozenset()  # the containers that earlier tests were convicted of
    is_live: bool = False  # the runs are a program's steps
    takes_turns: bool = False  # other workers share the runs, so a round may pass this one by


class Found(NamedTuple):
    holder: Holder
    length: Callable[[], int | None] | None = None  # reads its length, and does not keep it alive


class Suspect(NamedTuple):
    """A channel that grows."""

    channel: Channel
    per_run: float
    parts: Sequence[Channel]  # other channels' bytes, which this one's readings include

    def counter(self, meters: MeterSet) -> lines.Counter:
        sources = [meters.sources[name] for name in {c.meter for c in (self.channel, *self.parts)}]

        def read() -> int:
            now = {channel: value for source in sources for channel, value in source.read()}
            return now.get(self.channel, 0) - sum(now.get(part, 0) for part in self.parts)

        return lines.Counter(read)
