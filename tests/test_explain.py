"""Holders, and `check` and `assert_no_leak`."""

import json
import sys
import textwrap

import pytest

import pytest_gpuleak
from pytest_gpuleak.heap import lines


def test_holders_are_named_without_running_users_code(project):
    outcome = project.write("""
        import pytest, queue, threading
        ARMED = []
        def forbidden(*_):
            raise SystemExit("user code ran") if ARMED else AttributeError
        @pytest.fixture(autouse=True)
        def arm(): ARMED[:] = [True]
        class Meta(type): __repr__ = forbidden
        class Guarded(metaclass=Meta):
            __repr__ = __str__ = __getattr__ = forbidden
            __class__ = size = property(forbidden)
        class Slotted: __slots__ = ("items",)
        class Registry: instances = []

        TOP = Guarded()
        TOP.inner = Slotted()
        TOP.inner.items = {}

        @pytest.fixture(scope="module")
        def store(): return {"log": []}

        inbox = queue.Queue()
        def serve():
            backlog = []
            while True:
                backlog.append(inbox.get())
                inbox.task_done()
        threading.Thread(target=serve, name="server", daemon=True).start()

        class Plain: pass
        def test_instance(): TOP.inner.items[Plain()] = bytes(4096)
        def test_class(): Registry.instances.append(bytes(4096))
        def test_fixture(store): store["log"].append(bytes(4096))
        def test_thread():
            inbox.put(bytes(4096))
            inbox.join()
    """).check()
    holders = {
        name: outcome[f"test_{name}"]["holders"][0]
        for name in ("instance", "class", "fixture", "thread")
    }
    assert holders["instance"].startswith(
        "test_it.TOP (Guarded) -> .inner (Slotted) -> .items (dict)"
    )
    assert holders["class"].startswith(
        "test_it.Registry (class Registry) -> .instances (list) -> ["
    )
    assert holders["fixture"].startswith("fixture store (dict) -> ['log'] (list) -> [")
    assert {cause["id"] for cause in outcome.report["causes"]} == {
        "test_it.TOP.inner.items",
        "test_it.Registry.instances",
        "test_it.store",
        "test_it.serve.backlog",
    }
    assert holders["thread"].startswith("thread server, serve(): backlog (list)")


def test_a_bounded_cache_that_shares_the_leak_is_not_its_holder(project):
    outcome = project.write("""
        import collections, functools
        KEPT = {"a": {"b": {"c": []}}}
        RECENT = collections.deque(maxlen=2)
        @functools.lru_cache(maxsize=2)
        def seen(item): return item
        def test_it():
            block = bytearray(4096), seen(object())
            KEPT["a"]["b"]["c"].append(block)
            RECENT.append(block)
    """).check()
    assert outcome["test_it"]["holders"][0].startswith("test_it.KEPT")


@pytest.mark.slow
def test_five_million_objects(project):
    outcome = project.write("""
        CROWD = [[] for _ in range(5_000_000)]
        KEPT = {"a": {"b": []}}
        def test_it(): KEPT["a"]["b"].append(bytes(4096))
    """).check()
    (holder,) = outcome["test_it"]["holders"]
    assert holder.startswith("test_it.KEPT")


def test_the_verdict_stands_if_tracing_fails(project):
    outcome = project.write("""
        import sys
        KEPT = []
        def test_it():
            KEPT.append(bytes(4096))
            assert not sys.gettrace()
    """).check()
    assert (outcome["test_it"]["verdict"], outcome["test_it"]["origins"]) == ("leak", [])
    assert "Tracing failed" in outcome.output


@pytest.mark.parametrize("ledger", ["on", "off"])
def test_raw_malloc_has_its_line(project, ledger):
    outcome = project.write("""
        import ctypes
        libc = ctypes.CDLL(None)
        def test_it():
            scratch = bytes(50_000)
            libc.malloc(8192)
    """).check(f"--gpuleak-host-ledger={ledger}")
    assert outcome["test_it"]["origins"][0]["line"] == 6


