"""Memory that has no slope: peaks, what a test keeps, and the session's timeline."""

import json
import shutil
import subprocess
import tracemalloc

import needs
import pytest

from pytest_gpuleak.meters.base import Channel, Layer
from pytest_gpuleak.meters.support.high_water import HighWater

MIB = 1 << 20
SUITE = """
import numpy as np, pytest, time
BY_SIZE, MODELS = {}, []
@pytest.fixture(scope="module")
def dataset(): return np.ones(90 << 17)
@pytest.mark.parametrize("n", range(8))
def test_by_size(n): BY_SIZE.setdefault(n, np.ones((8 << 17) + n))
def test_model():
    if not MODELS: MODELS.append({"weights": np.ones(100 << 17)})
def test_peak():
    small = np.ones(10 << 17)
    large = np.ones(200 << 17)
    time.sleep(0.05)
def test_uses_the_dataset(dataset): pass
"""


def failing(outcome):
    return [
        test["nodeid"].rpartition("::")[2] for test in outcome.report["tests"] if test["failed"]
    ]


def test_figures_and_summary(project):
    outcome = project.write(SUITE).run("--gpuleak", "-q")
    assert outcome.status == 0
    assert outcome["test_model"]["kept"]["host"] == pytest.approx(100 * MIB, rel=0.02)
    assert outcome["test_peak"]["peak"]["host"]["rise"] == pytest.approx(210 * MIB, rel=0.02)
    assert outcome["test_uses_the_dataset"]["kept"]["host"] < MIB
    kept = [line for line in outcome.output.splitlines() if line.startswith("kept ")]
    assert [line.partition(": ")[2] for line in kept] == [
        "test_it.py::test_model",
        "fixture dataset (held until its tear-down)",
        "test_it.py::test_by_size[...], over 8 tests",
    ]


@pytest.mark.parametrize(
    "mode", [[], ["--gpuleak-fast"], ["--gpuleak-budget=0"]], ids=["full", "fast", "spent"]
)
def test_each_limit_fails_its_own_tests(project, mode):
    project.write(SUITE)
    peak = project.run("--gpuleak", "--gpuleak-max-host-peak=150M", *mode)
    assert failing(peak) == ["test_peak"]
    assert ("from test_it.py:12 (200." in peak.output) == ("--gpuleak-budget=0" not in mode)
    kept = project.run("--gpuleak", "--gpuleak-max-host-kept=50M", *mode)
    assert failing(kept) == ["test_model"]
    assert "held by test_it.MODELS" in kept.findings("test_model")["kept"]


def test_a_limit_that_no_meter_can_measure(project):
    project.write(
        "import pytest\n@pytest.mark.leakcheck(max_device_peak='1M')\ndef test_it(): pass"
    )
    outcome = project.run("--gpuleak-meters=host")
    assert "max_device_peak is set, but no meter could measure" in outcome.output
    assert (outcome.status, project.run("--gpuleak-meters=host", "--gpuleak-strict").status) == (
        0,
        1,
    )


def test_the_timeline_leaves_out_what_repeats_added(project):
    outcome = project.write("""
        KEPT = []
        def test_before(): pass
        def test_leak(): KEPT.append(bytes(4 << 20))
        def test_after(): pass
    """).check()
    before, after = (
        outcome[name]["after"]["host"]["live"] for name in ("test_before", "test_after")
    )
    assert after - before == pytest.approx(4 * MIB, rel=0.1)


def test_a_test_without_memory_is_told_who_has_it(project):
    outcome = project.write(f"{SUITE}\ndef test_last(): bytes(1 << 60)").run("--gpuleak")
    assert "100.0 MiB on the host: test_it.py::test_model" in outcome.output


