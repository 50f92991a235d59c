"""Repeats must not hang a run, use up the machine, or change what other plugins see."""

import contextlib
import os
import resource
import signal
import subprocess
import time

import needs
import psutil
import pytest

MIB = 1 << 20


def limited(which, most):
    return lambda: resource.setrlimit(which, (most, most))


def test_all_repeats_share_one_allowance_of_memory(project):
    needs.no_gpu()  # NVIDIA's driver reserves more than this
    outcome = project.write("""
        import pytest
        OWN = [[] for _ in range(10)]
        @pytest.mark.parametrize("n", range(10))
        def test_leaks(n): OWN[n].append(bytearray(3 << 20))
        def test_needs_room(): assert bytearray(700 << 20)
    """).run("--gpuleak", preexec_fn=limited(resource.RLIMIT_AS, 2000 * MIB))
    assert outcome.report["summary"]["leak"] == 10
    assert "10 failed, 1 passed" in outcome.last_line


def test_and_one_of_descriptors(project):
    outcome = project.write("""
        import os
        def test_a(): os.pipe()
        def test_b(): os.pipe()
        def test_c(): os.pipe()
        def test_d(): os.pipe()
        def test_few_are_open(): assert len(os.listdir("/proc/self/fd")) < 200
    """).run("--gpuleak", preexec_fn=limited(resource.RLIMIT_NOFILE, 512))
    assert "4 failed, 1 passed" in outcome.last_line


def test_folders_of_repeats_are_removed(project):
    outcome = project.write("""
        def test_it(tmp_path, tmp_path_factory):
            (tmp_path / "result").touch()
            (tmp_path_factory.mktemp("more") / "result").touch()
    """).run("--gpuleak", "--gpuleak-runs=30")
    assert outcome["test_it"]["runs"] == 31
    folders = [path for path in (project.path / ".tmp").iterdir() if not path.is_symlink()]
    assert len(folders) == 4  # the first run's, and the last repeat's


def test_growth_before_a_failing_repeat_is_judged(project):
    outcome = project.write("""
        HANDLES = []
        def test_it():
            assert len(HANDLES) < 30, "no handle left"
            HANDLES.append(bytes(4096))
    """).run("--gpuleak")
    assert (outcome.status, outcome["test_it"]["causes"]) == (1, ["test_it.HANDLES"])
    assert "no handle left" in outcome["test_it"]["reason"]


def test_a_blocked_repeat_is_interrupted(project):
    outcome = project.write("""
        import threading
        LOCK = threading.Lock()
        def test_it():
            while True:
                try: return LOCK.acquire() and None
                except Exception: pass
        def test_later(): pass
    """).run("--gpuleak", "--gpuleak-max-time=0.5")
    assert (outcome.status, outcome.verdicts) == (
        0,
        {"test_it": "inconclusive", "test_later": "clean"},
    )
    assert "run 2 blocked" in outcome["test_it"]["reason"]


def log_until(project, words, *arguments, then=signal.SIGKILL):
    log = project.path / "log"
    command = project.command("--gpuleak", *arguments)
    with log.open("w") as file:
        process = subprocess.Popen(
            command, cwd=project.path, env=project.env, stdout=file, stderr=file
        )
        try:
            deadline = time.monotonic() + 120
            while (
                words not in log.read_text()
                and process.poll() is None
                and time.monotonic() < deadline
            ):
                time.sleep(0.05)
            time.sleep(0.5)
            process.send_signal(then)
            assert process.wait(60) == -then
        finally:
            process.kill()
    return log.read_text()


def test_a_repeat_that_cannot_be_interrupted_is_named(project):
    project.write("""
        import ctypes
        mutex = ctypes.create_string_buffer(64)
        def test_it(): ctypes.PyDLL(None).pthread_mutex_lock(mutex)
    """)
    log = log_until(project, "is stuck", "--gpuleak-max-time=0.2")
    assert "run 2 of test_it.py::test_it, a repeat for the leak check, is stuck" in log
    assert 'test_it.py", line 4 in test_it' in log


