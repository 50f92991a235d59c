"""What each interface costs on a small and on a large input, against the same work without it.

python benchmarks/interfaces.py [check | limits | workers | run | attach | merge | page]
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from running import GPULEAK, pytest_run

COMMAND = sys.executable, "-m", "pytest_gpuleak"
HEAPS = {"a small heap": 0, "2 million more objects": 500_000}
BALLAST = "BALLAST = [{{'id': str(n), 'row': [n + 0.5]}} for n in range({})]\n"
WORK = """
def work():
    "About 5 ms, with many small allocations."
    return sum(len(str([n] * 8)) for n in range(5000))
"""
CHECKS = """
import time
from pytest_gpuleak import check
KEPT = []
def timed(function, *arguments):
    began = time.perf_counter()
    return function(*arguments), time.perf_counter() - began
call = min(timed(work)[1] for _ in range(20))
for name, body in (("clean", work), ("leaking", lambda: KEPT.append(bytes(work() * 8)))):
    result, seconds = timed(check, body)
    print(f"{name}: {seconds / call / result.runs:.1f} times its {result.runs} calls", end="; ")
"""
TESTS = "import pytest\n@pytest.mark.parametrize('n', range(100))\ndef test_it(n): work()\n"
WITH_A_POOL = """
import multiprocessing, pytest
@pytest.fixture(scope="module")
def pool():
    with multiprocessing.get_context("fork").Pool({}) as pool: yield pool
@pytest.mark.parametrize("n", range(100))
def test_it(pool, n): pool.apply(work)
"""


def seconds(*command):
    began = time.perf_counter()
    subprocess.run(command, capture_output=True, check=True)
    return time.perf_counter() - began


def written(folder, name, *parts):
    (path := Path(folder, name)).write_text("".join(parts))
    return path


def against_plain(path, *arguments):
    checked = pytest_run(path, "--gpuleak", *arguments, plugins=[GPULEAK])
    return f"{checked.seconds / pytest_run(path).seconds:.1f} times"


def check(folder):
    for heap, size in HEAPS.items():
        script = written(folder, "main.py", BALLAST.format(size), WORK, CHECKS)
        print(f"check(), {heap}:", subprocess.check_output([sys.executable, script], text=True))


def limits(folder):
    for heap, size in HEAPS.items():
        suite = written(folder, "test_it.py", BALLAST.format(size), WORK, TESTS)
        for limit in ([], ["--gpuleak-max-host-peak=1G"], ["--gpuleak-max-host-kept=1G"]):
            ratio = against_plain(suite, "--gpuleak-no-repeats", *limit)
            print(f"no repeats, {heap}, {''.join(limit) or 'no limit'}: {ratio}")


def workers(folder):
    for count in (1, 8):
        suite = written(folder, "test_it.py", WORK, WITH_A_POOL.format(count))
        print(f"a pool of {count}: {against_plain(suite)}")


def run(folder):
    for calls in (1, 4000):
        script = written(folder, "main.py", WORK, f"for _ in range({calls}): work()")
        plain, watched = (seconds(*how, script) for how in ([sys.executable], [*COMMAND, "run"]))
        print(f"run, {plain:.2f} s under plain Python: {watched / plain:.2f} times")


def attach(folder):
    start = seconds(*COMMAND, "--help")
    for heap, size in HEAPS.items():
        source = f"{BALLAST.format(size)}{WORK}print(flush=True)\nwhile True: work()"
        with subprocess.Popen([sys.executable, "-c", source], stdout=subprocess.PIPE) as job:
            try:
                job.stdout.readline()
                took = seconds(*COMMAND, "attach", str(job.pid))
            finally:
                job.kill()
        print(f"attach, {heap}: {took:.1f} s, {took / start:.0f} times the command's start")


def report_of(folder, count):
    """Write a report with copies of a real one's tests. One in fifty leaks."""
    source = "KEPT = []\ndef test_clean(): pass\ndef test_leak(): KEPT.append(bytes(4096))"
    options = "--gpuleak", "--gpuleak-max-runs=16"
    clean, leak = pytest_run(written(folder, "test_it.py", source), *options, plugins=[GPULEAK])[2]
    tests = [(clean if n % 50 else leak) | {"nodeid": f"test_it.py::t{n}"} for n in range(count)]
    return written(folder, "report.json", json.dumps({"format": 1, "meters": [], "tests": tests}))


def merge(folder):
    copy = (
        "import json, sys; open(sys.argv[2], 'w').write(json.dumps(json.load(open(sys.argv[1]))))"
    )
    for count in (1000, 20_000):
        report, merged = report_of(folder, count), Path(folder, "merged.json")
        took = seconds(*COMMAND, "merge", report, "--json", merged)
        ratio = took / seconds(sys.executable, "-c", copy, report, merged)
        print(f"merge, {count:,} tests: {took:.1f} s, {ratio:.1f} times reading and writing it")


def page(folder):
    from playwright.sync_api import sync_playwright

    def opening(tab, path):
        began = time.perf_counter()
        tab.goto(path.as_uri())
        tab.screenshot()
        return time.perf_counter() - began

    with sync_playwright() as browsers:
        tab = browsers.chromium.launch(executable_path="/usr/bin/chromium").new_page()
        empty = min(opening(tab, written(folder, "empty.html")) for _ in range(3))
        for count in (1000, 20_000):
            path = Path(folder, f"{count}.html")
            seconds(*COMMAND, "merge", report_of(folder, count), "--html", path)
            took, size = opening(tab, path), path.stat().st_size / 1e6
            print(f"the page, {count:,} tests: {size:.1f} MB, opens in {took:.1f} s,", end=" ")
            print(f"{took / empty:.0f} times an empty page")


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    for part in (check, limits, workers, run, attach, merge, page):
        if part.__name__ in (sys.argv[1:] or [part.__name__]):
            with tempfile.TemporaryDirectory() as scratch:
                part(scratch)
