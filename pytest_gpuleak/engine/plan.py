"""What to do next: a pure function of the case. docs/verdicts.md says the same in words."""

from __future__ import annotations

from enum import Enum, auto
from statistics import median

from pytest_gpuleak.engine import trend
from pytest_gpuleak.engine.accounts import Standing
from pytest_gpuleak.engine.case import Case
from pytest_gpuleak.engine.layers import Role
from pytest_gpuleak.engine.recording import NO_MORE_RUNS, Stop
from pytest_gpuleak.engine.trend import Shape
from pytest_gpuleak.explain.holder import Holder
from pytest_gpuleak.meters.base import HEAP

_SCREEN_RUNS, _SCREEN_RUNS_IF_SLOW = 4, 3  # before tracing: most warm-ups are over by then
_RUNS_IN_A_HALF = 8  # the fewest that show a drift
_RUNS_TO_SEE_STAIRS = 16
_RUNS_BEFORE_SCREENING = 32  # a program's unclear growth is then left to its screen
_RUNS_BEFORE_WAITING = 16  # enough to be sure of the growth, and too few to use anything up
_STALE = 8  # times as many runs as there were when it was traced
_RUNS_FOR_A_KNOWN_CAUSE = 10  # executions of any kind
# Unless `max_runs` is set, these many are made to outlast a cache that states no limit. Native
# ones take up to 4,096 entries, and hand-written ones that show signs of a limit up to 8,192.
_LONG_RUN, _LONG_RUN_IF_NATIVE, _LONG_RUN_IF_GUESSED = 2_500, 5_000, 10_000
_LONGEST_CACHE = 1 << 17  # entries
_SMALLEST_RECORD = 64  # bytes per run, of something that native code keeps


class Step(Enum):
    RUN = auto()  # one more measured run
    TRACE = auto()  # two rounds with the ledgers on, and a survey of what survived
    LOCATE = auto()  # one round with the counters read between lines
    RECHECK = auto()  # a full collection and a pause, which may free what seemed to leak
    WAIT = auto()  # for the other tests to end, before thousands of runs


def _is_too_soon(case: Case) -> bool:
    """Counters alone are cheap, so a warm-up gets some runs to end before it is traced."""
    if case.is_traced or case.ended or (case.is_last_chance and _plainly_grows(case)):
        return False
    runs = _SCREEN_RUNS_IF_SLOW if case.is_slow else _SCREEN_RUNS
    suspects = [series for series in case.moving if series.role is not Role.RESERVE]
    rises = (sum(step > s.allowed for step in trend.steps_of(s.own)[1:]) for s in suspects)
    settling = all(trend.is_still(s.own[-runs:], s.allowed, runs) for s in suspects)
    return case.measured < runs or ((settling or max(rises) < 2) and not case.is_buffered)


def _drifts(case: Case) -> bool:
    """Whether the later samples of some series all lie above most of the earlier ones."""
    half = case.measured // 2
    lists = (account.series.own for account in case.undecided)
    return half >= _RUNS_IN_A_HALF and any(min(own[half:]) > median(own[:half]) for own in lists)


def _plainly_grows(case: Case) -> bool:
    """On an exact meter, in each run so far."""
    exact = (series for series in case.moving if series.role is Role.EXACT)
    return any(min(trend.steps_of(series.own)) > series.allowed for series in exact)


def _wants_recheck(case: Case) -> bool:
    """Late frees and the end of a loop leave no later chance to ask."""
    recording = case.recording
    if recording.rechecked or case.settings.runs or recording.stop in NO_MORE_RUNS:
        return False
    turns_over = any(case.course(holder).stopped_since for holder in case.pending)
    lingers = any(account.series.channel.lingers for account in case.leaking)
    is_new = bool(case.new_leaks) and (case.is_traced or not recording.can_trace)
    return case.is_sudden or lingers or turns_over or is_new


def _wants_trace(case: Case) -> bool:
    """Once for whatever moves. Again if much has changed since, and lengths do not prove a leak."""
    surveyed_at = case.recording.surveyed_at
    if surveyed_at is None:
        rises = (a.series.own[-1] - a.series.own[-2] > a.series.allowed for a in case.undecided)
        is_open = any(rises) if case.settings.runs else bool(case.undecided)
        is_open = is_open and (not case.recording.is_live or _drifts(case))
        return is_open or bool(case.leaking or case.bystanders)  # a test may fill those by now
    is_old = case.ended and case.measured >= _STALE * surveyed_at
    if case.is_counted:  # also if nothing leaks
        return is_old and bool(case.undecided) and not case.pending
    own = (holder for holder in case.recording.holders if holder.bound != "tool")
    stops = filter(None, (case.course(holder).stopped_since for holder in own))
    has_filled = any(case.measured - since > surveyed_at for since in stops)
    return has_filled or is_old or case.runs_per_rise > case.recording.runs_per_round


def _wants_lines(case: Case) -> bool:
    may_be_stairs = case.is_last_chance or case.at_limit or case.measured >= _RUNS_TO_SEE_STAIRS
    return not case.recording.located and any(
        account.unseen > account.series.allowed
        and (account.rest.shape is Shape.STEADY or may_be_stairs)
        for account in (*case.leaking, *case.undecided)
    )


def _is_within_reach(case: Case, holder: Holder) -> bool:
    """Whether a cache can be filled, and seen to be full, in the time that is left."""
    runs = case.runs_to_go(holder) + 2 * case.patience
    most = _LONG_RUN_IF_GUESSED if case.settings.may_run_long else case.settings.max_runs
    fits = runs * case.recording.seconds_per_run <= case.recording.seconds_left
    return fits and case.measured + runs <= most


