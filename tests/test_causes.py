"""Causes, end to end: what holds the growth, whose it is, and how often it is confirmed."""

import json
import shlex
import subprocess
import sys
from xml.etree import ElementTree

import needs
import pytest
from expectations import CASES, mismatches

SHARED = """
import pytest
LIVE, OTHER = [], []
def library(): LIVE.append(bytearray(20_000))
@pytest.mark.parametrize("n", range(8))
def test_uses(n): library()
def test_both():
    library()
    OTHER.append(bytes(4096))
"""


@pytest.mark.slow
def test_caches_and_the_leaks_beside_them(project):
    path = CASES / "test_caches.py"
    outcome = project.run("--gpuleak", "--gpuleak-max-time=90", path)
    assert list(mismatches(path, outcome.report["tests"])) == []
    causes = {
        test["nodeid"].rpartition("::")[2]: test["causes"] for test in outcome.report["tests"]
    }
    assert causes["test_a_list_beside_a_cache"] == ["test_caches.BESIDE"]
    assert causes["test_malloc_beside_a_cache"] == ["test_caches.test_malloc_beside_a_cache"]
    assert causes["test_an_unrelated_limit"] == ["test_caches.POOL.history"]
    assert causes["test_a_buffer"] == ["test_caches.TRANSCRIPT"]
    assert causes["test_a_chain"] == ["test_caches.test_a_chain.head.link"]
    assert "8,192 entries and would hold 6" in outcome.findings("test_declared")["bounded-growth"]


def test_a_slow_test_that_cannot_fill_its_cache_fails_unconfirmed_and_convicts_no_quick_one(
    project,
):
    outcome = project.write("""
        import itertools, time
        SLOTS, keys = {}, itertools.count()
        def test_quick_one(): SLOTS[next(keys) % 64] = bytes(100_000)
        def test_slow(): time.sleep(0.3), test_quick_one()
    """).run(
        "--gpuleak", "--gpuleak-max-time=2", "test_it.py::test_slow", "test_it.py::test_quick_one"
    )
    assert outcome.verdicts == {"test_slow": "leak", "test_quick_one": "clean"}
    assert [cause["confirmed"] for cause in outcome.report["causes"]] == [False]
    assert "Not confirmed: the runs ended before a limit could show" in outcome.output


@pytest.mark.parametrize("order", [("cache", "leak"), ("leak", "cache")], ids="-".join)
def test_a_function_is_settled_for_each_meter_apart(project, order):
    project.write(f"""
        import ctypes, itertools, os, pytest
        calls, malloc = itertools.count(), ctypes.CDLL(None).malloc
        def make(what):
            if what == "leak": os.open(os.devnull, os.O_RDONLY)
            elif next(calls) < 600: malloc(4096)
        @pytest.mark.parametrize("what", {order})
        def test_it(what): make(what)
    """)
    verdicts = project.run("--gpuleak").verdicts
    assert verdicts == {"test_it[cache]": "clean", "test_it[leak]": "leak"}


def test_what_tools_keep_is_not_the_tests(project):
    project.write("""
        import threading
        def test_threads():
            for _ in range(4):
                (thread := threading.Thread(target=bytes, args=[9000])).start()
                thread.join()
        def test_snapshot(snapshot): assert list(range(200)) == snapshot
    """)
    outcome = project.run(
        "--gpuleak", "-ppytest_cov.plugin", "--cov=.", "-psyrupy", "--snapshot-update"
    )
    assert set(outcome.verdicts.values()) == {"clean"}
    assert "1 snapshot generated" in outcome.output


def test_holders_behind_arrays(project):
    outcome = project.write("""
        import numpy as np
        VIEWS, BOX = [], np.empty(1, object)
        BOX[0] = []
        def test_view(): VIEWS.append(np.ones(4096)[:2])
        def test_object_array(): BOX[0].append(bytes(4096))
    """).check()
    assert outcome["test_view"]["causes"] == ["test_it.VIEWS"]
    assert outcome["test_object_array"]["causes"] == ["test_it.BOX"]


def test_lists_that_one_line_copies(project):
    outcome = project.write("""
        import types
        STATE = types.SimpleNamespace(small=[], large=[])
        def test_it():
            for name, size in ("small", 4000), ("large", 12_000):
                copies = [bytearray(entry) for entry in getattr(STATE, name)]
                setattr(STATE, name, [*copies, bytearray(size)])
    """).check("-vv")
    assert outcome["test_it"]["causes"] == ["test_it.STATE.large"]
    assert "STATE.small: object" in outcome.output and ": counter" not in outcome.output


