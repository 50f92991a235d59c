"""What excuses growth, and what does not."""

import pytest

BOUNDED = """
    import itertools
    calls, RING, BATCH = itertools.count(), [None] * 50, []
    def test_ring(): RING[next(calls) % 50] = bytes(8192)
    def test_batch():
        BATCH.append(bytes(8192))
        if sum(1 for _ in BATCH) == 30: BATCH.clear()
"""
SEEMS_BOUNDED = """
    import atexit, collections, functools, itertools
    class Cache:
        maxsize, entries = 8, []
    keys, RECENT, EVICTED = itertools.count(), collections.deque(maxlen=4), []
    @functools.lru_cache(1)
    def entry(): return []
    def test_a_limit_that_nothing_reads(): Cache.entries.append(bytes(8192))
    def test_an_entry_that_grows(): entry().append(bytes(8192))
    def test_eviction_without_freeing():
        RECENT.append(bytes(8192))
        EVICTED.append(RECENT[0])
    def test_exit_handlers(): atexit.register(len, bytes(8192))
"""


@pytest.mark.parametrize("order", [1, -1], ids=["forwards", "backwards"])
def test_a_bound_must_be_enforced_or_seen(project, order):
    project.write(BOUNDED, "test_bounded.py").write(SEEMS_BOUNDED, "test_leaks.py")
    project.write(
        f"def pytest_collection_modifyitems(items): items[:] = items[::{order}]", "conftest.py"
    )
    tests = project.run("--gpuleak", "--gpuleak-max-runs=200").report["tests"]
    verdicts = {(test["file"], test["verdict"]) for test in tests}
    assert verdicts == {("test_bounded.py", "clean"), ("test_leaks.py", "leak")}


def test_what_only_a_teardown_keeps_is_undecided_whoever_registered_it(project):
    outcome = project.write("""
        import pytest, unittest
        @pytest.fixture(scope="module")
        def later(request): return request.addfinalizer
        def test_fixture(later): later(bytearray(8192).clear)
        def test_session(request): request.session.addfinalizer(bytearray(8192).clear)
        class TestCase(unittest.TestCase):
            def test_class(self): self.addClassCleanup(len, bytes(8192))
    """).check()
    assert set(outcome.verdicts.values()) == {"inconclusive"}


def test_the_lists_of_one_dict_are_accepted_apart_or_together(project):
    project.write("""
        TABLES = {"vendor": [], "own": []}
        def test_vendor(): TABLES["vendor"].append(bytes(8192))
        def test_own(): TABLES["own"].append(bytes(8192))
    """)
    assert "1 failed, 1 passed" in project.check("--gpuleak-ignore=*.TABLES.vendor").last_line
    assert "2 passed" in project.check("--gpuleak-ignore=test_it.TABLES").last_line


def test_a_marked_test_is_told_of_a_container_that_gains_below_the_threshold(project):
    outcome = project.write("""
        import pytest
        HOOKS = []
        @pytest.mark.leakcheck
        def test_it(): HOOKS.append(bytes(100))
    """).run()
    assert outcome["test_it"]["verdict"] == "clean"
    assert "test_it.HOOKS, a list, gains 1 entry in every run" in outcome["test_it"]["notes"][0]


def test_growth_below_a_raised_threshold_is_not_said_to_have_stopped(project):
    outcome = project.write("""
        import pytest
        KEPT = []
        @pytest.mark.leakcheck(host_threshold="8k")
        def test_it(): KEPT.append(bytes(5000))
    """).run()
    assert (outcome["test_it"]["verdict"], outcome.findings("test_it")) == ("clean", {})
    assert "test_it.KEPT, a list, gains 1 entry in every run" in outcome["test_it"]["notes"][0]


@pytest.mark.parametrize("entries", ["[bytes(4096)]", "[None] * 512"])
def test_a_list_that_another_thread_fills_without_end_is_reported_and_hides_nothing(
    project, entries
):
    outcome = project.write(f"""
        import threading, time
        LOG, KEPT = [], []
        def gather():
            while True: LOG.extend({entries}), time.sleep(0.001)
        threading.Thread(target=gather, daemon=True).start()
        def test_leak(): time.sleep(0.005), KEPT.append(bytes(8192))
    """).run("--gpuleak", "--gpuleak-max-runs=60")
    holders = {cause["id"]: cause["holder"] for cause in outcome.report["causes"]}
    assert holders.keys() == {"test_it.KEPT", "test_it.LOG"}
    assert "did not start" not in holders["test_it.KEPT"]
    if "bytes" in entries:  # a list that gains no new object shows no thread's stack
        assert "did not start" in holders["test_it.LOG"]


def test_such_a_thread_hides_no_leak_that_has_no_container(project):
    outcome = project.write("""
        import ctypes, threading, time
        LOG, malloc = [], ctypes.CDLL(None).malloc
        def gather():
            while True:
                LOG.extend(bytes(10_000) for _ in range(4))
                time.sleep(0.003)
        threading.Thread(target=gather, daemon=True).start()
        def test_it(): time.sleep(0.01), malloc(8000)
    """).run("--gpuleak", "--gpuleak-max-runs=60")
    assert sorted(outcome["test_it"]["causes"]) == ["test_it.LOG", "test_it.test_it"]


