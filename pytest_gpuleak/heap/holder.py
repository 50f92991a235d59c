"""A holder: what keeps some of the growth, as plain data."""

from __future__ import annotations

from dataclasses import dataclass, field
from itertools import count
from typing import Any, ClassVar, Literal

from pytest_gpuleak.meters.base import HEAP
from pytest_gpuleak.model import Origin, Record

MAPPED = "mapped"  # the key of host memory that came from mmap
GROUPS = count()

# What shows that a holder keeps memory:
#   object   a Python object retains more in each snapshot
#   cycle    new blocks refer to each other through native code, and no root leads to them
#   lost     no root leads to the new blocks: native code has them, or nobody
#   counter  a meter rose on some line, and no block accounts for that
#   cache    a library's native cache counts more entries
Evidence = Literal["object", "cycle", "lost", "counter", "cache"]


@dataclass(eq=False)
class Holder(Record):
    """An object that grows, or else the function that allocates what no object retains.

    Amounts are keyed by `Channel.key`, by `pool_key`, or by `MAPPED`.
    """

    _NESTED: ClassVar[dict[str, type[Record]]] = {"origins": Origin}

    __eq__, __hash__ = object.__eq__, object.__hash__  # two holders may well be alike

    id: str
    evidence: Evidence = "object"
    names: list[str] = field(default_factory=list)  # other ids that mean the same
    noun: str = ""  # such as "list"; for lost objects, their type
    path: str = ""  # from a root to one of its new entries, or around a cycle
    per_run: dict[str, float] = field(default_factory=dict)
    length: int = 0
    entries_per_run: float = 0
    limit: int = 0  # the most entries, where its type or a meter declares that
    setting: str | None = None  # how a user changes that limit
    is_tools: bool = False  # a test tool or the interpreter keeps it for itself
    has_teardown: bool = False  # only a tear-down that is still to run keeps it
    is_buffer: bool = False  # its own storage is what grows
    is_a_copy: bool = False  # each run makes it anew, with the entries of a container that lasts
    has_a_graph: bool = False  # it is a tensor with an autograd graph
    keeps_graphs: bool = False  # its entries are such tensors
    stored_at: dict[str, Any] | None = None
    has_views: bool = False  # its entries are small views of larger arrays
    is_filled_by_a_thread: bool = False  # by one that runs whether or not a test does
    fills: list[str] = field(default_factory=list)  # the keys on which a native cache shows
    largest_entry: int | None = None  # of a native cache, in bytes
    group: int = field(default_factory=GROUPS.__next__)  # the same for all that one mistake fills
    lines: list[str] = field(default_factory=list)  # the user's, that allocated what it holds
    origins: list[Origin] = field(default_factory=list)

    @property
    def is_container(self) -> bool:
        return self.evidence in ("object", "cache")

    @property
    def known_as(self) -> str:
        """A function may fill a cache on one meter and leak on another: each is judged apart."""
        key = min(self.per_run, key=lambda key: (key in (HEAP, MAPPED), key), default="")
        return self.id if self.is_container else f"{self.id} on {key}"

    @property
    def all_names(self) -> list[str]:
        return [self.id, *self.names]

    def take_in(self, amounts: dict[str, float]) -> None:
        for key, amount in amounts.items():
            self.per_run[key] = self.per_run.get(key, 0) + amount
