"""What the meters on a C ledger have in common."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager

from pytest_gpuleak.meters.base import Block, Channel, Peaks, Reading, Trace, Tracer
from pytest_gpuleak.native import heap
from pytest_gpuleak.native.ledger import Ledger


class LedgerMeter(Peaks, Tracer):
    """A subclass sets `ledger` when it opens, and says which channels that has now."""

    kind = "device"
    ledger: Ledger

    def channels(self) -> Mapping[int, Mapping[int, Channel]]:
        """By the ledger's device, then its type. Raises while the ledger is not being fed."""
        raise NotImplementedError

    def _figures(self, by_type: Callable[[int], list[int]]) -> dict[Channel, int]:
        figures: dict[Channel, int] = {}
        for device, channels in self.channels().items():
            amounts = by_type(device)
            figures.update((channel, amounts[type_]) for type_, channel in channels.items())
        return figures

    def begin(self) -> None:
        self.ledger.library.gpuleak_reset_peaks()

    def read(self) -> Iterable[Reading]:
        return self._figures(self.ledger.totals).items()

    def peaks(self) -> Mapping[Channel, int]:
        return self._figures(self.ledger.peaks)

    @contextmanager
    def trace(self, channel: Channel) -> Iterator[Trace]:
        ledger, since = self.ledger, self.ledger.serial()
        ((device, type_),) = (
            (device, type_)
            for device, channels in self.channels().items()
            for type_, known in channels.items()
            if known == channel
        )

        def survivors() -> Iterator[Block]:
            for row in ledger.survivors(since, type_, device):
                yield Block((), row.amount, row.native, row.address, row.serial, row.site)

        if not heap.why_missing():
            ledger.library.gpuleak_stamp_with(ctypes.c_void_p(heap.site_function()))
        ledger.library.gpuleak_trace(1)
        try:
            yield Trace(survivors, ledger.serial)
        finally:
            ledger.library.gpuleak_trace(0)
