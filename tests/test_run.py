"""`gpuleak run` in one process, and `watch`."""

import json
import signal
import textwrap

import needs
import pytest

LIBRARY = """
    import asyncio, functools, os
    KEPT, SIZE = [], int(os.environ.get("SIZE", 8192))
    def keep(): KEPT.append(bytes(SIZE)) if SIZE else None
    def plain(number=1): keep()
    async def waiting(): await asyncio.sleep(0), keep()
    native = functools.partial(keep)
    ROUTES = [plain]
    class Base:
        def handle(self): pass
    class Server(Base):
        def handle(self): super().handle(), keep()
        @classmethod
        def make(cls): keep()
"""
# Makes a step every millisecond or so, which is enough to judge within a few seconds.
PACE = """
    import time
    def paced(seconds=5, pause=0.001):
        end, number = time.monotonic() + seconds, 0
        while time.monotonic() < end:
            yield (number := number + 1)
            time.sleep(pause)
"""


def run(project, *arguments, prefix=(), **keywords):
    report = project.path / "run.json"
    report.unlink(missing_ok=True)
    command = [*(prefix or [project.executable]), "-m", "pytest_gpuleak", "run", f"--json={report}"]
    outcome = project.execute([*command, *arguments], **keywords)
    return outcome._replace(report=json.loads(report.read_text()) if report.exists() else None)


def result(outcome):
    (program,) = outcome.report["tests"]
    return program["verdict"], program["causes"]


def script(project, source):
    source = f"from pace import paced\n{textwrap.dedent(source)}"
    return project.write(PACE, "pace.py").write(source, "main.py")


def loop(project, call, steps="range(60)"):
    source = f"import app, asyncio\nfrom app import *\nfor _ in {steps}: {call}"
    return script(project.write(LIBRARY, "app.py"), source)


@pytest.mark.parametrize(
    ("step", "call"),
    [
        ("app.plain", "ROUTES[0]()"),
        ("app.waiting", "asyncio.run(waiting())"),
        ("app.native", "native()"),
        ("app.Server.handle", "Server().handle()"),
        ("app.Server.make", "Server.make()"),
        ("__main__.app.plain", "plain(number=2)"),
    ],
)
def test_each_call_is_a_step(project, step, call):
    outcome = run(loop(project, call), "--step", step, "main.py")
    (program,) = outcome.report["tests"]
    assert (program["runs"], program["run_is"]) == (60, "step")
    assert (outcome.status, program["verdict"]) == (0, "inconclusive")
    assert "too short to judge" in program["reason"]


def test_steps_give_the_unit(project):
    outcome = run(loop(project, "plain()", "paced(6)"), "--step=app.plain", "main.py")
    assert (outcome.status, result(outcome)) == (1, ("leak", ["app.KEPT"]))
    assert outcome.report["causes"][0]["amounts"]["host"] == pytest.approx(8192, rel=0.05)
    assert "Allocated at app.py:4 in keep" in outcome.output and "per step" in outcome.output


def test_with_no_steps_a_late_leak_has_its_holder_line_total_and_beginning(project):
    source = """
        import os, time
        MODEL = bytes(40 << 20)
        def main():
            kept = []
            time.sleep(3)
            for _ in paced(10, 0.01): kept.append(bytes(50_000))
            print(os.getpid(), len(kept) * 50_000)
        main()
    """
    outcome = run(script(project, source), "main.py")
    pid, total = next(map(int, s.split()) for s in outcome.output.splitlines() if s[0].isdigit())
    (cause,), (program,) = outcome.report["causes"], outcome.report["tests"]
    assert (outcome.status, cause["id"], cause["pids"]) == (1, "__main__.main.kept", [pid])
    assert (program["run_is"], cause["origins"][0]["line"]) == ("second", 8)
    assert cause["total"]["host"] == pytest.approx(total, rel=0.2)
    assert cause["began"] == pytest.approx(3, abs=0.7)
    assert program["history"][0]["seconds"] < 0.5 and program["history"][-1]["seconds"] > 13
    assert "host memory: started at" in outcome.output


