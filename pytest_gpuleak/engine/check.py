"""One check: it takes the steps that the plan asks for, until the evidence is in."""

from __future__ import annotations

from array import array
from collections.abc import Generator, Iterator
from functools import partial
from itertools import islice
from operator import methodcaller
from time import perf_counter

from pytest_gpuleak import garbage
from pytest_gpuleak.engine import clock, gc_dependent, outcome, replay
from pytest_gpuleak.engine.allowance import rates_of, resource_of
from pytest_gpuleak.engine.case import Case
from pytest_gpuleak.engine.inquiry import Inquiry
from pytest_gpuleak.engine.own_run import OwnRun
from pytest_gpuleak.engine.plan import Step, plan
from pytest_gpuleak.engine.recorder import Recorder
from pytest_gpuleak.engine.recording import NO_MORE_RUNS, Stop
from pytest_gpuleak.engine.session import Session
from pytest_gpuleak.engine.subject import Subject
from pytest_gpuleak.engine.verdict import verdict
from pytest_gpuleak.explain import frames
from pytest_gpuleak.meters.base import Advisor, Source
from pytest_gpuleak.model import Finding, Result
from pytest_gpuleak.settings import Settings

_RUNS_PER_LOOK = 16  # planning costs more as runs add up, so it is done after a 16th more
_RUNS_BEFORE_DISKS = 4  # a test that is clean sooner has written little
_LONGEST_RUN = 10  # times the first
_MUCH_LATER = 16  # times as many runs, when garbage that was lost in the noise would stand out
_RUNS_BETWEEN_FREEZES = 64  # each moves the meters a little, which must not outweigh a leak
_LATEST = 8  # samples that the allowance looks at
BUDGET_SPENT = "the time budget for repeats (--gpuleak-budget) was spent"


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
        recording.fast &= settings.max_host_peak is None  # only a repeat may be polled
        # There is one ledger, and an outer check may need it.
        recording.can_trace = not subject.lockstep and not Check._repeating
        for fact in ("lockstep", "others_follow", "is_live", "is_suspected", "steps_per_run"):
            setattr(recording, fact, getattr(subject, fact))
        self.executions = 1
        self.longest_run = settings.max_time  # seconds, after which a repeat counts as blocked
        self._notes: list[str] = []
        self._filled: list[Finding] = []  # before sampling started afresh
        self._failure: str | None = None
        self._disks: dict[str, array[int]] = {}
        self._began = self._confirming_since = 0.0
        self._rechecked_at = 0
        self._moved_the_meters = True  # by work of ours, which is not the next run's growth
        self.judges_first_run = recording.fast or not settings.warmup
        self._meters.begin()
        self.own_run = OwnRun(session, settings, subject, self._recorder)
        if self.judges_first_run or self.own_run.needs_ledgers:
            self._recorder.start_meters()
        self._recorder.before_first_run()
        self.own_run.begin()
        self._last_run_began = clock.now()

    @property
    def is_postponed(self) -> bool:
        """Whether a new check must follow when the other tests have run."""
        return self._recording.stop is Stop.POSTPONED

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
        recording.seconds_per_run = max(clock.now() - self._last_run_began, 0)
        self.longest_run = max(self._settings.max_time, _LONGEST_RUN * recording.seconds_per_run)
        self.own_run.rises.stop()
        recorder.after_first_run()
        recording.first_run = recorder.first_run() if self._settings.warmup else {}
        self.own_run.end()

    def runs(self) -> Generator[bool, None, Result]:
        """Yields whenever the subject must run again: whether that run is traced."""
        recording = self._recording
        try:
            while step := self._next_step():
                if step is Step.RUN:
                    yield from self._measured_runs()
                    continue
                if step is Step.WAIT:
                    self.end(Stop.POSTPONED)
                elif step is Step.RECHECK:
                    self._recheck()
                else:
                    yield from self._traced_runs(step)
                self._moved_the_meters = True
            result = self._result()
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
        recording.can_trace &= stop not in NO_MORE_RUNS

    def without_another_run(self, runs: Iterator[bool], why: str) -> Result:
        """The verdict of what `runs` has seen, though it has asked for a run."""
        self.end(Stop.END, why)
        while True:
            try:
                next(runs)
            except StopIteration as end:
                return end.value  # type: ignore[no-any-return]

    def objection(self, result: Result) -> str:
        """Why this process must make no run that other processes still want."""
        recording = self._recording
        if recording.stop in (Stop.SAFETY, Stop.ALLOWANCE, Stop.BUDGET, Stop.FAILURE):
            return recording.stop_detail or f"the runs were ended by {recording.stop.value}"
        extra = max(self.executions - result.runs, 1)  # so that they take no more than is left
        fits = self._session.allowance.fits(rates_of(result), extra)
        return "" if fits else f"the runs were ended by {Stop.SAFETY.value}"

    def _case(self) -> Case:
        """Never keep one: it would be on the heap at the next sample."""
        recording = self._recording
        recording.seconds_left = min(self._seconds_left(), self._budget_left())
        waiting = any(source.module for source in self._meters.awake(Source))
        recording.has_idle_meters = waiting and self.executions == 1
        return Case(self._recorder.snapshot(), self._settings)

    def _next_step(self) -> Step | None:
        self._check_limits()
        measured, then = self._recorder.measured, self._rechecked_at
        pays = measured >= then + _RUNS_BETWEEN_FREEZES and garbage.is_full_collection_cheaper()
        self._recording.rechecked &= measured < _MUCH_LATER * then and not pays
        return plan(self._case())

    def _seconds_left(self) -> float:
        spent = clock.now() - self._confirming_since if self._confirming_since else 0
        return self._settings.max_time - spent

    def _budget_left(self) -> float:
        return self._session.budget - (perf_counter() - self._began)

    def _usage(self) -> dict[str, tuple[list[int], int, int]]:
        """For each resource: its samples, what the repeats added, and what the first run did."""
        sampler = self._recorder.sampler
        usage = {disk: (used.tolist(), used[-1] - used[0], 0) for disk, used in self._disks.items()}
        latest = slice(max(1, sampler.count - _LATEST), sampler.count)
        for channel, column in sampler.columns.items():
            before, after = column.values[:2]
            growth = sampler.reading(channel) - after, after - before
            if (name := resource_of(channel)) and (name not in usage or growth > usage[name][1:]):
                usage[name] = (column.values[latest].tolist(), *growth)
        return usage

    def _check_limits(self) -> None:
        """End the runs if another would be unsafe, or take more time than there is."""
        settings, recording, measured = self._settings, self._recording, self._recorder.measured
        if self._failure and (not self._subject.lockstep or measured >= settings.fewest_runs):
            self.end(Stop.FAILURE, self._failure)
        if recording.stop or self._subject.lockstep:
            return
        if self._budget_left() < recording.seconds_per_run:
            self.end(Stop.BUDGET, BUDGET_SPENT)
        elif (measured >= settings.min_runs or recording.traced_runs) and not settings.runs:
            self._confirming_since = self._confirming_since or clock.now()
            if self._seconds_left() < recording.seconds_per_run:
                self.end(Stop.TIME)
        for resource, usage in self._usage().items():
            if danger := self._session.allowance.danger(resource, *usage, settings.max_growth):
                self.end(danger.stop, danger.detail)
                recording.runaway = danger.runaway
                if danger.stop is Stop.SAFETY:
                    return

    def _note_disks(self) -> None:
        """Only the first and the latest few levels are kept, and only once runs add up."""
        if self._recorder.measured >= _RUNS_BEFORE_DISKS:
            is_first = not self._disks
            for folder, level in self._session.allowance.disk_levels().items():
                levels = self._disks.setdefault(folder, array("q", [level]) * _LATEST)
                levels[1:] = array("q", [*levels[2:], level])
            if is_first:
                self._recorder.resume()

    def _run(self, traced: bool) -> Iterator[bool]:
        self.executions += 1
        Check._repeating += not self._subject.is_live
        if self.executions == 2 and not traced:
            self.own_run.begin_first_repeat(self._recording.seconds_per_run)
        began = clock.now()
        try:
            yield traced
        finally:
            self.own_run.rises.stop()
            Check._repeating -= not self._subject.is_live
        if not traced:
            self._recording.seconds_per_run = max(clock.now() - began, 0)

    def _measured_runs(self) -> Iterator[bool]:
        milestones = self._settings.fewest_runs, self._settings.most_runs
        most = 1 + max(self._recorder.measured, 0) // _RUNS_PER_LOOK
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
            if self._recording.stop or self._recorder.measured in milestones:
                return

    def _recheck(self) -> None:
        recorder, case = self._recorder, self._case()
        leaks = [account.series.channel for account in case.leaking or case.undecided]
        is_sudden, is_counted = case.is_sudden, case.is_counted and bool(case.leaking)
        del case
        self._recording.rechecked, self._rechecked_at = True, max(recorder.measured, 1)
        has_gone = recorder.growth_goes_away(leaks, is_sudden, is_counted)
        if has_gone or (recorder.finds_new_pools(everywhere=True) and not is_sudden):
            self._filled += islice(outcome.filled(self._case()), 1)
            self._start_afresh()

    def _traced_runs(self, step: Step) -> Iterator[bool]:
        recorder, recording = self._recorder, self._recording
        may_restart = not (self._settings.runs or recording.stop)
        if may_restart and recording.surveyed_at is None and recorder.finds_new_pools(False):
            self._start_afresh()
            return
        inquiry = Inquiry(self._case(), step, recorder, self._session, self._subject)
        if not self._session.allowance.fits(inquiry.rates, inquiry.runs):
            recording.can_trace = False
            self._notes.append("Too little is free to run it again and find the origin")
        elif self._budget_left() < inquiry.runs * recording.seconds_per_run:
            self.end(Stop.BUDGET, BUDGET_SPENT)
        else:
            yield from self._whatever_happens(inquiry.steps())
        del inquiry
        recorder.resume()

    def _start_afresh(self) -> None:
        self._confirming_since = 0
        self._recorder.start_afresh()

    def _whatever_happens(self, steps: Iterator[None]) -> Iterator[bool]:
        """Traced runs that fail leave the counters to judge alone."""
        problem = None
        try:
            for _ in steps:
                self._recording.traced_runs += 1
                self._subject.progress(self.executions, perf_counter() - self._began)
                yield from self._run(traced=True)
                if self._failure or self._recording.stop is Stop.END:
                    problem = self._failure
                    if "blocked" not in str(problem):  # an untraced run may still pass
                        self._failure = None
                    break
        except Exception as error:
            problem = f"{type(error).__name__}: {error}"
        finally:
            steps.close()  # type: ignore[attr-defined]
        if problem:
            self._recording.can_trace = False
            self._notes.append(f"Tracing failed, so the origin may be missing: {problem}")

    def _result(self) -> Result:
        meters, sampler, case = self._meters, self._recorder.sampler, self._case()
        final, recording = verdict(case), case.recording
        result, settled = outcome.result(case, final), outcome.settled(case, final)
        replay.save_if_asked(recording, self._settings, result)
        self._session.known |= settled
        self._session.watched = self._recorder.for_later_tests(self._session.known)
        if self.executions > 1 or result.verdict == "clean":
            meters.credit(sampler.columns)
        result.warmup = recording.runs_before if self.executions > 1 else 0
        for cause in result.shares:
            cause.package = frames.installed_package(cause.id)
        result.findings[:0] = *gc_dependent.findings(sampler, recording.measured), *self._filled
        result.notes += [*meters.notes, *self._notes_on(result, case)]
        return result

    def _notes_on(self, result: Result, case: Case) -> list[str]:
        advisors = self._meters.awake(Advisor)
        notes = [self._recorder.sampler.unsettled]
        notes += self._meters.each(advisors, lambda meter: meter.blind_spot())
        if result.verdict == "leak":
            for channel in (account.series.channel for account in case.leaking):
                own = (meter for meter in advisors if meter.name == channel.meter)
                notes += self._meters.each(own, methodcaller("advice", channel))
            notes += self._notes
            if not result.origins and case.recording.can_trace:
                notes.append("The traced runs did not show where it was allocated")
        return list(dict.fromkeys(filter(None, notes)))
