"""Ten runs of each suite of cases, in random order and under CPU load: do verdicts differ?

python benchmarks/stability.py [--at-once N] [--runs N] [SUITE ...]
"""

import argparse
import os
import subprocess
import sys
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

from running import CASES, GPULEAK, pytest_run

sys.path += [str(CASES.parent), str(CASES.parent.parent)]
from expectations import expected_leaks, name_of

RUNS, BUSY = 10, 4  # busy processes for each processor


@contextmanager
def every_processor_busy():
    with ExitStack() as stack:
        for _ in range(BUSY * len(os.sched_getaffinity(0))):
            spinner = subprocess.Popen([sys.executable, "-c", "while True: pass"])
            stack.enter_context(spinner)
            stack.callback(spinner.kill)
        yield


def compare(suite, pool, runs):
    def shuffled(seed):
        arguments = CASES / f"test_{suite}.py", "--gpuleak", f"--randomly-seed={seed}"
        run = pytest_run(*arguments, plugins=[GPULEAK, "pytest_randomly"])
        if not any(test["verdict"] != "unmeasured" for test in run.results):
            raise SystemExit(f"No {suite} case was measured:\n{run.output[-2000:]}")
        print(f"{suite}, seed {seed}: {run.seconds:.0f} s", file=sys.stderr, flush=True)
        return run.results

    seen = defaultdict(list)
    for results in pool.map(shuffled, range(runs)):
        for test in results:
            seen[test["nodeid"]].append((test["verdict"], test["reason"]))
    verdicts = {nodeid: {verdict for verdict, _ in runs} for nodeid, runs in seen.items()}
    always = Counter(min(found) if len(found) == 1 else "differ" for found in verdicts.values())
    leaks = expected_leaks(CASES / f"test_{suite}.py")
    wrong = sum(("clean" if name_of(n) in leaks else "leak") in v for n, v in verdicts.items())
    print(
        "",
        suite,
        len(seen),
        always["leak"],
        always["clean"],
        always["differ"],
        wrong,
        "",
        sep=" | ",
    )
    for nodeid, found in verdicts.items():
        if found not in ({"leak"}, {"clean"}):
            print(nodeid, *enumerate(seen[nodeid]), sep="\n  ", file=sys.stderr)
    sys.stdout.flush()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", default=["host", "opencl"], help="of tests/cases")
    parser.add_argument("--at-once", type=int, default=2, help="runs side by side")
    parser.add_argument("--runs", type=int, default=RUNS, help="of each suite")
    options = parser.parse_args()
    print("| Cases | Tests | Always leak | Always clean | Differ | Wrong |\n" + "| --- " * 6 + "|")
    with every_processor_busy(), ThreadPoolExecutor(options.at_once) as pool:
        for suite in options.suites:
            compare(suite, pool, options.runs)


if __name__ == "__main__":
    main()
