"""What traced runs found, as plain data that the verdict reads."""

from __future__ import annotations

from dataclasses import dataclass, field
from itertools import count
from typing import ClassVar, Literal

from pytest_gpuleak.meters.base import HEAP
from pytest_gpuleak.model import Origin, Record

MAPPED = "mapped"  # the key of host memory that came from mmap
GROUPS = count()

# How memory that outlived its run is kept:
#   held     an older Python object reaches it
#   cycle    it refers to itself through native code, and nothing older reaches it
#   lost     nothing that can be seen reaches it: native code has it, or nobody
#   unseen   a counter rose on some line, and no block accounts for that
#   cache    a library's native cache, which counts its entries and does not show them
State = Literal["held", "cycle", "lost", "unseen", "cache"]

# What is known to end a holder's growth:
#   none      nothing
#   enforced  its own type, or its library
#   guessed   perhaps some code that looks at its length
#   teardown  a tear-down or a finalizer that is still to run
#   tool      it is no concern of the test's: pytest's, a plugin's or the interpreter's
Bound = Literal["none", "enforced", "guessed", "teardown", "tool"]


@dataclass
class Holder(Record):
    """What keeps some of the growth: a container, or else the function that allocated it.

    Amounts are keyed by `Channel.key`, or by `MAPPED`.
    """

    _NESTED: ClassVar[dict[str, type[Record]]] = {"origins": Origin}

    id: str
    state: State = "held"
    names: list[str] = field(default_factory=list)  # other ids that mean the same
    noun: str = ""  # such as "list"
    path: str = ""  # from a root to one of its new entries, or around a cycle
    per_run: dict[str, float] = field(default_factory=dict)  # what it took in
    intake: float = 0  # entries added in each traced run; a full cache drops as many
    lengths: list[int] = field(default_factory=list)  # at each sample since it was found
    bound: Bound = "none"
    limit: int = 0  # the most entries that it takes, if that is known
    setting: str | None = None  # how a user limits it
    fills: list[str] = field(default_factory=list)  # the keys on which a native cache shows
    largest_entry: int | None = None  # of a native cache, in bytes
    in_place: bool = False  # its own storage is what grows, as a buffer's does
    by_clock: bool = False  # another thread fills it, also while no test runs
    group: int = field(default_factory=GROUPS.__next__)  # the same for all that one mistake fills
    lines: list[str] = field(default_factory=list)  # the user's, that allocated what it holds
    origins: list[Origin] = field(default_factory=list)

    @property
    def is_container(self) -> bool:
        return self.state in ("held", "cache")

    @property
    def known_as(self) -> str:
        """A function may fill a cache on one meter and leak on another: each is judged apart."""
        key = min(self.per_run, key=lambda key: (key in (HEAP, MAPPED), key), default="")
        return self.id if self.is_container else f"{self.id} on {key}"

    @property
    def all_names(self) -> list[str]:
        return [self.id, *self.names]

    def excuse(self) -> None:
        """It is no concern of the test's, and part of no cause."""
        self.bound, self.limit, self.group = "tool", 0, next(GROUPS)

    def take_in(self, amounts: dict[str, float]) -> None:
        for key, amount in amounts.items():
            self.per_run[key] = self.per_run.get(key, 0) + amount