@pytest.mark.parametrize(
    ("start", "end", "sources"),
    [
        ("scratch = [bytes(600 + 37 * n) for n in range(60)]", "libc.malloc(50_000)", []),
        ("libc.malloc(50_000)", "pass", ["libc.malloc(50_000)"]),
    ],
    ids=["leak at the end", "leak at the start"],
)
def test_a_run_too_long_to_follow_blames_no_innocent_line(project, start, end, sources):
    outcome = project.write(f"""
        import ctypes
        from pytest_gpuleak.heap import lines
        lines._MOST_LINES = 1000
        libc = ctypes.CDLL(None)
        def test_it():
            {start}
            for _ in range(1000):
                pass
            {end}
    """).check("--gpuleak-host-ledger=off")
    assert outcome["test_it"]["verdict"] == "leak"
    assert [origin["source"] for origin in outcome["test_it"]["origins"]] == sources


def test_check_in_a_script(project):
    script = """
        import json, sys
        from pytest_gpuleak import Meter, check
        def main():
            kept, handles = [], set()
            leak = check(lambda: kept.append(bytes(4096)), max_runs=20)
            meter = Meter("mine", "handles", lambda: len(handles))
            own = check(lambda: handles.add(object()), meters=[meter], max_runs=20)
            clean = check(lambda: bytes(4096))
            print(json.dumps([r.to_json() for r in (leak, own, clean)] + ["pytest" in sys.modules]))
        main()
    """
    leak, own, clean, used_pytest = json.loads(project.python("-c", textwrap.dedent(script)).output)
    assert [result["verdict"] for result in (leak, own, clean)] == ["leak", "leak", "clean"]
    assert (leak["origins"][0]["line"], own["growth"][0]["per_run"]) == (6, 1)
    assert "kept (list)" in leak["holders"][0]
    assert not used_pytest


def test_assert_no_leak_inside_a_checked_test(project):
    outcome = project.write("""
        import pytest
        from pytest_gpuleak import assert_no_leak
        def test_block():
            kept = []
            assert assert_no_leak(lambda: bytes(4096)).verdict == "clean"
            with pytest.raises(AssertionError, match="Leak: 4.[01] KiB of host memory per run"):
                assert_no_leak(lambda: kept.append(bytes(4096)), max_runs=12)
    """).run("--gpuleak")
    assert (outcome.status, outcome.verdicts) == (0, {"test_block": "clean"})


def test_check_refuses_bad_input():
    async def never_awaited():
        pass

    with pytest.raises(ValueError, match="did you mean 'threshold'"):
        pytest_gpuleak.check(int, treshold=1)
    with pytest.raises(TypeError, match="not int"):
        pytest_gpuleak.check(3)
    with pytest.raises(TypeError, match="coroutine"):
        pytest_gpuleak.check(never_awaited, meters="host")
    with pytest.raises(ZeroDivisionError):
        pytest_gpuleak.check(lambda: 1 / 0, meters="host")


def test_a_long_loop_in_a_library_is_not_followed_to_its_end(monkeypatch):
    monkeypatch.setattr(lines, "_MOST_LINES", 200)
    library = {"sys": sys}
    source = (
        "def work():\n    for _ in range(20_000):\n        pass\n    return inner()\n"
        "def inner():\n    return sys._getframe().f_trace"
    )
    exec(compile(source, "/site-packages/library.py", "exec"), library)

    def test():
        return library["inner"](), library["work"]()

    with lines.following([lines.Counter(int)], __file__):
        at_first, after_the_loop = test()
    assert (at_first is not None, after_the_loop) == (True, None)


def test_a_librarys_line_is_found_after_a_long_idle_loop():
    library = {"kept": []}
    source = "def work():\n    for _ in range(100_000):\n        pass\n    kept.append(1)\n"
    exec(compile(source, "/site-packages/library.py", "exec"), library)
    counter = lines.Counter(library["kept"].__len__)
    with lines.following([counter], __file__):
        (lambda: library["work"]())()
    assert [change.stack[0] for change in counter.changes] == [("/site-packages/library.py", 4)]


def test_a_string_holds_nothing_that_lies_behind_it(project):
    outcome = project.write("""
        import ctypes
        malloc = ctypes.CDLL(None).malloc
        malloc.restype = ctypes.c_void_p
        NAMES = ["a" * (54 - "".__sizeof__())]  # in a block of 64 bytes
        padding = ctypes.c_size_t.from_address(id(NAMES[0]) + 56)
        def test_it():
            ctypes.c_size_t.from_address(block := malloc(4096)).value = padding.value
            padding.value = block
    """).check()
    assert outcome["test_it"]["causes"] == ["test_it.test_it"]