@pytest.mark.parametrize(
    ("keeping", "told"),
    [
        ("KEPT.append(bytes(50_000)) if time.monotonic() < STOP else None", "__main__.KEPT"),
        ("RECENT.append(bytes(50_000))", "__main__.RECENT, a deque that takes 4,000 entries"),
        ("KEPT.append(bytes(200_000)) if len(KEPT) < 200 else KEPT.clear()", "clean"),
        ("(cycle := [bytes(50_000)]).append(cycle)", "clean"),
    ],
    ids=["stops", "declared limit", "emptied", "garbage"],
)
def test_growth_that_is_no_leak(project, keeping, told):
    source = f"""
        import collections, time
        KEPT, RECENT, STOP = [], collections.deque(maxlen=4000), time.monotonic() + 5.5
        for _ in paced(11, 0.01): {keeping}
    """
    outcome = run(script(project, source), "main.py")
    assert (outcome.status, result(outcome)) == (0, ("clean", []))
    assert told in outcome.output


def test_start_up_is_told_with_its_holder(project):
    outcome = run(script(project, "MODEL = bytes(40 << 20)\nfor _ in paced(1): pass"), "main.py")
    assert result(outcome) == ("clean", []) and "__main__.MODEL took 40.0 MiB" in outcome.output


@pytest.mark.parametrize(
    ("keeping", "cause", "what"),
    [
        ("lose()", "__main__.lose", "host"),
        ("total = total + b'x' * 50_000", "__main__.total", "host"),
        ("_ % 10 or FILES.append(open(__file__))", "__main__.FILES", "os.fd"),
    ],
    ids=["native", "replaced", "handles"],
)
def test_other_kinds_of_leak(project, keeping, cause, what):
    source = f"""
        import ctypes
        libc, total, FILES = ctypes.CDLL(None), b"", []
        def lose(): libc.malloc(50_000)
        for _ in paced(10, 0.01): {keeping}
    """
    outcome = run(script(project, source), "main.py")
    assert result(outcome) == ("leak", [cause]) and what in outcome.report["causes"][0]["total"]


def test_a_users_object_is_named_by_its_class_and_not_by_a_librarys_frame(project):
    source = """
        class Model:
            def __init__(self): self.outputs = []
            def step(self, *_): self.outputs.append(bytes(8192))
        import sys; sys.path.append("site-packages")
        import fit
        fit.fit(Model(), paced())
    """
    project.write("def fit(model, steps):\n  for _ in steps: model.step()", "site-packages/fit.py")
    outcome = run(script(project, source), "--step=__main__.Model.step", "main.py")
    assert result(outcome) == ("leak", ["__main__.Model.outputs"])


def test_a_limit_on_the_peak_holds_for_the_whole_run(project):
    source = """
        import sys, threading, numpy
        def spike(): numpy.zeros(int(sys.argv[1]) << 20, "u1")
        for _ in paced(1): pass
        threading.Thread(target=spike).start()
    """
    outcome = run(script(project, source), "--max-host-peak=4MiB", "main.py", "100")
    assert outcome.status == 1 and "was from main.py:4 (100." in outcome.output
    assert run(project, "--max-host-peak=4MiB", "main.py", "1").status == 0  # imports are no peak


def test_a_lazy_modules_name_is_a_step(project):
    lazy = """
        import sys, types
        class Lazy(types.ModuleType):
            def __getattr__(self, name):
                if name != "Model": raise AttributeError(name)
                return __import__("app").Server
        sys.modules[__name__] = Lazy(__name__)
    """
    loop(project.write(lazy, "lazy.py"), "__import__('lazy').Model().handle()")
    assert run(project, "--step=lazy.Model.handle", "main.py").report["tests"][0]["runs"] == 60


def test_a_scripts_own_steps_count(project):
    source = """
        from pytest_gpuleak import steps
        KEPT = []
        for _ in steps(range(40)): KEPT.append(bytes(8192))
    """
    outcome = run(script(project, source), "main.py")
    assert (result(outcome), outcome.report["tests"][0]["runs"]) == (
        ("leak", ["__main__.KEPT"]),
        40,
    )


@pytest.mark.parametrize("version", ["3.10", "3.12", "3.14"])
def test_a_function_of_the_script_on_other_pythons(project, version):
    needs.python_of(f"python-{version}", project)
    script(
        project,
        """
        KEPT = []
        if __name__ == "__main__":
            def answer(): KEPT.append(bytes(8192))
            for _ in paced(): answer()
    """,
    )
    outcome = run(project, "--step=__main__.answer", "main.py")
    assert result(outcome) == ("leak", ["__main__.KEPT"])


