"""The decision: a pure function of a recording and the settings.

`RULES` are tried in order, and the first that applies decides. It gives either the verdict or the
step that the driver must take next. docs/verdicts.md says the same in words.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from pytest_gpuleak.engine import accounts, layers, trend
from pytest_gpuleak.engine.accounts import Account, Share, Standing
from pytest_gpuleak.engine.case import SLOW_SECONDS, Case
from pytest_gpuleak.engine.layers import Role, Samples
from pytest_gpuleak.engine.recording import Recording, Stop
from pytest_gpuleak.engine.trend import Shape
from pytest_gpuleak.meters.base import HEAP, Layer
from pytest_gpuleak.model import Verdict
from pytest_gpuleak.settings import Settings
from pytest_gpuleak.units import KIB, MIB, format_amount, plural

NO_METER = "no meter can read this process"
_SCREEN_RUNS, _SCREEN_RUNS_IF_SLOW = 4, 3  # before tracing: most warm-ups are over by then
_RUNS_FOR_RSS = 48  # a leak first fills memory that is resident already
_RUNS_BEFORE_LONG_RUN = 16  # enough to be sure of the growth, and too few to use anything up
_RUNS_FOR_A_KNOWN_CAUSE = 10  # executions of any kind
_FEWEST_ALIKE = 3  # runs that counters alone convict on, unless the user asked for fewer
_FEWEST_UNSEARCHED = 8  # the same, where a failing repeat has prevented the search
_THREAD_CACHE = 240 * KIB  # that glibc can keep for one thread, and counts as in use
_CHURN = 0.02
_JITTER = 64  # bytes by which equal allocations can differ


class Step(Enum):
    RUN = auto()  # one more measured run
    TRACE = auto()  # traced runs that look at known containers only
    SEARCH = auto()  # traced runs that look at every live object
    LOCATE = auto()  # runs that find where native host memory is allocated
    RUN_ELSEWHERE = auto()  # thousands of runs in a fresh process


@dataclass(frozen=True)
class Final:
    verdict: Verdict
    reason: str | None = None


@dataclass(frozen=True)
class Decision:
    rule: str
    outcome: Step | Final
    case: Case


Rule = Callable[[Case], Step | Final | None]
_CLEAN = Final("clean")


def _one_run_is_still(samples: Samples, settings: Settings) -> bool:
    """Whether a single run left every meter where it was. A fall could hide a rise."""
    coarse_heap = any(c.api == HEAP for c in samples) and not layers.has_exact_heap(samples)
    return not coarse_heap and all(
        abs(own := series.own[-1] - series.own[0]) <= series.allowed
        or (series.role is Role.BACKSTOP and own < MIB)  # code that is run for the first time
        or (series.role is not Role.EXACT and min(own, series.raw[-1] - series.raw[0]) <= 0)
        for series in layers.compose(layers.in_bytes(samples, None), settings, 1)
        if series.role is not Role.SHOWN
    )


def no_meter(case: Case) -> Final | None:
    """Nothing reads this process. A device-wide figure does not count."""
    if all(channel.layer is Layer.SHARED for channel in case.recording.samples):
        return Final("unmeasured", NO_METER)
    return None


def one_run_kept_nothing(case: Case) -> Final | None:
    """With --gpuleak-fast, the test's own run or its first repeat moved no meter."""
    recording = case.recording
    samples = (recording.first_run, recording.samples, None)[min(case.measured, 2)]
    if recording.fast and samples and _one_run_is_still(samples, case.settings):
        return None if recording.stop is Stop.FAILURE or (case.fillings and case.moving) else _CLEAN
    return None


