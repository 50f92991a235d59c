"""Each call of leaking_calls.py: what it keeps in a plain loop, and what the check says of it."""

import gc
import subprocess
import sys
import time
import warnings

import leaking_calls
import psutil
import pytest
from running import GPULEAK, leaked, pytest_run

SECONDS, MOST_CALLS = 8, 10_000  # of the warm-up, and again of the measured calls


def resident_after_calls(function):
    calls, end = 0, time.monotonic() + SECONDS
    while calls < MOST_CALLS and time.monotonic() < end:
        function()
        calls += 1
    gc.collect()
    return calls, psutil.Process().memory_info().rss


def measure(function):
    warnings.simplefilter("ignore")
    try:
        function()
    except pytest.skip.Exception as error:
        return print(f"{error} |")
    _, before = resident_after_calls(function)
    calls, after = resident_after_calls(function)
    print(f"{calls:,} | {(after - before) / calls:,.0f} B")


def main():
    for name in filter(lambda name: name.startswith("test_"), vars(leaking_calls)):
        outside = subprocess.check_output([sys.executable, __file__, name], text=True).strip()
        test = f"{leaking_calls.__file__}::{name}"
        (result,) = pytest_run("--gpuleak", test, plugins=[GPULEAK]).results
        size = leaked(result)
        causes = ", ".join(result["causes"])
        print(
            f"| {name} | {outside} | {result['verdict']} | {size:,.0f} B | {causes} |", flush=True
        )


if __name__ == "__main__":
    measure(getattr(leaking_calls, sys.argv[1])) if sys.argv[1:] else main()