def test_holders_behind_tensors(project):
    needs.python_of("frameworks", project)
    outcome = project.write("""
        import functools, torch
        VIEWS, LAYER = [], torch.nn.Linear(8, 8)
        LAYER.register_buffer("mean", torch.zeros(8))
        def test_view(): VIEWS.append(torch.ones(1 << 14).view(128, 128))
        def test_graph(): LAYER.mean = LAYER.mean / 2 + LAYER(torch.ones(8)).exp()
        def test_hook():
            held = {"data": bytes(8192)}
            held["out"] = LAYER(torch.ones(8)).exp()
            held["out"].grad_fn.register_hook(functools.partial(print, held))
        def test_own_view():
            weight = torch.ones(4096, requires_grad=True)
            weight.part = weight.view(64, 64)
    """).check()
    assert outcome["test_view"]["causes"] == ["test_it.VIEWS"]
    assert outcome["test_graph"]["causes"] == ["test_it.LAYER.mean"]
    assert "ExpBackward0 -> native code -> OrderedDict" in outcome["test_hook"]["holders"][0]
    assert "native code -> Tensor -> .part" in outcome["test_own_view"]["holders"][0]


@pytest.mark.parametrize(
    "mode",
    [[], ["--gpuleak-isolate"], ["-pxdist.plugin", "-n2"]],
    ids=["plain", "isolated", "xdist"],
)
def test_a_cause_is_confirmed_and_printed_once(project, mode):
    env = {"GITHUB_ACTIONS": "true", "GITHUB_STEP_SUMMARY": str(project.path / "summary.md")}
    arguments = "--gpuleak", "--gpuleak-max-runs=40", "--junitxml=junit.xml", *mode
    outcome = project.write(SHARED).run(*arguments, env=env)
    assert "9 failed" in outcome.output
    found = {cause["id"]: len(cause["tests"]) for cause in outcome.report["causes"]}
    assert list(found.items()) == [("test_it.LIVE", 9), ("test_it.OTHER", 1)]
    confirming = [t for t in outcome.report["tests"] if t["runs"] > 10 and "uses" in t["nodeid"]]
    assert len(confirming) <= (2 if "-n2" in mode else 1)

    lines = outcome.output.splitlines()
    junit, summary = ((project.path / name).read_text() for name in ("junit.xml", "summary.md"))
    log = "\n".join(line for line in lines if not line.startswith("::"))
    for text in (log, junit, summary):
        assert text.count("Held by test_it.LIVE") == 1
    assert sum(line.startswith("::error") for line in lines) == 2
    for failure in ElementTree.fromstring(junit).iter("failure"):
        assert "test_it.LIVE" in failure.text
        assert "Look at test_it.py:4." in failure.text
        assert len(failure.text.strip().splitlines()) <= 3 or "-n2" in mode


def test_ignoring(project):
    project.write(SHARED)
    outcome = project.check("--gpuleak-ignore=*.LIVE", "--gpuleak-ignore=numba.*")
    assert "1 failed, 8 passed" in outcome.last_line
    assert outcome.report["unused_ignores"] == ["numba.*"]
    assert "--gpuleak-ignore=numba.* matched no cause" in outcome.output
    assert outcome["test_it.py::test_uses[0]"]["runs"] <= 10
    project.write("[pytest]\ngpuleak_ignore =\n  test_it.LIVE\n  test_it.O*", "pytest.ini")
    assert project.check("--gpuleak-strict").status == 0
    assert project.check("--gpuleak-ignore=").status == 4


def test_the_budget(project):
    outcome = project.write("""
        import pytest, time
        @pytest.mark.parametrize("n", range(6))
        def test_it(n): time.sleep(0.25)
    """).run("--gpuleak", "--gpuleak-budget=1.4")
    first, *_, last = outcome.report["tests"]
    assert (outcome.status, first["verdict"], last["verdict"]) == (0, "clean", "unmeasured")
    assert "--gpuleak-budget" in last["reason"]
    assert sum(test["runs"] - 1 for test in outcome.report["tests"]) <= 5


