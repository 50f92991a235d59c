"""`gpuleak run` watches every Python process that its program starts."""

import http.client
import json
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from test_run import result, run, script

from pytest_gpuleak.model import Result
from pytest_gpuleak.programs.job import Job, ProcessReport

APPS = """
    import os, fastapi, flask
    CACHE, wsgi, asgi = [], flask.Flask(__name__), fastapi.FastAPI()
    def answer():
        body = bytearray(8000)
        if os.environ["FORM"] == "leak": CACHE.append(body)
        return "ok"
    wsgi.get("/")(answer), asgi.get("/")(answer)
"""
SERVERS = {
    "gunicorn": "-m gunicorn -w 2 --bind=fd://{fd} app:wsgi",
    "uvicorn": "-m uvicorn --workers=2 --log-level=error --fd={fd} app:asgi",
}


def ask_for(seconds, address):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        with suppress(OSError, http.client.HTTPException):
            connection = http.client.HTTPConnection(*address, timeout=5)
            connection.request("GET", "/")
            connection.getresponse().read()
            connection.close()
        time.sleep(0.01)


@pytest.mark.parametrize("form", ["leak", "clean"])
@pytest.mark.parametrize("server", SERVERS)
def test_a_servers_workers_with_eight_clients(project, server, form):
    project.write(APPS, "app.py")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        arguments = SERVERS[server].format(fd=listener.fileno()).split()
        command = [project.executable, "-m", "pytest_gpuleak", "run", "--json=run.json", *arguments]
        env = project.env | {"FORM": form, "HOME": str(project.path)}
        with subprocess.Popen(
            command, cwd=project.path, env=env, pass_fds=[listener.fileno()]
        ) as job:
            with ThreadPoolExecutor(8) as clients:
                list(clients.map(ask_for, [12] * 8, [listener.getsockname()] * 8))
            job.terminate()
    report = json.loads((project.path / "run.json").read_text())
    (program,) = report["tests"]
    assert (program["verdict"], program["causes"]) == (form, ["app.CACHE"] * (form == "leak"))
    assert len({point["pid"] for point in program["history"]}) == 3
    for cause in report["causes"]:
        assert cause["amounts"]["host"] == pytest.approx(8000, rel=0.1)
        assert cause["holder"].startswith("app.CACHE, a list")
        assert cause["origins"][0]["line"] == 5 and job.pid not in cause["pids"]


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_the_workers_of_multiprocessing(project, method):
    source = f"""
        import multiprocessing
        KEPT = []
        def handle(size): KEPT.append(bytes(size)) if size else None
        def work(size):
            for _ in paced(6): handle(size)
        if __name__ == "__main__":
            context = multiprocessing.get_context({method!r})
            workers = [context.Process(target=work, args=[size]) for size in (8192, 0)]
            [worker.start() for worker in workers], [worker.join() for worker in workers]
            open("pid", "w").write(str(workers[0].pid))
    """
    outcome = run(script(project, source), "--step=__main__.handle", "main.py")
    assert (outcome.status, result(outcome)) == (1, ("leak", ["__main__.KEPT"]))
    assert outcome.report["causes"][0]["pids"] == [int((project.path / "pid").read_text())]


def test_a_python_that_it_starts_keeps_its_own_sitecustomize(project):
    project.write("import builtins; builtins.MARK = 'marked'", "custom/sitecustomize.py")
    source = """
        import subprocess, sys
        KEPT = []
        if sys.argv[1:]:
            print(MARK, flush=True)
            for _ in paced(10, 0.01): KEPT.append(bytes(50_000))
        else:
            subprocess.run([sys.executable, __file__, "child"])
    """
    paths = ":".join(filter(None, ["custom", project.env.get("PYTHONPATH")]))
    outcome = run(script(project, source), "main.py", env={"PYTHONPATH": paths})
    assert result(outcome) == ("leak", ["__main__.KEPT"]) and outcome.output.startswith("marked\n")


def test_a_worker_that_only_the_exit_joins_is_judged(project):
    source = """
        import multiprocessing
        KEPT = []
        def keep(): KEPT.append(bytes(8192))
        def work():
            for _ in paced(): keep()
        multiprocessing.get_context("fork").Process(target=work).start()
    """
    script(project, source)
    assert result(run(project, "--step=__main__.keep", "main.py")) == ("leak", ["__main__.KEPT"])


def test_many_clean_processes_do_not_push_out_an_inconclusive_one(tmp_path, monkeypatch):
    job = Job("main.py", None, {})
    job.create(inside=str(tmp_path))
    for pid, verdict in enumerate(["inconclusive", *["clean"] * 50]):
        with monkeypatch.context() as patch:
            patch.setattr("os.getpid", lambda pid=pid: pid)
            job.leave(ProcessReport(Result("main.py", verdict), []), is_news=False)
    verdicts = [report.result.verdict for report in job.reports()]
    assert verdicts == ["inconclusive", *["clean"] * 32]


def test_an_exit_handler_hides_no_leak_while_a_worker_is_joined(project):
    source = """
        import atexit, multiprocessing, time
        KEPT, forking = [], multiprocessing.get_context("fork")
        stop = forking.Event()
        forking.Process(target=stop.wait).start()
        atexit.register(lambda: (KEPT.clear(), time.sleep(3), stop.set()))
        def keep(): KEPT.append(bytes(8192))
        for _ in paced(): keep()
    """
    script(project, source)
    assert result(run(project, "--step=__main__.keep", "main.py")) == ("leak", ["__main__.KEPT"])
