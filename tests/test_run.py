"""`python -m pytest_gpuleak run` and `watch`."""

import json
import signal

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
SERVER = """
    import http.client, os, signal, socket, subprocess, sys, threading, uvicorn
    from fastapi import FastAPI
    app, CACHE = FastAPI(), {}
    @app.get("/")
    def answer(key: str):
        body = bytearray(8000)
        if sys.argv[1] == "leak": CACHE[key] = body
    listener = socket.create_server(("127.0.0.1", 0))
    CLIENTS = f'''
    import http.client, os, signal, threading
    def ask(client):
        connection = http.client.HTTPConnection("127.0.0.1", {listener.getsockname()[1]})
        for n in range(150):
            connection.request("GET", f"/?key={{client}}-{{n}}")
            connection.getresponse().read()
    clients = [threading.Thread(target=ask, args=[n]) for n in range(8)]
    [c.start() for c in clients], [c.join() for c in clients]
    os.kill(os.getppid(), signal.SIGTERM)
    '''
    subprocess.Popen([sys.executable, "-c", CLIENTS])
    uvicorn.Server(uvicorn.Config(app, log_level="error")).run([listener])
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


def loop(project, call, steps=60):
    source = f"import app, asyncio\nfrom app import *\nfor _ in range({steps}): {call}"
    return project.write(LIBRARY, "app.py").write(source, "main.py")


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
    assert (outcome.status, result(outcome)) == (1, ("leak", ["app.KEPT"]))
    assert outcome.report["tests"][0]["runs"] == 60
    assert "Allocated at app.py:4 in keep" in outcome.output


@pytest.mark.parametrize("version", ["3.10", "3.12", "3.14"])
def test_a_function_of_the_script_on_other_pythons(project, version):
    needs.python_of(f"python-{version}", project)
    project.write(
        """
        KEPT = []
        if __name__ == "__main__":
            def answer(): KEPT.append(bytes(8192))
            for _ in range(40): answer()
    """,
        "main.py",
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


def test_with_no_steps_it_says_how_to_name_one(project):
    outcome = run(loop(project, "plain()"), "main.py")
    assert (outcome.status, result(outcome)) == (0, ("unmeasured", []))
    assert "--step __main__." in outcome.output and "clean" not in outcome.output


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
        (["--threshold=much", "main.py"], "--threshold: 'much' is not a size"),
        (["--require=cdua", "main.py"], "did you mean 'cuda'"),
        ([], "name a script"),
    ],
)
def test_bad_input(project, arguments, words):
    outcome = run(loop(project, "plain()"), *arguments)
    assert (outcome.status, words in outcome.output) == (4, True)
    assert "Traceback" not in outcome.output


def test_options_decide_the_exit_status(project):
    loop(project, "plain()")
    for option in ("--ignore=app.*", "--report-only", "--threshold=9k"):
        assert run(project, "--step=app.plain", option, "main.py").status == 0
    assert result(run(project, "--step=app.plain", "main.py", env={"SIZE": "0"})) == ("clean", [])


def test_a_killed_job_has_told_its_leak(project):
    loop(project, "plain(), _ == 600 and os.kill(os.getpid(), 9)", steps=700)
    outcome = run(project, "--step=app.plain", "main.py")
    assert (outcome.status, "Held by app.KEPT" in outcome.output) == (-signal.SIGKILL, True)


def test_sigterm_in_the_middle_of_the_check(project):
    project.write(
        """
        import gc, signal, time
        def terminate(*_):
            gc.callbacks.clear(), signal.raise_signal(signal.SIGTERM), time.sleep(0.2)
        def step(): pass
        gc.disable()  # so that only a sample collects
        step(), step(), gc.callbacks.append(terminate)
        for _ in range(50): step()
    """,
        "main.py",
    )
    outcome = run(project, "--step=__main__.step", "main.py")
    assert (outcome.status, outcome.report["tests"][0]["runs"]) == (-signal.SIGTERM, 3)


def test_lack_of_memory_shows_the_holders(project):
    project.write("BATCHES = [bytes(30 << 20)]\nbytes(1 << 60)", "main.py")
    outcome = run(project, "main.py")
    assert outcome.status == 1
    assert "__main__.BATCHES: 30.0 MiB of host memory that only it keeps" in outcome.output


def test_an_optimisers_steps(project):
    needs.python_of("frameworks", project)
    project.write(
        """
        import sys, torch
        model, outputs = torch.nn.Linear(64, 64), []
        optimiser = torch.optim.Adam(model.parameters())
        for _ in range(60):
            (output := model(torch.ones(64, 64))).sum().backward()
            optimiser.step()
            if sys.argv[1:]: outputs.append(output.detach())
    """,
        "train.py",
    )
    assert result(run(project, "train.py", "keep")) == ("leak", ["__main__.outputs"])
    assert result(run(project, "train.py")) == ("clean", [])


@pytest.mark.parametrize("form", ["leak", "clean"])
def test_a_server_with_eight_clients(project, form):
    outcome = run(project.write(SERVER, "serve.py"), "serve.py", form)
    assert result(outcome) == (form, ["__main__.CACHE"] * (form == "leak"))
    if form == "leak":
        (cause,) = outcome.report["causes"]
        assert cause["amounts"]["host"] == pytest.approx(8000, rel=0.25)
        assert cause["origins"][0]["line"] == 7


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
        def client(_): any(map(request, range(400)))
        with watch() as watcher, ThreadPoolExecutor(4) as pool: list(pool.map(client, range(4)))
        watcher.step()
        print(watcher.result.verdict, *watcher.result.causes)
    """,
        "main.py",
    )
    assert project.python("main.py").output == "clean\n"
    leaking = project.python("main.py", "keep")
    assert (leaking.status, leaking.last_line) == (0, "leak __main__.KEPT")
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
