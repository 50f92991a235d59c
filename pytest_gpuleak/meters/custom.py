"""A project's own meter."""

from __future__ import annotations

import numbers
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from pytest_gpuleak.meters.base import Channel, IdleError, Layer, Reading, Source, UnavailableError
from pytest_gpuleak.model import KINDS, Kind
from pytest_gpuleak.units import KIB


@dataclass(frozen=True)
class Meter:
    """A figure that should not grow from run to run.

    `read` returns the bytes in use now, or for `kind="handles"` the number of live handles.
    It returns None while there is nothing to read. If it raises, the meter is dropped.
    `resolution` is the smallest change that it shows.
    """

    name: str
    kind: Kind
    read: Callable[[], int | None]
    resolution: int = 1

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not re.fullmatch(r"\w[\w.-]*", self.name):
            raise ValueError(f"meter name {self.name!r} must be letters, digits, '.', '_' or '-'")
        if self.kind not in KINDS:
            raise ValueError(f"meter {self.name}: kind {self.kind!r} is not one of {KINDS}")
        if not callable(self.read):
            raise ValueError(f"meter {self.name}: read must be a function")
        if not isinstance(self.resolution, int) or self.resolution < 1:
            raise ValueError(f"meter {self.name}: resolution must be a whole number above 0")


class CustomSource(Source):
    """Reads a `Meter`."""

    def __init__(self, meter: Meter) -> None:
        self.name, self.kind, self.resolution = meter.name, meter.kind, meter.resolution
        self.groups = {"host": ("host",), "device": ("device",)}.get(meter.kind, ())
        self._read = meter.read
        self._channel = Channel(
            meter.name,
            meter.name,
            meter.kind,
            Layer.LIVE,
            api=f"project {meter.name}",
            resolution=meter.resolution,
            host_cost={"handles": 4 * KIB, "device": 0}.get(meter.kind, 1),
        )

    def read(self) -> Iterable[Reading]:
        value: object = self._read()
        if value is None:
            raise IdleError("it had nothing to read")
        if not isinstance(value, numbers.Real) or not abs(float(value)) < 1 << 63:
            raise UnavailableError(f"it returned {value!r}, not a number of bytes or handles")
        return [(self._channel, int(float(value)))]
