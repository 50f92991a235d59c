"""Under `gpuleak run` a program prints, writes and ends as it does under plain Python."""

import subprocess

import needs
import pytest
from test_run import script

KEEP = "KEPT = []\ndef keep(): KEPT.append(bytes(8192))\n"
# Each has its step, and its source. Those that leak are long enough to be looked at and recorded.
PROGRAMS = {
    "closed descriptors": (
        "keep",
        """
import os
os.closerange(3, 1000)
files = [open(f"data{n}", "w") for n in range(3)]
for _ in paced(): keep()
print([(file.fileno(), os.path.getsize(file.name)) for file in files])
""",
    ),
    "a resized array": (
        "keep",
        """
import numpy
for _ in paced(): keep(); a = numpy.zeros(4); a.resize(8)
""",
    ),
    "untouched blocks": (
        "keep",
        """
import numpy
for _ in paced(): keep(); slots = [numpy.empty(1 << 18, "u1") for _ in range(2000)]
print(int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) < 400 << 10)
""",
    ),
    "a signal handler's exceptions": (
        "keep",
        """
import signal
rung = caught = 0
def ring(*_):
    global rung
    rung += 1
    raise TimeoutError
signal.signal(signalnum=signal.SIGALRM, handler=ring)
for _ in paced(5, 0):
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.002), keep()
        while rung == caught: pass
    except TimeoutError:
        caught += 1
    assert rung == caught
""",
    ),
    "finalizers and threads": (
        "keep",
        """
import gc, threading, weakref
threads = set()
gc.set_threshold(5)  # so that a collection is often overdue
class Model:
    def __init__(self): self.me = self
    def __del__(self): threads.add(threading.get_ident())
for n in paced():
    keep(), (old := weakref.ref(Model()))
    assert n % 500 or (gc.collect(), old())[1] is None
print(threads == {threading.get_ident()}, threading.enumerate()[1:], gc.get_freeze_count() < 5000)
""",
    ),
    "a fork's warnings": (
        "keep",
        """
import os
if not (pid := os.fork()): os._exit(0)
print(os.waitpid(pid, 0)[1])
""",
    ),
    "recursion": (
        "step",
        "def step(n): return n and 1 + step(n - 1)\nprint(step(400))",
    ),
    "the caller and the signature": (
        "step",
        """
import inspect, logging, sys, warnings
def step(a, /, b=2, *rest, c=3, **more):
    logging.warning("x", stacklevel=2), warnings.warn("y", stacklevel=2)
    return a, b, rest, c, more, sys.version_info < (3, 12) or sys._getframe(1).f_code.co_name
logging.basicConfig(format="%(filename)s:%(funcName)s")
def main(): print(step(1), step(1, 5, 6, c=7, d=8))
main()
print(inspect.signature(step), inspect.getsource(step)[:12], step.__code__.co_argcount)
""",
    ),
    "a callable object": (
        "model",
        """
class Model:
    def __call__(self): return self.weight
model = Model()
model.weight = 3
print(type(model), model())
""",
    ),
    "a native callable": (
        "double",
        """
import functools, operator, pickle
double = functools.partial(operator.mul, 2)
double.note = 1
print(isinstance(double, functools.partial), vars(pickle.loads(pickle.dumps(double))), double(4))
""",
    ),
    "a child's own statistics.py": (
        "keep",
        """
import subprocess, sys
from statistics import RunningMean
code = "import sys, statistics; print(statistics.RunningMean, sys.path)"
subprocess.run([sys.executable, "-c", code])
""",
    ),
}
WITH_FRAMEWORKS = {
    "a compiled step": """
import torch
def step(x): return x * 2
fast = torch.compile(step, backend="eager", fullgraph=True)
print([fast(torch.ones(1)) for _ in range(3)], torch._dynamo.utils.counters["frames"])
""",
    "a compiled optimiser": """
import torch
model = torch.nn.Linear(4, 4)
optimiser = torch.optim.Adam(model.parameters())
fast = torch.compile(optimiser.step, backend="eager")
torch._logging.set_logs(all=50)
for _ in paced(8): model(torch.ones(4)).sum().backward(), fast(), [keep() for _ in range(5)]
print(torch._dynamo.utils.counters["frames"])
""",
}


def compare(project, source, *options):
    script(project, KEEP + source)

    def outcome(*prefix):
        command = [project.executable, *prefix, "main.py"]
        keywords = {"cwd": project.path, "env": project.env, "text": True, "timeout": 200}
        done = subprocess.run(command, capture_output=True, **keywords)
        print(done.stderr)
        return done.returncode, done.stdout, done.stderr.partition("gpuleak: ")[0]

    plain = outcome()
    assert plain[0] == 0
    assert outcome("-m", "pytest_gpuleak", "run", "--report-only", *options) == plain


