"""How many executions a verdict takes."""

import pytest


def test_the_own_run_is_one_of_two_still_runs_unless_min_runs_is_set(project):
    project.write("import pytest\n@pytest.mark.parametrize('n', range(20))\ndef test_it(n): pass")

    def runs(*arguments):
        return sorted(test["runs"] for test in project.run("--gpuleak", *arguments).report["tests"])

    assert runs()[15] == 2
    assert runs("--gpuleak-min-runs=2")[0] == 3


def test_a_small_warm_up_in_the_first_repeat_costs_no_further_run(project):
    outcome = project.write("""
        import collections, pytest
        KEPT, calls = [None] * 20, collections.Counter(dict.fromkeys(range(20), 0))
        @pytest.mark.parametrize("n", range(20))
        def test_it(n):
            calls[n] += 1
            if calls[n] == 2: KEPT[n] = bytes(1300)
    """).run("--gpuleak")
    assert sorted(test["runs"] for test in outcome.report["tests"])[15] == 3


def test_those_shortcuts_lose_no_leak_that_skips_a_run(project):
    outcome = project.write("""
        import itertools, pytest
        KEPT, calls = [], [itertools.count(), itertools.count()]
        def test_warm_up(): pass
        @pytest.mark.parametrize("phase", [0, 1])
        def test_every_other(phase):
            if next(calls[phase]) % 2 == phase: KEPT.append(bytes(8192))
        def test_just_over(): KEPT.append(bytes(1200))
    """).check()
    assert list(outcome.verdicts.values()) == ["clean", "leak", "leak", "leak"]


@pytest.mark.parametrize("period", [2, 3])
@pytest.mark.parametrize("disturbed", [2, 3, 4, 9])
def test_one_disturbance_does_not_hide_how_often_it_leaks(project, period, disturbed):
    outcome = project.write(f"""
        import itertools, pytest
        KEPT, ONCE, calls = [], [], itertools.count()
        @pytest.mark.leakcheck(min_runs=4)
        def test_it():
            call = next(calls)
            if call % {period} == 1: KEPT.append(bytes(8192))
            if call == {disturbed}: ONCE.append(bytes(2400))
    """).check()
    assert (outcome["test_it"]["verdict"], outcome["test_it"]["causes"]) == (
        "leak",
        ["test_it.KEPT"],
    )


def test_a_slow_test_that_plainly_leaks_takes_few_executions(project):
    outcome = project.write("""
        import ctypes, time
        KEPT, malloc = [], ctypes.CDLL(None).malloc
        def test_held(): time.sleep(0.5), KEPT.append(bytes(1 << 20))
        def test_lost(): time.sleep(0.5), malloc(1 << 20)
    """).run("--gpuleak", "--gpuleak-max-time=2")
    found = [(test["verdict"], test["causes"]) for test in outcome.report["tests"]]
    assert found == [("leak", ["test_it.KEPT"]), ("leak", ["test_it.test_lost"])]
    assert max(test["runs"] for test in outcome.report["tests"]) <= 7


def test_a_slow_warm_up_is_no_leak(project):
    outcome = project.write("""
        import time
        KEPT = []
        def test_it():
            time.sleep(0.3)
            if len(KEPT) < 2: KEPT.append(bytes(1 << 20))
    """).run("--gpuleak", "--gpuleak-max-time=2")
    assert outcome.verdicts == {"test_it": "clean"}


def test_what_a_reading_leaves_in_free_lists_costs_no_runs(project):
    project.write(
        """
        from pytest_gpuleak import Meter
        def read(): return 0 * len([{"figure": n} for n in range(70)])
        def pytest_gpuleak_meters(): return [Meter("pool", "device", read)]
        """,
        "conftest.py",
    )
    outcome = project.write("""
        import itertools, pytest
        calls = itertools.count()
        @pytest.mark.parametrize("n", range(6))
        def test_it(n):
            if next(calls) % 2:
                garbage = []
                garbage.append(garbage)
    """).check("--gpuleak-min-runs=4")
    # The first test warms up, and a table of Python's own may grow once in another.
    assert [test["runs"] for test in outcome.report["tests"]].count(5) >= 4
