"""What every source of readings looks like to a check."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from enum import Enum, auto
from typing import NamedTuple

from pytest_gpuleak.model import Finding, Kind

HEAP = "heap"  # the API of the channels that describe ordinary host memory
CHILDREN = "children"  # and of those that describe other processes' memory


def pool_key(library: str, device: object) -> str:
    """Return the key of the bytes that a library's arrays take on one device."""
    return f"arrays of {library}/{device}"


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

    __hash__ = object.__hash__  # channels are looked up all the time, and Enum's own is slow


class Channel(NamedTuple):
    """One series of readings."""

    meter: str
    label: str  # for handles, the type's name
    kind: Kind
    layer: Layer
    api: str = ""  # layers of one API describe the same memory
    device: int | str | None = None  # None: all devices together
    resolution: int = 1
    in_allocator: bool = False  # the allocator layer counts these bytes too
    host_cost: float = 0  # host bytes that one unit of this may account for
    accepted: bool = False  # growth is normal, and no leak
    incidental: bool = False  # leaked memory brings such handles along
    native_heap: bool = False  # it counts exactly what native code gets from malloc
    rounds_up: bool = False  # its allocator has size classes, up to a quarter above what was asked
    counts_blocks: bool = False  # its readings are blocks; traced runs say how large those are
    wander: int = 0  # by how much it moves by itself in a run
    footprint: int = 0  # host bytes that come with one such handle, where the user allows it
    lingers: bool = False  # such a handle may end by itself, a moment after the run
    held_by: str = ""  # what keeps it, where no container does
    granule: int = 0  # the most that it may rise by for one small block
    warmup: int = 0  # runs in which a reserve may grow by design, as new streams take turns

    @property
    def unit(self) -> str:
        return "count" if self.kind == "handles" else "bytes"

    @property
    def is_live_heap(self) -> bool:
        return self.api == HEAP and self.layer is Layer.LIVE

    @property
    def is_address_space(self) -> bool:
        """Whether it is all that this process has mapped, touched or not."""
        return self.api == HEAP and self.layer is Layer.ALLOCATOR

    @property
    def is_resident(self) -> bool:
        """Whether it is this process's resident set."""
        return self.api == HEAP and self.layer is Layer.SYSTEM

    @property
    def what(self) -> str:
        """The kind of memory or type of handle: the same on every machine, unlike the meter."""
        return self.label if self.kind == "handles" else self.kind

    @property
    def key(self) -> str:
        """Its name in a holder's amounts. The live heaps share one, as they are judged as a sum."""
        return HEAP if self.is_live_heap else f"{self.meter}/{self.label}/{self.device}"

    def amount_in(self, amounts: Mapping[str, float]) -> float:
        """Return its part of a holder's amounts: by its ledger, or by the sizes of its arrays."""
        has_arrays = (self.kind, self.layer) == ("device", Layer.LIVE)
        in_arrays = amounts.get(pool_key(self.meter, self.device), 0) if has_arrays else 0
        return max(amounts.get(self.key, 0), in_arrays)


Reading = tuple[Channel, int]


class Frame(NamedTuple):
    file: str
    line: int


Stack = tuple[Frame, ...]  # innermost first


class Block(NamedTuple):
    """Something allocated while tracing that is still alive. A meter fills in what it knows."""

    stack: Stack
    amount: float
    native: str | None = None
    address: int = 0  # or the handle's value
    serial: int = 0  # tells it from earlier blocks at that address
    site: int = 0  # its stack, as the host's ledger numbers them
    owner: int = 0  # the id of the Python object that stands for it


class Trace(NamedTuple):
    survivors: Callable[[], Iterable[Block]]
    serial: Callable[[], int] | None = None  # the latest, so that a line can be found for each


class NativeCache(NamedTuple):
    """A cache inside a library's native code, which no search of Python objects can find."""

    id: str
    entries: Callable[[], int]
    limit: int | None  # None: the library empties it from time to time
    fills: Callable[[Channel], bool]  # whether its entries show on a channel
    setting: str | None = None  # how a user limits it
    largest_entry: int | None = None  # in bytes, where that is known
    holder: object = None  # a Python object that has its entries, if there is one


class LiveBlock(NamedTuple):
    address: int
    size: int
    purpose: str = ""  # what it probably is, if no array has it


class Segment(NamedTuple):
    """One piece of memory that a pool has from the driver."""

    address: int
    size: int
    live_blocks: Sequence[LiveBlock]
    releasable: int  # of its free bytes, though it has live blocks
    is_a_graphs: bool  # it belongs to the private pool of a captured graph