@pytest.mark.parametrize("kind", PROGRAMS)
def test_it_goes_as_under_plain_python(project, kind):
    step, source = PROGRAMS[kind]
    project.write("class RunningMean: ...", "statistics.py")
    compare(project, source, f"--step=__main__.{step}")


@pytest.mark.parametrize("version", ["3.10", "3.12", "3.14"])
@pytest.mark.parametrize("kind", ["the caller and the signature", "a fork's warnings", "recursion"])
def test_on_other_pythons(project, kind, version):
    needs.python_of(f"python-{version}", project)
    test_it_goes_as_under_plain_python(project, kind)


@pytest.mark.parametrize("kind", WITH_FRAMEWORKS)
def test_with_pytorchs_compiler(project, kind):
    needs.python_of("frameworks", project)
    source = WITH_FRAMEWORKS[kind]
    compare(project, source, *["--step=__main__.step"] * ("def step" in source))


def test_a_step_is_sent_to_other_processes(project):
    needs.packages("joblib")
    source = """
from joblib import Parallel, delayed
def step(x): return x * x
print(step(3), Parallel(n_jobs=2)(delayed(step)(n) for n in range(4)))
"""
    compare(project, source, "--step=__main__.step")


def both_ways(project, shell, *program):
    """Return the status and the output under plain Python and under `run`. "$@" is the command."""
    found = []
    for prefix in ((), ("-m", "pytest_gpuleak", "run")):
        command = ["sh", "-c", shell, "sh", project.executable, *prefix, *program]
        keywords = {"cwd": project.path, "text": True, "timeout": 60}
        env = project.env | {"TMPDIR": str(project.path)}
        done = subprocess.run(command, capture_output=True, env=env, **keywords)
        found.append((done.returncode, done.stdout))
    assert not list(project.path.glob("gpuleak-*"))
    return found


PLAIN = 'exec "$@"'
ENDINGS = {
    "Ctrl-C": (PLAIN, "raise KeyboardInterrupt", (-2, "")),
    "a hook that exits": (PLAIN, "sys.excepthook = lambda *_: sys.exit(3); 1 / 0", (3, "")),
    "a hook that fails": (PLAIN, "sys.excepthook = lambda *_: [][0]; 1 / 0", (1, "")),
    "no standard error": ('exec "$@" 2>&-', "print(1)", (0, "1\n")),
    "its own threshold": (
        PLAIN,
        "gc.set_threshold(2_000_000); time.sleep(0.5); print(gc.get_threshold()[0])",
        (0, "2000000\n"),
    ),
    "an empty entry on the path": (
        'PYTHONPATH=:/nowhere exec "$@"',
        "subprocess.run([sys.executable, 'deep/child.py'])",
        (0, "helper\n"),
    ),
    "a daemon": (  # it waits for a file that is made only when the pipe has been closed
        'rm -f over; "$@" 2>&1 | cat >/dev/null; touch over; sleep 1',
        "if not os.fork():\n os.close(1), os.close(2)\n"
        " while not os.path.exists('over'): time.sleep(0.05)\n os._exit(0)",
        (0, ""),
    ),
    "a worker that an exit handler stops": (
        PLAIN,
        "import atexit, multiprocessing as m\n"
        "stop = m.Event(); m.Process(target=stop.wait).start(); atexit.register(stop.set)",
        (0, ""),
    ),
}


@pytest.mark.parametrize("kind", ENDINGS)
def test_it_starts_and_ends_as_under_plain_python(project, kind):
    shell, source, wanted = ENDINGS[kind]
    project.write("print(__name__)", "helper.py").write("import helper", "deep/child.py")
    project.write(f"import gc, os, subprocess, sys, time\n{source}", "main.py")
    assert both_ways(project, shell, "main.py") == [wanted, wanted]


@pytest.mark.parametrize(("last", "status"), [("", 0), ("int('x')", 1), ("import missing", 1)])
def test_a_modules_package_sees_its_arguments_and_shows_its_errors(project, last, status):
    project.write(f"import sys\nprint(sys.argv)\n{last}", "app/__init__.py")
    project.write("", "app/__main__.py")
    assert both_ways(project, PLAIN, "-m", "app", "--x") == [(status, "['-m', '--x']\n")] * 2
