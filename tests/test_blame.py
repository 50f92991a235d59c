"""A report points at the line to change, blames only with evidence, and leaves out noise."""

import re

import needs
import pytest

from pytest_gpuleak.heap import source
from pytest_gpuleak.meters.base import Frame

LIBRARY = """
import atexit, functools, logging
REGISTRY, HISTORY, TEXT = {}, [], [""]
def make(): return bytearray(50_000)
def appends():
    block = make()
    HISTORY.append(block)  # appends
def sets_a_key():
    block = make()
    REGISTRY[id(block)] = block  # sets_a_key
class Net:
    def __init__(self): self.weights = make()
    @functools.cache  # caches_a_method
    def size(self): return 1
def caches_a_method(): Net().size()
def registers():
    net = Net()
    atexit.register(net.__init__)  # registers
def adds_a_handler():
    handler = logging.NullHandler()
    handler.buffer = make()
    logging.getLogger("it").addHandler(handler)  # adds_a_handler
"""


@pytest.mark.parametrize(
    ("name", "remedy"),
    [
        ("appends", None),
        ("sets_a_key", None),
        ("caches_a_method", "maxsize"),
        ("registers", "unregister"),
        ("adds_a_handler", "removeHandler"),
    ],
)
def test_the_line_that_stores_leads_and_takes_the_annotation(project, name, remedy):
    project.write(LIBRARY, "app.py").write(f"import app\ndef test_it(): app.{name}()")
    line = next(n for n, text in enumerate(LIBRARY.split("\n"), 1) if text.endswith(f"# {name}"))
    outcome = project.check(env={"GITHUB_ACTIONS": "true"})
    (cause,) = outcome.report["causes"]
    assert (cause["stored_at"]["file"], cause["stored_at"]["line"]) == ("app.py", line)
    assert remedy in cause["remedy"] if remedy else cause["remedy"] is None
    assert f"::error file=app.py,line={line}," in outcome.output
    assert f"Look at app.py:{line}." in outcome.output
    assert outcome.output.index("Stored at") < outcome.output.index("Allocated at")


def test_a_lost_reference_names_its_type_and_no_package(project):
    needs.module("numpy")
    outcome = project.write("""
        import ctypes, numpy
        def test_it():
            pixels = numpy.full(65536, 255, numpy.uint8)
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(pixels[::-1]))
    """).check()
    (cause,) = outcome.report["causes"]
    assert "ndarray whose reference count is too high" in cause["holder"]
    assert (cause["package"], cause["stored_at"]) == (None, None)


def test_a_function_that_only_forwards_native_calls_is_no_cause(project):
    project.write(
        """
        import ctypes
        _malloc = ctypes.CDLL(None).malloc
        def _call(*arguments): return _malloc(*arguments)
        def write(): _call(70_000)
        def connect(): _call(30_000)
        """,
        "lib/site-packages/binding.py",
    ).write("""
        import binding
        def test_write(): binding.write()
        def test_connect(): binding.connect()
    """)
    project.env["PYTHONPATH"] = str(project.path / "lib" / "site-packages")
    outcome = project.check("--gpuleak-ignore=binding.write", "test_it.py")
    failed = {cause["id"]: cause["failed"] for cause in outcome.report["causes"]}
    assert failed == {"binding.write": False, "binding.connect": True}


def test_the_users_own_function_is_never_passed_over(tmp_path):
    (tmp_path / "mine.py").write_text("def call(*arguments): pass\ndef outer(): call()\n")
    inner, outer = (Frame(str(tmp_path / "mine.py"), line) for line in (1, 2))
    assert source.allocator((inner, outer), str(tmp_path)) == inner


def test_a_cause_shows_its_worst_test_first(project):
    outcome = project.write("""
        import pytest
        KEPT = []
        @pytest.mark.parametrize("size", [4000, 900_000, 30_000])
        def test_it(size): KEPT.append(bytes(size))
    """).check()
    (cause,) = outcome.report["causes"]
    assert [test.partition("[")[2] for test in cause["tests"]] == ["900000]", "30000]", "4000]"]
    assert "900000" in cause["command"]


def test_the_cycle_of_pytest_raises_is_no_finding(project):
    outcome = project.write("""
        import pytest
        def test_raises():
            image = bytearray(32 << 20)
            with pytest.raises(ValueError) as error: image.index(b"x")
            assert error.value
        def test_cycle():
            image = [bytearray(32 << 20)]
            image.append(image)
    """).check("--gpuleak-min-runs=8")
    assert (outcome.findings("test_raises"), *outcome.findings("test_cycle")) == (
        {},
        "gc-dependent",
    )


def test_an_import_is_not_what_a_test_or_a_fixture_kept(project):
    for name in ("first", "second"):
        project.write("TABLE = bytes(range(256)) * (1 << 17)", f"lib/site-packages/{name}.py")
    project.env["PYTHONPATH"] = str(project.path / "lib" / "site-packages")
    outcome = project.write("""
        import pytest
        KEPT = {}
        @pytest.fixture(scope="module")
        def importing(): import first
        def test_imports(importing): import second
        def test_keeps(): KEPT.setdefault(0, bytes(range(256)) * (1 << 17))
    """).check("--gpuleak-max-host-kept=8M", "test_it.py")
    assert (outcome.findings("test_imports"), *outcome.findings("test_keeps")) == ({}, "kept")


def test_one_cache_is_told_once(project):
    outcome = project.write("""
        import functools, itertools, pytest
        KEYS = itertools.count()
        @functools.lru_cache(maxsize=20_000)
        def block(key): return bytes(4000)
        @pytest.mark.parametrize("n", range(3))
        def test_it(n): block(next(KEYS))
    """).check()
    assert outcome.output.count("bounded-growth") == 1
    assert "(and in 2 more tests)" in outcome.output


