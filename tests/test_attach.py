"""`gpuleak attach`, on processes that the tests start."""

import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager

import needs
import psutil
import pytest
from test_run import result

JOB = """
    import gc, os, sys, threading, time
    KEPT = [bytes(30 << 20)]
    def work():
        while not os.path.exists("stop"): KEPT.append(bytes(int(sys.argv[2]))), time.sleep(0.01)
    def state(): return sorted(globals()), sys.path[:], gc.get_threshold(), sys.gettrace()
    before = None
    before = state()
    print("ready", flush=True)
    if sys.argv[1] == "waits":
        threading.Thread(target=work).start(), threading.enumerate()[1].join()
    else:
        work()
    print(state() == before)
"""


@contextmanager
def started(project, *arguments):
    command = [project.executable, *arguments]
    keywords = {"cwd": project.path, "env": project.env, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **keywords) as job:
        try:
            assert job.stdout.readline() == "ready\n"
            yield job
        finally:
            job.kill()


def attach(project, *arguments, **keywords):
    report = project.path / "attach.json"
    command = [project.executable, "-m", "pytest_gpuleak", "attach", f"--json={report}"]
    outcome = project.execute([*command, *arguments], **keywords)
    if "needs the package gdb" in outcome.output and not keywords:
        needs.tool(False, "gdb")
    if "may not attach" in outcome.output and not keywords:
        pytest.skip("this user may not attach to processes")
    return outcome._replace(report=json.loads(report.read_text()) if report.exists() else None)


def ends_untouched(project, job, threads):
    time.sleep(0.5)
    assert psutil.Process(job.pid).num_threads() == threads
    (project.path / "stop").touch()
    assert (job.stdout.read(), job.wait()) == ("True\n", 0)


@pytest.mark.parametrize("main", ["works", "waits"])
@pytest.mark.parametrize("python", [None, "python-debian", "python-3.12", "python-3.14"])
def test_the_account_of_a_running_process(project, python, main):
    if python:
        needs.python_of(python, project)
    with started(project.write(JOB, "job.py"), "job.py", main, "0") as job:
        outcome = attach(project, job.pid)
        assert outcome.status == 0 and "__main__.KEPT: 30.0 MiB" in outcome.output
        assert outcome.report["holders"][0]["id"] == "__main__.KEPT"
        ends_untouched(project, job, threads=1 + (main == "waits"))


def test_watching_for_a_while(project):
    with started(project.write(JOB, "job.py"), "job.py", "works", "50000") as job:
        outcome = attach(project, "--for=10", job.pid)
        assert (outcome.status, result(outcome)) == (1, ("leak", ["__main__.KEPT"]))
        assert "Allocated at job.py:5" in outcome.output
        ends_untouched(project, job, threads=1)


@pytest.mark.skipif(sys.version_info >= (3, 14), reason="this Python needs no debugger")
def test_a_missing_debugger_is_named(project):
    with started(project.write(JOB, "job.py"), "job.py", "works", "0") as job:
        outcome = attach(project, job.pid, env={"PATH": ""})
        assert (outcome.status, "needs the package gdb" in outcome.output) == (4, True)
        ends_untouched(project, job, threads=1)


@pytest.mark.skipif(
    os.getuid() != 0 or not shutil.which("setpriv"), reason="needs root and setpriv"
)
def test_a_missing_permission_is_named(project):
    with started(project.write(JOB, "job.py"), "job.py", "works", "0") as job:
        command = ["setpriv", "--bounding-set=-sys_ptrace", "--inh-caps=-all", project.executable]
        outcome = project.execute([*command, "-m", "pytest_gpuleak", "attach", job.pid])
        assert (outcome.status, "SYS_PTRACE" in outcome.output) == (4, True)
        ends_untouched(project, job, threads=1)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [([2**22 + 1], "there is no process"), (["--for=soon", 2**22 + 1], "--for: 'soon'")],
)
def test_bad_input(project, arguments, words):
    outcome = attach(project, *arguments)
    assert (outcome.status, words in outcome.output) == (4, True)
