"""Thousands of runs tell a native cache from a leak. They wait until the other tests have run."""

import pytest

SUITE = """
    import ctypes, itertools
    calls, malloc = itertools.count(), ctypes.CDLL(None).malloc
    def test_cache():
        if next(calls) < 600: malloc(4096)
    def test_leak(): malloc(1 << 20)
    def test_few_runs_before_me(): assert next(calls) < 100
"""
SERVER = """
    import pytest
    @pytest.fixture(scope="session", autouse=True)
    def server():
        with open("events", "a") as events: events.write("up ")
        yield
        with open("events", "a") as events: events.write("down")
"""


@pytest.mark.parametrize("mode", [[], ["-pxdist.plugin", "-n1"]], ids=["plain", "xdist"])
def test_they_follow_the_last_test_with_the_sessions_fixtures_still_up(project, mode):
    outcome = project.write(SUITE).write(SERVER, "conftest.py").run("--gpuleak", *mode)
    assert outcome.verdicts == {
        "test_cache": "clean",
        "test_leak": "leak",
        "test_few_runs_before_me": "clean",
    }
    assert mode or list(outcome.verdicts)[-1] == "test_few_runs_before_me"
    assert "1 failed, 2 passed" in outcome.last_line
    assert outcome.status == pytest.ExitCode.TESTS_FAILED
    assert outcome["test_cache"]["runs"] > 600
    assert "and stopped at run" in outcome.findings("test_cache")["bounded-growth"]
    assert (project.path / "events").read_text() == "up down"


@pytest.mark.parametrize("ending", ["assert False", "raise KeyboardInterrupt"])
def test_a_run_that_ends_early_still_reports_the_tests_that_waited(project, ending):
    project.write(f"{SUITE}\n    def test_end(): {ending}\n    def test_never(): pass")
    outcome = project.run("--gpuleak", "-x", "--deselect=test_it.py::test_leak")
    assert outcome["test_cache"]["verdict"] == "inconclusive"
    assert "2 passed" in outcome.last_line


CYCLES = """
    import collections, ctypes, gc
    class Node:
        def __init__(self): self.me, self.parts = self, [[] for _ in range(100)]
"""


def test_collections_do_not_walk_all_that_a_leak_has_kept(project):
    project.write(f"""{CYCLES}
    KEPT = []
    def test_leak():
        KEPT.append(Node())
        if len(KEPT) == 900:
            with open("walked", "w") as file: print(len(gc.get_objects()), file=file)
    """)
    outcome = project.run("--gpuleak", "--gpuleak-max-runs=900", "--gpuleak-max-time=200")
    assert outcome["test_leak"]["causes"] == ["test_it.KEPT"]
    assert int((project.path / "walked").read_text()) < 900 * 100 / 2


def test_cycles_that_were_frozen_before_their_eviction_are_no_leak(project):
    project.write(f"""{CYCLES}
    api, MASK, hidden = ctypes.pythonapi, 0xFFFF << 32, collections.deque()
    def test_cache():
        node = Node()
        api.Py_IncRef(ctypes.py_object(node))
        hidden.append(id(node) ^ MASK)
        if len(hidden) > 500: api.Py_DecRef(ctypes.c_void_p(hidden.popleft() ^ MASK))
    """)
    assert project.run("--gpuleak", "--gpuleak-max-time=200").verdicts == {"test_cache": "clean"}


@pytest.mark.parametrize("is_full", [False, True])
def test_a_buffer_of_cycles_is_noted_if_it_filled_during_the_runs(project, is_full):
    project.write(f"""{CYCLES}
    RING = []
    def test_ring():
        RING.append(Node())
        if len(RING) > 600: del RING[0]
    for _ in range(600 * {is_full}): test_ring()
    """)
    outcome = project.run("--gpuleak", "--gpuleak-max-time=200")
    assert outcome.verdicts == {"test_ring": "clean"}
    noted = outcome.findings("test_ring").get("bounded-growth", "")
    assert ("test_it.RING" in noted) is not is_full
