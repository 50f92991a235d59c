"""What the check costs on clean tests: on real suites, at start-up, and as a suite grows.

python benchmarks/cost.py [linalg] [trivial] [startup] [scale]
python benchmarks/cost.py suite PYTEST_ARGUMENTS
python benchmarks/cost.py cuda PYTEST_ARGUMENTS    # a PyTorch project's tests, on a GPU
python benchmarks/cost.py gate PYTEST_ARGUMENTS    # the same, only fast and with device meters
"""

import math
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
import gc, resource
from pytest_gpuleak.meters.malloc import Malloc
from pytest_gpuleak.meters.pymalloc import Pymalloc
def pytest_terminal_summary():
    gc.collect()
    meters = Malloc(), Pymalloc()
    print("resident", resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10)
    print("heap", sum(meter.open() or next(iter(meter.read()))[1] for meter in meters))
"""


DEFAULT = ["--gpuleak"], [GPULEAK]
FAST = ["--gpuleak", "--gpuleak-fast"], [GPULEAK]
GATE = {"fast, device meters": ([*FAST[0], "--gpuleak-meters=cuda"], [GPULEAK])}


def compare(name, target, tools, rounds=ROUNDS):
    """`tools` gives each one's arguments and plugins."""
    tools = {"plain": ([], []), **tools}
    runs = {tool: [] for tool in tools}
    for _ in range(rounds):  # interleaved, so that drift hits all alike
        for tool, (arguments, plugins) in tools.items():
            runs[tool].append(pytest_run(*target, *arguments, plugins=plugins))
    outcomes = runs["plain"][0].outcomes
    plain = statistics.median(run.seconds for run in runs.pop("plain"))
    print(f"{name}: {len(outcomes)} tests take {plain:.1f} s")
    for tool, made in runs.items():
        ratios = sorted(run.seconds / plain for run in made)
        changed = [run.outcomes.items() - outcomes.items() for run in made]
        alarms = max(map(len, changed))
        unsure = max(sum(t["verdict"] == "inconclusive" for t in run.results) for run in made)
        times = f"{statistics.median(ratios):.2f} times ({ratios[0]:.2f} to {ratios[-1]:.2f})"
        causes = {cause for run in made for test in run.results for cause in test["causes"]}
        print(f"  {tool}: {times}, {alarms} alarms of {len(causes)} causes, {unsure} inconclusive")
        for test, outcome in sorted(set().union(*changed)):
            print(f"    {'::'.join(test)}: {outcome}; in the plain run, {outcomes.get(test)}")


def linalg():
    memray = ["--memray-limit=1 MB"], ["adapters", "pytest_memray.plugin"]
    tools = {"default": DEFAULT, "fast": FAST, "pytest-memray, 1 MB": memray}
    compare("numpy.linalg", ["--pyargs", "numpy.linalg"], tools)


def trivial():
    with tempfile.TemporaryDirectory() as folder:
        tools = {"default": DEFAULT, "its runs and samples alone": (["--repeats=1"], ["floor"])}
        tools |= {"fast": FAST, "its samples alone": ([], ["floor"])}
        compare("trivial", [suite_of(folder, 3000)], tools, rounds=3)


def cuda(target):
    theirs = ["--torch-leak-check"], ["adapters"]
    tools = GATE | {"default": DEFAULT, "PyTorch's leak check": theirs}
    compare("on the GPU", target, tools, rounds=1)


def gate(target):
    compare("on the GPU", target, GATE, rounds=1)


def suite(target):
    compare(" ".join(target), target, {"default": DEFAULT, "fast": FAST}, rounds=1)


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


def scale():
    def figure(name, run):
        return int(re.search(rf"{name} (\d+)", run.output)[1])

    few, many, kept = 2000, 50_000, {}
    for count in (few, many):
        with tempfile.TemporaryDirectory() as folder:
            Path(suite_of(folder, count), "conftest.py").write_text(HEAP_AT_END)
            plain = pytest_run(folder)
            checked, fast = (pytest_run(folder, *way[0], plugins=way[1]) for way in (DEFAULT, FAST))
        kept[count] = figure("heap", checked) - figure("heap", plain)
        ratios = (f"{run.seconds / plain.seconds:.1f}" for run in (checked, fast))
        print(f"{count:,} tests, default and fast: {' and '.join(ratios)} times")
        print(f"  at most {figure('resident', checked)} MiB, against {figure('resident', plain)}")
    print(f"kept per clean test: {(kept[many] - kept[few]) / (many - few):,.0f} B")


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    if sys.argv[1:2] in (["cuda"], ["gate"], ["suite"]):
        globals()[sys.argv[1]](sys.argv[2:])
    else:
        for part in (linalg, trivial, startup, scale):
            if part.__name__ in (sys.argv[1:] or [part.__name__]):
                part()
