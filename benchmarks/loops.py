"""What steps() costs: in time for steps of 10 ms, and in memory as a loop goes on."""

import time

from pytest_gpuleak import steps
from pytest_gpuleak.meters.malloc import Malloc
from pytest_gpuleak.meters.pymalloc import Pymalloc

STEPS = 1000


def seconds(wrap):
    began = time.perf_counter()
    for _ in wrap(range(STEPS)):
        until = time.perf_counter() + 0.01
        while time.perf_counter() < until:
            pass
    return time.perf_counter() - began


def main():
    print(f"{STEPS} steps of 10 ms: {seconds(steps) / seconds(iter):.3f} times a plain loop")
    meters, heap = (Malloc(), Pymalloc()), {1000: 0, 1_000_000: 0}
    for meter in meters:
        meter.open()
    for step in steps(range(1_000_001)):
        if step in heap:
            heap[step] = sum(next(iter(meter.read()))[1] for meter in meters)
    print(f"from step 1,000 to step 1,000,000 the heap grew by {heap[1_000_000] - heap[1000]:,} B")


if __name__ == "__main__":
    main()
