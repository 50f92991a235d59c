"""Verdicts on host memory, end to end, with the default settings."""

import glob
import os
import platform
import resource
from pathlib import Path

import needs
import pytest
from expectations import CASES, expected_leaks, mismatches, name_of

GIB = 1 << 30
HUGE = """
import mmap
KEPT = []
def test_huge(): KEPT.append(bytes(1 << 30))
def test_later(): assert bytes(1 << 20)
"""


def test_cases(project):
    path = CASES / "test_host.py"
    outcome = project.run("--gpuleak", "--gpuleak-max-time=5", path)
    assert len(outcome.report["tests"]) > 40
    assert list(mismatches(path, outcome.report["tests"])) == []
    assert outcome["test_cycle"]["runs"] == 2
    assert outcome["test_thread_heap_with_a_rising_peak"]["runs"] < 100  # it gets no wait
    assert "stopped at run 128" in outcome.findings("test_lru_cache")["bounded-growth"]
    assert "lose_block" in outcome["test_native_thread"]["origins"][0]["native"]
    assert "test_host.KEPT (list)" in outcome["test_bytes"]["holders"][0]
    assert "reference count" in outcome["test_lost_reference"]["holders"][0]
    assert outcome["test_large_temporaries"]["peak"]["host"]["live"] > 64 << 20


def test_fast_convicts_what_leaks_in_each_run(project):
    path = CASES / "test_host.py"
    outcome = project.run(
        "--gpuleak", "--gpuleak-fast", "--gpuleak-max-runs=150", path, "-k", "not every_third"
    )
    leaking = {name_of(t["nodeid"]) for t in outcome.report["tests"] if t["verdict"] == "leak"}
    assert leaking == expected_leaks(path).keys() - {"test_every_third_call"}
    assert (outcome["test_cycle"]["verdict"], outcome["test_cycle"]["runs"]) == ("clean", 1)


def test_an_empty_test_reads_zero(project):
    outcome = project.write("def test_empty(): pass").run("--gpuleak", "--gpuleak-runs=1000")
    assert outcome["test_empty"]["runs"] == 1001
    assert {growth["per_run"] for growth in outcome["test_empty"]["growth"]} == {0}


@pytest.mark.skipif(
    not (2, 30) <= tuple(map(int, platform.libc_ver()[1].split(".")[:2] or [0])) <= (2, 41),
    reason="this glibc's thread caches cannot be measured",
)
def test_blocks_that_other_threads_have_freed_are_not_in_use(project):
    outcome = project.write("""
        import ctypes, random
        from concurrent.futures import ThreadPoolExecutor
        libc = ctypes.CDLL(None)
        libc.malloc.restype, libc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
        SIZES = random.Random(1)
        def new_worker():
            worker = ThreadPoolExecutor(1)
            worker.submit(int).result()
            return worker
        WORKERS = new_worker(), new_worker()

        def churn():
            for block in [libc.malloc(SIZES.randrange(1, 1000)) for _ in range(30)]:
                libc.free(block)

        def test_churn(): WORKERS[0].submit(churn).result()
        def test_leak_beside_it():
            WORKERS[1].submit(churn).result()
            libc.malloc(2040)
    """).run("--gpuleak", "--gpuleak-runs=8")
    assert (outcome["test_churn"]["verdict"], outcome["test_churn"]["rule"]) == ("clean", "still")
    assert outcome["test_churn"]["findings"] == []
    leak = [g["per_run"] for g in outcome["test_leak_beside_it"]["growth"] if g["exceeded"]]
    assert leak == [pytest.approx(2048, abs=32)]


def test_threads_that_end_during_a_reading_do_not_spoil_it(project):
    outcome = project.write("""
        import threading
        from contextlib import closing
        from pytest_gpuleak.meters.malloc import Malloc

        def come_and_go():
            for _ in range(2000):
                thread = threading.Thread(target=lambda: [bytes(600) for _ in range(20)])
                thread.start()
                thread.join()

        def test_readings():
            with closing(Malloc()) as meter:
                meter.open()
                starter = threading.Thread(target=come_and_go)
                low = high = next(iter(meter.read()))[1]
                starter.start()
                while starter.is_alive():
                    in_use = next(iter(meter.read()))[1]
                    low, high = min(low, in_use), max(high, in_use)
            assert high - low < 2 << 20  # real swings are of one thread's cache
    """).plain()
    assert outcome.status == 0


def test_bounded_containers_are_never_convicted(project):
    outcome = project.write("""
        import collections, functools, itertools, pytest, sympy
        fresh = itertools.count(1000)
        RECENT = collections.deque(maxlen=5000)

        @functools.lru_cache(maxsize=4096)
        def table(key): return bytes(8192)

        @pytest.fixture(scope="module")
        def make():
            made = []
            yield lambda: made.append(bytes(8192))
            made.clear()

        def test_sympy(): assert sympy.expand((sympy.Symbol("x") + next(fresh)) ** 2)
        def test_cache(): table(next(fresh))
        @functools.lru_cache(maxsize=1000)
        def classes(key): return key > 0 and type("Made", (), {"table": bytes(8192)})
        for key in range(1000): classes(-key)

        def test_full_cache(): classes(next(fresh))
        def test_deque(): RECENT.append(bytes(8192))
        def test_factory(make): make()
    """).run("--gpuleak")
    assert outcome.status == 0
    assert outcome["test_sympy"]["verdict"] in ("clean", "inconclusive")
    assert "test_it.table, an lru_cache" in outcome.findings("test_cache")["bounded-growth"]
    (finding,) = outcome["test_full_cache"]["findings"]
    assert finding["kind"] == "bounded-growth" and "test_it.classes" in finding["message"]
    assert "takes 5,000 entries" in outcome.findings("test_deque")["bounded-growth"]
    assert "test_it.make.made keeps what it makes" in outcome["test_factory"]["reason"]


