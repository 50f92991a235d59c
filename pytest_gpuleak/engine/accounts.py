"""Sharing out each series' growth among its causes, and judging each cause apart."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from pytest_gpuleak.engine import trend
from pytest_gpuleak.engine.filling import Filling, Phase
from pytest_gpuleak.engine.layers import Role, Series
from pytest_gpuleak.engine.recording import Recording
from pytest_gpuleak.engine.trend import Shape, Trend
from pytest_gpuleak.explain.evidence import Container, Site
from pytest_gpuleak.meters.base import HEAP, Layer
from pytest_gpuleak.settings import Settings

RUNS_TO_FILL = 400  # a cache that fills within so many runs is no leak, however large
_WEIGHING_ERROR = 0.15  # of a container's weight, which is an estimate
_SCATTERS = 3  # the few traced runs may differ from the usual run by so many deviations
_FAR_ABOVE = 4  # times: the traced runs are very seldom so much lighter than all others
_FAVOUR = 4  # a known function leads, unless another allocated so many times as much
_FEWEST_TO_FIT = 3  # runs


class Standing(Enum):
    LEAK = auto()
    PENDING = auto()  # it may yet let go
    BOUNDED = auto()
    TOOL = auto()


@dataclass(eq=False)
class Share:
    """One cause's part in the growth of one series."""

    id: str
    per_run: float
    counted: float = 0  # the part of it that was seen to pile up, and not only inferred
    filling: Filling | None = None
    site: Site | None = None
    standing: Standing = Standing.LEAK

    @property
    def container(self) -> Container | None:
        return self.filling.container if self.filling else None

    @property
    def known_as(self) -> str:
        return self.site.known_as if self.site else self.id


@dataclass(eq=False)
class Account:
    """A series that moves, with its trend and the shares that explain it."""

    series: Series
    trend: Trend
    shares: list[Share] = field(default_factory=list)
    unheld: float = 0  # growth per run that no container explains

    def total(self, *standings: Standing) -> float:
        return sum(share.per_run for share in self.shares if share.standing in standings)

    @property
    def key(self) -> str:
        """Where no exact meter covers the heap, its objects show in the resident set."""
        series = self.series
        stands_in = series.role is Role.COARSE and series.channel.layer is Layer.SYSTEM
        return HEAP if stands_in and series.channel.api == HEAP else series.channel.key

    @property
    def falls(self) -> bool:
        return self.trend.least_step < -self.series.allowed

    @property
    def wanders(self) -> bool:
        """The resident set moves by itself, so beside exact meters it must be steady to count."""
        return self.series.role is Role.BACKSTOP and self.trend.shape is not Shape.STEADY

    @property
    def piles_up(self) -> bool:
        """Whether survivors were counted piling up, and the counters do not contradict it."""
        leaking = [share for share in self.shares if share.standing is Standing.LEAK]
        counted = sum(share.counted for share in leaking)
        agrees = self.fills_a_buffer or self.trend.at_most >= counted / 2
        return counted > self.series.allowed and agrees

    @property
    def fills_a_buffer(self) -> bool:
        """A buffer reserves ahead, so the counters can be still while it fills."""
        return any(
            share.container and share.container.in_place and share.counted > self.series.allowed
            for share in self.shares
            if share.standing is Standing.LEAK
        )

    @property
    def leaks(self) -> bool:
        steady = self.trend.shape is Shape.STEADY
        return self.piles_up or (steady and self.total(Standing.LEAK) > self.series.allowed)

    @property
    def is_settled(self) -> bool:
        """Whether it is level, or all its growth has a harmless cause."""
        open_ = self.total(Standing.LEAK, Standing.PENDING)
        harmless = self.total(Standing.BOUNDED, Standing.TOOL)
        explained = (
            harmless > self.series.allowed / 4 and open_ + self.unheld <= self.series.allowed
        )
        return not self.leaks and (explained or self.trend.shape is Shape.LEVEL)