@pytest.mark.parametrize("sent", [signal.SIGTERM, signal.SIGKILL])
def test_a_killed_run_has_logged_its_causes(project, sent):
    project.write("""
        import signal, time
        KEPT = []
        def test_swaps_the_handler():
            assert signal.signal(signal.SIGTERM, signal.signal(signal.SIGTERM, print)) is print
            assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        def test_leaks(): KEPT.append(bytes(8192))
        def test_waits(): time.sleep(200)
    """)
    log = log_until(project, "gpuleak: found", "--gpuleak-max-runs=8", then=sent)
    assert "found test_it.KEPT: 8." in log
    assert ("Held by test_it.KEPT" in log) == (sent == signal.SIGTERM)


@pytest.mark.parametrize("crash", ["ctypes.string_at(0)", "os.abort()"])
@pytest.mark.parametrize("faulthandler", [[], ["-pno:faulthandler"]], ids=["with", "without"])
def test_a_crash_in_a_repeat_is_named(project, crash, faulthandler):
    outcome = project.write(f"""
        import ctypes, itertools, os
        calls = itertools.count(1)
        def test_it(): assert next(calls) < 3 or {crash}
    """).check(*faulthandler)
    assert outcome.status in (-signal.SIGSEGV, -signal.SIGABRT)
    assert "crashed in run 3 of test_it.py::test_it" in outcome.output
    assert "no_leakcheck, or use --gpuleak-isolate" in outcome.output


def test_a_callers_freeze_is_kept(project):
    outcome = project.write("""
        import gc
        gc.freeze()
        KEPT = []
        def test_clean(): assert gc.get_freeze_count() > 10_000
        def test_leak(): KEPT.append(bytes(4096))
        def test_later(): assert gc.get_freeze_count() > 10_000
    """).check()
    assert list(outcome.verdicts.values()) == ["clean", "leak", "clean"]


def test_a_teardown_that_counts_calls_gets_a_note(project):
    outcome = project.write("""
        import pytest
        @pytest.fixture(scope="module")
        def calls():
            yield (made := [])
            assert made == [1]
        def test_it(calls): calls.append(1)
    """).check()
    assert "repeated this test (last: test_it.py::test_it)" in outcome.output


def test_dependencies_go_by_the_first_run(project):
    outcome = project.write("""
        import itertools, pytest
        calls = itertools.count()
        @pytest.mark.dependency()
        def test_once(): assert next(calls) == 0
        @pytest.mark.dependency(depends=["test_once"])
        def test_broken(): assert False
    """).check("-ppytest_dependency")
    assert "1 failed, 1 passed" in outcome.last_line


def test_flaky_hears_of_no_repeat(project):
    outcome = project.write("""
        import itertools, pytest
        calls = itertools.count()
        @pytest.mark.flaky(max_runs=3)
        def test_second_time(): assert next(calls)
        @pytest.mark.flaky(max_runs=3)
        def test_steady(): pass
    """).check("-pflaky.flaky_pytest_plugin")
    assert outcome["test_second_time"]["reason"] == "it needed a rerun"
    assert outcome["test_steady"]["verdict"] == "clean"
    assert outcome.output.count("test_steady passed") == 1


def test_run_parallel(pair):
    outcome = pair.check("-ppytest_run_parallel.plugin", "--parallel-threads=2")
    assert outcome.verdicts == {"test_leak": "leak", "test_clean": "clean"}
    assert outcome["test_leak"]["growth"][0]["per_run"] == pytest.approx(2 * 4096, rel=0.1)


@pytest.mark.parametrize(
    "target",
    ["gc.freeze", "gc.collect", "gc.unfreeze", "signal.signal", "sys.getsizeof", "shlex.join"],
)
def test_no_patch_makes_an_internal_error(project, target):
    outcome = project.write(f"""
        import pytest
        from unittest import mock
        @pytest.fixture(scope="class")
        def patched():
            with mock.patch({target!r}, side_effect=OSError("patched")):
                yield
        @pytest.mark.usefixtures("patched")
        class TestPatched:
            def test_first(self): pass
            def test_second(self): pass
            def test_third(self): pass
        def test_later(): pass
    """).check()
    assert (outcome.status, outcome["test_later"]["verdict"]) == (0, "clean")


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_later_tests_get_the_random_numbers_of_a_plain_run(project, library):
    needs.python_of("frameworks", project)
    outcome = project.write(f"""
        import numpy, torch
        seed = {{"numpy": numpy.random.seed, "torch": torch.manual_seed}}["{library}"]
        draw = {{"numpy": numpy.random.rand, "torch": torch.rand}}["{library}"]
        seed(0)
        FIRST, SECOND = draw(1), draw(1)
        seed(0)
        def test_draws(): draw(1)
        def test_relies_on_the_seed(): assert draw(1) == SECOND
    """).check()
    assert (outcome["test_draws"]["runs"] > 1, "2 passed" in outcome.last_line) == (True, True)


