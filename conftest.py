"""Scratch projects for the tests. pytest also loads this file for packages under .venv, so it
imports nothing from tests/."""

import json
import os
import subprocess
import sys
import textwrap
from typing import NamedTuple

import pytest

# Sources for tests that need a leak and a clean neighbour, and little time.
PAIR = """
KEPT = []
def test_leak(): KEPT.append(bytes(4096))
def test_clean(): assert len(bytes(4096)) == 4096
"""


def name_of(nodeid):
    return nodeid.partition("[")[0].rpartition("::")[2]


class Outcome(NamedTuple):
    status: int
    output: str
    report: dict | None

    def __getitem__(self, name):
        (test,) = (t for t in self.report["tests"] if name in (name_of(t["nodeid"]), t["nodeid"]))
        return test

    @property
    def verdicts(self):
        return {t["nodeid"].rpartition("::")[2]: t["verdict"] for t in self.report["tests"]}

    @property
    def meters(self):
        return {meter["name"]: meter for meter in self.report["meters"]}

    @property
    def last_line(self):
        return self.output.strip().splitlines()[-1]

    def findings(self, name):
        return {finding["kind"]: finding["message"] for finding in self[name]["findings"]}


class Project:
    """A scratch project, run by a real pytest in a process of its own."""

    def __init__(self, path):
        self.path, self.executable = path, sys.executable
        self.env = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("PYTEST_", "GITHUB_", "COV_", "OPENCL_LAYERS"))
        }
        self.env |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "COLUMNS": "200"}
        self.env["PYTEST_PLUGINS"] = "pytest_gpuleak.plugin"
        self.write(name="pytest.ini", source="[pytest]")

    def write(self, source, name="test_it.py"):
        file = self.path / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(textwrap.dedent(source), "utf-8")
        return self

    def command(self, *arguments):
        return [self.executable, "-m", "pytest", f"--basetemp={self.path / '.tmp'}", *arguments]

    def execute(self, command, env=None, **keywords):
        done = subprocess.run(
            list(map(str, command)),
            cwd=self.path,
            env=self.env | (env or {}),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            timeout=580,
            **keywords,
        )
        print(done.stdout)
        assert "INTERNALERROR" not in done.stdout  # the reports can look complete in spite of one
        return Outcome(done.returncode, done.stdout, None)

    def plain(self, *arguments, prefix=(), **keywords):
        return self.execute([*prefix, *self.command(*arguments)], **keywords)

    def run(self, *arguments, **keywords):
        """As `plain`, with the JSON report."""
        report = self.path / "report.json"
        report.unlink(missing_ok=True)
        outcome = self.plain(f"--gpuleak-json={report}", *arguments, **keywords)
        return outcome._replace(report=json.loads(report.read_text()) if report.exists() else None)

    def check(self, *arguments, **keywords):
        """Check every test, with few runs."""
        return self.run("--gpuleak", "--gpuleak-max-runs=16", *arguments, **keywords)

    def python(self, *arguments, **keywords):
        return self.execute([sys.executable, *arguments], **keywords)


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.fixture
def pair(project):
    return project.write(PAIR)