def test_a_baseline_of_peaks(project):
    source = """
        import numpy as np, os, time
        WARM = []
        def test_it():
            WARM or WARM.append(np.ones(int(os.environ.get("WARM_UP", 0)) << 17))
            large = np.ones(int(os.environ["SIZE"]) << 17)
            time.sleep(0.05)
    """
    arguments = "--gpuleak", "--gpuleak-baseline=known.json"
    update, file = (*arguments, "--gpuleak-update-baseline"), project.path / "known.json"
    project.write(source).run(*update, env={"SIZE": "100"})
    assert "peaks" not in json.loads(file.read_text())
    project.run(*update, "--gpuleak-baseline-peaks", env={"SIZE": "100"})
    peaks = json.loads(file.read_text())["peaks"]
    assert peaks["test_it.py::test_it"]["host"] == pytest.approx(100 * MIB, rel=0.02)
    assert project.run(*arguments, env={"SIZE": "110", "WARM_UP": "80"}).status == 0
    worse = project.run(*arguments, env={"SIZE": "200"})
    assert (worse.status, "test_it.py:6 (200." in worse.findings("test_it")["peak"]) == (1, True)
    assert project.run(*update, env={"SIZE": "200"}).status == 0
    assert json.loads(file.read_text())["peaks"] == peaks


@pytest.mark.parametrize("mode", [[], ["--gpuleak-fast"]], ids=["full", "fast"])
def test_a_host_temporary_of_five_milliseconds(project, mode):
    outcome = project.write("""
        import numpy as np, pytest, time
        @pytest.mark.parametrize("n", range(10))
        def test_it(n):
            large = np.empty(100 << 17)
            time.sleep(0.005)
    """).run("--gpuleak", "--gpuleak-max-host-peak=1G", *mode)
    rises = [test["peak"]["host"]["rise"] for test in outcome.report["tests"]]
    assert rises == [pytest.approx(100 * MIB, rel=0.1)] * 10


def test_noting_the_peaks_of_a_repeat_adds_nothing_to_its_heap():
    channels = [Channel("pool", "live", "device", Layer.LIVE, "cuda", n) for n in range(100)]
    peaks = HighWater()
    peaks.note(dict.fromkeys(channels, 500 * MIB))
    peaks.reset()
    assert peaks.marks() == {}
    tracemalloc.start()
    try:
        for size in (MIB, 3 * MIB, 2 * MIB):
            peaks.note({channel: size + channel.device for channel in channels})
        added = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert added < 8 * len(channels)
    assert peaks.marks() == {channel: 3 * MIB + channel.device for channel in channels}


TEMPORARY = """
    import pytest
    @pytest.mark.leakcheck(max_host_peak="50MB")
    def test_buffer(): bytes(500 << 20)
    @pytest.mark.leakcheck(max_host_peak="50MB")
    def test_small_objects():
        chain = None
        for _ in range(1 << 20): chain = chain, None, None, None, None
"""


def test_a_peak_however_brief(project):
    assert failing(project.write(TEMPORARY).run("--gpuleak-budget=0")) == [
        "test_buffer",
        "test_small_objects",
    ]


def test_a_peak_on_an_older_glibc(project):
    (root,) = needs.toolchain("glibc-2.28").glob("*/sysroot")
    python = needs.toolchain("python-3.11") / "bin" / "python"
    native = project.path / "pytest_gpuleak" / "native"
    shutil.copytree(needs.ROOT / "pytest_gpuleak", native.parent, ignore=lambda *_: ["__pycache__"])
    libraries = {
        "heap": [*native.glob("heap_*.c"), "ledger.c"],
        "host": ["host.c", "signals.c", "thread_caches.c"],
    }
    system = [
        "-nodefaultlibs",
        *(root / "lib64" / f"lib{n}-2.28.so" for n in ("dl", "rt", "pthread", "c")),
    ]
    system.append(root / "usr" / "lib64" / "libc_nonshared.a")
    for name, sources in libraries.items():
        flags = f"--sysroot={root}", f"-L{root}/lib64", "-shared", "-fPIC", "-pthread"
        command = ["cc", *flags, *sources, *system, "-o", f"libgpuleak_{name}.so"]
        subprocess.run(command, cwd=native, check=True)
    project.executable = python
    project.write("import os\nassert '2.28' in os.confstr('CS_GNU_LIBC_VERSION')", "conftest.py")
    loader = [root / "lib64" / "ld-2.28.so", "--library-path", root / "lib64"]
    outcome = project.write(TEMPORARY).run("-kbuffer", prefix=loader)
    assert failing(outcome) == ["test_buffer"]
    assert outcome["test_buffer"]["peak"]["host"]["rise"] == pytest.approx(500 * MIB, rel=0.01)


