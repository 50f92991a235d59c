"""Each cause once, with the tests that show it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from pytest_gpuleak.model import Cause, Result

_ALIKE = 1.25  # amounts within this factor
_STATES = ("new", "worse", None, "known")  # against a baseline, worst first


@dataclass
class Shared:
    """A cause over a whole run.

    Attributes:
        cause: with the largest amounts and the worst standing that any test has.
        example: the test that leaks the most; of several alike, the one with the most runs.
        tests: the ids of all that show it, the worst first.
        failed: whether it made any of them fail.
    """

    cause: Cause
    example: Result
    tests: list[str] = field(default_factory=list)
    failed: bool = False

    def to_json(self) -> dict[str, Any]:
        more = {"tests": self.tests, "failed": self.failed, "command": self.example.command}
        return self.cause.to_json() | more


def shares_of(result: Result) -> list[Cause]:
    """A result that names no cause, as in an early report, is its own cause."""
    if result.shares or not result.leaks:
        return result.shares
    holder = "; ".join(result.holders)
    amounts = result.amounts()
    return [Cause(result.nodeid, "test", amounts, holder, holder, result.origins, result.baseline)]


def gather(results: Iterable[Result]) -> list[Shared]:
    """Worst first."""
    found: dict[str, Shared] = {}
    sizes: dict[tuple[str, str], float] = {}  # by cause and test
    for result in results:
        for share in shares_of(result):
            shared = found.setdefault(share.id, Shared(share, result))
            known = shared.cause
            size = sizes[share.id, result.nodeid] = sum(share.amounts.values())
            ratio = (size + 1) / (sizes[share.id, shared.example.nodeid] + 1)
            if ratio > _ALIKE or (ratio > 1 / _ALIKE and result.runs > shared.example.runs):
                shared.example, shared.cause = result, share
            amounts = {
                what: max(known.amounts.get(what, 0), share.amounts.get(what, 0))
                for what in known.amounts | share.amounts
            }
            judged = [one.baseline for one in (known, share) if not one.ignored]
            states = [state for state in _STATES if state in judged]
            ignored = known.ignored and share.ignored
            baseline = next(iter(states), None)
            names = list(dict.fromkeys(known.names + share.names))
            shared.cause = replace(
                shared.cause, amounts=amounts, baseline=baseline, ignored=ignored, names=names
            )
            shared.cause.renamed_from = sorted({*known.renamed_from, *share.renamed_from})
            shared.cause.stored_at = shared.cause.stored_at or known.stored_at or share.stored_at
            shared.cause.confirmed = known.confirmed or share.confirmed
            shared.cause.ranks = (
                known.ranks and share.ranks and sorted({*known.ranks, *share.ranks})
            )
            shared.tests.append(result.nodeid)
            shared.failed |= result.failed and not share.accepted
    for name, shared in found.items():
        worst = sizes[name, shared.example.nodeid]
        order = {test: min(sizes[name, test] * _ALIKE, worst) for test in shared.tests}
        shared.tests.sort(key=order.__getitem__, reverse=True)
    return sorted(found.values(), key=lambda shared: shared.cause.rank())