def test_under_pyargs_tests_stay_apart_and_can_be_checked_alone(project, tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    (site / "package").mkdir()
    for name in ("__init__", "one", "two"):
        source = "KEPT = []\ndef test_x(): KEPT.append(bytes(4096))"
        (site / "package" / f"{name}.py").write_text(source * (name != "__init__"))
    project.env["PYTHONPATH"] = str(site)
    outcome = project.check("--pyargs", "package.one", "package.two")
    assert [t["nodeid"] for t in outcome.report["tests"]] == [
        "package.one::test_x",
        "package.two::test_x",
    ]
    command = shlex.split(outcome.report["causes"][0]["command"])
    assert "1 failed" in project.python("-m", *command, "--gpuleak-max-runs=8").last_line


def test_check_it_alone_from_a_subfolder(project):
    project.write("KEPT = []\ndef test_x(): KEPT.append(bytes(4096))", "sub/test_it.py")
    keywords = {
        "cwd": project.path / "sub",
        "env": project.env,
        "capture_output": True,
        "text": True,
    }
    log = subprocess.run(project.command("--gpuleak", "--gpuleak-max-runs=8"), **keywords).stdout
    command = shlex.split(log.partition("Check it alone: ")[2].splitlines()[0])
    alone = subprocess.run([sys.executable, "-m", *command, "--gpuleak-max-runs=8"], **keywords)
    assert "1 failed" in alone.stdout


def test_a_run_cut_short_says_so(project):
    outcome = project.write(SHARED).check("-x")
    assert "the run was cut short by -x" in outcome.output
    assert outcome.report["interrupted"]
    outcome = project.write("import missing").check()
    assert "cut short by an error during collection" in outcome.output
    assert "pass --gpuleak" not in outcome.output
    assert json.dumps(outcome.report["causes"]) == "[]"


def test_a_dependencys_leak_is_accepted_once(project):
    needs.packages("numba")

    def suite(*bodies):
        helper = "def compile_one(n): numba.njit(lambda x: x + n)(1)"
        tests = (f"def test_{n}(): compile_one({n}); {body}" for n, body in enumerate(bodies))
        return project.write("\n".join(["import numba", "KEPT = []", helper, *tests]))

    baseline, ignore = "--gpuleak-baseline=known.json", "--gpuleak-ignore=numba.*"
    assert suite("pass", "pass").check(baseline, "--gpuleak-update-baseline").status == 0
    for accepted in (baseline, ignore):
        outcome = suite("pass", "KEPT.append(bytes(50_000))", "pass").check(accepted)
        assert [test["failed"] for test in outcome.report["tests"]] == [False, True, False]
        assert outcome.report["causes"][0]["id"] == "test_it.KEPT"


def test_generated_code_belongs_to_the_container_that_keeps_it(project):
    outcome = project.write("""
        import itertools
        KEPT, serial = [], itertools.count()
        def test_it():
            names, n = {}, next(serial)
            exec(compile(f"def f(): return '{n} {'x' * 4000}'", f"<made {n}>", "exec"), names)
            KEPT.append(names["f"])
            KEPT[-1]()
    """).check()
    assert outcome["test_it"]["causes"] == ["test_it.KEPT"]


def test_weak_references_go_with_the_class_that_they_refer_to(project):
    """Each class is also listed by its base, and in the caches of abstract classes."""
    outcome = project.write("""
        import collections, collections.abc, pytest
        REGISTRY, RECENT = [], collections.deque(maxlen=20_000)
        class Base: pass
        def new_classes():
            classes = [type("Made", (Base,), {}) for _ in range(16)]
            assert not any(issubclass(cls, collections.abc.Sized) for cls in classes)
            return classes
        def test_first(): REGISTRY.extend(new_classes())
        def test_second(): REGISTRY.extend(new_classes())
        def test_bounded(): RECENT.extend(new_classes())
    """).run("--gpuleak", "--gpuleak-max-runs=40")
    assert (
        outcome["test_first"]["causes"] == outcome["test_second"]["causes"] == ["test_it.REGISTRY"]
    )
    assert outcome["test_second"]["runs"] <= 8
    assert outcome["test_bounded"]["verdict"] == "clean"


def test_a_cache_on_a_special_method_is_named_after_it(project):
    outcome = project.write("""
        import functools
        class Program:
            @functools.cache
            def __call__(self): return bytes(4096)
        def test_it(): Program()()
    """).run("--gpuleak", "--gpuleak-max-runs=20")
    assert outcome["test_it"]["causes"] == ["test_it.Program.__call__"]


def test_weak_tables_follow_a_cache_that_holds_their_keys_natively(project):
    outcome = project.write("""
        import collections, ctypes, itertools, weakref
        class Key: pass
        class Handle:
            def __init__(self, key):
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(key))
                self.address = ctypes.c_void_p(id(key))
            def __del__(self, release=ctypes.pythonapi.Py_DecRef): release(self.address)
        class WeakInterner:  # as one written in C: no length, and no table to be seen
            __slots__ = [f"s{n}" for n in range(3000)]
            def __del__(self): pass
        INTERNED, NOTES = WeakInterner(), weakref.WeakKeyDictionary()
        RECENT, slots = collections.deque(maxlen=2000), itertools.cycle(WeakInterner.__slots__)

        def test_native():
            key, slot = Key(), next(slots)
            forget = lambda _: delattr(INTERNED, slot)
            setattr(INTERNED, slot, (weakref.ref(key, forget), bytes(4000)))
            RECENT.append(Handle(key))

        def test_standard():
            key = Key()
            NOTES[key] = bytes(4000)
            list(NOTES)  # this runs the code that removes dead entries
            RECENT.append(Handle(key))
    """).run("--gpuleak", "--gpuleak-max-runs=40")
    assert outcome.verdicts == {"test_native": "clean", "test_standard": "clean"}


def test_one_line_that_fills_an_object_and_its_parts_is_one_cause(project):
    outcome = project.write("""
        class Layer:
            def __init__(self): self.weights = []
        class Model:
            def __init__(self): self.layer, self.other, self.settings = Layer(), Layer(), []
        MODEL = Model()
        def make(): return bytes(4096)
        def test_one(): MODEL.settings.append(make()), MODEL.layer.weights.append(bytes(9000))
        def test_two():
            MODEL.other.weights.append(bytes(9000))
            MODEL.layer.weights.append(make())
    """).run("--gpuleak", "--gpuleak-max-runs=20")
    assert outcome["test_one"]["causes"] == ["test_it.MODEL.layer.weights"]
    assert len(outcome["test_two"]["causes"]) == 2


@pytest.mark.parametrize("size", [1000, 3000, 200_000])
@pytest.mark.parametrize("frees", [True, False], ids=["turns over", "leaks"])
def test_a_native_ring_beside_a_native_leak(project, size, frees):
    """What the ring drops is older than the traced runs, so the ledger has no record of it."""
    outcome = project.write(f"""
        import ctypes, itertools
        libc = ctypes.CDLL(None)
        libc.malloc.restype, libc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
        RING = (ctypes.c_void_p * 1000)(*(libc.malloc({size}) for _ in range(1000)))
        SLOTS = itertools.count()
        def remember():
            for _ in range(8):
                slot = next(SLOTS) % len(RING)
                if {frees}: libc.free(RING[slot])
                RING[slot] = libc.malloc({size})
        def lose():
            for _ in range(100): libc.malloc(1000)
            libc.malloc({5 * size})
        def test_it():
            remember()
            lose()
    """).check()
    causes = sorted(outcome["test_it"]["causes"])
    assert causes == (["test_it.lose"] if frees else ["test_it.lose", "test_it.remember"])


def test_an_attribute_with_the_latest_of_what_is_lost_does_not_hide_it(project):
    outcome = project.write("""
        import ctypes, types
        STATE = types.SimpleNamespace(last=None)
        def test_it():
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(data := bytearray(100_000)))
            STATE.last = [data, STATE.last and STATE.last[2], bytes(40)]
    """).check()
    assert "a bytearray whose reference count is too high" in outcome["test_it"]["holders"][0]


def test_a_few_bytes_do_not_choose_between_two_functions(project):
    outcome = project.write("""
        import ctypes, itertools
        calls = itertools.count()
        def first(extra): return bytearray(100_000 + extra)
        def second(extra): return bytearray(100_000 + extra)
        def test_it():
            extra = 200 if next(calls) % 2 else -200
            ctypes.pythonapi.Py_IncRef(ctypes.py_object([first(extra), second(-extra)]))
    """).check("-vv")
    (cause,) = outcome.report["causes"]
    assert (cause["id"], cause["names"]) == ("test_it.second", ["test_it.first"])
    assert "test_it.second: lost" in outcome.output


@pytest.mark.parametrize(
    "entry",
    [
        "[0, 0, 0, lost]; entry.pop()",
        "[[lost] * 8 for _ in range(300)] and [[] for _ in range(300)]",
    ],
    ids=["spare room", "padding"],
)
def test_a_stale_pointer_holds_nothing(project, entry):
    outcome = project.write(f"""
        import collections, ctypes
        RECENT = collections.deque(maxlen=1000)
        def lose():
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(lost := bytearray(100_000)))
            return lost
        def test_it():
            lost = lose()
            entry = {entry}
            RECENT.append(entry)
    """).check()
    assert outcome["test_it"]["causes"] == ["test_it.lose"]


def test_containers_that_share_entries_are_one_cause_whichever_is_judged_first(project):
    project.write(
        """
        import collections
        SOURCES, LINES = [], collections.deque(maxlen=10**6)
    """,
        "library.py",
    )
    outcome = project.write("""
        import library
        def test_it():
            library.SOURCES.append(source := bytes(8000))
            library.LINES.append((source, bytes(20_000)))
    """).check()
    assert len(outcome["test_it"]["causes"]) == 1
