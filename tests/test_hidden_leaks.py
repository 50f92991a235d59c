"""Leaks that two runs of the exact meters would miss, or that source text could talk away."""

import pytest


def test_source_text_excuses_nothing(project):
    outcome = project.write("""
        RECENT = []
        def test_it():
            RECENT.append(bytes(100_000))  # evicts the oldest: RECENT.pop(0), del RECENT[:-10]
            assert RECENT[-10:]
    """).check()
    assert outcome["test_it"]["causes"] == ["test_it.RECENT"]


def test_a_leak_into_a_buffers_spare_room(project):
    outcome = project.write("""
        BUFFER = bytearray(200 << 20)
        BUFFER += b"which makes it reserve an eighth more"
        def test_it(): BUFFER.extend(b"x" * 100_000)
    """).run("--gpuleak", "--gpuleak-max-runs=40")
    assert outcome["test_it"]["causes"] == ["test_it.BUFFER"]


def test_spare_room_in_pages_that_an_earlier_file_touched_and_freed(project):
    earlier = """
        for _ in range(2): bytearray(30_000_000)  # from now on, malloc maps no smaller block apart
        LAST = []
        def test_frees_much():
            blocks = [b"x" * (1_000_000 + size) for size in range(80)]
            LAST[:] = LAST or [max(blocks, key=id)]  # so the heap cannot shrink
    """
    project.write(earlier, "test_earlier.py").write("""
        NUMBERS = [None] * 2_000_000
        def test_leak(): NUMBERS.extend([None] * 1000)
    """)
    outcome = project.run("--gpuleak", "--gpuleak-max-runs=40")
    assert outcome.verdicts == {"test_frees_much": "clean", "test_leak": "leak"}
    assert outcome["test_leak"]["causes"] == ["test_it.NUMBERS"]


@pytest.mark.parametrize("runs_with_a_fall", [(1,), (2,), (1, 2), (2, 3), (2, 4, 5)])
def test_pages_that_are_handed_back_hide_no_leak_into_spare_room(project, runs_with_a_fall):
    outcome = project.write(f"""
        import itertools, mmap
        BUFFER = bytearray(200 << 20)
        BUFFER += b"which makes it reserve an eighth more"
        ARENAS, RUNS = mmap.mmap(-1, 8 << 20, mmap.MAP_PRIVATE), itertools.count(1)
        ARENAS.write(bytes(8 << 20))
        def test_that_takes_pytests_first_allocations(): pass
        def test_it():
            BUFFER.extend(b"x" * 40_000)
            if (run := next(RUNS)) in {runs_with_a_fall}:
                ARENAS.madvise(mmap.MADV_DONTNEED, run << 20, 1 << 20)
    """).run("--gpuleak", "--gpuleak-max-runs=40")
    assert outcome["test_it"]["causes"] == ["test_it.BUFFER"]


def test_a_resident_set_that_only_falls_is_soon_clean(project):
    outcome = project.write("""
        import itertools, mmap
        PAGES, RUNS = mmap.mmap(-1, 64 << 20, mmap.MAP_PRIVATE), itertools.count()
        PAGES.write(bytes(64 << 20))
        def test_it(): PAGES.madvise(mmap.MADV_DONTNEED, next(RUNS) << 20, 1 << 20)
    """).run("--gpuleak")
    assert (outcome["test_it"]["verdict"], outcome["test_it"]["rule"]) == ("clean", "still")
    assert outcome["test_it"]["runs"] < 12


def test_a_resident_set_that_soon_stops_rising_needs_no_snapshot(project):
    outcome = project.write("""
        import mmap
        from pytest_gpuleak.checking.explaining import Explainer
        Explainer.explain = None  # so that any attempt to take snapshots raises an error
        PAGES = mmap.mmap(-1, 20_000_000)
        def test_it(): PAGES.write(b"x" * min(2_000_000, len(PAGES) - PAGES.tell()))
    """).run("--gpuleak")
    assert (outcome["test_it"]["verdict"], outcome["test_it"]["rule"]) == ("clean", "still")
    assert outcome["test_it"]["runs"] > 10


def test_a_leak_on_random_calls_of_a_marked_test(project):
    outcome = project.write("""
        import pytest, random
        KEPT = []
        @pytest.mark.leakcheck
        @pytest.mark.parametrize("draw", [random.Random(seed) for seed in range(4)])
        def test_it(draw):
            if draw.random() < 0.2: KEPT.append(bytes(50_000))
    """).run("--gpuleak-max-runs=200")
    assert [test["causes"] for test in outcome.report["tests"]] == [["test_it.KEPT"]] * 4


def test_a_random_leak_that_skips_the_traced_runs_still_gets_its_holder(project):
    """With each of these seeds, a round of traced runs falls between two calls that leak."""
    seeds = 7, 23, 25, 28, 36, 38, 39, 45, 51, 73, 85
    one_test = """
        import random
        KEPT_{n}, draw_{n} = [], random.Random({n})
        def test_{n}():
            if draw_{n}.random() < 0.6: KEPT_{n}.append(bytes(50_000))
    """
    tests = "".join(one_test.format(n=n) for n in seeds)
    outcome = project.write(tests).run(
        "--gpuleak", "--gpuleak-min-runs=12", "--gpuleak-max-runs=24"
    )
    causes = [test["causes"] for test in outcome.report["tests"]]
    assert causes == [[f"test_it.KEPT_{n}"] for n in seeds]


def test_a_native_leak_that_other_tests_stock_a_free_list_for(project):
    outcome = project.write("""
        import ctypes
        malloc, stock = ctypes.CDLL(None).malloc, [0]
        def test_leak():
            if stock[0]: stock[0] -= 1
            else: malloc(100_000)
        def test_that_frees_much(): stock[0] = 10
    """).run("--gpuleak", "--gpuleak-max-time=5")
    assert outcome["test_leak"]["causes"] == ["test_it.test_leak"]