class Source:
    """A meter. Each module of this package lists its own in `SOURCES`.

    For one test a check calls `begin` and `start`, then `settle` and `read` for each sample,
    then `stop`. A method that raises `IdleError` or `SuspendedError` sits the test out; any other
    exception drops the meter for good. A meter that can do more also derives from the classes
    below.
    """

    name: str
    kind: Kind
    resolution = 1
    groups: tuple[str, ...] = ()  # what --gpuleak-require may call it
    module: str | None = None  # it is left alone until the tests import this
    waits_for: str | None = None  # why it is idle until the tests use its library
    is_intrusive = False  # `start` changes what a program would see, so it is not left on in one
    is_per_thread = False  # its hooks and caches are those of the thread that calls it
    is_named = False  # the user has asked for this very meter

    @property
    def on_device(self) -> bool:
        """Whether to read it on both sides of a collection, to see what only that frees."""
        return self.kind != "host"

    def prepare(self) -> None:
        """Called before any conftest.py runs, for a runtime that takes tools only as it starts."""

    def open(self) -> None:
        """Get ready, without importing a framework or creating a context."""

    def probe(self) -> bool:
        """Raise unless this machine can be measured; return whether that means a GPU."""
        return self.kind != "host"

    def close(self) -> None:
        """Undo `open`."""

    def begin(self) -> None:
        """A check begins, or a wider fixture has been set up: forget earlier peaks."""

    def start(self) -> None:
        """Runs are watched from here on. Called again after the first, which may start a device."""

    def stop(self) -> None:
        """Undo `start`."""

    def settle(self) -> str | None:
        """Finish pending work and deferred frees; say so if that could not be done."""
        return None

    def read(self) -> Iterable[Reading]:
        raise NotImplementedError

    def glance(self) -> Iterable[Reading]:
        """As `read`, but on a thread of ours while the program runs, so it touches no array."""
        return self.read()


class Peaks(Source):
    """Knows how high a channel went between two samples."""

    def observe(self) -> AbstractContextManager[None] | None:
        """Surrounds one run, for peaks that cost something to follow."""
        return None

    def peaks(self) -> Mapping[Channel, int]:
        """High-water marks since `begin`."""
        raise NotImplementedError

    def ceilings(self) -> Mapping[Channel, int]:
        """Earlier marks that cannot be reset, and that hide any lower peak."""
        return {}


class PeakLines(Source):
    """Can say which lines held a pool's memory at its peak, with no second run."""

    def record_lines(self) -> None:
        """Begin to as soon as the program uses the pool, and go on until it ends."""
        raise NotImplementedError

    def blocks_at_the_peak(self) -> Iterable[Block]:
        raise NotImplementedError


class Segments(Source):
    """Can list its pool's segments."""

    def segments(self) -> dict[int, list[Segment]]:
        """By device."""
        raise NotImplementedError


class Neighbours(Source):
    """Knows what other processes hold of each device."""

    def of_other_processes(self) -> Mapping[int | str, int]:
        raise NotImplementedError


class Capacity(Source):
    """Knows how much of a resource is left."""

    def free(self, resource: str) -> int | None:
        """For "device", the least free memory on any in use; for a type of handle, how many more
        there can be. None for what this meter does not know."""
        raise NotImplementedError


class Tracer(Source):
    """Can record each allocation. Other meters are read after every line instead."""

    def trace(self, channel: Channel) -> AbstractContextManager[Trace | None]:
        raise NotImplementedError


class Caches(Source):
    """Knows its library's native caches."""

    def caches(self) -> Iterable[NativeCache]:
        raise NotImplementedError


class Advisor(Source):
    """Has something to tell the reader of a report."""

    def blind_spot(self) -> str | None:
        """What the tests are using that this meter would normally see, and cannot."""
        return None

    def advice(self, channel: Channel) -> str | None:
        """The usual remedy for a leak on this channel."""
        return None


class Pools(Source):
    """Has to find the pools that it reads among the tests' objects."""

    def rescan(self, objects: Sequence[object]) -> None:
        """Look among all live objects for pools that were missed."""

    def idle(self) -> None:
        """A test has been torn down: hold on to nothing that it dropped."""


class Leftovers(Source):
    """Reports the handles that are still alive when the session ends."""

    def owner(self, nodeid: str | None) -> None:
        """Whose handles are created from now on."""
        raise NotImplementedError

    def leftovers(
        self, is_allowed: Callable[[str | None, str], bool]
    ) -> Iterable[tuple[str | None, Finding]]:
        """Findings at the session's end, each with the test that caused it."""
        raise NotImplementedError