@pytest.mark.parametrize("how", [["tools/main.py"], ["-m", "tools.main"]])
def test_the_program_is_run_as_python_would(project, how):
    project.write(
        """
        import sys
        print(__name__, sys.argv[1:], input(), sys.modules["__main__"].__file__ == __file__)
        print(sys.path[0], sys.argv[0], __package__)
        sys.exit(7)
    """,
        "tools/main.py",
    )
    arguments = *how, "--json", "-m", "--"
    plain, outcome = project.python(*arguments, input="in"), run(project, *arguments, input="in")
    assert (outcome.status, outcome.output.startswith(plain.output)) == (7, True)


def test_a_step_that_is_never_called_is_told(project):
    outcome = run(loop(project, "pass"), "--step=app.plain", "main.py")
    assert result(outcome) == ("clean", []) and "No call of app.plain" in outcome.output


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--step=app.plane", "main.py"], "did you mean 'plain'"),
        (["--step=apps.plain", "main.py"], "there is no module 'apps'"),
        (["--step=__main__.answer", "main.py"], "defines no such name"),
        (["--step=plain", "main.py"], "such as __main__.plain"),
        (["--step=app.KEPT", "main.py"], "is a list, not a function"),
        (["absent.py"], "cannot read absent.py"),
        (["-m", "absent"], "there is no module 'absent'"),
        (["-m", "__main__"], "there is no module '__main__'"),
        (["--threshold=much", "main.py"], "--threshold: 'much' is not a size"),
        (["--require=cdua", "main.py"], "did you mean 'cuda'"),
        ([], "name a script"),
    ],
)
def test_bad_input(project, arguments, words):
    outcome = run(loop(project, "plain()"), *arguments)
    assert (outcome.status, words in outcome.output) == (4, True)
    assert "Traceback" not in outcome.output


@pytest.mark.parametrize("option", ["--ignore=app.*", "--report-only", "--threshold=9k"])
def test_options_decide_the_exit_status(project, option):
    outcome = run(loop(project, "plain()", "paced(4)"), "--step=app.plain", option, "main.py")
    verdict = "clean" if "threshold" in option else "leak"
    assert (outcome.status, result(outcome)[0]) == (0, verdict)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_killed_job_has_left_its_log_and_its_report(project, number):
    ending = f"os.path.exists('run.json') and (time.sleep(0.3), os.kill(os.getpid(), {number}))"
    loop(project, f"import time; plain(), {ending}", "paced(60)")
    outcome = run(project, "--step=app.plain", "main.py")
    assert (outcome.status, "Held by app.KEPT" in outcome.output) == (-number, True)
    assert (result(outcome), outcome.report["interrupted"]) == (("leak", ["app.KEPT"]), True)


def test_a_cause_is_withdrawn_when_its_memory_is_given_back(project):
    source = """
        KEPT = []
        def step(size): KEPT.append(bytes(size)) if size else KEPT.clear()
        for size in (8192, 0):
            for _ in paced(6): step(size)
    """
    outcome = run(script(project, source), "--step=__main__.step", "main.py")
    assert (outcome.status, "Withdrawn: __main__.KEPT" in outcome.output) == (0, True)


def test_lack_of_memory_shows_the_holders(project):
    project.write("BATCHES = [bytes(30 << 20)]\nbytes(1 << 60)", "main.py")
    outcome = run(project, "main.py")
    assert (outcome.status, result(outcome)[0]) == (1, "inconclusive")
    assert "__main__.BATCHES: 30.0 MiB of host memory that only it keeps" in outcome.output


@pytest.mark.parametrize(
    ("keeping", "causes"),
    [
        ("pass", []),
        ("outputs.append(output.detach())", ["__main__.outputs"]),
        ("total += (output * output).sum()", ["__main__.total"]),
    ],
)
def test_the_optimisers_of_one_batch_make_one_step(project, keeping, causes):
    needs.python_of("frameworks", project)
    source = f"""
        import torch
        model, outputs, total = torch.nn.Linear(64, 64), [], torch.zeros(())
        optimisers = [torch.optim.Adam([parameter]) for parameter in model.parameters()]
        for batches in paced(8):
            (output := model(torch.ones(64, 64))).sum().backward()
            for optimiser in optimisers: optimiser.step()
            {keeping}
        print("batches", batches)
    """
    outcome = run(script(project, source), "main.py", env={"OMP_NUM_THREADS": "1"})
    assert result(outcome) == ("leak" if causes else "clean", causes)
    assert f"batches {outcome.report['tests'][0]['runs']}\n" in outcome.output


