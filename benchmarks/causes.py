"""What one leak costs when many tests show it.

python benchmarks/causes.py [GPYTORCH_TEST_FILES]
"""

import os
import sys
import tempfile
from pathlib import Path

from running import GPULEAK, pytest_run

TRIVIAL = """
import pytest
KEPT = []
@pytest.mark.parametrize("n", range(300))
def test_it(n): KEPT.append(bytes(4096))
"""
KEEP_EVERY_MODULE = """
import gpytorch
KEPT, original = [], gpytorch.Module.__init__
def __init__(self): KEPT.append(self), original(self)
gpytorch.Module.__init__ = __init__
"""


def describe(run):
    runs = sorted(test["runs"] for test in run.results if test["verdict"] == "leak")
    causes = sorted({cause for test in run.results for cause in test["causes"]})
    return (
        f"{len(runs)} of {len(run.results)} tests leak, {sum(n > 10 for n in runs)} of them run "
        f"over 10 times, {run.output.count('Leak: ')} reports: {causes}"
    )


def trivial(folder):
    (file := folder / "test_it.py").write_text(TRIVIAL)
    plain, checked = pytest_run(file), pytest_run(file, "--gpuleak", plugins=[GPULEAK])
    print(f"trivial: {checked.seconds / plain.seconds:.1f} times plain; {describe(checked)}")


def gpytorch(folder, files):
    (folder / "planted.py").write_text(KEEP_EVERY_MODULE)
    clean = pytest_run(*files, "--gpuleak", plugins=[GPULEAK])
    leaking = pytest_run(
        *files, "--gpuleak", f"-opythonpath={folder}", plugins=[GPULEAK, "planted"]
    )
    print(f"gpytorch, clean: {clean.seconds:.0f} s; {describe(clean)}")
    print(f"leaking: {leaking.seconds / clean.seconds:.1f} times that; {describe(leaking)}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        trivial(Path(name))
        if sys.argv[1:]:
            gpytorch(Path(name), list(map(os.path.abspath, sys.argv[1:])))
