"""A last step on SIGTERM, with which CI cancels a job, and which pytest does not catch."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Callable
from contextlib import suppress

import pytest

from pytest_gpuleak import native

_GRACE_SECONDS = 5  # for a native call to return; `docker stop` allows 10


def before_termination(config: pytest.Config, last_step: Callable[[], None]) -> None:
    in_main_thread = threading.current_thread() is threading.main_thread()
    if not in_main_thread or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        return

    def restore() -> None:
        if signal.getsignal(signal.SIGTERM) is handler:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def handler(number: int, frame: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # it often comes twice
        try:
            last_step()
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTERM)

    signal.signal(signal.SIGTERM, handler)
    with suppress(native.NotBuiltError):
        native.load("host").gpuleak_limit_termination(_GRACE_SECONDS)
    config.add_cleanup(restore)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=restore)
