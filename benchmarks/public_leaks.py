"""Leaks that other projects reported and fixed: each release in an environment of its own."""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from running import leaked

NUMPY = """
import numpy
def test_it():
    array = numpy.zeros((100, 100))
    array.flat[numpy.arange(array.size)] = 1.0
"""
SCIPY = """
import numpy, scipy.linalg
def test_it():
    scipy.linalg.sqrtm(numpy.eye(32) * 2 + 0.01)
"""
PANDAS = """
import numpy, pandas
def test_it():
    pandas.DataFrame({str(n): numpy.arange(100.0) for n in range(10)}).to_json()
"""
PAIRS = (
    (sys.executable, ["numpy==2.4.0", "numpy==2.4.1"], [], NUMPY),
    (sys.executable, ["scipy==1.16.1", "scipy==1.16.2"], [], SCIPY),
    (shutil.which("python3.10"), ["pandas==1.3.5", "pandas==1.4.0"], ["numpy<1.24"], PANDAS),
)


def main():
    for base, releases, others, source in PAIRS:
        if base is None:
            print(f"| {releases[0]} | needs python3.10 on PATH | |")
            continue
        with tempfile.TemporaryDirectory() as folder:
            python = Path(folder, "env", "bin", "python")
            subprocess.run([base, "-m", "venv", Path(folder, "env")], check=True)
            Path(folder, "test_it.py").write_text(source)
            for release in releases:
                wanted = Path(__file__).parent.parent, release, *others
                subprocess.run([python, "-m", "pip", "install", "-q", *wanted], check=True)
                check = [python, "-m", "pytest", "--gpuleak", "--gpuleak-json=report.json"]
                subprocess.run(check, cwd=folder, capture_output=True)
                (test,) = json.loads(Path(folder, "report.json").read_text())["tests"]
                size = leaked(test)
                print(f"| {release} | {test['verdict']} | {size:,.0f} B |", flush=True)


if __name__ == "__main__":
    main()
