"""Running pytest in a scratch folder with only the named plugins, and reading what happened."""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

GPULEAK = "pytest_gpuleak.plugin"
CASES = Path(__file__).resolve().parent.parent / "tests" / "cases"


class Run(NamedTuple):
    seconds: float  # without start-up and collection
    outcomes: dict  # by (class, name): passed, skipped, failure or error
    results: list  # our JSON report's tests
    output: str


def leaked(result):
    """Per run, on all meters, by one test of a JSON report."""
    return sum(growth["per_run"] for growth in result["growth"] if growth["exceeded"])


def pytest_run(*arguments, plugins=(), prefix=(), timeout=None):
    environment = os.environ | {
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTHONPATH": os.pathsep.join(
            filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")])
        ),
    }
    with tempfile.TemporaryDirectory() as folder:
        xml, report = Path(folder, "junit.xml"), Path(folder, "report.json")
        command = [*prefix, sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
        command += [f"-p{plugin}" for plugin in ("stopwatch", *plugins)] + [
            f"--junitxml={xml}",
            *arguments,
        ]
        command += [f"--gpuleak-json={report}"] if "--gpuleak" in arguments else []
        done = subprocess.run(
            command, cwd=folder, env=environment, capture_output=True, text=True, timeout=timeout
        )
        output = done.stdout + done.stderr
        if not xml.exists() or done.returncode > 1:
            raise SystemExit(f"pytest did not finish:\n{output[-3000:]}")
        outcomes = {
            (case.get("classname"), case.get("name")): next(
                (part.tag for part in case if part.tag in ("failure", "error", "skipped")), "passed"
            )
            for case in ElementTree.parse(xml).iter("testcase")
        }
        results = json.loads(report.read_text())["tests"] if report.exists() else []
    seconds = float(re.findall(r"tests took ([\d.]+) s", output)[-1])
    return Run(seconds, outcomes, results, output)