@pytest.mark.parametrize("mode", ["--gpuleak-max-host-peak=1G", "--gpuleak-fast"])
def test_no_thread_of_ours_shows_in_a_tests_own_run(project, mode):
    outcome = project.write("""
        import psutil, pytest, time
        seen = set()
        @pytest.mark.parametrize("n", range(3))
        def test_it(n):
            time.sleep(0.01)
            assert n in seen or psutil.Process().num_threads() == 1
            seen.add(n)
    """).run("--gpuleak", mode)
    assert "3 passed" in outcome.last_line


def test_repeats_leave_later_tests_their_recompiles(project):
    needs.python_of("frameworks", project)
    outcome = project.write("""
        import torch
        def scale(values, layer): return layer(values) * 2
        def test_first():
            class Layer(torch.nn.Linear): pass
            torch.compile(scale, backend="eager", fullgraph=True)(torch.ones(4), Layer(4, 4))
        def test_later(): test_first()
    """).run("--gpuleak")
    assert "2 passed" in outcome.last_line


def test_a_crash_handler_that_runs_once_does_not_spin(project):
    handler = """
        #include <signal.h>
        static void note(int number) {}
        void install(void) {
            struct sigaction once = {.sa_handler = note, .sa_flags = SA_RESETHAND};
            sigaction(SIGSEGV, &once, 0);
        }
    """
    project.write(handler, "once.c").execute(
        [needs.program("cc"), "-shared", "-oonce.so", "once.c"]
    )
    outcome = project.write("""
        import ctypes, itertools
        calls = itertools.count()
        ctypes.CDLL("./once.so").install()
        def test_it(): next(calls) and ctypes.string_at(0)
    """).plain("--gpuleak", prefix=["timeout", "-sKILL", "30"])
    assert outcome.status in (-signal.SIGSEGV, 128 + signal.SIGSEGV)


def test_no_isolated_process_or_folder_outlives_sigterm(project):
    (folder := project.path / "tmp").mkdir()
    outcome = project.write("""
        import os, pathlib, signal, time
        def test_it():
            pathlib.Path("pid").write_text(str(os.getpid()))
            os.kill(os.getppid(), signal.SIGTERM)
            time.sleep(100)
    """).run("--gpuleak", "--gpuleak-isolate", env={"TMPDIR": str(folder)})
    assert (outcome.report["cut_short_by"], list(folder.iterdir())) == ("SIGTERM", [])
    with contextlib.suppress(psutil.NoSuchProcess):
        child = psutil.Process(int((project.path / "pid").read_text()))
        psutil.wait_procs([child], timeout=3)
        assert child.status() == psutil.STATUS_ZOMBIE


def test_a_busy_machine_does_not_shorten_the_runs(project):
    """With a sixth of a processor, max_time would end the runs before the cache is full."""
    project.write("""
        import itertools, time
        keys, CACHE = itertools.count(), {}
        def test_it():
            until = time.thread_time() + 0.01
            while time.thread_time() < until: pass
            CACHE[next(keys) % 60] = bytes(8192)
    """)
    needs.tool(os.path.exists("/proc/self/schedstat"), "the scheduler's statistics")
    one = ["taskset", "-c", str(min(os.sched_getaffinity(0)))]
    with contextlib.ExitStack() as stack:
        for _ in range(5):
            spinner = stack.enter_context(
                subprocess.Popen([*one, "sh", "-c", "while :; do :; done"])
            )
            stack.callback(spinner.kill)
        outcome = project.run("--gpuleak", "--gpuleak-max-time=3", prefix=one)
    assert outcome.verdicts == {"test_it": "clean"}


@pytest.mark.parametrize("version", ["3.12", "3.14"])
def test_a_fork_finds_no_thread_of_ours(project, version):
    needs.python_of(f"python-{version}", project)
    outcome = project.write("""
        import os, time
        def test_it(recwarn):
            time.sleep(0.01)
            if not (child := os.fork()): os._exit(0)
            os.waitpid(child, 0)
            assert not recwarn.list
    """).check("-Werror")
    assert outcome.verdicts == {"test_it": "clean"}
