"""Correcting samples for the extra steps that a program makes while it is being measured."""

from __future__ import annotations

from pytest_gpuleak.sampling.layers import Samples
from pytest_gpuleak.subject import Subject


class ExtraSteps:
    """Counts the steps (passes through a loop) that a program's sampled runs really have.

    A run should have `steps_per_run` steps. But while one thread takes a sample, the others go on
    making steps. Uncorrected, the meters would show more growth per run than the holders explain.
    A test has no steps, so its samples stay as they are.
    """

    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self._steps_at_last_sample = self._steps_made = self._steps_wanted = 0

    def restart(self) -> None:
        """Leave out the steps since the last sample, because the samples leave out their growth."""
        self._steps_at_last_sample = self._subject.steps

    def count_run(self) -> None:
        """Add a run's steps to the totals. Call it directly after the run's sample."""
        self._steps_made += self._subject.steps - self._steps_at_last_sample
        self._steps_wanted += self._subject.steps_per_run
        self.restart()

    def corrected(self, samples: Samples) -> Samples:
        """Return the samples with their growth scaled down, by one ratio for all runs."""
        if self._steps_made <= self._steps_wanted:
            return samples
        scale = self._steps_wanted / self._steps_made
        return {
            channel: [values[0] + round((value - values[0]) * scale) for value in values]
            for channel, values in samples.items()
        }
