"""The verdict: a pure function of the case, once the plan asks for nothing more."""

from __future__ import annotations

from typing import NamedTuple

from pytest_gpuleak.engine.accounts import Account, Standing
from pytest_gpuleak.engine.case import Case
from pytest_gpuleak.engine.recording import Stop
from pytest_gpuleak.engine.trend import Shape
from pytest_gpuleak.explain.holder import Holder
from pytest_gpuleak.meters.base import HEAP
from pytest_gpuleak.model import Verdict
from pytest_gpuleak.units import KIB, format_amount, plural

NO_METER = "no meter can read this process"
_FEWEST_ALIKE = 3  # runs that counters alone convict on, unless the user asked for fewer
_FEWEST_UNTRACED = 8  # the same, where a failing repeat has prevented the traced runs
_FEWEST_UNCONFIRMED = 16  # the same, where the traced runs kept none of it
_THREAD_CACHE = 240 * KIB  # that glibc can keep for one thread, and counts as in use
_JITTER = 64  # bytes by which equal allocations can differ
_OUT_OF_TIME = (Stop.TIME, Stop.ALLOWANCE, Stop.BUDGET, Stop.END)


class Final(NamedTuple):
    verdict: Verdict
    rule: str
    reason: str | None = None


def _cut_short(case: Case, rule: str) -> Final:
    recording = case.recording
    reason = recording.stop_detail or f"{case.why_ended} left too few runs"
    return Final("unmeasured" if recording.stop is Stop.BUDGET else "inconclusive", rule, reason)


def _still_growing(case: Case, account: Account) -> str:
    series = account.series
    slowly = ", more and more slowly," if account.trend.shape is Shape.FADING else ""
    overall = (series.raw[-1] - series.raw[0]) / case.measured  # rare steps leave no fitted rate
    rate = max(account.trend.per_run, account.rest.per_run, 0) or overall
    growing = f"growing by {format_amount(rate, series.channel.unit)} per run{slowly}"
    how, runs = growing if rate > 0 else "rising and falling", plural(case.measured, "measured run")
    return f"{series.name} was still {how} after {runs} ({case.why_ended})"


def _may_yet_stop(case: Case, holder: Holder) -> Final:
    why = "was growing more and more slowly"
    if cache := case.cache_beside(holder):
        why = f"may only be filling {cache.id}, which was not yet full"
    elif holder.bound == "teardown":
        why = "keeps what it makes until its own tear-down"
    elif case.course(holder).stopped_since is not None:
        why = "got no longer, and was still replacing its older entries"
    elif holder.bound == "guessed":
        why = "has code that may evict, which had not yet begun to"
    reason = f"{holder.id} {why}, after {plural(case.measured, 'run')}"
    return Final("inconclusive", "wait-for-eviction", reason)


def _untrusted(case: Case) -> Final | None:
    """Growth is no leak if the samples are in doubt, or the evidence was cut short."""
    recording = case.recording
    if case.is_in_doubt:
        return Final("inconclusive", "untrusted", recording.doubt)
    if not case.is_traced:
        is_early = recording.stop in (Stop.FAILURE, Stop.END) and case.measured < _FEWEST_UNTRACED
        return _cut_short(case, "untrusted") if is_early or recording.stop is Stop.BUDGET else None
    # A list that is swept now and then grows steadily for a few runs.
    vanished = all(
        a.series.channel.meter == "pymalloc" and a.unseen > a.trend.per_run / 2
        for a in case.leaking
    )
    if vanished and case.measured < _FEWEST_UNCONFIRMED:
        reason = "Python objects piled up, but not in the traced runs"
        return Final("inconclusive", "untrusted", reason)
    return None


def _is_too_little(case: Case, account: Account) -> bool:
    """When time cuts the runs short, counters alone must show more than a warm-up could."""
    rest = account.rest
    small = account.series.channel.api == HEAP and rest.per_run * case.measured < _THREAD_CACHE
    is_held = any(share.is_counted for share in case.shares(Standing.LEAK, [account]))
    is_faint = case.runs_seen < _FEWEST_ALIKE or (small and rest.scatter > _JITTER)
    return is_faint and not is_held


def _of_a_new_leak(case: Case) -> Final:
    recording = case.recording
    if untrusted := _untrusted(case):
        return untrusted
    if recording.stop in _OUT_OF_TIME:
        if all(_is_too_little(case, account) for account in case.leaking):
            reason = _still_growing(case, case.leaking[0])
            return Final("inconclusive", "too-little-to-convict", reason)
        is_small = case.grown <= case.settings.max_cache
        if is_small and all(holder.bound == "guessed" for holder in case.new_leaks):
            return _may_yet_stop(case, case.new_leaks[0])
    if recording.stop is Stop.FAILURE:
        return Final("leak", "confirm", f"after this growth, {recording.stop_detail}")
    if case.measured > case.settings.max_runs and all(h.state != "held" for h in case.new_leaks):
        return Final("leak", "native-cache", f"it went on for {plural(case.measured, 'run')}")
    reason = f"the runs were ended by {case.why_ended}"
    return Final("leak", "confirm", reason if recording.stop and not case.at_limit else None)


def verdict(case: Case) -> Final:
    stop = case.recording.stop
    if case.has_no_meter:
        return Final("unmeasured", "no-meter", NO_METER)
    if case.one_run_kept_nothing:
        return Final("clean", "one-run-kept-nothing")
    if case.two_runs_kept_nothing:
        return Final("clean", "still")
    is_unproved = case.measured < _FEWEST_ALIKE or (stop is Stop.FAILURE and not case.moving)
    if case.has_too_few_runs and is_unproved:
        return _cut_short(case, "too-few-runs")
    if not case.moving:
        return Final("clean", "still")
    if stop is Stop.POSTPONED:
        reason = "a long run was to follow the other tests, and they did not come to their end"
        return Final("inconclusive", "native-cache", reason)
    if case.leaking:
        return _of_a_new_leak(case) if case.new_leaks else Final("leak", "known-leak")
    if case.pending:
        return _may_yet_stop(case, case.pending[0])
    if case.undecided:
        if stop in (Stop.FAILURE, Stop.BUDGET):
            return _cut_short(case, "unclear")
        return Final("inconclusive", "unclear", _still_growing(case, case.undecided[0]))
    return _cut_short(case, "explained") if stop is Stop.FAILURE else Final("clean", "explained")
