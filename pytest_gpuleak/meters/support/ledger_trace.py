"""Tracing through either C ledger."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from pytest_gpuleak.meters.base import Stamped, Trace
from pytest_gpuleak.native.ledger import Ledger


@contextmanager
def ledger_trace(ledger: Ledger, type_: int, device: int) -> Iterator[Trace]:
    since = ledger.serial()
    ledger.library.gpuleak_trace(1)
    try:
        yield Trace(
            lambda: [Stamped(*row) for row in ledger.survivors(since, type_, device)], ledger.serial
        )
    finally:
        ledger.library.gpuleak_trace(0)
