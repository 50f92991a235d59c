"""The time and the memory of one snapshot of the heap, for each million objects."""

import resource
import subprocess
import sys
import time
from types import SimpleNamespace

from pytest_gpuleak.heap.roots import Roots
from pytest_gpuleak.heap.snapshot import Snapshot

MILLION = 1_000_000


def chain():
    link = None
    for _ in range(2 * MILLION):
        link = [link]
    return link


HEAPS = {
    "numbers": lambda: [n + 0.5 for n in range(2 * MILLION)],
    "dicts": lambda: {str(n): {"parts": [n]} for n in range(MILLION // 2)},
    "records": lambda: [SimpleNamespace(name=str(n), pair=(n, [])) for n in range(MILLION // 3)],
    "chain": chain,
}


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def measure(name):
    globals()["heap"] = HEAPS[name]()
    before, began = peak_megabytes(), time.process_time()
    snapshot = Snapshot(Roots())
    assert snapshot.retained
    seconds, millions = time.process_time() - began, len(snapshot) / MILLION
    megabytes = peak_megabytes() - before
    print(
        f"| {name} | {millions:.1f} | {seconds / millions:.2f} s | {megabytes / millions:.0f} MB |"
    )


if __name__ == "__main__":
    if sys.argv[1:]:
        measure(sys.argv[1])
    else:
        print("| Heap | Million objects | Time for each | Memory for each |\n" + "| --- " * 4 + "|")
        for name in HEAPS:
            subprocess.run([sys.executable, "-u", __file__, name], check=True)
