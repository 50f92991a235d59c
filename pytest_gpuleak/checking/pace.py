"""How many of a program's steps a sampled run really has."""

from __future__ import annotations

from pytest_gpuleak.sampling.layers import Samples
from pytest_gpuleak.subject import Subject


class Pace:
    """While one thread takes a sample, a program's other threads go on making steps.

    A run then has more steps than were asked for, and the meters gain more in it than its holders
    seem to. A test's runs have no steps, so nothing changes for them.
    """

    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self._steps_at_the_reading = self._steps_made = self._steps_asked_for = 0

    def note_a_reading(self) -> None:
        """The next run's steps are counted from here."""
        self._steps_at_the_reading = self._subject.steps

    def note_a_run(self) -> None:
        """Call it directly after the run's sample."""
        self._steps_made += self._subject.steps - self._steps_at_the_reading
        self._steps_asked_for += self._subject.steps_per_run
        self.note_a_reading()

    def corrected(self, samples: Samples) -> Samples:
        """Return the samples as they would be with only the steps that were asked for."""
        if self._steps_made <= self._steps_asked_for:
            return samples
        part = self._steps_asked_for / self._steps_made
        return {
            channel: [values[0] + round((value - values[0]) * part) for value in values]
            for channel, values in samples.items()
        }