def too_few_runs(case: Case) -> Step | Final | None:
    """The fewest runs asked for are made, whatever they show."""
    recording, fewest = case.recording, case.settings.runs or case.settings.min_runs
    heaps = [channel for channel in recording.samples if channel.api == HEAP]
    if heaps and not layers.has_exact_heap(heaps) and not case.settings.runs:
        affordable = int(SLOW_SECONDS / (recording.seconds_per_run + 1e-6))
        fewest = max(fewest, min(_RUNS_FOR_RSS, affordable, case.settings.max_runs))
    if case.measured >= fewest or recording.runaway:
        return None
    if recording.stop is None:
        return Step.RUN
    if case.measured >= _SCREEN_RUNS_IF_SLOW and (
        case.moving or recording.stop is not Stop.FAILURE
    ):
        return None
    return _cut_short(case)


def _cut_short(case: Case) -> Final:
    recording = case.recording
    verdict: Verdict = "unmeasured" if recording.stop is Stop.BUDGET else "inconclusive"
    return Final(verdict, recording.stop_detail or f"{case.why_ended} left too few runs")


def still(case: Case) -> Final | None:
    """No meter moves, or none does any more."""
    return None if case.moving else _CLEAN


def screen(case: Case) -> Step | None:
    """Counters alone are cheap, so give a warm-up some runs to end before tracing it."""
    if case.ended or case.recording.traced:
        return None
    runs = _SCREEN_RUNS_IF_SLOW if case.is_slow else _SCREEN_RUNS
    suspects = [series for series in case.moving if series.role is not Role.RESERVE]
    rises = (sum(step > s.allowed for step in trend.steps_of(s.own)[1:]) for s in suspects)
    settling = all(trend.is_still(s.own[-runs:], s.allowed, runs) for s in suspects)
    if case.measured < runs or ((settling or max(rises) < 2) and not case.fillings):
        return Step.RUN
    return None


def _rises(account: Account) -> bool:
    series = account.series
    every_run = min(trend.steps_of(series.own)[-_SCREEN_RUNS_IF_SLOW:]) > series.allowed
    return account.trend.shape is Shape.STEADY or (every_run and series.role is Role.EXACT)


def _sites_explain(account: Account, case: Case) -> bool:
    sites = [site for site in case.recording.sites if site.key == account.key]
    return accounts.sites_explain(sites, account.unheld)


def _unexplained(case: Case) -> list[Account]:
    """Rising series with growth that no container holds and no known function allocates."""
    return [
        account
        for account in case.accounts
        if account.unheld > account.series.allowed
        and _rises(account)
        and not any(share.site and not case.is_new(share) for share in account.shares)
    ]


def trace(case: Case) -> Step | None:
    """See which blocks survive. A search is needed at once only for the first steady growth."""
    recording = case.recording
    if recording.traced or not recording.can_trace or not (case.leaking or case.undecided):
        return None
    last_steps = ((a.series.own[-1] - a.series.own[-2], a.series.allowed) for a in case.accounts)
    if case.settings.runs and not case.leaking and all(step <= most for step, most in last_steps):
        return None  # the user fixed the number of runs, and the last one added nothing
    return Step.SEARCH if case.leaking and not recording.can_skip_search else Step.TRACE


def locate(case: Case) -> Step | None:
    """Find the function that allocates native memory: to know it again, or else after a search."""
    recording = case.recording
    if recording.located or not recording.can_trace or not recording.traced:
        return None
    for account in _unexplained(case):
        if account.series.channel.api == HEAP and not _sites_explain(account, case):
            steady = account.trend.shape is Shape.STEADY
            if steady if recording.searched else recording.knows_functions:
                return Step.LOCATE
    return None


def search(case: Case) -> Step | None:
    """Something piles up, or rises steadily, that no known cause explains."""
    recording = case.recording
    if recording.searched or not recording.can_trace or not recording.traced:
        return None
    left, heap = recording.unsearched, [a for a in case.accounts if a.key == HEAP]
    # A library that grows fast also swaps a few objects of its own from run to run.
    beyond_churn = left.deep_in_libraries - _CHURN * sum(a.trend.per_run for a in heap[:1])
    piles_up = any(left.near_the_test + max(beyond_churn, 0) > a.series.allowed for a in heap)
    # On a device, a few small tensors hide in the swings of batches that vary in size.
    swings = any(a.series.channel.kind != "host" for a in case.undecided)
    piles_up = piles_up or (left.opaque and (swings or any(map(_rises, case.accounts))))
    steady = any(a.trend.shape is Shape.STEADY or case.ended for a in _unexplained(case))
    on_a_device = any(
        site.key != HEAP and site.known_as not in recording.known for site in recording.sites
    ) and bool(_unexplained(case))
    return Step.SEARCH if piles_up or steady or on_a_device else None


