"""Running a convicted test again, traced. Whatever happens here, the verdict stands."""

from __future__ import annotations

from collections.abc import Mapping

from pytest_gpuleak import explain
from pytest_gpuleak.engine import garbage, layers, trend
from pytest_gpuleak.engine.headroom import Headroom
from pytest_gpuleak.engine.sampler import Sampler
from pytest_gpuleak.engine.subject import Subject
from pytest_gpuleak.meters.base import Channel
from pytest_gpuleak.meters.panel import Panel
from pytest_gpuleak.model import Growth, Result

_MOST_RUNS_IN_A_ROUND = 8  # for a leak on every few calls


def add(
    result: Result,
    leaks: Mapping[Channel, Growth],
    panel: Panel,
    sampler: Sampler,
    headroom: Headroom,
    subject: Subject,
    seconds_per_run: float,
) -> None:
    """Give the result its advice, origins and holders."""
    advice = [panel.sources[channel.meter].advice(channel) for channel in leaks]
    result.notes += dict.fromkeys(filter(None, advice))
    runs = min(_MOST_RUNS_IN_A_ROUND, *(trend.runs_per_rise(g.samples) for g in leaks.values()))
    if not headroom.fits({channel: growth.per_run for channel, growth in leaks.items()}, 2 * runs):
        result.notes.append("Too little memory is free to run it again and find the origin")
        return

    def traced_round() -> None:
        for _ in range(runs):
            result.runs += 1
            subject.repeat(traced=True)
        panel.settle()
        garbage.collect_all()
        garbage.clear_caches()
        panel.settle()

    suspects = [
        explain.Suspect(channel, growth.per_run, layers.accounted_for(channel, sampler.columns))
        for channel, growth in leaks.items()
    ]
    rounds = explain.Rounds(traced_round, runs, runs * seconds_per_run, subject.file, subject.roots)
    try:
        explain.explain(result, panel, suspects, rounds)
    except Exception as error:
        result.notes.append(f"Tracing failed, so the origin may be missing: {error}")
