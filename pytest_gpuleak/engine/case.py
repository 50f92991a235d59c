"""A recording, worked out as far as the plan and the verdict need it."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property

from pytest_gpuleak.engine import accounts, layers, lengths, trend
from pytest_gpuleak.engine.accounts import Account, Share, Standing
from pytest_gpuleak.engine.layers import Role, Series
from pytest_gpuleak.engine.recording import Recording, Stop
from pytest_gpuleak.engine.trend import Shape
from pytest_gpuleak.explain.holder import Holder
from pytest_gpuleak.explain.tracing import ROUNDS
from pytest_gpuleak.meters.base import HEAP, Layer
from pytest_gpuleak.settings import Settings
from pytest_gpuleak.units import KIB

SLOW_SECONDS = 0.25  # a run that takes longer is worth saving
RUNS_TO_FILL = 400  # a cache that fills within so many runs is no leak, however large
_PATIENCE, _PATIENCE_IF_SLOW = 6, 3  # still runs asked for after a move
_RUNS_WORTH_WAITING_FOR = 4  # within max_time: fewer would outlast hardly any cache
_RUNS_TO_TRACE = 4  # the time that two traced runs take, with one to spare
MOST_RUNS_IN_A_ROUND = 8  # of tracing, for a leak on every few calls
_RUNS_FOR_RSS = 48  # a leak first fills memory that is resident already
# Host bytes that come with a leak on a device: as many as it has, but within these bounds.
_LEAST_ON_HOST, _MOST_ON_HOST = 16 * KIB, 256 * KIB


class Case:
    """Derived facts, each computed once and only when it is asked for."""

    def __init__(self, recording: Recording, settings: Settings) -> None:
        self.recording, self.settings = recording, settings
        self.measured = recording.measured
        self.is_slow = recording.seconds_per_run > SLOW_SECONDS
        patience = _PATIENCE_IF_SLOW if self.is_slow else _PATIENCE
        self.patience = max(patience, recording.runs_to_drain)
        self.at_limit = self.measured >= settings.most_runs
        self.is_traced = recording.surveyed_at is not None
        # A safety stop after so few runs may be due to frees that come late.
        self.is_sudden = recording.stop is Stop.SAFETY and not self.is_traced
        self.is_last_chance = recording.seconds_left < _RUNS_TO_TRACE * recording.seconds_per_run
        self.runs_seen = self.measured + ROUNDS * self.is_traced
        self.ended = self.at_limit or recording.stop is not None
        self.why_ended = recording.stop.value if recording.stop else "the limit on runs"
        self.bystanders = [holder for holder in recording.holders if holder.by_clock]
        self._courses = {id(h): lengths.course(h, self.patience) for h in recording.holders}

    def course(self, holder: Holder) -> lengths.Course:
        return self._courses.get(id(holder), lengths.Course(0))

    @property
    def has_no_meter(self) -> bool:
        """A device-wide figure does not count."""
        return all(channel.layer is Layer.SHARED for channel in self.recording.samples)

    def _kept_nothing(self, every: list[Series], part: float = 1) -> bool:
        """Whether no meter moved between two samples, by more than this part of its threshold."""
        is_blind = layers.has_coarse_heap(self.recording.samples) or self.is_buffered
        if not every or is_blind or self.recording.stop is Stop.FAILURE:
            return False
        return all(one.stayed(part) for one in every)

    @cached_property
    def one_run_kept_nothing(self) -> bool:
        """With --gpuleak-fast, the test's own run or its first repeat moved no meter."""
        is_early = self.recording.fast and self.measured < 2
        return is_early and self._kept_nothing(self.series if self.measured else self.first_run)

    @cached_property
    def two_runs_kept_nothing(self) -> bool:
        """The test's own run and its first repeat."""
        recording = self.recording
        return (
            self.measured == recording.runs_before == 1
            and not (self.settings.is_min_runs_given or recording.coarse_bytes)
            and self._kept_nothing(self.first_run)
            and self._kept_nothing(self.series, part=1 / 2)
        )

    @property
    def is_hurried(self) -> bool:
        """Whether runs are so dear that the traced ones must count among the fewest."""
        recording = self.recording
        is_dear = recording.seconds_per_run * _RUNS_WORTH_WAITING_FOR >= self.settings.max_time
        return (is_dear or recording.is_suspected) and not self.settings.is_min_runs_given

    @property
    def has_too_few_runs(self) -> bool:
        settings, recording, fewest = self.settings, self.recording, self.settings.fewest_runs
        if layers.has_coarse_heap(recording.samples) and not settings.runs:
            affordable = int(SLOW_SECONDS / (recording.seconds_per_run + 1e-6))
            fewest = max(fewest, min(_RUNS_FOR_RSS, affordable, settings.max_runs))
        return self.runs_seen < fewest and not recording.runaway

    @cached_property
    def series(self) -> list[Series]:
        """The most exact first."""
        samples = layers.in_bytes(self.recording.samples, self.recording.traced_per_run)
        return layers.compose(samples, self.settings, self.patience)

    @cached_property
    def first_run(self) -> list[Series]:
        return layers.compose(layers.in_bytes(self.recording.first_run, None), self.settings, 1)

    @property
    def is_buffered(self) -> bool:
        """A buffer reserves ahead, so the counters can be still while it fills."""
        rates = (
            holder.per_run[HEAP] * (holder.lengths[-1] - holder.lengths[-2]) / holder.intake
            for holder in self.recording.holders
            if holder.in_place and holder.lengths[1:]
        )
        return sum(rates) > self.settings.host_threshold

    @cached_property
    def moving(self) -> list[Series]:
        buffered = [one for one in self.series if one.channel.is_live_heap and self.is_buffered]
        return [one for one in self.series if one in buffered or not one.is_still(self.patience)]

    @cached_property
    def _opened(self) -> list[Account]:
        """One for each moving series that no more exact one explains."""
        found: list[Account] = []
        growing: list[tuple[Series, float]] = []
        for series in self.moving:
            account = accounts.open_account(series, self.recording, self.course, self.ended)
            shape, rate = account.trend.shape, account.trend.per_run
            if not layers.is_explained(series, rate, growing, shape is Shape.STEADY):
                found.append(account)
                is_exact = series.role in (Role.EXACT, Role.RESERVE)
                if shape is Shape.STEADY or (is_exact and shape is not Shape.LEVEL):
                    growing.append((series, rate))
        return found

    @cached_property
    def growing_pools(self) -> list[Account]:
        """Reserves that grow while their pool's live bytes do not."""
        growing = [account for account in self._opened if account.trend.shape is not Shape.LEVEL]
        live = {a.series.channel.meter for a in growing if a.series.role is not Role.RESERVE}
        return [account for account in growing if account.series.channel.meter not in live]

    @cached_property
    def accounts(self) -> list[Account]:
        """Those that are judged, with a standing for each share. The most exact come first."""
        found: list[Account] = []
        for account in self._opened:
            for share in account.shares:
                share.standing = self._standing(share.holder)
            is_judged = account.series.role is not Role.RESERVE or self._is_runaway_pool(account)
            if is_judged and not _comes_with(account, found):
                found.append(account)
        return found

    def _is_runaway_pool(self, account: Account) -> bool:
        own, warmup = account.series.own, account.series.channel.warmup
        is_warm = self.measured > warmup or self.recording.stop in (Stop.SAFETY, Stop.ALLOWANCE)
        is_large = own[-1] - own[0] > self.settings.max_cache
        return is_warm and is_large and account in self.growing_pools

    @property
    def companions(self) -> list[Account]:
        """Those that only come with growth elsewhere."""
        return [account for account in self._opened if account not in self.accounts]

    @property
    def runs_per_rise(self) -> int:
        """A round of tracing must be so long, to take in one rise of the most exact series."""
        most_exact = self.accounts[0].series.own if self.accounts else ()
        return min(trend.runs_per_rise(most_exact), MOST_RUNS_IN_A_ROUND)

    def runs_to_go(self, holder: Holder) -> float:
        """Until it is full, or has replaced each entry that it had when it was full."""
        course = self.course(holder)
        if course.stopped_since is not None:
            return holder.lengths[-1] / holder.intake - course.stopped_since
        return (holder.limit - max(holder.lengths, default=0)) / (course.gain or 1)

    @cached_property
    def taken_by_handles(self) -> float:
        """Device bytes per run that only the driver's figure shows, as of a module's constants."""
        drivers = (s for s in self.moving if (s.channel.kind, s.role) == ("device", Role.COARSE))
        fits = (trend.fit(series.own, series.allowed, final=True) for series in drivers)
        return max((fit.per_run for fit in fits if fit.shape is Shape.STEADY), default=0)

    def size_when_full(self, holder: Holder) -> float:
        """On host and device. Address space is free."""
        mine = [(a.series, s.per_run) for a in self._opened for s in a.shares if s.holder is holder]
        real = [(s, n) for s, n in mine if s.role is Role.EXACT or s.channel.layer is Layer.SYSTEM]
        per_run = sum(n for s, n in real if s.channel.unit == "bytes")
        per_run = per_run or holder.per_run.get(HEAP, 0)
        per_run += self.taken_by_handles * any(s.channel.kind == "handles" for s, _ in real)
        return per_run * holder.limit / (self.course(holder).gain or holder.intake or 1)

    def cache_beside(self, holder: Holder) -> Holder | None:
        """A cache that fills from the same line may own memory that no pointer shows."""
        caches = (
            other
            for other in self.recording.holders
            if self.course(other).gains and self.runs_to_go(other) > 0
            if self.measured * self.course(other).gain < 2 * other.limit  # else it has been full
            if set(holder.lines) <= set(other.lines) and other.lines and holder.state != "held"
        )
        return min(caches, key=self.runs_to_go, default=None)

    def _standing(self, holder: Holder) -> Standing:
        course, to_go = self.course(holder), self.runs_to_go(holder)
        if holder.bound == "tool" or (holder.state == "cache" and not holder.limit):
            return Standing.BOUNDED
        if course.stopped_since is not None:  # it gets no longer, and yet memory grows
            return Standing.LEAK if to_go < -2 * self.patience else Standing.PENDING
        if holder.bound == "enforced":
            is_late = self.measured + to_go > RUNS_TO_FILL
            is_too_large = is_late and self.size_when_full(holder) > self.settings.max_cache
            return Standing.LEAK if is_too_large or to_go < -self.patience else Standing.BOUNDED
        may_stop = holder.bound == "teardown" or course.is_slowing or self.cache_beside(holder)
        is_open = may_stop or self.recording.known.get(holder.known_as) == "undecided"
        return Standing.PENDING if is_open else Standing.LEAK

    @cached_property
    def leaking(self) -> list[Account]:
        return [account for account in self.accounts if account.leaks]

    @property
    def is_counted(self) -> bool:
        """Whether containers' lengths show all that leaks."""
        return all(share.is_counted for share in self.shares(Standing.LEAK, self.leaking))

    @property
    def is_in_doubt(self) -> bool:
        """Whether what may leak is only on the host, where the samples cannot be trusted."""
        kinds = {account.series.channel.kind for account in self.leaking or self.undecided}
        return self.recording.doubt is not None and kinds == {"host"}

    @cached_property
    def undecided(self) -> list[Account]:
        open_ = (account for account in self.accounts if not (account.leaks or account.is_settled))
        return [account for account in open_ if not self._only_turns_over(account.series)]

    def _only_turns_over(self, series: Series) -> bool:
        """Nothing piled up in the traced runs, and one fall has been as large as all its gain."""
        traced = self.recording.traced_per_run
        is_empty = traced is not None and traced <= series.allowed and series.channel.is_live_heap
        fall, gain = -min(trend.steps_of(series.own)), series.own[-1] - series.own[0]
        return is_empty and not series.from_blocks and max(gain, series.allowed) < fall

    def shares(self, standing: Standing, among: Iterable[Account]) -> list[Share]:
        """Those large enough to matter by themselves, and the largest of each account."""
        found = []
        for account in among:
            mine = [share for share in account.shares if share.standing is standing]
            if sum(share.per_run for share in mine) > account.series.allowed:
                largest = max(mine, key=lambda share: share.per_run)
                found += [s for s in mine if s is largest or s.per_run > account.series.allowed]
        return found

    @cached_property
    def new_leaks(self) -> list[Holder]:
        """Those of which no part is confirmed or accepted yet."""
        known = self.recording.known
        holders = [share.holder for share in self.shares(Standing.LEAK, self.leaking)]
        members = (*holders, *(h for h in self.recording.holders if h.state == "held"))
        settled = {h.group for h in members if known.get(h.known_as) in ("leak", "accepted")}
        return [holder for holder in holders if holder.group not in settled]

    @cached_property
    def pending(self) -> list[Holder]:
        """The largest first."""
        shares = self.shares(Standing.PENDING, self.undecided)
        return [share.holder for share in sorted(shares, key=lambda share: -share.per_run)]

    @property
    def grown(self) -> int:
        """The most that one series has gained."""
        return max((a.series.own[-1] - a.series.own[0] for a in self.accounts), default=0)

    @property
    def creeps(self) -> bool:
        """Whether the heap rose in every run, by too little to count."""
        heaps = (series for series in self.series if series.channel.is_live_heap)
        return any(min(trend.steps_of(series.own), default=0) > 0 for series in heaps)


def _comes_with(account: Account, exact: list[Account]) -> bool:
    """Whether it is only what growth on a more exact series brings: wrappers, a driver's records,
    its rounding, or the handles that come with memory. A container of its own is never that."""
    channel = account.series.channel
    leaks = [a for a in exact if a.leaks and a.series.channel.kind != "host"]
    groups = {share.holder.group for leak in leaks for share in leak.shares}
    if any(
        share.is_counted and share.per_run > account.series.allowed
        for share in account.shares
        if share.standing is Standing.LEAK and share.holder.group not in groups
    ):
        return False
    sizes = [a for a in exact if a.series.channel.kind in ("device", "pinned")]
    size = sum(leak.total(Standing.LEAK) for leak in leaks if leak in sizes)
    if channel.incidental:
        return size > 0 or any(other.total(Standing.BOUNDED) for other in sizes)
    if account.series.role is not Role.EXACT:
        return size > 0 and account.trend.per_run <= channel.granule
    most = min(max(size, _LEAST_ON_HOST), _MOST_ON_HOST)
    return channel.api == HEAP and bool(leaks) and account.trend.per_run <= most
