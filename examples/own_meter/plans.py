"""Stands for a library with handles of its own, whose release it defers."""

live = set()
_released = []


def create():
    plan = object()
    live.add(plan)
    return plan


def release(plan):
    _released.append(plan)


def flush():
    while _released:
        live.remove(_released.pop())