def test_watch_from_several_threads(project):
    project.write(
        """
        import sys, time
        from concurrent.futures import ThreadPoolExecutor
        from pytest_gpuleak import watch
        KEPT = []
        def request(_):
            scratch = bytes(200_000)
            time.sleep(0.004)
            if sys.argv[1:]: KEPT.append(bytes(8192))
            watcher.step()
        def client(_):
            any(map(request, range(400)))
            while not watcher.result.runs: request(0)  # a busy machine needs more steps
        with watch(max_runs=800) as watcher, ThreadPoolExecutor(4) as pool:
            list(pool.map(client, range(4)))
        watcher.step()
        print(watcher.result.verdict, *watcher.result.causes, *watcher.result.amounts().values())
    """,
        "main.py",
    )
    assert project.python("main.py").output == "clean\n"
    leaking = project.python("main.py", "keep")
    *words, per_step = leaking.last_line.split()
    assert (leaking.status, words) == (0, ["leak", "__main__.KEPT"])
    assert float(per_step) == pytest.approx(8192, rel=0.15)
    assert "gpuleak: Leak: " in leaking.output


def test_step_never_raises(project):
    project.write(
        """
        from pytest_gpuleak import watch
        from pytest_gpuleak.checking import policy
        with watch() as watcher:
            policy.Policy.decide = None
            for _ in range(20): watcher.step()
        print(watcher.result.reason)
    """,
        "main.py",
    )
    assert project.python("main.py").output.startswith("the check itself failed: TypeError")


def test_the_example(project):
    outcome = run(project, "--step=__main__.answer", needs.ROOT / "examples" / "serve_requests.py")
    assert result(outcome) == ("leak", ["__main__.ANSWERS"])


@pytest.mark.parametrize("ending", ["", "raise SystemExit(3)", "raise ValueError"])
@pytest.mark.parametrize("step", ["__main__.step", "__main__.Log.write", "__main__.native"])
def test_a_scripts_globals_are_finalised(project, step, ending):
    source = f"""
        import functools
        class Log:
            file = open("numbers", "w")
            def write(self, number): print(number, file=self.file)
            def __del__(self): print("finalised")
        log = Log()
        def step(number): log.write(number)
        native = functools.partial(step)
        for number in range(100): native(number)
        {ending}
    """
    outcome = run(project.write(source, "main.py"), f"--step={step}", "main.py")
    assert outcome.last_line == "finalised"
    assert (project.path / "numbers").read_text().split() == list(map(str, range(100)))


def test_a_watch_that_is_never_closed_loses_no_output(project):
    project.write(
        """
        from pytest_gpuleak import watch
        class Log:
            def __del__(self): print("finalised")
        log, watcher = Log(), watch()
        for _ in range(3): watcher.step()
    """,
        "main.py",
    )
    assert project.python("main.py").output == "finalised\n"


def test_an_import_that_fails_in_each_step_hides_no_leak(project):
    project.write("raise ImportError", "lib/site-packages/broken.py")
    source = """
        import contextlib, importlib, sys, time
        sys.path.append("lib/site-packages")
        KEPT = []
        def step():
            KEPT.append(bytes(50_000))
            end = time.monotonic() + 0.005
            while time.monotonic() < end:
                for name in ("missing", "broken"):
                    with contextlib.suppress(ImportError): importlib.import_module(name)
        for _ in paced(8, 0): step()
    """
    script(project, source)
    assert result(run(project, "--step=__main__.step", "main.py")) == ("leak", ["__main__.KEPT"])


def test_a_leak_of_the_first_of_many_loops_is_kept(project):
    source = """
        from pytest_gpuleak import watch
        KEPT = []
        for epoch in range(20):
            with watch(max_runs=16) as watcher:
                for _ in range(40): epoch or KEPT.append(bytes(8192)), watcher.step()
    """
    script(project, source)
    assert result(run(project, "main.py")) == ("leak", ["__main__.KEPT"])
