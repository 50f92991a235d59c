"""Other projects' suites, unchanged, with and without the check: alarms, outcomes and time.

python benchmarks/suites.py [MODULE_OR_PATH ...] [-- PYTEST_ARGUMENTS]
"""

import os
import sys
from collections import Counter

from running import GPULEAK, pytest_run

SUITES = (
    "numpy.linalg",
    "numpy.fft",
    "numpy.random",
    "scipy.fft",
    "scipy.sparse.linalg._dsolve",
    "pandas.tests.reshape.concat",
    "pandas.tests.series.indexing",
    "sklearn.preprocessing",
)


def compare(suite, extra):
    target = [os.path.abspath(suite)] if os.path.exists(suite) else ["--pyargs", suite]
    plain = pytest_run(*target, *extra)
    checked = pytest_run(*target, *extra, "--gpuleak", plugins=[GPULEAK])
    counts = Counter(test["verdict"] for test in checked.results)
    unrepeatable = sum("cannot be repeated" in (test["reason"] or "") for test in checked.results)
    differing = [key for key, was in plain.outcomes.items() if checked.outcomes.get(key) != was]
    leaks = {t["nodeid"].rpartition("::")[2] for t in checked.results if t["verdict"] == "leak"}
    changed = [key for key in differing if key[1] not in leaks]
    print(
        f"| {suite} | {len(checked.results)} | {counts['clean']} | {counts['leak']} "
        f"| {counts['inconclusive'] - unrepeatable} | {unrepeatable} | {counts['unmeasured']} "
        f"| {len(changed)} | {checked.seconds / plain.seconds:.1f} |",
        flush=True,
    )
    for test in checked.results:
        if test["verdict"] in ("leak", "inconclusive"):
            growth = [(g["label"], g["per_run"]) for g in test["growth"] if g["exceeded"]]
            origin = [f"{o['file']}:{o['line']}" for o in test["origins"][:1]]
            details = test["verdict"], test["nodeid"], test["runs"], growth or test["reason"]
            print(*details, *origin, *test["causes"], file=sys.stderr, flush=True)
    for key in changed:
        print("changed", *key, plain.outcomes[key], checked.outcomes.get(key), file=sys.stderr)


def main():
    words = sys.argv[1:]
    split = words.index("--") if "--" in words else len(words)
    print("| Suite | Tests | Clean | Leak | Inconclusive | Cannot be repeated | Unmeasured", end="")
    print(" | Outcomes changed | Time |\n" + "| --- " * 9 + "|")
    for suite in words[:split] or SUITES:
        compare(suite, words[split + 1 :])


if __name__ == "__main__":
    main()