@pytest.mark.parametrize(
    "arguments",
    [
        ["--gpuleak-max-host-peak=1G", "--gpuleak-host-ledger=off", "--gpuleak-budget=0"],
        ["--gpuleak-max-host-kept=1G", "--gpuleak-meters=rss"],
    ],
    ids=["peak", "kept"],
)
def test_a_limit_is_not_met_by_a_meter_that_could_miss_it(project, arguments):
    outcome = project.write("def test_it(): pass").run("--gpuleak", *arguments)
    assert list(outcome.findings("test_it")) == ["unmeasured-limit"]


def test_a_peak_on_another_thread_names_it(project):
    outcome = project.write("""
        from concurrent.futures import ThreadPoolExecutor
        SERVER = ThreadPoolExecutor(1, "server")
        SERVER.submit(int).result()
        def answer():
            return len(bytes(32 << 20))
        def test_it(): SERVER.submit(answer).result()
    """).run("--gpuleak", "--gpuleak-max-host-peak=8M")
    assert "test_it.py:6 in answer, on thread server_0 (32" in outcome.findings("test_it")["peak"]


def test_what_is_kept_is_named_whatever_holds_it(project):
    outcome = project.write("""
        import functools, numpy as np
        CURRENT = None
        class Model:
            last = None
            def __init__(self): self.weights = np.ones(8 << 17)
            def forward(self): pass
        @functools.lru_cache(1)
        def inspected(function): pass
        def test_cache(): inspected(Model().forward)
        def test_global():
            global CURRENT
            CURRENT = Model()
        def test_class(): Model.last = Model().forward
    """).run("--gpuleak", "--gpuleak-max-host-kept=1M")
    for name, holder in {"cache": "inspected", "global": "CURRENT", "class": "Model.last"}.items():
        assert f"held by test_it.{holder}" in outcome.findings(f"test_{name}")["kept"]


def test_the_kept_limit_holds_for_a_class_once_it_is_torn_down(project):
    project.write("""
        import pytest, unittest
        class Base(unittest.TestCase):
            @classmethod
            def setUpClass(cls): cls.model = bytearray(64 << 20)
        class TestKeeps(Base):
            def test_keeps(self): pass
        class TestFrees(Base):
            @classmethod
            def tearDownClass(cls): del cls.model
            def test_frees(self): pass
        @pytest.fixture(scope="module")
        def data(): return bytearray(64 << 20)
        def test_fixture(data): pass
    """)
    outcome = project.run("--gpuleak", "--gpuleak-max-host-kept=16M")
    assert (failing(outcome), "3 passed, 1 error" in outcome.last_line) == (["test_keeps"], True)
    assert "held by test_it.TestKeeps.model" in outcome.findings("test_keeps")["kept"]
    unlimited = project.run("--gpuleak")
    assert (unlimited.status, unlimited.output.count("(outlives its tear-down)")) == (0, 1)


def test_large_host_memory_that_waits_for_a_collection(project):
    outcome = project.write("""
        class Model:
            def __init__(self, size): self.weights, self.me = bytearray(size), self
        def test_large(): Model(16 << 20)
        def test_small(): Model(1 << 16)
    """).run("--gpuleak")
    assert "Model -> .me -> Model" in outcome.findings("test_large")["gc-dependent"]
    assert outcome.findings("test_small") == {}


def test_a_peak_through_a_librarys_own_pointer_to_malloc(project):
    needs.packages("lxml")
    outcome = project.write("""
        from lxml import etree
        DOCUMENT = b"<a>" + b"<b c='1'/>" * 200_000 + b"</a>"
        def test_it(): assert len(etree.fromstring(DOCUMENT)) == 200_000
    """).check("--gpuleak-max-host-peak=20MB", "--gpuleak-fast")
    assert "peak" in outcome.findings("test_it")


