"""--gpuleak-fast: judging a test by its first run alone."""

from __future__ import annotations

from pytest_gpuleak.engine import verdict
from pytest_gpuleak.engine.sampler import Column, Sampler
from pytest_gpuleak.engine.subject import Subject
from pytest_gpuleak.settings import Settings


def judge(sampler: Sampler, settings: Settings, subject: Subject) -> verdict.Judgement | None:
    """A clean verdict if the run kept nothing, or None if it takes a repeat to tell."""
    # A meter that woke during the run has nothing to compare with.
    if any(c.since or c.figures[Column.TIMES_FREED] for c in sampler.columns.values()):
        return None
    samples = {channel: list(values) for channel, values in sampler.samples().items()}
    heaps = [c for c in samples if c.is_live_heap]
    for heap in heaps[:1]:
        samples[heap][-1] -= subject.overhead()
    if not verdict.is_still(samples, settings):
        return None
    return verdict.judge(samples, settings, verdict.Stop.FLAT, 1)
