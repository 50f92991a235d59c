"""What every source of readings looks like to the engine."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from enum import Enum, auto
from typing import NamedTuple

from pytest_gpuleak.model import Finding, Kind

HEAP = "heap"  # the API of the channels that describe ordinary host memory


class UnavailableError(Exception):
    """The meter cannot be read; the message says why, and what to do about it."""


class IdleError(UnavailableError):
    """There is nothing to read yet, because the tests have not used the library or device."""


class SuspendedError(UnavailableError):
    """The meter would have had something to read, and is kept from it. It may come back."""


class Layer(Enum):
    """Where a figure is taken. One leak shows on several layers; the first is the most exact."""

    LIVE = auto()  # objects in use, as their library counts them
    RESERVED = auto()  # a pool's size, used or not
    ALLOCATOR = auto()  # what was asked of the driver or the kernel
    SYSTEM = auto()  # what the system charges to this process
    SHARED = auto()  # a whole device, with other processes: never convicts


class Channel(NamedTuple):
    """One series of readings."""

    meter: str
    label: str  # for handles, the type's name
    kind: Kind
    layer: Layer
    api: str = ""  # layers of one API describe the same memory
    device: int | str | None = None  # None: all devices together
    resolution: int = 1
    drawn: bool = False  # the allocator layer counts these bytes too
    host_cost: float = 0  # host bytes that one unit of this may account for
    accepted: bool = False  # growth is normal, and no leak

    @property
    def unit(self) -> str:
        return "count" if self.kind == "handles" else "bytes"

    @property
    def is_live_heap(self) -> bool:
        return self.api == HEAP and self.layer is Layer.LIVE


Reading = tuple[Channel, int]


class Frame(NamedTuple):
    file: str
    line: int


Stack = tuple[Frame, ...]  # innermost first


class Block(NamedTuple):
    """Something allocated while tracing that is still alive."""

    stack: Stack
    amount: int
    native: str | None = None


class Stamped(NamedTuple):
    """The same, from native code: the serial number tells which line was running."""

    serial: int
    amount: int
    native: str | None = None


class Trace(NamedTuple):
    survivors: Callable[[], Iterable[Block | Stamped]]
    serial: Callable[[], int] | None = None


class Source:
    """A meter. Each module of this package lists its own in `SOURCES`.

    For one test the engine calls `begin`, then `start` before the first run that it watches,
    `settle` and `read` for each sample, and `stop`. A method that raises `IdleError` or
    `SuspendedError` sits the test out; any other exception drops the meter for good.
    """

    name: str
    kind: Kind
    resolution = 1
    groups: tuple[str, ...] = ()  # what --gpuleak-require may call it
    module: str | None = None  # it is left alone until the tests import this
    waits_for: str | None = None  # why it is idle until the tests use its library

    def open(self) -> None:
        """Get ready, without importing a framework or creating a context."""

    def probe(self) -> bool:
        """Raise unless this machine can be measured; return whether that means a GPU."""
        return self.kind != "host"

    def close(self) -> None:
        """Undo `open`."""

    def begin(self) -> None:
        """A test's first run is about to start, and must not be disturbed."""

    def start(self) -> None:
        """Runs are watched from here on."""

    def stop(self) -> None:
        """Undo `start`."""

    def idle(self) -> None:
        """A test has been torn down: hold on to nothing that it dropped."""

    def settle(self) -> str | None:
        """Finish pending work and deferred frees; say so if that could not be done."""
        return None

    def rescan(self, objects: Sequence[object]) -> None:
        """Look among all live objects for pools that were missed."""

    def read(self) -> Iterable[Reading]:
        raise NotImplementedError

    @contextmanager
    def observe(self) -> Iterator[None]:
        """Surrounds one watched run, for peaks that cost something to follow."""
        yield

    def peaks(self) -> Mapping[Channel, int]:
        """High-water marks since `begin`, where more is known than the samples show."""
        return {}

    def free_bytes(self) -> int | None:
        """The least free memory on any device in use."""
        return None

    @contextmanager
    def trace(self, channel: Channel) -> Iterator[Trace | None]:
        """Record allocations. With None, the channel is read after every line instead."""
        yield None

    def excuse(self, channel: Channel, grown: float, runs: int) -> str | None:
        """Why this steady growth is known to have a bound."""
        return None

    def blind_spot(self) -> str | None:
        """What the tests are using that this meter would normally see, and cannot."""
        return None

    def advice(self, channel: Channel) -> str | None:
        """The usual remedy for a leak on this channel."""
        return None

    def owner(self, nodeid: str | None) -> None:
        """Whose handles are created from now on."""

    def leftovers(
        self, is_allowed: Callable[[str | None, str], bool]
    ) -> Iterable[tuple[str | None, Finding]]:
        """Findings at the session's end, each with the test that caused it."""
        return ()
