"""One check: it takes the steps that the decision asks for, until there is a verdict."""

from __future__ import annotations

from array import array
from collections.abc import Generator, Iterator
from dataclasses import replace
from functools import partial
from math import inf
from time import perf_counter

from pytest_gpuleak import garbage
from pytest_gpuleak.engine import (
    decision,
    gc_dependent,
    layers,
    outcome,
    replay,
    trend,
)
from pytest_gpuleak.engine.allowance import resource_of
from pytest_gpuleak.engine.case import Case
from pytest_gpuleak.engine.decision import Decision, Step
from pytest_gpuleak.engine.own_run import OwnRun
from pytest_gpuleak.engine.recorder import Recorder
from pytest_gpuleak.engine.recording import Recording, Stop
from pytest_gpuleak.engine.session import Session
from pytest_gpuleak.engine.subject import Subject
from pytest_gpuleak.explain import native_heap, tracing
from pytest_gpuleak.explain.scene import Suspect
from pytest_gpuleak.meters.base import HEAP, Advisor, Channel, Layer, Source
from pytest_gpuleak.model import Result
from pytest_gpuleak.settings import Settings

_MOST_RUNS_IN_A_ROUND = 8  # of tracing, for a leak on every few calls
_RUNS_FOR_BLOCKS = 3  # in a round: a count of blocks wavers too much to show which calls leak
_RUNS_PER_LOOK = 16  # a decision costs more as runs add up, so it is made after a 16th more
_FEW_RUNS = 8  # a safety stop before so many may be due to frees that come late
_RUNS_BEFORE_DISKS = 4  # a test that is clean sooner has written little
_LONGEST_RUN = 10  # times the first
_LATEST = 8  # samples that the allowance looks at
BUDGET_SPENT = "the time budget for repeats (--gpuleak-budget) was spent"
_MAY_BE_A_CACHE = (
    "A native cache that takes longer to fill would look the same. "
    "With --gpuleak-isolate the test gets thousands of runs"
)


