"""Descriptors, threads, processes, shared memory, and heaps that glibc does not count."""

import glob
import secrets
from pathlib import Path

import needs
import pytest
from cases.building import build
from expectations import CASES, mismatches

FOUR_KIB = """
KEPT = []
def test_leak(): KEPT.append(bytearray(4096))
def test_clean(): assert bytearray(1 << 20)
"""


def assert_four_kib(outcome, meter):
    assert outcome.verdicts == {"test_leak": "leak", "test_clean": "clean"}
    assert outcome["test_leak"]["growth"][0]["per_run"] == pytest.approx(4096, rel=0.1)
    assert outcome.meters[meter]["measured"]
    assert "coarse" not in outcome.output


def test_cases(project):
    path, name = CASES / "test_system.py", f"gpuleak-test-{secrets.token_hex(6)}"
    try:
        outcome = project.run("--gpuleak", "--gpuleak-max-runs=40", path, env={"CASE_NAME": name})
    finally:
        Path("/dev/shm", name).unlink(missing_ok=True)
    assert list(mismatches(path, outcome.report["tests"])) == []
    assert [g["label"] for g in outcome["test_thread"]["growth"] if g["exceeded"]] == ["os.thread"]
    assert outcome["test_thread"]["causes"] == ["test_system.test_thread"]
    assert outcome["test_a_short_lived_child"]["notes"] == []


def test_an_allowed_thread_brings_its_stack(project):
    source = (
        "import threading as t\ndef test_it(): t.Thread(target=t.Event().wait, daemon=True).start()"
    )
    assert project.write(source).check("--gpuleak-allow=os.thread")["test_it"]["verdict"] == "clean"


def test_a_descriptor_has_its_line_late_in_a_test_though_many_are_open(project):
    outcome = project.write("""
        import os
        ALREADY_OPEN = [os.open(os.devnull, os.O_RDONLY) for _ in range(800)]
        def test_it():
            for _ in range(10_000):
                pass
            os.open(os.devnull, os.O_RDONLY)
    """).check()
    assert outcome["test_it"]["causes"] == ["test_it.test_it"]
    assert outcome["test_it"]["origins"][0]["source"] == "os.open(os.devnull, os.O_RDONLY)"


@pytest.mark.slow
def test_what_libc_keeps_for_leaked_threads_is_no_cause_of_its_own(project, tmp_path):
    """The ledger cannot see thread-local storage, and the heap is too slow to read at each line."""
    library_path = build(tmp_path, "idle_threads.c", "-pthread", loader=str)
    outcome = project.write(f"""
        import ctypes
        library, POOLS = ctypes.CDLL("{library_path}"), []
        # Dropping every second object leaves many free blocks, which make the heap slow to read.
        FRAGMENTS = [bytes(600) for _ in range(100_000)][::2]
        def work(): return [bytes(600 + 37 * n) for n in range(60)]
        def open_pool(): POOLS.append((library.start_idle_threads(1), bytearray(5000)))
        def test_it():
            scratch = work()
            for _ in range(10_000):
                pass
            open_pool()
    """).check()
    assert outcome["test_it"]["causes"] == ["test_it.POOLS"]
    assert {origin["function"] for origin in outcome["test_it"]["origins"]} == {"open_pool"}


@pytest.mark.parametrize(
    ("meter", "library"),
    [("jemalloc", "libjemalloc.so.2"), ("tcmalloc", "libtcmalloc_minimal.so.4")],
)
def test_another_malloc(project, meter, library):
    path = needs.tool(glob.glob(f"/usr/lib/*/{library}"), meter)[0]
    assert_four_kib(project.write(FOUR_KIB).check(env={"LD_PRELOAD": path}), meter)
    project.write("KEPT = []\ndef test_it(): KEPT.append([bytes(95) for _ in range(64)])")
    assert project.check(env={"LD_PRELOAD": path})["test_it"]["causes"] == ["test_it.KEPT"]


def test_arrow(project):
    needs.packages("pyarrow")
    outcome = project.write("""
        import pyarrow
        KEPT = []
        def test_leak(): KEPT.append(pyarrow.allocate_buffer(4096))
        def test_clean(): assert pyarrow.allocate_buffer(1 << 20)
    """).check()
    assert_four_kib(outcome, "arrow")


def test_tensorflows_own_pool(project):
    needs.python_of("frameworks", project)
    outcome = project.write("""
        import tensorflow as tf
        KEPT = []
        def test_leak(): KEPT.append(tf.ones(1024) * 2)
        def test_clean(): assert tf.reduce_sum(tf.ones(1024)) == 1024
    """).check(env={"TF_CPU_ALLOCATOR_USE_BFC": "true"})
    assert_four_kib(outcome, "tensorflow")


def test_clean_says_what_it_rules_out_without_an_exact_meter(project):
    outcome = project.write("def test_a(): pass\ndef test_b(): pass").check("--gpuleak-meters=rss")
    assert "only a leak of over" in outcome["test_a"]["reason"]
    assert outcome.output.count("no exact meter covers the heap") == 1


def test_hypothesis_is_measured_on_the_same_examples(project):
    outcome = project.write("""
        from hypothesis import given, settings, strategies
        KEPT, DRAWN = [], set()
        @settings(max_examples=5)
        @given(strategies.integers())
        def test_leak(n): KEPT.append(bytes(4096))
        class TestClass:
            @settings(max_examples=5)
            @given(strategies.integers())
            def test_clean(self, n):
                DRAWN.add(n)
                assert len(DRAWN) <= 10
    """).check("-p_hypothesis_pytestplugin")
    assert outcome.verdicts == {"test_leak": "leak", "test_clean": "clean"}
    assert outcome["test_leak"]["causes"] == ["test_it.KEPT"]


def test_the_holes_that_the_malloc_meter_plugs_are_bounded_and_given_back(project):
    outcome = project.write("""
        from pytest_gpuleak.meters.malloc import Malloc
        meter, other = Malloc(), Malloc()
        meter.open(), other.open()
        kept = [bytes(600) for _ in range(20_000)][::2]
        def in_use(): return next(iter(other.read()))[1]
        before = in_use()
        for _ in range(250): meter.stop()
        assert 256_000 < in_use() - before < 600_000
        meter.close()
        assert in_use() - before < 20_000
    """).python("test_it.py")
    assert outcome.status == 0


def test_every_profiler_that_needs_cupti_is_given_it(project):
    needs.python_of("frameworks", project)
    project.write("""
        import tempfile
        from pytest_gpuleak.meters.support.cupti_subscription import subscription
        subscription()
        import tensorflow as tf, torch
        with tf.profiler.experimental.Profile(tempfile.mkdtemp(dir=".")): pass
        assert subscription().profiler.startswith("tensorflow")
        with torch.profiler.profile(): pass
        assert subscription().profiler == "torch.profiler"
    """)
    assert project.execute([project.executable, "test_it.py"]).status == 0