def test_calls_that_pass_the_hooks_by_neither_meet_nor_fail_a_limit_wrongly(project):
    project.write(
        """
        #include <stdlib.h>
        #include <string.h>
        #include <unistd.h>
        static struct { void *(*allocate)(size_t); void (*release)(void *); } *volatile stored;
        __attribute__((constructor)) static void store(void) {
            stored = malloc(sizeof *stored);
            stored->allocate = malloc, stored->release = free;
        }
        void small(void) { for (int i = 0; i < 100; i++) stored->release(malloc(1 << 20)); }
        void large(void) {
            void *block = stored->allocate(100 << 20);
            memset(block, 1, 100 << 20);
            usleep(50000);
            stored->release(block);
        }
    """,
        "stored.c",
    )
    project.execute([needs.program("cc"), "-shared", "-fPIC", "stored.c", "-o", "stored.so"])
    outcome = project.write("""
        import ctypes
        library = ctypes.CDLL("./stored.so")
        def test_small(): library.small()
        def test_large(): library.large()
    """).check("--gpuleak-max-host-peak=20MB")
    assert outcome.findings("test_small") == {}
    assert outcome["test_small"]["peak"]["host"]["rise"] < 2 << 20
    assert list(outcome.findings("test_large")) == ["peak"]


@pytest.mark.parametrize("python", ["python-3.14t", None])
def test_a_peak_outside_malloc_never_passes_in_silence(project, python):
    if python:
        needs.python_of(python, project)
    make = 'b"x" * size' if python else "mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_POPULATE)"
    outcome = project.write(f"""
        import mmap, pytest, time
        @pytest.mark.parametrize("size", [200_000_000] * 3)
        def test_it(size): {make}, time.sleep(0.03)
    """).check("--gpuleak-max-host-peak=50MB")
    for test in outcome.report["tests"]:
        assert {finding["kind"] for finding in test["findings"]} & {"peak", "unmeasured-limit"}


def test_tests_share_a_snapshot_and_a_kept_limit_still_names_its_holder(project):
    outcome = project.write("""
        import pytest, sys
        MODEL, KEPT, snapshots = [bytearray(64 << 20)], [], []
        sys.addaudithook(lambda event, _: event == "sys._current_frames" and snapshots.append(1))
        @pytest.mark.parametrize("n", range(20))
        def test_replaces(n): MODEL[0] = bytearray(64 << 20)
        def test_replaces_once_more(): MODEL[0] = bytearray(64 << 20)
        def test_few_snapshots(): assert 0 < len(snapshots) < 5
        def test_keeps(): KEPT.append(bytearray(32 << 20))
        def test_keeps_less(): globals().update(OTHER=bytearray(20 << 20))
    """).run("--gpuleak", "--gpuleak-no-repeats", "--gpuleak-max-host-kept=16M")
    assert "2 failed, 22 passed" in outcome.last_line
    assert "test_it.KEPT" in outcome.findings("test_keeps")["kept"]
    assert "test_it.OTHER" in outcome.findings("test_keeps_less")["kept"]


def test_a_kept_limit_does_not_blame_memory_that_an_earlier_test_moved(project):
    outcome = project.write("""
        OLD, NEW, KEPT = [bytearray(64 << 20)], [], []
        def test_moves(): NEW.append(bytearray(64 << 20)), OLD.clear()
        def test_keeps(): KEPT.append(bytearray(20 << 20))
    """).run("--gpuleak", "--gpuleak-no-repeats", "--gpuleak-max-host-kept=16M")
    assert "test_it.KEPT" in outcome.findings("test_keeps")["kept"]


def test_a_kept_limit_names_the_holder_of_an_old_block_that_was_replaced(project):
    outcome = project.write("""
        MODEL, KEPT = [bytearray(64 << 20)], []
        def test_keeps(): KEPT.append(MODEL.pop()), MODEL.append(bytearray(64 << 20))
    """).run("--gpuleak", "--gpuleak-no-repeats", "--gpuleak-max-host-kept=16M")
    assert "test_it.KEPT" in outcome.findings("test_keeps")["kept"]
