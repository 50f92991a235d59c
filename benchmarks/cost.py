"""What the check costs: on a real suite, at start-up, and as a suite grows.

python benchmarks/cost.py [linalg] [startup] [scale]
"""

import math
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import cycle, islice, permutations
from pathlib import Path

from running import GPULEAK, pytest_run

ROUNDS, STARTS = 2, 240
HEAP_AT_END = """
import gc
from pytest_gpuleak.meters.malloc import Malloc
from pytest_gpuleak.meters.pymalloc import Pymalloc
def pytest_terminal_summary():
    gc.collect()
    meters = Malloc(), Pymalloc()
    print("heap", sum(meter.open() or next(iter(meter.read()))[1] for meter in meters))
"""


def linalg():
    tools = {
        "plain": ([], []),
        "--gpuleak": (["--gpuleak"], [GPULEAK]),
        "--gpuleak-fast": (["--gpuleak", "--gpuleak-fast"], [GPULEAK]),
        "pytest-memray, 1 MB": (["--memray-limit=1 MB"], ["adapters", "pytest_memray.plugin"]),
    }
    runs = {tool: [] for tool in tools}
    for _ in range(ROUNDS):  # interleaved, so that drift hits all alike
        for tool, (arguments, plugins) in tools.items():
            runs[tool].append(pytest_run("--pyargs", "numpy.linalg", *arguments, plugins=plugins))
    plain = statistics.median(run.seconds for run in runs.pop("plain"))
    print(f"numpy.linalg takes {plain:.1f} s")
    for tool, rounds in runs.items():
        ratios = sorted(run.seconds / plain for run in rounds)
        alarms = max(list(run.outcomes.values()).count("failure") for run in rounds)
        spread = f"{ratios[0]:.2f} to {ratios[-1]:.2f}"
        print(
            f"  {tool}: {statistics.median(ratios):.2f} times ({spread}), {alarms} alarms",
            flush=True,
        )


def suite_of(folder, count):
    for module in range(-(-count // 100)):
        tests = (f"def test_{n}(): assert [{n}] * 10\n" for n in range(min(count, 100)))
        Path(folder, f"test_{module}.py").write_text("".join(tests))
    return folder


def environment_with(folder, package):
    python = Path(folder, "bin", "python")
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    subprocess.run([python, "-m", "pip", "install", "-q", package], check=True)
    return python


def startup():
    """Real installs, since pytest reads a plugin's metadata and list of files before loading it."""

    def seconds(python, *arguments):
        began = time.perf_counter()
        command = python, "-m", "pytest", *arguments
        subprocess.run(command, cwd=suite, capture_output=True, check=True)
        return time.perf_counter() - began

    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as suite:
        suite_of(suite, 1)
        ours = environment_with(Path(folder, "a"), Path(__file__).resolve().parent.parent)
        ways = {
            "unused": [ours],
            "-p no:gpuleak": [ours, "-pno:gpuleak"],
            "not installed": [environment_with(Path(folder, "b"), "pytest")],
        }
        turns = islice(cycle(permutations(ways)), STARTS)
        rounds = [{way: seconds(*ways[way]) for way in turn} for turn in turns]
    for way in list(ways)[1:]:
        plain = statistics.median(times[way] for times in rounds)
        added = sorted((times["unused"] - times[way]) * 1000 for times in rounds)
        low, usual, high = (added[STARTS // 2 + side * math.isqrt(STARTS)] for side in (-1, 0, 1))
        print(
            f"unused, against {way}: {1 + usual / 1000 / plain:.3f} times {plain:.2f} s, "
            f"{usual:+.1f} ms (95% interval: {low:.1f} to {high:.1f})",
            flush=True,
        )


def processor_seconds():
    return os.times().children_user + os.times().children_system


def scale():
    def heap(run):
        return int(re.search(r"heap (\d+)", run.output)[1])

    seconds, kept = {}, {}
    for count in (1, 1000, 10_000):
        with tempfile.TemporaryDirectory() as folder:
            Path(suite_of(folder, count), "conftest.py").write_text(HEAP_AT_END)
            plain, before = pytest_run(folder), processor_seconds()
            checked = pytest_run(folder, "--gpuleak", plugins=[GPULEAK])
        seconds[count], kept[count] = processor_seconds() - before, heap(checked) - heap(plain)
    small, large = ((seconds[count] - seconds[1]) / count for count in (1000, 10_000))
    print(
        f"per test: {small * 1000:.1f} ms among 1,000, {large / small:.2f} times that among 10,000"
    )
    print(f"kept per clean test: {(kept[10_000] - kept[1000]) / 9000:,.0f} B")


if __name__ == "__main__":
    for part in (linalg, startup, scale):
        if part.__name__ in (sys.argv[1:] or [part.__name__]):
            part()
