"""--gpuleak-require: no green run that measured nothing."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from pytest_gpuleak.meters.meter_set import GPU_GROUPS, MeterSet
from pytest_gpuleak.model import MeterStatus
from pytest_gpuleak.settings import SettingError


def _members(name: str, meters: Iterable[MeterStatus]) -> list[MeterStatus]:
    return [meter for meter in meters if name == meter.name or name in meter.groups]


def check_possible(names: Iterable[str], meters: MeterSet) -> None:
    for name in names:
        tried = []
        for meter in _members(name, meters.statuses.values()):
            problem = meters.probe(meter.name)
            if not problem and _members(name, [meter]):
                break
            tried.append(f"\n  {meter.name}: {problem or 'it has only a CPU device here'}")
        else:
            raise SettingError(
                f"--gpuleak-require={name}: no meter can measure that here. Tried:{''.join(tried)}"
            )


def unmet(names: Iterable[str], meters: list[MeterStatus]) -> Iterator[str]:
    for name in names:
        members = _members(name, meters)
        measured = [meter for meter in members if meter.measured]
        if name in GPU_GROUPS:  # a framework's figures for the host say nothing of a GPU
            measured = [meter for meter in measured if meter.kinds != ["host"]]
        if not measured:
            reasons = "; ".join(f"{m.name}: {m.reason}" for m in members if m.reason)
            why = f" ({reasons})" if reasons else ""
            yield f"--gpuleak-require={name}: it never measured this process in a checked test{why}"
        elif all(meter.lost for meter in measured):
            reasons = "; ".join(f"{meter.name}: {meter.lost}" for meter in measured)
            yield f"--gpuleak-require={name}: it was lost midway ({reasons})"