def _objects_did_not_survive(case: Case) -> bool:
    """A list that is swept now and then grows steadily for a few runs."""
    recording, traced = case.recording, case.recording.python_per_run
    if traced is None or case.measured >= _RUNS_BEFORE_LONG_RUN:
        return False
    heaps = [
        c for c in recording.samples if c.is_live_heap and not (c.native_heap or c.counts_blocks)
    ]
    rate = sum(trend.recent_rate(recording.samples[c], case.measured) for c in heaps)
    return all(
        a.key == HEAP and not a.piles_up and rate > max(a.series.allowed, 2 * traced)
        for a in case.leaking
    )


def untrusted(case: Case) -> Final | None:
    """Growth is no leak if the samples are in doubt, or the evidence was cut short."""
    recording = case.recording
    if not case.leaking or not case.ended:
        return None
    if recording.doubt and all(a.series.channel.kind == "host" for a in case.leaking):
        return Final("inconclusive", recording.doubt)
    if _objects_did_not_survive(case):
        return Final("inconclusive", "Python objects piled up, but not in the traced runs")
    unsearched = not recording.searched and any(map(case.is_new, _leaks(case)))
    if unsearched and recording.stop is Stop.BUDGET:
        return _cut_short(case)
    if (
        unsearched
        and recording.stop in (Stop.FAILURE, Stop.END)
        and case.measured < _FEWEST_UNSEARCHED
    ):
        return _cut_short(case)
    return None


def _leaks(case: Case) -> list[Share]:
    return case.shares(Standing.LEAK, case.leaking)


def too_little_to_convict(case: Case) -> Final | None:
    """When time cuts the runs short, counters alone must show more than a warm-up could."""
    if case.recording.stop not in (Stop.TIME, Stop.ALLOWANCE, Stop.BUDGET, Stop.END):
        return None
    for account in case.leaking:
        found, own = account.trend, account.series.own
        small = account.series.channel.api == HEAP and own[-1] - own[0] < _THREAD_CACHE
        held = any(s.filling and s.filling.gain for s in case.shares(Standing.LEAK, [account]))
        if held or (case.measured >= _FEWEST_ALIKE and not (small and found.scatter > _JITTER)):
            return None
    return Final("inconclusive", _still_growing(case, case.leaking[0])) if case.leaking else None


def _conviction(case: Case) -> Final:
    recording = case.recording
    if recording.stop is Stop.FAILURE:
        return Final("leak", f"after this growth, {recording.stop_detail}")
    return Final("leak", f"the runs were ended by {case.why_ended}" if recording.stop else None)


def known_leak(case: Case) -> Step | Final | None:
    """Each leak has a cause that is confirmed or accepted already."""
    if not case.leaking or any(map(case.is_new, _leaks(case))):
        return None
    uneven = any(account.trend.shape is not Shape.STEADY for account in case.leaking)
    executions = case.recording.runs_before + case.measured + case.recording.traced_runs
    more = uneven and executions < _RUNS_FOR_A_KNOWN_CAUSE and not case.ended and not case.is_slow
    return Step.RUN if more else Final("leak")  # more runs give a better figure


