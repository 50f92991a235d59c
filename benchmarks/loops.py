"""What watching a clean program costs: in time, in its longest step, and in memory as it goes on.

python benchmarks/loops.py [MODULE_TO_IMPORT ...]    # such as torch, for a large heap
"""

import importlib
import sys
import time
from itertools import pairwise

from pytest_gpuleak import steps
from pytest_gpuleak.meters.malloc import Malloc
from pytest_gpuleak.meters.pymalloc import Pymalloc

STEPS = 1000


def moments(wrap):
    found = []
    for _ in wrap(range(STEPS)):
        found.append(began := time.perf_counter())
        while time.perf_counter() < began + 0.01:
            pass
    return found


def main():
    for module in sys.argv[1:]:
        importlib.import_module(module)
    plain, watched = moments(iter), moments(steps)
    ratio = (watched[-1] - watched[0]) / (plain[-1] - plain[0])
    longest = max(after - before for before, after in pairwise(watched)) / 0.01
    print(
        f"{STEPS} steps of 10 ms: {ratio:.3f} times a plain loop; the longest {longest:.1f} times"
    )
    meters, heap = (Malloc(), Pymalloc()), {1000: 0, 1_000_000: 0}
    for meter in meters:
        meter.open()
    for step in steps(range(1_000_001)):
        if step in heap:
            heap[step] = sum(next(iter(meter.read()))[1] for meter in meters)
    print(f"from step 1,000 to step 1,000,000 the heap grew by {heap[1_000_000] - heap[1000]:,} B")


if __name__ == "__main__":
    main()
