"""`gpuleak attach`, on processes that the tests start."""

import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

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


HOLDS_REGISTERS = r"""
    #include <string.h>
    /* The assembler repeats the lines up to `.endr`, with `\n` as each of these numbers. */
    #define EACH(what) ".irp n," what "\n"
    #define HIGH_VECTORS "16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31"
    #define MASKS "0,1,2,3,4,5,6,7"
    /* Fills AVX-512's own registers, spins, and returns whether they are as they were. */
    int registers_are_kept(void) {
        unsigned char given[32][64], found[32][64];
        memset(given, 0x5a, sizeof given);
        memcpy(found, given, sizeof found);
        long turns = 1L << 29;
        __asm__ volatile(
            "vzeroupper\n" /* as compiled code does between uses of the wide registers */
            EACH(HIGH_VECTORS) "vmovdqu64 64*\\n(%1), %%zmm\\n\n.endr\n"
            EACH(MASKS) "kmovw 64*\\n(%1), %%k\\n\n.endr\n"
            "1: dec %0\njnz 1b\n"
            EACH(HIGH_VECTORS) "vmovdqu64 %%zmm\\n, 64*\\n(%2)\n.endr\n"
            EACH(MASKS) "kmovw %%k\\n, 64*\\n(%2)\n.endr\n"
            : "+r"(turns) : "r"(given), "r"(found) : "memory", "cc");
        return !memcmp(given, found, sizeof given);
    }
"""


def test_the_vector_registers_of_the_interrupted_code_are_kept(project):
    """memcpy and numerical kernels keep data there, so a change would corrupt results."""
    if "avx512f" not in Path("/proc/cpuinfo").read_text():
        pytest.skip("this processor has no AVX-512")
    command = [needs.program("cc"), "-shared", "-fPIC", "-xc", "-", "-o", "registers.so"]
    subprocess.run(command, input=HOLDS_REGISTERS, text=True, cwd=project.path, check=True)
    source = """
        import ctypes, os
        library, answers = ctypes.CDLL("./registers.so"), set()
        print("ready", flush=True)
        while not os.path.exists("stop"): answers.add(library.registers_are_kept())
        print(answers == {1})
    """
    with started(project.write(source, "job.py"), "job.py") as job:
        assert attach(project, job.pid).status == 0
        ends_untouched(project, job, threads=1)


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