def test_a_batch_that_was_larger_than_the_last_is_no_cause(project):
    outcome = project.write("""
        import ctypes, itertools
        BATCH, calls, malloc = [], itertools.count(), ctypes.CDLL(None).malloc
        def test_it():
            BATCH[:] = [bytes(30_000) for _ in range(10 + next(calls) % 8)]
            malloc(2_000_000)
    """).run("--gpuleak", "--gpuleak-max-runs=24")
    assert outcome["test_it"]["causes"] == ["test_it.test_it"]


def test_another_threads_flush_is_not_taken_for_garbage(project):
    outcome = project.write("""
        import gc, threading, time
        PENDING, KEPT, FULL = [], [], []
        def gather():
            while True:
                PENDING.append(bytearray(4096))
                time.sleep(0.001)
        def flush_in_a_full_collection(phase, info):
            if phase == "stop" and info["generation"] == 2 and not gc.get_freeze_count():
                FULL.append(PENDING.clear())
        threading.Thread(target=gather, daemon=True).start()
        gc.callbacks.append(flush_in_a_full_collection)
        def test_leak(): KEPT.append(bytes(4096))
        def test_collections(): assert len(FULL) < 20
    """).check("--gpuleak-max-runs=100")
    assert "test_it.KEPT" in outcome["test_leak"]["causes"]
    assert outcome["test_collections"]["verdict"] != "unmeasured"  # so it has passed


def test_a_weak_table_whose_entries_keep_their_own_keys(project):
    outcome = project.write("""
        import time, weakref
        OWNERS = weakref.WeakKeyDictionary()
        class Model: pass
        def test_it():
            time.sleep(0.02)
            model = Model()
            OWNERS[model] = model, bytes(8192)
    """).run("--gpuleak", "--gpuleak-max-time=1")
    assert outcome["test_it"]["causes"] == ["test_it.OWNERS.data"]


@pytest.mark.parametrize("limit", [130, 170, 196])
def test_a_cache_that_fills_during_a_leaks_wait_adds_no_cause(project, limit):
    outcome = project.write(f"""
        import collections
        RECENT, KEPT = collections.deque(maxlen={limit}), []
        def test_it():
            RECENT.append(bytes(50_000))
            KEPT.append(bytes(8_000))
    """).run("--gpuleak", "--gpuleak-max-runs=200")
    (cause,) = outcome.report["causes"]
    assert (cause["id"], cause["amounts"]["host"]) == ("test_it.KEPT", pytest.approx(8e3, rel=0.1))


def test_a_slow_search_of_the_heap_leaves_time_for_the_wait(project):
    slow = """
        import time
        from pytest_gpuleak.heap import growth
        def growing(*arguments, real=growth.growing): return time.sleep(3) or real(*arguments)
        growth.growing = growing
    """
    project.write(slow, "conftest.py").write("""
        FIRST = []
        def test_fills(): len(FIRST) < 60 and FIRST.append(bytes(8192))
    """)
    assert project.run("--gpuleak", "--gpuleak-max-time=2").verdicts == {"test_fills": "clean"}


def test_our_own_snapshots_do_not_use_up_a_tests_allowance(project):
    project.write("""
        HEAP, FIRST = [[n] for n in range(500_000)], []
        def test_fills(): len(FIRST) < 60 and FIRST.append(bytes(8192))
    """)
    outcome = project.run("--gpuleak", "--gpuleak-max-growth=10MiB")
    assert outcome.verdicts == {"test_fills": "clean"}


def test_address_space_that_earlier_tests_never_touched_leaves_a_cache_its_runs(project):
    project.write(
        """
        from pytest_gpuleak.sampling import allowance
        allowance.free_on_host = lambda: 1 << 30
    """,
        "conftest.py",
    )
    outcome = project.write("""
        import itertools, mmap
        MAPS, SLOTS, keys = [], {}, itertools.count()
        def test_maps(): MAPS.append(mmap.mmap(-1, 4 << 20, mmap.MAP_PRIVATE))
        def test_cache(): SLOTS[next(keys) % 40] = b"x" * (1 << 20)
    """).run("--gpuleak")
    assert outcome.verdicts == {"test_maps": "leak", "test_cache": "clean"}
    assert outcome["test_maps"]["runs"] < 64  # a quarter of what is free


def test_a_marked_test_gets_its_fewest_runs_when_the_allowance_is_spent(project):
    outcome = project.write("""
        import pytest
        from pytest_gpuleak.sampling import allowance
        allowance.free_on_host = lambda: 1 << 30
        KEPT = []
        def test_spends(): KEPT.append(bytearray(4 << 20))
        @pytest.mark.leakcheck
        def test_marked(): KEPT.append(bytearray(4 << 20))
    """).run("--gpuleak")
    assert outcome.verdicts == {"test_spends": "leak", "test_marked": "leak"}


def test_a_native_cache_fills_after_many_leaks_have_spent_most_of_the_allowance(project):
    outcome = project.write("""
        import ctypes, itertools
        from pytest_gpuleak.sampling import allowance
        allowance.free_on_host = lambda: 1 << 30
        malloc, calls, KEPT = ctypes.CDLL(None).malloc, itertools.count(), []
        def test_spends(): KEPT.append(bytearray(4 << 20))
        def test_native_cache(): next(calls) < 600 and malloc(50_000)
        def test_last(): pass
    """).run("--gpuleak")
    assert outcome.verdicts == {
        "test_spends": "leak",
        "test_native_cache": "clean",
        "test_last": "clean",
    }
