"""Python stacks as plain data, which keeps no frame alive."""

from __future__ import annotations

from types import FrameType

from pytest_gpuleak.meters.base import Frame, Stack

DEPTH = 64


def current_stack(frame: FrameType | None) -> Stack:
    frames: list[Frame] = []
    while frame is not None and len(frames) < DEPTH:
        frames.append(Frame(frame.f_code.co_filename, frame.f_lineno or 0))
        frame = frame.f_back
    return tuple(frames)
