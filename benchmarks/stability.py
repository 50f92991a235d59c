"""Ten runs of the cases, in random order and under CPU load: how many verdicts ever differ?"""

import os
import subprocess
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from running import GPULEAK, pytest_run

CASES = Path(__file__).parent.parent / "tests" / "cases"


def main():
    paths = [os.path.abspath(path) for path in sys.argv[1:]] or [CASES / "test_host.py"]
    seen = defaultdict(set)
    load = [
        subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(os.cpu_count())
    ]

    def shuffled(seed):
        arguments = "--gpuleak", f"--randomly-seed={seed}"
        return pytest_run(*paths, *arguments, plugins=[GPULEAK, "pytest_randomly"]).results

    try:
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            for results in pool.map(shuffled, range(10)):
                for test in results:
                    seen[test["nodeid"]].add(test["verdict"])
    finally:
        for process in load:
            process.kill()
    unstable = {nodeid: verdicts for nodeid, verdicts in seen.items() if len(verdicts) > 1}
    print(f"{len(unstable)} of {len(seen)} tests got more than one verdict", unstable or "")


if __name__ == "__main__":
    main()
