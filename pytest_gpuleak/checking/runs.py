"""Asking the driver for runs. Each method is a generator that yields once for each run."""

from __future__ import annotations

from collections.abc import Iterator

from pytest_gpuleak.checking.budget import Budget, End
from pytest_gpuleak.checking.probe import Probe
from pytest_gpuleak.footprint.own_run import OwnRun
from pytest_gpuleak.settings import Settings
from pytest_gpuleak.subject import Subject


class Runs:
    """The value that is yielded says whether the run is traced.

    Attributes:
        executions: all runs so far, the subject's own too.
        failure: how a repeat went wrong, if one did.
    """

    in_a_repeat = 0  # how many checks are, since a test can call check() itself

    def __init__(
        self, probe: Probe, budget: Budget, own_run: OwnRun, settings: Settings, subject: Subject
    ) -> None:
        self._probe, self._budget, self._own_run = probe, budget, own_run
        self._settings, self._subject = settings, subject
        self.executions = 1
        self.failure: str | None = None
        self.was_blocked = False
        self.has_moved_the_meters = True  # by work of ours, which is not the next run's growth
        self._traced_at: list[int] = []  # for each traced run, the sample before it

    def number_at(self, sample: int) -> int:
        """Return the number of the run after which this sample was taken."""
        return sample + sum(before < sample for before in self._traced_at)

    def _one(self, is_traced: bool) -> Iterator[bool]:
        nesting = 0 if self._subject.is_live else 1
        self.executions += 1
        Runs.in_a_repeat += nesting
        try:
            yield is_traced
        finally:
            Runs.in_a_repeat -= nesting
            self._own_run.peaks.stop()

    def _prepare(self) -> None:
        if self.executions == 1:
            self._subject.before_repeats()
        if self._subject.progress(self.executions, self._budget.seconds_spent()):
            self.has_moved_the_meters = True

    def traced(self) -> Iterator[bool]:
        """Make one run that is not sampled."""
        self._prepare()
        self._budget.traced_runs += 1
        self._traced_at.append(self._probe.sampler.count - 1)
        self.has_moved_the_meters = True
        yield from self._one(is_traced=True)

    def measured(self, count: int = 1) -> Iterator[bool]:
        """Make so many runs, with a sample after each, unless the budget ends them sooner."""
        probe, budget = self._probe, self._budget
        for _ in range(count):
            if budget.end:
                return
            self._prepare()
            if self.has_moved_the_meters:
                self.has_moved_the_meters = False
                probe.resume()
            is_the_first = self.executions == 1
            if is_the_first:
                self._own_run.begin_first_repeat(budget.seconds_per_run)
            budget.begin_run()
            yield from self._one(is_traced=False)
            budget.end_run()
            if budget.end:  # the program has ended instead
                return
            if not self.failure or self._subject.lockstep:
                if is_the_first:
                    self._own_run.end_first_repeat()
                probe.after_repeat()
                self.has_moved_the_meters = budget.note_disks(probe.measured)
            # Ranks that cannot talk to each other go on after a failure, or the others would hang.
            may_stop = not self._subject.lockstep or probe.measured >= self._settings.fewest_runs
            if self.failure and may_stop:
                budget.stop(End.FAILURE, self.failure)
            budget.update(probe.measured)
