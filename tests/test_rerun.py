"""Repeats leave pytest's behaviour as it is."""

import re
import signal
import statistics
import subprocess
import time

import needs
import pytest


def test_fixtures_reports_and_output(project):
    outcome = project.write("""
        import logging, pytest, warnings
        EVENTS = []
        @pytest.fixture(scope="module")
        def wide():
            EVENTS.append("W")
            yield
            print("events:", "".join(EVENTS))
        @pytest.fixture
        def narrow(wide):
            EVENTS.append("(")
            yield
            EVENTS.append(")")
        @pytest.mark.parametrize("n", "ab")
        def test_it(narrow, n):
            EVENTS.append(n)
            print("said", n)
            logging.error("logged %s", n)
            warnings.warn("careful")
    """).run("--gpuleak", "--gpuleak-runs=2", "-s", "-o", "log_cli=true")
    assert "events: W(a)(a)(a)(b)(b)(b)" in outcome.output
    assert (outcome.output.count("said a"), outcome.output.count("logged a")) == (1, 1)
    assert "2 passed, 2 warnings" in outcome.last_line


def test_a_failure_reads_as_it_should(pair):
    outcome = pair.check()
    assert "1 failed, 1 passed" in outcome.last_line
    assert "gpuleak: a leak of 4." in outcome.output
    story = outcome.output[outcome.output.index("Leak: ") :].splitlines()[:9]
    assert re.fullmatch(r"Leak: 4\.[01] KiB of host memory per run, in 1 test", story[0])
    assert story[1].startswith("  heap   ▁▂▃▄▅▆▇█   +4,1")
    assert [re.sub(r"[\d,]+(?=]| runs)", "N", line) for line in story[2:]] == [
        "  Held by test_it.KEPT, a list that gained 1 entry per run",
        "    path: test_it.KEPT (list) -> [N] -> bytes",
        "  Stored at test_it.py:3 in test_leak",
        "  Allocated at test_it.py:3 in test_leak",
        "      def test_leak(): KEPT.append(bytes(4096))",
        "  Check it alone: pytest --gpuleak test_it.py::test_leak",
        "  Accept it: --gpuleak-ignore=test_it.KEPT",
    ]


@pytest.mark.parametrize("mode", [[], ["--gpuleak-fast"]])
def test_first_outcomes_stand(project, mode):
    outcome = project.write("""
        import itertools, pytest
        KEPT, calls = [], itertools.count()
        @pytest.fixture
        def breaks_down():
            yield
            raise OSError("down")
        def test_fails(): assert False
        def test_skips(): pytest.skip("no")
        @pytest.mark.xfail
        def test_xfails(): assert False
        def test_teardown(breaks_down): pass
        def test_once(): assert next(calls) == 0 and not KEPT.append(bytes(4096)), "only once"
        @pytest.mark.xfail
        def test_xpasses_and_leaks(): KEPT.append(bytes(4096))
    """).check(*mode)
    assert "2 failed, 2 passed, 1 skipped, 1 xfailed, 1 error" in outcome.last_line
    for name in ("test_fails", "test_skips", "test_xfails", "test_teardown"):
        assert (outcome[name]["verdict"], outcome[name]["runs"]) == ("unmeasured", 1)
    assert outcome["test_once"]["verdict"] == "inconclusive"
    assert "run 2 failed" in outcome["test_once"]["reason"]
    assert "only once" in outcome["test_once"]["reason"]
    assert outcome["test_xpasses_and_leaks"]["verdict"] == "leak"


def test_a_wider_teardown_is_reported_on_its_test(project):
    outcome = project.write("""
        import logging, pytest
        @pytest.fixture(scope="module")
        def wide():
            yield
            print("closing")
            logging.error("trouble")
            raise OSError("down")
        def test_it(wide): pass
    """).check()
    assert "1 passed, 1 error" in outcome.last_line
    for words in (
        "ERROR at teardown of test_it",
        "Captured stdout teardown",
        "Captured log teardown",
    ):
        assert words in outcome.output


def test_a_failure_after_repeats_gets_a_note(project):
    outcome = project.write("""
        import pytest
        @pytest.fixture(scope="module")
        def counter(): return [0]
        def test_first(counter): counter[0] += 1
        def test_second(counter): assert counter[0] == 1
    """).check()
    assert "repeated earlier tests (last: test_it.py::test_first)" in outcome.output
    assert "--no-gpuleak" in outcome.output


def test_a_failure_of_the_check_itself_spares_the_run(project):
    outcome = project.write("""
        import pytest
        from unittest import mock
        @pytest.fixture(scope="class")
        def patched():
            with mock.patch("gc.freeze", side_effect=OSError("patched")):
                yield
        class TestPatched:
            def test_it(self, patched): pass
        def test_later(): pass
    """).check()
    assert (outcome.status, outcome["test_later"]["verdict"]) == (0, "clean")
    assert outcome["test_it"]["reason"] == "the check itself failed: OSError: patched"


def test_doctests(project):
    outcome = project.write(
        '''
        KEPT = []
        def clean():
            """
            >>> block = bytes(1 << 16); len(KEPT) >= 0
            True
            """
        def leaking():
            """
            >>> KEPT.append(bytes(4096))
            """
    ''',
        "module.py",
    ).check("--doctest-modules")
    assert outcome.verdicts == {"module.clean": "clean", "module.leaking": "leak"}