def _is_worth_waiting_for(case: Case, holder: Holder) -> bool:
    if cache := case.cache_beside(holder):
        return _is_within_reach(case, cache)
    return holder.bound != "teardown" and case.recording.known.get(holder.known_as) != "undecided"


def _runs_to_outlast(case: Case, holder: Holder) -> int:
    if holder.lengths and (holder.bound != "none" or not case.course(holder).gains):
        return _LONG_RUN_IF_GUESSED
    if case.recording.is_live:  # it may be killed at any time, so it must tell soon
        return 0
    if holder.state == "held":
        return _LONG_RUN
    on_host = (account for account in case.accounts if account.series.channel.api == HEAP)
    is_on_host = any(share.holder is holder for account in on_host for share in account.shares)
    return _LONG_RUN_IF_NATIVE if is_on_host else 0


def _is_past_doubt(case: Case, holder: Holder) -> bool:
    """Whether the runs that are left could not outlast a cache, or it is longer than any."""
    is_too_slow = case.is_hurried and not case.recording.is_live and holder.bound == "none"
    return is_too_slow or (not holder.in_place and max(holder.lengths, default=0) > _LONGEST_CACHE)


def _runs_wanted(case: Case) -> int:
    """The most measured runs that could still change the verdict."""
    recording, usual = case.recording, case.settings.most_runs
    if recording.is_live and not (case.is_traced or case.leaking):
        return min(usual, _RUNS_BEFORE_SCREENING)
    if case.new_leaks and all(_is_past_doubt(case, holder) for holder in case.new_leaks):
        return 0
    pools = {pool.trend.shape for pool in case.growing_pools if pool not in case.leaking}
    if case.leaking and not case.new_leaks and Shape.STEADY not in pools:  # for a better figure
        is_even = all(account.trend.shape is Shape.STEADY for account in case.leaking)
        spent = recording.runs_before + recording.traced_runs
        return 0 if is_even else min(usual, _RUNS_FOR_A_KNOWN_CAUSE - spent)
    bounded = (share.holder for share in case.shares(Standing.BOUNDED, case.accounts))
    # Until a cache is full it may hide a leak, and only then is its limit seen to hold.
    filling = [holder for holder in bounded if holder.limit and _is_within_reach(case, holder)]
    pending = [holder for holder in case.pending if _is_worth_waiting_for(case, holder)]
    unsure = [s.holder for s in case.shares(Standing.LEAK, case.undecided) if case.at_limit]
    if not (open_ := case.new_leaks or pending or filling or unsure):
        if case.undecided and not case.pending:  # a long run goes on until its end is clear
            is_steady = Shape.STEADY in {account.rest.shape for account in case.undecided}
            goes_on = case.measured > usual or (is_steady and case.settings.may_run_long)
            return _LONG_RUN_IF_NATIVE if goes_on else usual
        return usual if case.growing_pools else 0
    if not case.settings.may_run_long or case.grown > case.settings.max_cache:
        return usual
    return max(usual, *(_runs_to_outlast(case, holder) for holder in open_))


def _must_wait(case: Case) -> bool:
    """Native code keeps something in each run. It may run out of that: MPI's communicators, say."""
    recording = case.recording
    is_quick = recording.seconds_per_run * case.settings.max_runs < case.settings.max_time
    is_known = any(recording.known.get(h.known_as) == "postponed" for h in case.new_leaks)
    is_due = is_known or (is_quick and case.measured >= _RUNS_BEFORE_WAITING)
    held = {holder.group for holder in recording.holders if holder.state == "held"}
    unheld = (
        share.per_run
        for account in (*case.accounts, *case.companions)
        for share in account.shares
        if share.holder.state != "held" and share.holder.bound != "tool"
        if share.holder.group not in held or share.per_run > account.series.allowed
        if account.rest.shape is not Shape.UNCLEAR
    )
    return recording.others_follow and is_due and sum(unheld) > _SMALLEST_RECORD


def _look_closer(case: Case) -> Step | None:
    recording = case.recording
    # The samples from before another thread's container was found say little.
    is_newly_found = any(len(holder.lengths) <= case.patience for holder in case.bystanders)
    may_go_on = not recording.stop and (case.settings.may_run_long or not case.at_limit)
    if _is_too_soon(case) or (is_newly_found and may_go_on):
        return Step.RUN
    if _wants_recheck(case):
        return Step.RECHECK
    if recording.can_trace and not (case.is_traced and recording.stop is Stop.TIME):
        if not case.is_in_doubt and _wants_trace(case):
            return Step.TRACE
        if case.is_traced and _wants_lines(case):
            return Step.LOCATE
    if recording.stop or case.measured >= (wanted := _runs_wanted(case)):
        return None
    return Step.WAIT if wanted > case.settings.max_runs and _must_wait(case) else Step.RUN


def plan(case: Case) -> Step | None:
    """None when the evidence is in."""
    recording = case.recording
    run = None if recording.stop else Step.RUN
    if recording.lockstep or recording.stop is Stop.POSTPONED:
        return None if case.at_limit else run
    if case.has_no_meter:  # a library's pool is found only when a watched run allocates from it
        return run if recording.has_idle_meters else None
    if case.one_run_kept_nothing or case.two_runs_kept_nothing:
        return None
    may_trace = run and recording.can_trace and not case.is_traced
    if may_trace and case.is_hurried and _plainly_grows(case):
        return Step.TRACE
    if case.has_too_few_runs and (run or case.measured < _SCREEN_RUNS_IF_SLOW):
        return run
    if case.moving:
        return _look_closer(case)
    wants_note = case.settings.is_marked and not recording.is_live and case.creeps
    return Step.TRACE if may_trace and wants_note else None
