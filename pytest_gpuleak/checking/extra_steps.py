"""Correcting samples for the extra steps that a program makes while it is being measured."""

from __future__ import annotations

from array import array

from pytest_gpuleak.sampling.layers import Samples
from pytest_gpuleak.subject import Subject


class ExtraSteps:
    """Counts the steps (passes through a loop) that a program's sampled runs really have.

    A run should have `steps_per_run` steps. But while one thread takes a sample, the others go on
    making steps. Uncorrected, the meters would show more growth per run than the holders explain.
    A test has no steps, so its samples stay as they are.
    """

    def __init__(self, subject: Subject, capacity: int) -> None:
        self._subject = subject
        self._steps_at_last_sample = 0
        # For each sample, the extra steps of all runs up to it. Filling it in allocates nothing.
        self._totals = array("q", [0]) * capacity

    def enlarge(self, capacity: int) -> None:
        self._totals.extend([0] * (capacity - len(self._totals)))

    def skip_steps_since_last_sample(self) -> None:
        """Call it when the samples leave out the growth of those steps."""
        self._steps_at_last_sample = self._subject.steps

    def count_run(self, sample: int) -> None:
        """Call it directly after a run's sample, with that sample's index."""
        made = self._subject.steps - self._steps_at_last_sample
        self._totals[sample] = self._totals[sample - 1] + max(made - self._subject.steps_per_run, 0)
        self._steps_at_last_sample = self._subject.steps

    def corrected(self, samples: Samples, first: int) -> Samples:
        """Take a step's mean growth off these samples, once for each extra step before them.

        `first` is the index of the first of them.
        """
        count = len(next(iter(samples.values()), ()))
        if not count or self._totals[first + count - 1] == self._totals[first]:
            return samples
        extras = [total - self._totals[first] for total in self._totals[first : first + count]]
        all_steps = (count - 1) * self._subject.steps_per_run + extras[-1]
        corrected = {}
        for channel, values in samples.items():
            per_step = max(values[-1] - values[0], 0) / all_steps
            pairs = zip(values, extras, strict=True)
            corrected[channel] = [value - round(per_step * extra) for value, extra in pairs]
        return corrected