class Check:
    """Create it just before the subject's own run. After it, call `end_first_run`, go through
    `runs`, and call `close`.

    `runs` is a generator, so that a driver can be a loop that calls a test, or the user's own loop.
    """

    _repeating = 0  # checks that are in a repeat now: a test can call check() itself

    def __init__(
        self, session: Session, settings: Settings, subject: Subject, fast: bool = False
    ) -> None:
        self._session, self._settings, self._subject = session, settings, subject
        self._meters = session.meters
        self._recorder = Recorder(session, subject, settings.warmup)
        recording = self._recording = self._recorder.recording
        recording.fast = fast and settings.runs is None and settings.warmup > 0
        # Python 3.11's tracemalloc loses memory, which an outer check would put on its test.
        recording.can_trace = not subject.lockstep and not Check._repeating
        recording.alone = subject.alone
        recording.can_skip_search = bool(session.memory.watches or session.knows_functions)
        recording.knows_functions = session.knows_functions
        self.executions = 1
        self.longest_run = settings.max_time  # seconds, after which a repeat counts as blocked
        self._notes: list[str] = []
        self._failure: str | None = None
        self._disks: dict[str, array[int]] = {}
        self._began = self._confirming_since = 0.0
        self._moved_the_meters = True  # by work of ours, which is not the next run's growth
        self.judges_first_run = recording.fast or not settings.warmup
        self._meters.begin()
        self.own_run = OwnRun(
            session, settings, subject, self._recorder, recording.fast or session.budget < inf
        )
        if self.judges_first_run or self.own_run.needs_ledgers:
            self._recorder.start_meters()
        self._recorder.before_first_run()
        self.own_run.begin()
        self._last_run_began = perf_counter()

    def close(self) -> None:
        self.own_run.rises.stop()
        self._meters.each(self._meters.awake(Source), lambda source: source.stop())
        garbage.thaw()

    def fail(self, how: str) -> None:
        """The run that was last asked for did not go as the first did."""
        self._failure = self._failure or f"run {self.executions} {how}"

    def end_first_run(self) -> None:
        """Sample at once, before the driver puts anything of its own on the heap."""
        recorder, recording = self._recorder, self._recording
        self._began = perf_counter()
        recording.seconds_per_run = self._began - self._last_run_began
        self.longest_run = max(self._settings.max_time, _LONGEST_RUN * recording.seconds_per_run)
        self.own_run.rises.stop()
        recorder.after_first_run()
        recording.first_run = recorder.first_run() if recording.fast else None
        self.own_run.end()

    def runs(self) -> Generator[bool, None, Result]:
        """Yields whenever the subject must run again: whether that run is traced."""
        recording = self._recording
        try:
            while not isinstance(step := self._next_step(), Decision):
                if step is Step.RUN:
                    yield from self._measured_runs()
                    continue
                if step is Step.RUN_ELSEWHERE:
                    self._run_elsewhere()
                else:
                    yield from self._traced_runs(step)
                self._moved_the_meters = True
            result = self._result(step)
            may_run = recording.can_trace and self._budget_left() > recording.seconds_per_run
            if self.executions == 1 and self.own_run.limits:
                self._subject.before_repeats()
            yield from self.own_run.report(result, partial(self._run, True) if may_run else None)
            result.runs = self.executions
            return result
        finally:
            self._session.budget -= perf_counter() - self._began
            self._session.allowance.charge({r: grown for r, (_, grown, _) in self._usage().items()})

    def end(self, stop: Stop, detail: str = "") -> None:
        """There will be no further run."""
        recording = self._recording
        recording.stop, recording.stop_detail = stop, detail
        recording.can_trace &= stop not in (Stop.FAILURE, Stop.BUDGET, Stop.END)

    def _decide(self) -> Decision:
        self._recording.seconds_left = min(self._seconds_left(), self._budget_left())
        return decision.decide(self._recorder.snapshot(), self._settings)

    def _next_step(self) -> Step | Decision:
        """Only a final decision is kept: any other would be on the heap at the next sample."""
        self._check_limits()
        if (
            self._subject.lockstep
            and not self._recording.stop
            and self._measured < (self._settings.runs or 0)
        ):
            return Step.RUN
        too_few = self._measured < (
            0 if self._recording.fast else self._settings.runs or self._settings.min_runs
        )
        if too_few and self.executions > 1 and not self._recording.stop:
            return Step.RUN  # as the decision would say, at more cost
        found = self._decide()
        if found.rule == "no-meter" and self._may_wake():
            return Step.RUN
        if found.rule == "confirm" and found.outcome is not Step.RUN and self._may_run_again():
            # The search collected all older garbage, so what a collection frees now is the test's.
            leaks = [account.series.channel for account in found.case.leaking]
            del found
            if self._growth_goes_away(leaks):
                self._start_afresh()
                return Step.RUN
            found = self._decide()
        return found.outcome if isinstance(found.outcome, Step) else found

    def _may_run_again(self) -> bool:
        stopped = self._recording.stop in (Stop.FAILURE, Stop.BUDGET, Stop.END)
        return not (stopped or self._subject.lockstep or self._subject.caller)

    def _may_wake(self) -> bool:
        """A library's pool is found only when a watched run allocates from it."""
        waiting = any(source.module for source in self._meters.awake(Source))
        return waiting and self.executions == 1 and not self._recording.stop

    @property
    def _measured(self) -> int:
        return self._recorder.sampler.count - 1 - self._recorder.first

    def _seconds_left(self) -> float:
        spent = perf_counter() - self._confirming_since if self._confirming_since else 0
        return self._settings.max_time - spent

    def _budget_left(self) -> float:
        return self._session.budget - (perf_counter() - self._began)

    def _usage(self) -> dict[str, tuple[list[int], int, int]]:
        """For each resource: its samples, what the repeats added, and what the first run did."""
        sampler = self._recorder.sampler
        usage = {
            folder: (used.tolist(), used[-1] - used[0], 0) for folder, used in self._disks.items()
        }
        for channel, column in sampler.columns.items():
            if (resource := resource_of(channel)) and sampler.count > 1:
                grown, first = (
                    sampler.reading(channel) - column.values[1],
                    column.values[1] - column.values[0],
                )
                if resource not in usage or (grown, first) > usage[resource][1:]:
                    usage[resource] = (
                        column.values[max(1, sampler.count - _LATEST) : sampler.count].tolist(),
                        grown,
                        first,
                    )
        return usage

    def _check_limits(self) -> None:
        """End the runs if another would be unsafe, or take more time than there is."""
        settings, recording = self._settings, self._recording
        if self._failure and (not self._subject.lockstep or self._measured >= (settings.runs or 0)):
            self.end(Stop.FAILURE, self._failure)
        if recording.stop or self._subject.lockstep:
            return
        if self._budget_left() < recording.seconds_per_run:
            self.end(Stop.BUDGET, BUDGET_SPENT)
        elif self._measured >= settings.min_runs and not settings.runs:
            self._confirming_since = self._confirming_since or perf_counter()
            if self._seconds_left() < 0:
                self.end(Stop.TIME)
        for resource, usage in self._usage().items():
            if danger := self._session.allowance.danger(resource, *usage, settings.max_growth):
                self.end(danger.stop, danger.detail)
                recording.runaway = danger.runaway
                if danger.stop is Stop.SAFETY:
                    return

    def _note_disks(self) -> None:
        """Only the first and the latest few levels are kept, and only once runs add up."""
        if self._measured >= _RUNS_BEFORE_DISKS:
            is_first = not self._disks
            for folder, level in self._session.allowance.disk_levels().items():
                levels = self._disks.setdefault(folder, array("q", [level]) * _LATEST)
                levels[1:] = array("q", [*levels[2:], level])
            if is_first:
                self._recorder.resume()

    def _run(self, traced: bool) -> Iterator[bool]:
        self.executions += 1
        Check._repeating += self._subject.caller is None
        if self.executions == 2 and not traced:
            self.own_run.begin_first_repeat(self._recording.seconds_per_run)
        began = perf_counter()
        try:
            yield traced
        finally:
            self.own_run.rises.stop()
            Check._repeating -= self._subject.caller is None
        if not traced:
            self._recording.seconds_per_run = perf_counter() - began

    def _measured_runs(self) -> Iterator[bool]:
        settings = self._settings
        most = 1 + max(self._measured, 0) // _RUNS_PER_LOOK
        for _ in range(most):
            if self.executions == 1:
                self._subject.before_repeats()
            spoke = self._subject.progress(self.executions, perf_counter() - self._began)
            if spoke or self._moved_the_meters:
                self._moved_the_meters = False
                self._recorder.resume()
            yield from self._run(traced=False)
            if self._recording.stop is Stop.END or (self._failure and not self._subject.lockstep):
                return
            if self.executions == 2:
                self.own_run.end_first_repeat()
            self._recorder.mark()
            self._note_disks()
            if most > 1:
                self._check_limits()
            if self._recording.stop or self._measured in (
                settings.runs,
                settings.max_runs,
                settings.min_runs,
            ):
                return

    def _suspects(self, case: Case) -> list[Suspect]:
        """Leaks come before what only moves, since just one is located."""
        columns = self._recorder.sampler.columns
        suspects = []
        for account in sorted(case.accounts, key=lambda account: not account.leaks):
            channel = account.series.channel
            if channel.is_live_heap:  # only a native heap is cheap to read after every line
                channel = next((c for c in columns if c.native_heap and c.is_live_heap), channel)
            rate = account.unheld if channel.api == HEAP else account.trend.per_run
            # A search starts afresh, so it must also weigh what a known container seemed to own.
            if rate > account.series.allowed and (channel.api != HEAP or not account.is_settled):
                suspects.append(Suspect(channel, rate, layers.accounted_for(channel, columns)))
        return suspects

    def _traced_runs(self, step: Step) -> Iterator[bool]:
        recorder, recording = self._recorder, self._recording
        recording.can_run_elsewhere = self._subject.can_run_elsewhere
        case = self._decide().case
        suspects = self._suspects(case)
        rising = [account for account in case.accounts if account.trend.per_run > 0]
        most_exact = case.accounts[0].series.own if case.accounts else ()
        period = min(trend.runs_per_rise(most_exact), _MOST_RUNS_IN_A_ROUND)
        if any(a.series.from_blocks and not a.leaks for a in case.accounts):
            period = max(period, _RUNS_FOR_BLOCKS)
        rates = {resource_of(a.series.channel) or "host": a.trend.per_run for a in rising}
        leaks = [account.series.channel for account in case.leaking]
        sudden = recording.stop is Stop.SAFETY and case.measured < _FEW_RUNS
        del case, rising, most_exact
        # Late frees and the end of a loop leave no later chance to ask.
        urgent = sudden or (
            step is Step.SEARCH and (self._subject.caller or any(c.lingers for c in leaks))
        )
        if (urgent and self._growth_goes_away(leaks, sudden)) or (
            recorder.finds_new_pools(step is Step.SEARCH) and not (self._settings.runs or sudden)
        ):
            self._start_afresh()
            return
        runs = (tracing.ROUNDS if step is Step.TRACE else tracing.SEARCH_ROUNDS) * period
        if not self._session.allowance.fits(rates, runs):
            recording.can_trace = False
            self._notes.append("Too little is free to run it again and find the origin")
            return
        if self._budget_left() < runs * recording.seconds_per_run:
            self.end(Stop.BUDGET, BUDGET_SPENT)
            return
        if step is Step.LOCATE:
            on_host = [suspect for suspect in suspects if suspect.channel.api == HEAP]
            steps = recorder.locate(on_host[:1], period)
            self._notes += [native_heap.INSTALL_MEMRAY] * (not native_heap.has_memray())
        else:
            steps = recorder.trace(suspects, step is Step.SEARCH, period)
        began, executions = perf_counter(), self.executions
        yield from self._whatever_happens(steps)
        if self._confirming_since:  # our own work takes nothing from the test's time
            untraced = (self.executions - executions) * recording.seconds_per_run
            self._confirming_since += max(0, perf_counter() - began - untraced)
        del steps, suspects
        recorder.resume()

    def _growth_goes_away(self, leaks: list[Channel], after_a_pause: bool = False) -> bool:
        return not self._settings.runs and self._recorder.growth_goes_away(leaks, after_a_pause)

    def _start_afresh(self) -> None:
        self._confirming_since = 0
        self._recorder.start_afresh()

    def _whatever_happens(self, steps: Iterator[None]) -> Iterator[bool]:
        """Traced runs that fail leave the counters to judge alone."""
        problem = None
        try:
            for _ in steps:
                yield from self._run(traced=True)
                if self._failure or self._recording.stop is Stop.END:
                    problem = self._failure
                    if "blocked" not in (problem or ""):  # an untraced run may still pass
                        self._failure = None
                    break
        except Exception as error:
            problem = f"{type(error).__name__}: {error}"
        finally:
            steps.close()  # type: ignore[attr-defined]
        if problem:
            self._recording.can_trace = False
            self._notes.append(f"Tracing failed, so the origin may be missing: {problem}")

    def _run_elsewhere(self) -> None:
        long_run = self._subject.run_elsewhere(min(self._settings.max_time, self._budget_left()))
        self._recording.long_run = long_run
        self._confirming_since = perf_counter()
        self.executions += long_run.runs
        self._recorder.resume()

    def _remember(self, final: Decision, result: Result) -> None:
        """Tell later tests what is settled, and fill in what a search once found."""
        session, recording = self._session, final.case.recording
        settled = outcome.settled(final)
        session.known |= settled
        session.knows_functions |= any(site.known_as in settled for site in recording.sites)
        for index, share in enumerate(result.shares):
            first = session.first_seen.setdefault(share.id, replace(share))
            if not recording.searched:
                holder, origins = first.holder, share.origins or first.origins
                result.shares[index] = replace(
                    share, holder=holder, path=first.path, origins=origins
                )
        result.holders = [share.path for share in result.shares if share.path]
        result.origins = result.origins or [o for share in result.shares for o in share.origins]

    def _result(self, final: Decision) -> Result:
        meters, sampler = self._meters, self._recorder.sampler
        result, recording = outcome.result(final), final.case.recording
        replay.save_if_asked(recording, self._settings, result)
        self._remember(final, result)
        if self.executions > 1 or result.verdict == "clean":
            meters.credit({c.meter for c in sampler.columns if c.layer is not Layer.SHARED})
        result.warmup = recording.runs_before if self.executions > 1 else 0
        result.findings[:0] = gc_dependent.findings(sampler, recording.measured)
        no_long_run = not (recording.alone or recording.can_run_elsewhere or self._subject.lockstep)
        if no_long_run and not recording.stop and final.case.may_be_a_native_cache:
            self._notes.append(_MAY_BE_A_CACHE)
        result.notes = [*meters.notes, *self._notes_on(result, recording)]
        return result

    def _notes_on(self, result: Result, recording: Recording) -> list[str]:
        advisors = self._meters.awake(Advisor)
        notes = [
            self._recorder.sampler.unsettled,
            *self._meters.each(advisors, lambda m: m.blind_spot()),
        ]
        for growth in result.leaks:
            channels = (
                c for c in recording.samples if (c.meter, c.label) == (growth.meter, growth.label)
            )
            channel, own = next(channels), [m for m in advisors if m.name == growth.meter]
            notes += self._meters.each(own, lambda meter: meter.advice(channel))  # noqa: B023
        if result.verdict == "leak":
            notes += self._notes
            if not result.origins and recording.can_trace:
                notes.append("The traced runs did not show where it was allocated")
        return list(dict.fromkeys(filter(None, notes)))
