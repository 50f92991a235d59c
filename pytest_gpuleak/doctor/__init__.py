"""Each meter: whether it works here, how fine it is, and whether it sees a planted leak."""

from __future__ import annotations

import subprocess
import sys
import textwrap

from pytest_gpuleak.doctor.self_tests import SELF_TESTS
from pytest_gpuleak.meters import built_in
from pytest_gpuleak.meters.meter_set import MeterSet
from pytest_gpuleak.units import format_size

_SECONDS = 300
_REMEDIES = {
    "no NVIDIA driver": "install NVIDIA's driver; in a container, pass --gpus all",
    "no AMD GPU driver": "load amdgpu; in a container, pass --device /dev/kfd --device /dev/dri",
    "no render node": "in a container, pass --device /dev/dri",
    "is not installed": "needed only if your tests use it",
    "no loader": "install an OpenCL loader and your vendor's driver, or PoCL",
    "no platform": "install your vendor's OpenCL driver or PoCL, or set OCL_ICD_VENDORS",
    "the process's malloc": "needed only if you preload it",
    "through mimalloc": "needed only on such a Python",
    "malloc": "another heap meter, or rss, carries on",
}


def _self_test(name: str) -> tuple[bool, str]:
    """In a process of its own: a self-test starts frameworks and drivers, and leaks."""
    if name not in SELF_TESTS:
        return True, "no self-test"
    command = [
        sys.executable,
        "-c",
        f"from {SELF_TESTS[name].__module__} import run; run({name!r})",
    ]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=_SECONDS)
    except subprocess.TimeoutExpired:
        return False, f"self-test FAILED: no answer in {_SECONDS} s"
    last = (done.stderr if done.returncode else done.stdout).strip().rpartition("\n")[2]
    if done.returncode:
        return False, f"self-test FAILED: {last or f'exit status {done.returncode}'}"
    return True, last


def run(self_test: bool) -> int:
    meters = MeterSet()
    for source in built_in():
        meters.add(source)
    healthy = True
    print(f"{'meter':<13}{'kind':<9}{'resolution':<12}status")
    for name, source in meters.sources.items():
        if problem := meters.probe(name):
            remedy = next((fix for cause, fix in _REMEDIES.items() if cause in problem), None)
            resolution, status = "-", f"unavailable: {problem}{f'; {remedy}' if remedy else ''}"
        else:
            resolution = "1 handle" if source.kind == "handles" else format_size(source.resolution)
            passed, outcome = _self_test(name) if self_test else (True, "")
            healthy &= passed
            status = f"works; {outcome}" if passed and outcome else outcome or "works"
        row = f"{name:<13}{source.kind:<9}{resolution:<12}"
        print(textwrap.fill(status, 140, initial_indent=row, subsequent_indent=" " * len(row)))
        sys.stdout.flush()
    meters.close()
    return 0 if healthy else 1
