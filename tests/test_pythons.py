"""The host cases on every supported Python. scripts/test provides those that it can."""

import needs
import pytest
from expectations import CASES, mismatches
from test_system import FOUR_KIB, assert_four_kib

VERSIONS = ("3.10", "3.11", "3.12", "3.13", "3.14", "3.14t", "debian")


def run_on(project, version, *arguments, **keywords):
    needs.python_of(f"python-{version}", project)
    return project.run("--gpuleak", "--gpuleak-max-runs=150", *arguments, **keywords)


@pytest.mark.parametrize("version", VERSIONS)
def test_host_cases(project, version):
    path = CASES / "test_host.py"
    outcome = run_on(project, version, path)
    assert len(outcome.report["tests"]) > 40
    # Without the GIL objects are larger.
    # Python 3.10 gives each function a cache at its 1,024th call, which adds to early runs.
    error = 0.3 if version in ("3.14t", "3.10") else 0.1
    assert list(mismatches(path, outcome.report["tests"], error)) == []


@pytest.mark.parametrize(
    ("version", "env"), [("3.13", {"PYTHONMALLOC": "mimalloc"}), ("3.14t", {})]
)
def test_mimalloc(project, version, env):
    assert_four_kib(run_on(project.write(FOUR_KIB), version, env=env), "mimalloc")


def test_the_search_after_asyncio(project):
    project.write(f"import asyncio\nasyncio.run(asyncio.sleep(0.001))\n{FOUR_KIB}")
    assert run_on(project, "3.12")["test_leak"]["causes"] == ["test_it.KEPT"]