def _trend(series: Series, start: int, recording: Recording, final: bool) -> Trend:
    if recording.measured - start < _FEWEST_TO_FIT:
        start = 0
    found = trend.fit(series.own[start:], series.allowed, final)
    if series.own is not series.raw:  # a remainder also grows when the part taken from it shrinks
        whole = trend.fit(series.raw[start:], series.allowed, final)
        found = whole if whole.shape is Shape.LEVEL else found
    piled_up = (recording.python_per_run or 0) > series.allowed
    if found.shape is Shape.LEVEL and series.from_blocks and piled_up and not final:
        found = found._replace(shape=Shape.UNCLEAR)  # the blocks that went may have been tiny
    grown = min(samples[-1] - samples[0] for samples in (series.own, series.raw))
    if found.shape is not Shape.STEADY and grown >= recording.runaway / 2 > 0:
        return Trend(Shape.STEADY, grown / recording.measured)  # there is no time to make sure
    return found._replace(fitted_from=found.fitted_from + start)


def _may_own(filling: Filling, account: Account) -> bool:
    names = (account.series.channel.kind, account.key)
    return filling.phase is not Phase.STOPPED and any(n in filling.container.may_own for n in names)


def _margin(account: Account) -> float:
    """By how much the containers' weights may fall short of what they really gain."""
    weighed, found = account.total(*Standing), account.trend
    if weighed <= account.series.allowed / 4:
        return 0
    # Entries of random sizes make uneven steps. So do swings, but those also make falls. And if
    # every step is far above what was weighed, the entries are not what makes them.
    of_entries = not account.falls and found.least_step <= _FAR_ABOVE * weighed
    scatter = _SCATTERS * (found.scatter if of_entries else min(found.scatter, weighed))
    return _WEIGHING_ERROR * (1 + account.series.rounds_up) * weighed + scatter


def _share_of(account: Account, filling: Filling) -> Share:
    for share in account.shares:
        if share.filling is filling:
            return share
    account.shares.append(Share(filling.container.id, 0, filling=filling))
    return account.shares[-1]


def sites_explain(sites: Sequence[Site], unheld: float) -> bool:
    """Whether they cover half of it, or a tenth with objects that may own the rest."""
    return sum(site.per_run * (5 if site.opaque else 1) for site in sites) >= unheld / 2


def _add_sites(account: Account, recording: Recording) -> None:
    """Put the growth that nothing holds on the functions that allocated it."""
    unheld, allowed = account.unheld, account.series.allowed
    sites = [site for site in recording.sites if site.key == account.key]
    # A full native cache's new blocks replace unseen ones, and are too large to be the leak.
    possible = [site for site in sites if site.per_run <= 1.5 * unheld]
    sites = possible if sum(site.per_run for site in possible) >= unheld / 2 else sites
    if not sites_explain(sites, unheld / 2):
        sites = []
    sites.sort(key=lambda s: -s.per_run * (_FAVOUR if s.known_as in recording.known else 1))
    if sites and sites[0].opaque:  # whatever else is held natively is taken to be theirs
        sites = sites[:1]
    sites = sites[:1] + [site for site in sites[1:] if site.per_run > max(allowed, unheld / 10)]
    known = any(site.known_as in recording.known for site in sites[:1])
    if account.trend.shape is not Shape.STEADY and not known:
        return
    for site in sites:
        part = unheld * site.per_run / sum(other.per_run for other in sites)
        account.shares.append(Share(site.id, part, min(part, site.per_run) * known, site=site))
    if not sites:
        account.shares.append(Share(recording.name, unheld))


