"""One check, as its driver sees it."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator

from pytest_gpuleak import garbage
from pytest_gpuleak.checking import verdicts
from pytest_gpuleak.checking.budget import Budget, End
from pytest_gpuleak.checking.explaining import Explainer
from pytest_gpuleak.checking.policy import Policy
from pytest_gpuleak.checking.probe import Probe
from pytest_gpuleak.checking.result import result_of
from pytest_gpuleak.checking.runs import Runs
from pytest_gpuleak.checking.session import Session
from pytest_gpuleak.checking.verdicts import Decision
from pytest_gpuleak.footprint.own_run import OwnRun
from pytest_gpuleak.meters.base import Source
from pytest_gpuleak.model import Result
from pytest_gpuleak.sampling.allowance import rates_of
from pytest_gpuleak.settings import Settings
from pytest_gpuleak.subject import Subject


class Check:
    """Create it just before the subject's own run. After it, call `end_first_run`, go through
    `steps`, and call `close`.

    `steps` is a generator, so a driver can be a loop that calls a test, or the user's own loop.

    Attributes:
        judges_first_run: whether the verdict may rest on the subject's own run.
        is_postponed: whether a new check must follow when the other tests have run.
        on_suspicion: is given a program's leak before the wait for its stop is over.
    """

    def __init__(
        self, session: Session, settings: Settings, subject: Subject, fast: bool = False
    ) -> None:
        meters = session.meters
        probe = Probe(meters, settings, subject)
        self.budget = Budget(session, settings, probe.sampler, is_fixed=subject.lockstep)
        meters.begin()
        self.own_run = OwnRun(meters, probe.sampler, session.timeline, settings, subject)
        self.runs = Runs(probe, self.budget, self.own_run, settings, subject)
        explainer = Explainer(self.runs, probe, self.budget, session, settings, subject)
        # Only a repeat may be polled for its peak.
        fast = fast and not settings.runs and settings.warmup > 0 and settings.max_host_peak is None
        parts = self.runs, probe, self.budget, explainer
        self._policy = Policy(*parts, session, settings, subject, fast, self._tell)
        self._session, self._probe = session, probe
        self.judges_first_run = fast or not settings.warmup
        self.is_postponed = False
        self.on_suspicion: Callable[[Result], None] | None = None
        if self.judges_first_run or self.own_run.needs_ledgers:
            probe.start_meters()
        if settings.may_repeat and not (fast or subject.is_live):
            session.return_free_pages_before(subject.file)
        probe.before_first_run()
        self.own_run.begin()
        self.budget.begin_run()

    def _tell(self, decision: Decision) -> None:
        if self.on_suspicion and decision.verdict == "leak":
            self.on_suspicion(result_of(decision, self._policy, set(self._session.waited_for)))

    def end_first_run(self) -> None:
        """Sample at once, before the driver puts anything of its own on the heap."""
        self.budget.end_first_run()
        self.own_run.peaks.stop()
        self._probe.after_first_run()
        self.own_run.end()

    def steps(self) -> Generator[bool, None, Result]:
        """Return the result. This yields whenever the subject must run: whether that is traced."""
        budget, runs = self.budget, self.runs
        try:
            known = set(self._session.waited_for)
            budget.update(self._probe.measured)
            decision = yield from self._policy.decide()
            self.is_postponed = decision is verdicts.POSTPONED
            result = result_of(decision, self._policy, known)
            del decision
            if self._policy.explainer.forget():
                self._probe.resume()  # so that the timeline knows what the traced runs added
            if (
                runs.executions > 1
                or result.verdict == "clean"
                or not self._policy.settings.may_repeat
            ):
                self._session.meters.credit(self._probe.sampler.columns)
            if runs.executions > 1:
                result.warmup = runs.number_at(self._probe.first)
            has_time = budget.session_seconds_left() > budget.seconds_per_run
            may_trace = self._policy.explainer.can_trace and has_time
            may_trace = may_trace and (not budget.end or budget.end.allows_traced_runs)
            yield from self.own_run.report(result, runs.traced if may_trace else None)
            result.runs = runs.executions
            return result
        finally:
            budget.charge_the_session()

    def fail(self, how: str, was_blocked: bool) -> None:
        """The run that was last asked for did not go as the first did."""
        if not self.runs.failure:
            self.runs.failure = f"run {self.runs.executions} {how}"
            self.runs.was_blocked = was_blocked

    def without_another_run(self, steps: Iterator[bool], why: str) -> Result:
        """Return the verdict of what has been seen, though `steps` has asked for a run."""
        self.budget.stop(End.PROGRAM, why)
        while True:
            try:
                next(steps)
            except StopIteration as end:
                return end.value  # type: ignore[no-any-return]

    def objection(self, result: Result) -> str:
        """Return why this process must make no run that other processes still want."""
        end = self.budget.end
        if end and end not in (End.TIME, End.PROGRAM):
            return self.budget.detail or f"the runs were ended by {end.value}"
        extra = max(self.runs.executions - result.runs, 1)  # they take no more than is left
        fits = self._session.allowance.fits(rates_of(result), extra)
        return "" if fits else f"the runs were ended by {End.SAFETY.value}"

    def close(self) -> None:
        meters = self._session.meters
        self.own_run.peaks.stop()
        self.own_run.imports.stop()
        meters.each(meters.awake(Source), lambda source: source.stop())
        garbage.thaw()
        del self._policy  # it refers back to this, and would wait for a collection
