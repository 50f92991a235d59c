"""A recording, worked out as far as the decision's rules need it."""

from __future__ import annotations

from functools import cached_property

from pytest_gpuleak.engine import accounts, filling, layers, side_effects
from pytest_gpuleak.engine.accounts import RUNS_TO_FILL, Account, Share, Standing
from pytest_gpuleak.engine.filling import Filling, Phase
from pytest_gpuleak.engine.layers import Role, Series
from pytest_gpuleak.engine.recording import Recording
from pytest_gpuleak.engine.trend import Shape
from pytest_gpuleak.meters.base import HEAP, Layer
from pytest_gpuleak.settings import Settings

SLOW_SECONDS = 0.25  # a run that takes longer is worth saving
_PATIENCE, _PATIENCE_IF_SLOW = 6, 3  # still runs asked for after a move
# Unless `max_runs` is set, these many are made to outlast a cache that states no limit. Native
# ones take up to 4,096 entries, and hand-written ones are expected to take up to 8,192.
_RUNS_FOR_NATIVE_CACHES, _RUNS_FOR_EVICTION = 5_000, 10_000


class Case:
    """Derived facts, each computed once and only when a rule asks for it."""

    def __init__(self, recording: Recording, settings: Settings) -> None:
        self.recording, self.settings = recording, settings
        self.measured = recording.measured
        self.is_slow = recording.seconds_per_run > SLOW_SECONDS
        self.patience = _PATIENCE_IF_SLOW if self.is_slow else _PATIENCE
        self._at_limit = self.measured >= (settings.runs or settings.max_runs)
        self._may_be_final = self._at_limit or recording.stop is not None

    @cached_property
    def series(self) -> list[Series]:
        """The most exact first."""
        recording = self.recording
        samples = layers.in_bytes(recording.samples, recording.python_per_run)
        return layers.compose(samples, self.settings, self.patience)

    @cached_property
    def fillings(self) -> list[Filling]:
        return [filling.assess(c, self.measured, self.patience) for c in self.recording.containers]

    @cached_property
    def moving(self) -> list[Series]:
        """Those that are not still, and the heap while a buffer fills what it has reserved."""
        buffers = [
            f for f in self.fillings if f.container.in_place and f.container.policy == "keeps"
        ]
        filled = sum(buffer.bytes_per_run(HEAP) for buffer in buffers)
        return [
            series
            for series in self.series
            if not series.is_still(self.patience)
            or (series.channel.is_live_heap and filled > series.allowed)
        ]

    @cached_property
    def accounts(self) -> list[Account]:
        """One for each moving series that no more exact one explains. Reserves have none."""
        recording, final = self.recording, self._may_be_final
        found: list[Account] = []
        growing: list[tuple[Series, float]] = []
        for series in self.moving:
            account = accounts.open_account(series, self.fillings, recording, final)
            shape, rate = account.trend.shape, account.trend.per_run
            if series.role is Role.RESERVE:
                if shape is not Shape.LEVEL:
                    growing.append((series, rate))
            elif not layers.is_explained(series, rate, growing, shape is Shape.STEADY):
                found.append(account)
                if shape is Shape.STEADY or (
                    series.role is Role.EXACT and shape is not Shape.LEVEL
                ):
                    growing.append((series, rate))
        self._growing = growing
        for share in (share for account in found for share in account.shares):
            if share.filling:
                share.standing = accounts.standing(
                    share.filling, self.fillings, found, recording, self.settings
                )
            elif self._stopped_elsewhere(share):
                share.standing = Standing.BOUNDED
        for account in found:
            self._join_library_parts(account)
            if any(not s.filling and s.standing is Standing.BOUNDED for s in account.shares):
                account.unheld = 0
        return side_effects.without(found)

    def _join_library_parts(self, account: Account) -> None:
        """A library's native memory cannot be split among its containers, so they are one cause."""
        leaks = [(s, s.container) for s in account.shares if s.standing is Standing.LEAK]
        for library in sorted({c.library for _, c in leaks if c and c.library and c.opaque}):
            parts = [(share, c) for share, c in leaks if c and c.library == library]
            leader, _ = max(parts, key=lambda p: (not self.is_new(p[0]), p[1].opaque))
            for share in (share for share, _ in parts if share is not leader):
                leader.per_run += share.per_run
                leader.counted += share.counted
                account.shares.remove(share)

    def _stopped_elsewhere(self, share: Share) -> bool:
        long_run, known = self.recording.long_run, self.recording.known.get(share.known_as)
        return known == "bounded" or bool(long_run and long_run.outcome == "stopped")

    @cached_property
    def growing_pools(self) -> list[tuple[Series, float]]:
        """Reserves that grow while their pool's live bytes do not, each with its rate."""
        live = {a.series.channel.meter for a in self.accounts if a.trend.shape is not Shape.LEVEL}
        pools = (entry for entry in self._growing if entry[0].role is Role.RESERVE)
        return [(series, rate) for series, rate in pools if series.channel.meter not in live]

    @cached_property
    def leaking(self) -> list[Account]:
        return [account for account in self.accounts if account.leaks]

    @cached_property
    def undecided(self) -> list[Account]:
        """The resident set wanders by itself, so it must be steady to count at all."""
        return [
            account
            for account in self.accounts
            if not (account.leaks or account.is_settled or account.series.role is Role.BACKSTOP)
        ]

    def shares(self, standing: Standing, among: list[Account]) -> list[Share]:
        """Those large enough to matter by themselves, and the largest of each account."""
        found = []
        for account in among:
            mine = [share for share in account.shares if share.standing is standing]
            if sum(share.per_run for share in mine) > account.series.allowed:
                largest = max(mine, key=lambda share: share.per_run)
                found += [s for s in mine if s is largest or s.per_run > account.series.allowed]
        return found

    def is_new(self, share: Share) -> bool:
        """Whether it has yet to be confirmed. A cache that was harmless so far has to be."""
        known = self.recording.known.get(share.known_as)
        return known is None or (
            share.standing is Standing.LEAK and known not in ("leak", "accepted")
        )

    @cached_property
    def may_be_a_native_cache(self) -> bool:
        """Whether host memory that nothing holds grows so slowly that a cache could be filling."""
        on_host = [account for account in self.accounts if account.series.channel.api == HEAP]
        unheld = [a for a in on_host if a.unheld > a.series.allowed and not a.is_settled]
        new = any(self.is_new(s) for a in unheld for s in a.shares if not s.filling)
        resident = [
            s.raw for s in self.series if s.channel.api == HEAP and s.channel.layer is Layer.SYSTEM
        ]
        grown = max((samples[-1] - samples[0] for samples in resident), default=0)
        fits = grown * max(1, RUNS_TO_FILL / max(self.measured, 1)) <= self.settings.max_cache
        unsure = any(a.trend.shape is not Shape.STEADY for a in unheld) and not self.leaking
        return (new or unsure) and fits and self.recording.searched and self.settings.may_run_long

    @cached_property
    def run_limit(self) -> int:
        settings = self.settings
        if self._at_limit and settings.may_run_long and self.moving:
            waiting = [s for s in self.shares(Standing.PENDING, self.accounts) if self.is_new(s)]
            if any(s.container and s.container.policy == "evicts" for s in waiting):
                return _RUNS_FOR_EVICTION
            if self.recording.alone and self.may_be_a_native_cache:
                return _RUNS_FOR_NATIVE_CACHES
        return settings.runs or settings.max_runs

    @property
    def ended(self) -> bool:
        """Whether no measured run can follow."""
        return self.recording.stop is not None or self.measured >= self.run_limit

    @property
    def why_ended(self) -> str:
        if self.recording.stop:
            return self.recording.stop.value
        return "the runs asked for" if self.settings.runs else "the most runs allowed"

    def stops_soon(self, found: Filling) -> bool:
        """Whether a cache will be full, and seen to be, within the runs and the time left."""
        runs = found.runs_to_go + self.patience
        recording = self.recording
        return (
            found.phase in (Phase.GAINING, Phase.TURNING)
            and self.measured + runs <= self.settings.max_runs
            and runs * recording.seconds_per_run <= recording.seconds_left
        )
