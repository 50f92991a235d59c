"""Sharing out each series' growth among its holders. The counters have the last word on totals."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from math import inf

from pytest_gpuleak.engine import trend
from pytest_gpuleak.engine.layers import Role, Series
from pytest_gpuleak.engine.lengths import Course
from pytest_gpuleak.engine.recording import Recording
from pytest_gpuleak.engine.trend import Shape, Trend
from pytest_gpuleak.explain.holder import Holder

_ERROR = 0.15  # by which later entries may outweigh those of the traced runs
_SCATTERS = 3  # the same in standard deviations, where entries vary in size
_FEWEST_TO_FIT = 3  # runs
_Courses = Callable[[Holder], Course]


class Standing(Enum):
    LEAK = auto()
    PENDING = auto()  # it may yet let go
    BOUNDED = auto()


@dataclass(eq=False)
class Share:
    """One holder's part in the growth of one series."""

    holder: Holder
    per_run: float
    is_counted: bool = False  # its length shows it, whatever the counters do
    standing: Standing = Standing.LEAK


@dataclass(eq=False)
class Account:
    """A series that moves."""

    series: Series
    trend: Trend
    rest: Trend  # of what the counted shares leave of it
    shares: list[Share] = field(default_factory=list)
    unseen: float = 0  # growth per run that no share explains, beyond the error of their weights

    def total(self, *standings: Standing) -> float:
        return sum(share.per_run for share in self.shares if share.standing in standings)

    @property
    def leaks(self) -> bool:
        """A container must be seen to gain, or else the counters to grow steadily."""
        proved = (
            share.per_run
            for share in self.shares
            if share.standing is Standing.LEAK
            if (self.trend if share.is_counted else self.rest).shape is Shape.STEADY
            or (share.is_counted and len(share.holder.lengths) > _FEWEST_TO_FIT)
        )
        return sum(proved) > self.series.allowed

    @property
    def is_settled(self) -> bool:
        """Whether all that grows is bounded. The resident set must be steady to count at all."""
        allowed, open_ = self.series.allowed, self.total(Standing.LEAK, Standing.PENDING)
        if (rest := self.rest).shape is Shape.LEVEL or self.series.role is Role.BACKSTOP:
            return open_ <= allowed
        # Another thread's entries are not in the rest, so they explain none of it.
        explained = sum(s.per_run for s in self.shares if not s.holder.by_clock) - open_
        at_most = rest.per_run - explained if rest.shape is Shape.STEADY else rest.at_most
        is_flat = at_most <= allowed and bool(self.shares)
        return open_ + self.unseen <= allowed and (explained > allowed / 4 or is_flat)


def _fit(samples: Sequence[int], start: int, allowed: float, final: bool) -> Trend:
    start = start if len(samples) - start > _FEWEST_TO_FIT else 0
    found = trend.fit(samples[start:], allowed, final)
    if trend.is_still(samples[start:], allowed, 2 * _FEWEST_TO_FIT):
        found = Trend(Shape.LEVEL, 0, 0) if start else found
    return found._replace(fitted_from=found.fitted_from + start)


def _trend(series: Series, recording: Recording, final: bool) -> Trend:
    """Where there is no time for a fit, runs that are alike are steady enough."""
    steps = trend.steps_of(series.own)
    traced = sum(series.amount_in(holder.per_run) for holder in recording.holders)
    if len(steps) < _FEWEST_TO_FIT and all(abs(step - traced) <= traced / 4 for step in steps):
        return Trend(Shape.STEADY, min(steps))
    grown = min(samples[-1] - samples[0] for samples in (series.own, series.raw))
    if grown >= recording.runaway / 2 > 0:
        return Trend(Shape.STEADY, grown / len(steps))
    return trend.fit(series.own, series.allowed, final)


def _less_entries(
    samples: Sequence[int], holder: Holder, per_entry: float, gain: float
) -> list[int]:
    """Before its first length, it is taken to have gained as it did afterwards."""
    earlier = len(samples) - len(holder.lengths)
    lengths = [holder.lengths[0] - gain * (earlier - run) for run in range(earlier)]
    pairs = zip(samples, [*lengths, *holder.lengths], strict=True)
    return [round(sample - per_entry * length) for sample, length in pairs]


