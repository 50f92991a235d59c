"""What traced runs found, as plain data that the decision reads."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import ClassVar, Literal

from pytest_gpuleak.model import Origin, Record

# When a container lets go of its entries:
#   keeps     never, as far as can be seen
#   limited   at a limit that it declares, or that its meter knows
#   evicts    the code that fills it also removes from it
#   emptied   its library empties it from time to time
#   teardown  when its fixture is torn down
#   tool      it belongs to pytest, a plugin, a coverage tool or the interpreter
Policy = Literal["keeps", "limited", "evicts", "emptied", "teardown", "tool"]


@dataclass
class Container(Record):
    """An object, older than the traced runs, in which their objects piled up.

    Amounts are keyed by `Channel.key`.
    """

    _NESTED: ClassVar[dict[str, type[Record]]] = {"origins": Origin}

    id: str
    noun: str = "container"  # such as "list"
    path: str = ""  # from a root to one of its new entries
    policy: Policy = "keeps"
    limit: int | None = None  # the most entries that it takes
    setting: str | None = None  # how a user limits it
    gain: float = 0  # by how much it grew longer in each traced run
    intake: float = 0  # entries added in each traced run: a full cache adds, and gains none
    per_run: dict[str, float] = field(default_factory=dict)  # what those entries were seen to hold
    in_place: bool = False  # its own storage is what grows, as a buffer's does
    opaque: int = 0  # how many of the new objects may own native memory of unknown size
    may_own: list[str] = field(default_factory=list)  # where that memory would show
    largest_entry: int | None = None
    library: str | None = None  # the installed package that it belongs to
    lengths: list[int] = field(default_factory=list)  # at the latest samples, one for each
    origins: list[Origin] = field(default_factory=list)


@dataclass
class Unsearched:
    """Python objects that pile up outside the known containers, in bytes per run."""

    near_the_test: float = 0  # allocated within a few calls of the user's code
    deep_in_libraries: float = 0
    opaque: bool = False  # some may own native memory, so their own size says little


@dataclass
class Site(Record):
    """A function whose allocations survived, with no container to hold them."""

    _NESTED: ClassVar[dict[str, type[Record]]] = {"origins": Origin}

    id: str
    key: str  # of the channel
    per_run: float
    holder: str = ""
    origins: list[Origin] = field(default_factory=list)
    opaque: bool = False  # its objects may own native memory of unknown size

    @property
    def known_as(self) -> str:
        """A function may fill a cache on one meter and leak on another: each is judged apart."""
        return f"{self.id} on {self.key}"