def test_the_time_limit_ends_a_slow_confirmation_and_progress_is_shown(project):
    outcome = project.write("""
        import time
        KEPT = []
        def test_slow():
            time.sleep(0.4)
            KEPT.append(bytes(1 << 20))
    """).run("--gpuleak", "--gpuleak-max-time=2.5")
    assert outcome["test_slow"]["verdict"] == "leak"
    assert outcome["test_slow"]["runs"] < 15
    assert "time limit" in outcome.output
    assert "still checking test_it.py::test_slow" in outcome.output


def assert_stopped_in_time(outcome, most_runs):
    assert outcome.verdicts == {"test_huge": "leak", "test_later": "clean"}
    assert outcome["test_huge"]["growth"][0]["per_run"] == pytest.approx(GIB, rel=0.01)
    assert outcome["test_huge"]["runs"] <= most_runs
    assert "memory-safety stop" in outcome.output


def test_a_huge_leak_stops_at_max_growth(project):
    assert_stopped_in_time(project.write(HUGE).run("--gpuleak", "--gpuleak-max-growth=3G"), 6)


@pytest.mark.parametrize("limit", [3 * GIB, 8 * GIB])
def test_a_huge_leak_under_an_address_space_limit(project, limit):
    needs.no_gpu()  # NVIDIA's driver reserves more than this
    outcome = project.write(HUGE).run(
        "--gpuleak", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    )
    assert_stopped_in_time(outcome, limit // GIB - 1)


@pytest.fixture
def cgroup():
    """A child of our own memory cgroup, limited to 3 GiB."""
    entries = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().split())
    parent = f"memory{entries['memory']}" if "memory" in entries else entries.get("", "")
    folder = Path(f"/sys/fs/cgroup/{parent}/gpuleak-test-{os.getpid()}")
    try:
        folder.mkdir()
    except OSError as error:
        pytest.skip(f"cannot make a cgroup: {error}")
    limits = [*folder.glob("memory.max"), *folder.glob("memory.limit_in_bytes")]
    for limit in limits:
        limit.write_text(str(3 * GIB))
    yield folder if limits else None
    folder.rmdir()


def test_a_huge_leak_under_a_cgroup_limit(project, cgroup):
    if cgroup is None:
        pytest.skip("the memory controller is not delegated to us")
    outcome = project.write(HUGE.replace("bytes(1 << 30)", "b'x' * (1 << 30)")).run(
        "--gpuleak", preexec_fn=lambda: (cgroup / "cgroup.procs").write_text(str(os.getpid()))
    )
    assert_stopped_in_time(outcome, 2)


def test_no_repeat_that_would_not_fit(project):
    needs.no_gpu()
    limit = (GIB * 7 // 4,) * 2
    outcome = project.write(HUGE).run(
        "--gpuleak", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, limit)
    )
    assert (outcome["test_huge"]["verdict"], outcome["test_huge"]["runs"]) == ("inconclusive", 1)
    assert "might not fit" in outcome["test_huge"]["reason"]


def test_rss_carries_on_under_another_malloc(project):
    jemalloc = needs.tool(glob.glob("/usr/lib/*/libjemalloc.so.2"), "jemalloc")[0]
    outcome = project.write("""
        KEPT = []
        def test_leak(): KEPT.append(b"x" * (1 << 18))
        def test_clean(): assert b"x" * (1 << 22)
    """).run("--gpuleak", "--gpuleak-meters=-jemalloc", env={"LD_PRELOAD": jemalloc})
    assert outcome.verdicts == {"test_leak": "leak", "test_clean": "clean"}
    assert outcome["test_leak"]["growth"][0]["per_run"] == pytest.approx(1 << 18, rel=0.1)
    assert "another malloc" in outcome.meters["malloc"]["reason"]
    assert "coarse" in outcome.output


@pytest.mark.parametrize("env", [{"PYTHONMALLOC": "malloc"}, {"PYTHONTRACEMALLOC": "1"}])
def test_without_pymalloc_figures(pair, env):
    outcome = pair.check(env=env)
    assert outcome.verdicts == {"test_leak": "leak", "test_clean": "clean"}
    assert not outcome.meters["pymalloc"]["available"]


def test_spent_sqlite_cursors_do_not_convict_in_few_runs(project):
    outcome = project.write("""
        import pytest, sqlite3
        @pytest.fixture(scope="module")
        def database():
            connection = sqlite3.connect(":memory:")
            yield connection
            connection.close()
        def test_it(database):
            for _ in range(30): database.execute("select 1")
    """).run("--gpuleak", "--gpuleak-runs=4")
    assert outcome["test_it"]["verdict"] in ("clean", "inconclusive")