def _hand_out(account: Account, claims: Sequence[tuple[Holder, float]], left: float) -> float:
    """Each gets the same part of its claim. Returns what is left."""
    if (claimed := sum(claim for _, claim in claims)) <= 0 or left <= 0:
        return left
    part = min(1, left / claimed)
    account.shares += (Share(holder, claim * part) for holder, claim in claims if claim)
    return left - claimed * part


def _share_rest(account: Account, others: list[Holder], course_of: _Courses) -> None:
    """Blocks that pile up outside any growing container may only have replaced older ones."""
    series, rest, gained = account.series, account.rest, account.total(*Standing)
    margin = _ERROR * (1 + series.rounds_up) * gained
    theirs = [share for share in account.shares if share.holder.by_clock]
    if any(share.holder.in_place for share in theirs):
        margin = inf  # no block showed what another thread's entries weigh
    elif rest.shape is not Shape.STEADY:
        margin += _SCATTERS * min(rest.scatter, gained - sum(share.per_run for share in theirs))

    def claims(*states: str, turning: bool = False) -> list[tuple[Holder, float]]:
        found = (h for h in others if h.state in states and bool(h.lengths) == turning)
        return [(holder, series.amount_in(holder.per_run)) for holder in found]

    left = rest.per_run
    if left <= margin and left < sum(n for _, n in claims("held", "cycle", "lost")) / 2:
        return
    left = _hand_out(account, claims("held", "cycle"), left)
    for cache in others:
        if series.channel.key in cache.fills and course_of(cache).gains:
            room = course_of(cache).gain * (cache.largest_entry or inf)
            left = _hand_out(account, [(cache, min(left, room))], left)
    left = _hand_out(account, claims("lost"), left)
    margin += _ERROR * (rest.per_run - left)
    if left > margin:
        left = _hand_out(account, claims("held", turning=True), left)
    if left > max(margin, _ERROR * rest.per_run):
        located = claims("unseen")
        weight = sum(claim for _, claim in located)
        scaled = [(holder, claim * left / weight) for holder, claim in located if 4 * weight > left]
        account.unseen = _hand_out(account, scaled, left)


def open_account(series: Series, recording: Recording, course_of: _Courses, final: bool) -> Account:
    """First the containers whose lengths are known, and then the others from what is left."""
    whole = _trend(series, recording, final)
    account, samples, others = Account(series, whole, whole), series.own, []
    start = found_at = 0
    for holder in recording.holders:
        course, per_run = course_of(holder), series.amount_in(holder.per_run)
        if holder.by_clock and per_run:  # there is no telling what it did before it was found
            found_at = max(found_at, len(samples) - len(holder.lengths))
        elif course.stopped_since is not None and course.gain:
            matters = per_run > series.allowed / 4 or series.channel.key in holder.fills
            start = max(start, len(samples) - 1 - course.stopped_since) if matters else start
        if is_counted := bool(holder.lengths and per_run):
            # Entries that are no new objects lengthen it too, and weigh nothing. But other
            # threads go by the clock: they may add more in a measured run than in a traced one.
            is_as_traced = holder.in_place or holder.bound == "tool" or recording.runs_to_drain > 1
            entries = holder.intake if is_as_traced else max(holder.intake, course.gain)
            samples = _less_entries(samples, holder, per_run / entries, course.gain)
        if is_counted and course.gains:
            account.shares.append(Share(holder, per_run * course.gain / entries, True))
        elif not holder.in_place:
            others.append(holder)
    if found_at >= max(len(samples) - _FEWEST_TO_FIT, 1):  # too lately to fit what is left
        account.rest = Trend(Shape.UNCLEAR, whole.per_run)
    elif samples is not series.own or start:
        account.rest = _fit(samples, max(start, found_at), series.allowed, final)
    if account.rest.shape is not Shape.LEVEL:
        _share_rest(account, others, course_of)
    if account.unseen and account.rest.shape is Shape.STEADY:
        account.shares.append(Share(recording.unexplained, account.unseen))
    return account