def open_account(
    series: Series, fillings: Sequence[Filling], recording: Recording, final: bool
) -> Account:
    """Explain a series' growth: by what was weighed, then by what may be, and the rest by sites."""
    account = Account(series, Trend(Shape.UNCLEAR, 0))
    names = (series.channel.kind, account.key)
    stops = [
        filling.stopped_at
        for filling in fillings
        if filling.container.per_run.get(account.key, 0) > series.allowed / 4
        or any(name in filling.container.may_own for name in names)
    ]
    account.trend = _trend(series, max(stops, default=0), recording, final)
    for filling in fillings:
        if weighed := filling.bytes_per_run(account.key):
            account.shares.append(Share(filling.container.id, weighed, weighed, filling))
    rate = account.trend.per_run
    rest = rate - account.total(*Standing)
    if rest < 0 and account.trend.shape is Shape.STEADY:  # the counters know better
        for share in account.shares:
            share.per_run *= rate / (rate - rest)
    for filling in fillings:
        fits = not filling.container.largest_entry or _may_own(filling, account)
        if fits and (taken := min(rest, filling.at_most_per_run(account.key))) > 0:
            _share_of(account, filling).per_run += taken
            rest -= taken
    owners = [f for f in fillings if _may_own(f, account) and not f.container.largest_entry]
    if owners and rest > 0:
        _share_of(account, max(owners, key=lambda f: f.container.opaque)).per_run += rest
    elif rest > _margin(account):
        account.unheld = rest
        if rest > series.allowed or not account.shares:
            _add_sites(account, recording)
    elif rest > 0 and account.trend.shape is Shape.STEADY:
        max(account.shares, key=lambda share: share.per_run).per_run += rest
    return account


def memory_per_run(filling: Filling, accounts: Sequence[Account]) -> float:
    """The bytes that a container adds in each run, on host and device. Address space is free."""
    exact, coarse = 0.0, 0.0
    for account in accounts:
        channel = account.series.channel
        size = sum(share.per_run for share in account.shares if share.filling is filling)
        if channel.unit == "bytes" and account.series.role is Role.EXACT:
            exact += size
        elif channel.layer is Layer.SYSTEM and not account.wanders:
            coarse = max(coarse, size)
    return exact + coarse


def _runs_to_fill(filling: Filling) -> float:
    """From empty. Without a known limit, to its length by now."""
    container = filling.container
    entries = container.limit or max(container.lengths, default=0)
    return entries / (filling.gain or container.intake or 1)


def soonest(filling: Filling, fillings: Sequence[Filling]) -> Filling:
    """A library's native memory may be any of its caches', so assume the one that fills first."""
    library = filling.container.library if filling.container.opaque else None
    others = (
        other
        for other in fillings
        if library and other.container.library == library
        if other.container.opaque and other.container.limit and other.phase is not Phase.STOPPED
        if other.runs_to_go  # else it has passed its limit, and the growth goes on
    )
    return min([filling, *others], key=_runs_to_fill)


def size_when_full(
    filling: Filling, fillings: Sequence[Filling], accounts: Sequence[Account]
) -> float:
    return memory_per_run(filling, accounts) * _runs_to_fill(soonest(filling, fillings))


def standing(
    filling: Filling,
    fillings: Sequence[Filling],
    accounts: Sequence[Account],
    recording: Recording,
    settings: Settings,
) -> Standing:
    container = filling.container
    if container.policy == "tool":
        return Standing.TOOL
    if container.policy == "emptied" or filling.phase in (Phase.EMPTIED, Phase.STOPPED):
        return Standing.BOUNDED
    if container.policy == "keeps":
        slows = filling.phase is Phase.SLOWING or recording.known.get(container.id) == "undecided"
        return Standing.PENDING if slows else Standing.LEAK
    if container.policy == "teardown":
        return Standing.PENDING
    to_go = soonest(filling, fillings).runs_to_go if container.limit else 0
    too_large = size_when_full(filling, fillings, accounts) > settings.max_cache
    if too_large and recording.measured + to_go > RUNS_TO_FILL:
        return Standing.LEAK
    if container.policy == "limited":
        return Standing.BOUNDED
    if container.limit:  # read from its code, which may fail to keep to it
        overflows = max(container.lengths, default=0) > 2 * container.limit
        return Standing.LEAK if overflows else Standing.BOUNDED
    known = {"bounded": Standing.BOUNDED, "leak": Standing.LEAK, "accepted": Standing.LEAK}
    return known.get(recording.known.get(container.id, ""), Standing.PENDING)