def test_a_sleeping_child_puts_no_warning_on_a_clean_test(project):
    outcome = project.write("""
        import subprocess, time, pytest
        @pytest.fixture(scope="module", autouse=True)
        def worker():
            with subprocess.Popen(["cat"], stdin=subprocess.PIPE):
                yield time.sleep(0.3)
        def test_first(): pass
        def test_it(): pass
    """).check()
    assert outcome["test_it"]["verdict"] == "clean"
    assert "is ruled out" not in outcome.output


def test_a_cache_of_handles_is_named_with_the_native_memory_behind_them(project):
    outcome = project.write("""
        import ctypes
        libc, CACHE = ctypes.CDLL(None), []
        libc.malloc.restype = ctypes.c_void_p
        def test_it():
            CACHE.append(str(libc.malloc(100_000)))
            if len(CACHE) > 120: libc.free(ctypes.c_void_p(int(CACHE.pop(0))))
    """).run("--gpuleak")
    message = outcome.findings("test_it")["bounded-growth"]
    assert re.search(r"grew by 1[01]\.\d MiB.*test_it.CACHE.*test_it.py:6", message)


def test_an_allocator_that_fills_a_few_large_blocks(project):
    outcome = project.write("""
        import ctypes
        libc, BLOCK, SIZE = ctypes.CDLL(None), 20 << 20, 1 << 16
        libc.malloc.restype = ctypes.c_void_p
        start, used = ctypes.c_size_t(), ctypes.c_size_t(BLOCK)
        def write():
            if used.value == BLOCK: start.value, used.value = libc.malloc(BLOCK), 0
            ctypes.memset(start.value + used.value, 1, SIZE)
            used.value += SIZE
        def test_it(): write()
    """).run("--gpuleak", "--gpuleak-max-runs=900")
    (cause,) = outcome.report["causes"]
    assert (cause["id"], cause["amounts"]["host"]) == ("test_it.write", pytest.approx(65536, 0.1))


def test_the_newest_context_is_no_holder(project):
    outcome = project.write("""
        import contextvars
        CONTEXT, KEPT = contextvars.ContextVar("latest"), []
        def test_it():
            KEPT.append(bytearray(50_000))
            CONTEXT.set(list(KEPT))
    """).check()
    (cause,) = outcome.report["causes"]
    assert (cause["id"], cause["stored_at"]["line"]) == ("test_it.KEPT", 5)


def test_a_drivers_thread_is_no_holder(project):
    outcome = project.write("""
        import ctypes
        libc = ctypes.CDLL(None)
        def test_it(): libc.pthread_create(ctypes.byref(ctypes.c_size_t()), None, libc.pause, None)
    """).check()
    assert "Held by native code" in outcome.output
    assert "Native code starts these threads" in outcome.output


def test_the_files_that_we_read_do_not_stay_in_linecache(project):
    project.write(LIBRARY, "app.py")
    outcome = project.write("""
        import linecache, app, pytest_gpuleak
        result = pytest_gpuleak.check(app.appends, max_runs=10)
        print(result.origins[0].source, app.__file__ in linecache.cache)
    """).python("test_it.py")
    assert outcome.last_line == "def make(): return bytearray(50_000) False"


@pytest.mark.parametrize("copy", ["tuple", "list"])
def test_a_copy_that_each_run_replaces_is_not_the_holder(project, copy):
    outcome = project.write(f"""
        LATEST = ()
        KEPT = []
        def test_it():
            global LATEST
            KEPT.append(bytes(50_000))
            LATEST = {copy}(KEPT)
    """).check()
    (cause,) = outcome.report["causes"]
    assert (cause["id"], cause["stored_at"]["line"]) == ("test_it.KEPT", 6)
    assert cause["amounts"]["host"] == pytest.approx(50_000, rel=0.02)


def test_a_cache_does_not_excuse_a_tuple_that_grows_with_its_entries(project):
    outcome = project.write("""
        import collections
        EVERY = ()
        RECENT = collections.deque(maxlen=1000)
        def test_it():
            global EVERY
            RECENT.append(bytes(50_000))
            EVERY += (RECENT[-1],)
    """).check()
    assert outcome["test_it"]["causes"] == ["test_it.EVERY"]


def test_a_cpp_function_has_the_name_that_its_source_gives_it(project):
    project.write(
        """
        namespace mesh { void *refine(int cells) { return new char[cells](); } }
        extern "C" void step() { static void *volatile last; last = mesh::refine(50000); }
        """,
        "mesh.cpp",
    )
    compiler = needs.program("g++")
    assert project.execute([compiler, "-shared", "-fPIC", "mesh.cpp", "-olibmesh.so"]).status == 0
    outcome = project.write("""
        import ctypes
        mesh = ctypes.CDLL("./libmesh.so")
        def test_it(): mesh.step()
    """).check()
    assert outcome["test_it"]["origins"][0]["native"] == "mesh::refine(int) (libmesh.so)"


def test_a_compilers_generated_file_is_not_the_users_line(project):
    project.write(
        "def call(kept): kept.append(bytes(50_000))", "torchinductor_me/ab/kernel.py"
    ).write("""
        import runpy
        KEPT, kernel = [], runpy.run_path("torchinductor_me/ab/kernel.py")["call"]
        def test_it(): kernel(KEPT)
    """)
    (cause,) = project.check("test_it.py").report["causes"]
    places = cause["stored_at"], cause["origins"][0]
    assert [(at["file"], at["line"]) for at in places] == [("test_it.py", 4)] * 2
