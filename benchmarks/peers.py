"""The same cases under each tool: leaks caught, false alarms, and time against a plain run.

python benchmarks/peers.py [host] [gpu]    # by default, both
python benchmarks/peers.py sanitizer       # the GPU's cases, each in a process of its own: slow
"""

import os
import re
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from running import CASES, GPULEAK, pytest_run

sys.path += [str(CASES.parent), str(CASES.parent.parent)]
import needs
from expectations import expected_leaks, name_of

OURS = {
    "pytest-gpuleak": (["--gpuleak"], [GPULEAK]),
    "pytest-gpuleak, fast": (["--gpuleak", "--gpuleak-fast"], [GPULEAK]),
}
ON_HOST = OURS | {
    f"pytest-memray, {limit}": ([f"--memray-limit={limit}"], ["adapters", "pytest_memray.plugin"])
    for limit in ("1 KB", "16 KB", "1 MB")
}
ON_HOST |= {
    f"psleak, tolerance {size}": ([f"--psleak-tolerance={size}"], ["adapters"])
    for size in (0, 1024)
}
ON_GPU = OURS | {"PyTorch's leak check": (["--torch-leak-check"], ["adapters"])}
GPU_CASES = [CASES / f"test_{suite}.py" for suite in ("cuda", "cupy", "torch")]
# psleak calls a test's body again without its set-up, which these cannot bear.
NEED_FRESH_STATE = ("test_state_on_self", "test_built_in_fixtures", "test_mutated_parameter")
SANITIZER = (
    "compute-sanitizer",
    "--leak-check=full",
    "--report-api-errors=no",
    "--error-exitcode=9",
)
SANITIZER_SECONDS = 90


def row(tool, flagged, ratio):
    """`flagged`: for each test, whether it leaks and whether the tool said so."""
    leaking, clean = ([said for leaks, said in flagged if leaks == kind] for kind in (True, False))
    caught, alarms = (f"{sum(said)} of {len(said)}" for said in (leaking, clean))
    print(f"| {tool} | {caught} | {alarms} | {ratio:.1f} |", flush=True)


def compare(paths, tools):
    print("\n| Tool | Caught | False alarms | Time |\n| --- | --- | --- | --- |")
    plain = sum(pytest_run(path).seconds for path in paths)
    for tool, (arguments, plugins) in tools.items():
        flagged, seconds = [], 0
        for path in paths:
            prefix = ["env", "PYTHONMALLOC=malloc", "PYTHONUNBUFFERED=1"] * ("psleak" in tool)
            run = pytest_run(path, *arguments, plugins=plugins, prefix=prefix)
            if re.search("ImportError|ModuleNotFoundError|\\d+ skipped", run.output):
                raise SystemExit(f"{tool} could not start:\n{run.output[-2000:]}")
            seconds += run.seconds
            flagged += [
                (name_of(name) in expected_leaks(path), outcome != "passed")
                for (_, name), outcome in run.outcomes.items()
                if not ("psleak" in tool and name_of(name) in NEED_FRESH_STATE)
            ]
        row(tool, flagged, seconds / plain)


def in_own_process(path, name, prefix):
    """The seconds taken, and whether a leak was reported; None if it hung."""
    command = [*prefix, sys.executable, "-m", "pytest", "-q", f"{path}::{name}"]
    command = ["timeout", "--signal=KILL", str(SANITIZER_SECONDS), *command]
    env = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    began = time.perf_counter()
    output = subprocess.run(command, env=env, capture_output=True, text=True).stdout
    return time.perf_counter() - began, "Leaked" in output if "passed" in output else None


def compare_sanitizer(paths):
    """It judges a whole process, so each test gets its own."""
    tests = [(path, name) for path in paths for _, name in pytest_run(path).outcomes]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        plain, checked = (
            list(pool.map(lambda test, prefix=prefix: in_own_process(*test, prefix), tests))
            for prefix in ((), (*SANITIZER, "--target-processes=application-only"))
        )
    pairs = list(zip(tests, plain, checked, strict=True))
    ended = [(before, after) for _, (before, _), (after, said) in pairs if said is not None]
    flagged = [(name in expected_leaks(path), bool(said)) for (path, name), _, (_, said) in pairs]
    row("compute-sanitizer", flagged, sum(a for _, a in ended) / sum(b for b, _ in ended))
    print("It did not finish:", *(name for (_, name), _, (_, said) in pairs if said is None))


def main():
    parts = sys.argv[1:] or ["host", "gpu"]
    if "host" in parts:
        compare([CASES / "test_host.py"], ON_HOST)
    if "gpu" in parts and needs.has_cuda():
        compare(GPU_CASES, ON_GPU)
    if "sanitizer" in parts:
        if not (needs.has_cuda() and shutil.which(SANITIZER[0])):
            raise SystemExit(f"this needs an NVIDIA GPU, and {SANITIZER[0]} on the PATH")
        compare_sanitizer(GPU_CASES)


if __name__ == "__main__":
    main()