def native_cache(case: Case) -> Step | Final | None:
    """A native cache states no limit, so it takes thousands of runs to tell from a leak."""
    recording, long_run = case.recording, case.recording.long_run
    if long_run and case.leaking and long_run.outcome == "grew":
        return Final("leak", f"it went on for {plural(long_run.runs, 'run')} in a fresh process")
    if long_run and case.leaking and long_run.outcome == "undecided":
        held = any(account.piles_up for account in case.leaking)
        return None if held else Final("inconclusive", f"in a fresh process, {long_run.message}")
    # A slow test would not get further there than it does here.
    quick = recording.seconds_per_run * case.settings.max_runs < case.settings.max_time
    ready = case.measured >= _RUNS_BEFORE_LONG_RUN and not recording.stop and not long_run
    if ready and quick and recording.can_run_elsewhere and case.leaking:
        return Step.RUN_ELSEWHERE if case.may_be_a_native_cache else None
    return None


def confirm(case: Case) -> Step | Final | None:
    """A new leak must go on for all the runs allowed: code that was not read may yet free it."""
    if not case.leaking:
        return None
    return _conviction(case) if case.ended else Step.RUN


def wait_for_eviction(case: Case) -> Step | Final | None:
    """A container may yet let go of what it holds."""
    pending = case.shares(Standing.PENDING, case.undecided)
    if not pending:
        return None
    share = max(pending, key=lambda share: share.per_run)
    container = share.container
    assert container
    if not case.ended and any(map(case.is_new, pending)) and container.policy != "teardown":
        return Step.RUN
    why = {
        "teardown": "keeps what it makes until its own tear-down",
        "evicts": "has code that evicts, which had not yet begun to",
    }.get(container.policy, "was growing more and more slowly")
    return Final("inconclusive", f"{container.id} {why}, after {plural(case.measured, 'run')}")


def _still_growing(case: Case, account: Account) -> str:
    series, found = account.series, account.trend
    how = (
        ", more and more slowly,"
        if found.shape is Shape.FADING
        else ", unevenly," * (case.measured > _FEWEST_ALIKE)
    )
    overall = (series.raw[-1] - series.raw[0]) / case.measured  # rare steps leave no fitted rate
    rate = format_amount(found.per_run if found.per_run > 0 else overall, series.channel.unit)
    return (
        f"{series.name} was still growing by {rate} per run{how} "
        f"after {plural(case.measured, 'measured run')} ({case.why_ended})"
    )


def unclear(case: Case) -> Step | Final | None:
    """A meter moves, and neither grows steadily nor stays level."""
    if not case.undecided:
        return None
    if not case.ended:
        return Step.RUN
    if case.recording.stop in (Stop.FAILURE, Stop.BUDGET):
        return _cut_short(case)
    return Final("inconclusive", _still_growing(case, case.undecided[0]))


def watch_it_fill(case: Case) -> Step | None:
    """A cache that is met for the first time, and is soon full, may hide a leak until then."""
    bounded = filter(case.is_new, case.shares(Standing.BOUNDED, case.accounts))
    fillings = (share.filling for share in bounded if share.filling)
    soon = any(case.stops_soon(accounts.soonest(filling, case.fillings)) for filling in fillings)
    return Step.RUN if soon and not case.ended else None


def growing_pool(case: Case) -> Step | None:
    """A pool's reserve is worth a finding only if it never stops."""
    return Step.RUN if case.growing_pools and not case.ended else None


def explained(case: Case) -> Final:
    """What moves stays level, or fills something with a bound, or is not the test's."""
    return _cut_short(case) if case.recording.stop is Stop.FAILURE else _CLEAN


RULES: tuple[Rule, ...] = (
    no_meter,
    one_run_kept_nothing,
    too_few_runs,
    still,
    screen,
    trace,
    locate,
    search,
    known_leak,
    untrusted,
    too_little_to_convict,
    native_cache,
    confirm,
    wait_for_eviction,
    unclear,
    watch_it_fill,
    growing_pool,
    explained,
)


def decide(recording: Recording, settings: Settings, rules: Sequence[Rule] = RULES) -> Decision:
    case = Case(recording, settings)
    for rule in rules:
        if outcome := rule(case):
            return Decision(rule.__name__.replace("_", "-"), outcome, case)
    raise LookupError("no rule applies")
