"""The gc-dependent finding: memory and handles that only a collection frees."""

from __future__ import annotations

from pytest_gpuleak.heap import cycles
from pytest_gpuleak.model import Finding
from pytest_gpuleak.sampling import layers
from pytest_gpuleak.sampling.sampler import WATCHED_FOR_GARBAGE, Column, Sampler
from pytest_gpuleak.units import format_amount


def findings(sampler: Sampler, measured_runs: int) -> list[Finding]:
    # In some runs an automatic collection gets there before we look.
    freed = {
        channel: column.figures[Column.FREED]
        for channel, column in sampler.columns.items()
        if column.figures[Column.TIMES_FREED] >= max(1, min(measured_runs, WATCHED_FOR_GARBAGE) / 2)
    }
    parts = [
        f"{format_amount(amount, channel.unit)} of {layers.describe(channel)}"
        for channel, amount in freed.items()
        if not layers.accounted_for(channel, freed)
    ]
    message = f"only a garbage collection frees {', '.join(parts)} per run"
    cycle = f"; the cycle: {sampler.cycle}" if sampler.cycle else ""
    return (
        [Finding("gc-dependent", message + cycle)]
        if parts and sampler.cycle != cycles.OF_A_TOOL
        else []
    )