@pytest.mark.skipif(pytest.version_tuple < (9,), reason="subtests came with pytest 9")
def test_subtests_are_reported_once(project):
    project.write("""
        import itertools
        calls = itertools.count()
        def test_passing(subtests):
            for n in range(3):
                with subtests.test(n=n): pass
        def test_failing(subtests):
            with subtests.test(): assert False
        def test_once(subtests):
            with subtests.test(): assert next(calls) == 0
    """)
    plain, checked = project.plain("-v"), project.check("-v")
    assert checked.last_line.partition(" in ")[0].strip("= ") in plain.last_line
    assert list(checked.verdicts.values()) == ["clean", "unmeasured", "inconclusive"]


def test_the_first_run_sees_an_ordinary_collector(project):
    project.write("""
        import gc, weakref
        class Node: pass
        OLD = [Node()]
        OLD[0].me = OLD[0]
        def test_earlier(): pass
        def test_old_garbage():
            assert gc.get_freeze_count() == 0
            ref = weakref.ref(OLD.pop())
            gc.collect()
            assert ref() is None
    """)
    assert project.check().status == project.check("--gpuleak-fast").status == 0


def test_exit_first_stops_at_a_leak_and_tears_down(pair):
    pair.write(
        """
        import pytest
        @pytest.fixture(scope="session", autouse=True)
        def wide():
            yield
            raise OSError("down")
    """,
        "conftest.py",
    )
    assert "1 failed, 1 error" in pair.check("-x").last_line


def test_pdb_opens_for_a_first_failure_only(project):
    outcome = project.write("""
        import itertools
        calls = itertools.count()
        def test_once(): assert next(calls) == 0
        def test_fails():
            secret = 41
            assert False
    """).check("--pdb", input="p secret + 1\nc\n")
    assert outcome.output.count("entering PDB") == 1
    assert "42" in outcome.output
    assert "1 failed, 1 passed" in outcome.last_line


@pytest.mark.parametrize(
    ("sent", "status"), [(signal.SIGINT, 2), (signal.SIGTERM, -signal.SIGTERM)]
)
def test_an_interrupted_run_writes_its_reports(project, sent, status):
    project.write("""
        import itertools, pathlib, time
        calls = itertools.count()
        def test_first(): pass
        def test_waits():
            if next(calls):
                pathlib.Path("waiting").touch()
                time.sleep(100)
        def test_never(): pass
    """)
    command = project.command("--gpuleak", "--gpuleak-json=report.json", "--gpuleak-html=r.html")
    default = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    with subprocess.Popen(
        command, cwd=project.path, env=project.env, preexec_fn=default
    ) as process:
        while not (project.path / "waiting").exists() and process.poll() is None:
            time.sleep(0.05)
        process.send_signal(sent)
        assert process.wait(60) == status
    report = (project.path / "report.json").read_text()
    assert '"interrupted": true' in report
    assert "test_first" in report
    assert "test_never" not in report
    assert "test_first" in (project.path / "r.html").read_text()


def test_sigterm_still_ends_a_hang_in_native_code(project):
    project.write("""
        import ctypes
        def test_hangs():
            libc, mutex = ctypes.PyDLL(None), ctypes.create_string_buffer(64)
            libc.pthread_mutex_lock(mutex)
            libc.creat(b"waiting", 0o600)
            libc.pthread_mutex_lock(mutex)
    """).write("earlier", "report.json")
    command = project.command("--gpuleak", "--gpuleak-json=report.json")
    with subprocess.Popen(command, cwd=project.path, env=project.env) as process:
        try:
            while not (project.path / "waiting").exists() and process.poll() is None:
                time.sleep(0.05)
            time.sleep(0.5)
            process.terminate()
            assert process.wait(60) == -signal.SIGTERM
        finally:
            process.kill()
    assert (project.path / "report.json").read_text() == "earlier"


def test_repeats_do_not_use_up_communicators(project):
    """MPICH has 2,048, and no meter sees them."""
    needs.mpi(project)
    outcome = project.write("""
        from mpi4py import MPI
        def forget(): [MPI.COMM_WORLD.Dup() for _ in range(3)]
        def test_a(): forget()
        def test_b(): MPI.COMM_WORLD.Dup().Dup()
        def test_c(): MPI.COMM_WORLD.Dup().Dup()
        def test_later():
            for communicator in [MPI.COMM_WORLD.Dup() for _ in range(1000)]: communicator.Free()
    """).run("--gpuleak")
    assert outcome["test_later"]["verdict"] == "clean"


@pytest.mark.parametrize(("mode", "runs"), [([], 3), (["--gpuleak-fast"], 1)], ids=["full", "fast"])
def test_a_kept_stack_costs_no_further_runs(project, mode, runs):
    outcome = project.write("""
        import pytest, traceback
        LATEST = [None]
        @pytest.mark.parametrize("n", range(12))
        def test_it(n): LATEST[0] = [traceback.format_stack() for _ in range(3)]
    """).run("--gpuleak", *mode)
    assert statistics.median_low(test["runs"] for test in outcome.report["tests"]) == runs


def test_a_failure_that_shares_nothing_with_the_repeats_gets_no_note(project):
    outcome = project.write("""
        CALLS, LIMIT = [], 3
        def test_first(): CALLS.append(LIMIT)
        def test_typo(): CALLS.apend(1)
        def test_sum(): assert 1 + 1 == LIMIT
        def test_count(): assert len(CALLS) == 1
    """).check()
    assert outcome.output.count("may have caused this by changing") == 1
    assert "may have caused this by changing CALLS" in outcome.output.partition("_ test_count _")[2]
