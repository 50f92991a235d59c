"""One test's check on all ranks. Each runs the test whenever any of them needs a run."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from typing import Any

import pytest

from pytest_gpuleak import garbage
from pytest_gpuleak.checking.repeats import RankGroup, Vote
from pytest_gpuleak.model import Result
from pytest_gpuleak.ranks import crew, launchers, merging
from pytest_gpuleak.ranks.crew import ApartError, Crew
from pytest_gpuleak.report.text import printable
from pytest_gpuleak.settings import Settings

NO_CHANNEL = "ranks hang if they repeat unequally: fix the count with --gpuleak-runs"
_SECONDS_TO_COLLECT = 600
_TIMES_FOR_THE_OWN_RUN, _SECONDS_TO_SEARCH = 30, 60


class Ranks:
    """This process's place among others, if there are any."""

    def __init__(self, log: int) -> None:
        self.are_several, self._log = launchers.rank() is not None, log
        self.crew: Crew | None = None
        self._why_not = NO_CHANNEL if self.are_several else None

    @property
    def apart(self) -> str | None:
        """Why they cannot agree on a test's runs."""
        return self.crew.apart if self.crew else self._why_not

    def assemble(self, tests: Iterable[str]) -> None:
        """`tests` are those that this rank is to check."""
        digest = hashlib.sha256("\n".join(tests).encode(errors="replace")).hexdigest()
        try:
            if joined := crew.join(self._log, _SECONDS_TO_COLLECT):
                if len(set(joined.exchange("its first test", digest, _SECONDS_TO_COLLECT))) > 1:
                    joined.apart = (
                        "the ranks have different tests, or have them in different orders"
                    )
                self.crew = joined
                garbage.leave_full_collections_to_the_caller()
        except (OSError, RuntimeError, ApartError) as error:
            self._why_not = f"{NO_CHANNEL} (they could not reach each other: {error!r})"

    def group(self, item: pytest.Item, given: Settings) -> RankGroup:
        return _Together(self.crew, item, given) if self.crew and not self.apart else RankGroup()

    def leave(self) -> None:
        if self.crew:
            self.crew.leave()


class _Together(RankGroup):
    """Once the ranks are out of step, its methods raise ApartError."""

    def __init__(self, joined: Crew, item: pytest.Item, given: Settings) -> None:
        self._crew, self._test, self._session = joined, item.nodeid, item.session
        self._longest = given.max_time

    def _exchange(self, occasion: str, own: object, seconds: float) -> list[Any]:
        try:
            return self._crew.exchange(f"{occasion} of {self._test}", own, seconds)
        except TimeoutError as error:
            self._crew.abort(str(error))
            raise ApartError(str(error)) from None

    def after_own_run(self, trouble: str | None) -> str | None:
        """If there can be repeats, all collect garbage together."""
        seconds = _TIMES_FOR_THE_OWN_RUN * max(self._longest, Settings.max_time)
        try:
            said = self._exchange(
                "the own run's end", [trouble, self._session.testsfailed], seconds
            )
        except ApartError as error:
            return trouble or f"was not repeated: {error}"
        most = self._session.config.getoption("maxfail")
        for rank, (_, failures) in enumerate(said):
            if most and failures >= most and not self._session.shouldfail:
                self._session.shouldfail = f"stopping with rank {rank}, after {failures} failures"
        troubles = [f"{theirs} on rank {rank}" for rank, (theirs, _) in enumerate(said) if theirs]
        if not troubles:
            garbage.collect_everything()
        return trouble or next(iter(troubles), None)

    def agree(self, own: Vote) -> Vote:
        self._longest = max(self._longest, own.seconds)
        seconds = self._longest + (0 if own.has_failed else _SECONDS_TO_SEARCH)
        if own.has_failed:  # now, as the others may never come
            self._crew.say(f"in {self._test}, {own.veto}")
        votes = [Vote._make(vote) for vote in self._exchange("the end of a repeat", own, seconds)]
        self._longest = max(vote.seconds for vote in votes)
        vetoes = [(not v.has_failed, v.was_blocked, r) for r, v in enumerate(votes) if v.veto]
        veto = "".join(f"on rank {r}, {votes[r].veto}" for *_, r in sorted(vetoes)[:1])
        if any(vote.was_blocked for vote in votes):
            # Messages may be under way that no rank will take, and later tests would get them.
            self._session.shouldfail = printable(f"gpuleak: in {self._test}, {veto}")
        return Vote(any(v.wants for v in votes), any(v.traced for v in votes), self._longest, veto)

    def one_result(self, own: Result, is_postponed: bool) -> tuple[Result, bool]:
        seconds = self._longest + _SECONDS_TO_SEARCH
        said = self._exchange("the verdict", [own.to_json(), is_postponed], seconds)
        results = [Result.from_json(data) for data, _ in said]
        return merging.merged(results), any(put_off for _, put_off in said)
