"""The host's ledger: safe beside other tools, replaceable, and exact on planted graphs."""

import shutil

import needs
import pytest

KINDS = """
    import collections, functools, itertools
    KEPT, RECENT, keys = [], collections.deque(maxlen=5), itertools.count()
    def test_leak():
        RECENT.append(bytes(50_000))
        KEPT.append(bytes(4096))
    def test_clean(): RECENT.append(bytes(50_000))
"""
NEIGHBOURS = {
    "threads": """
        import threading
        def churn():
            while True: bytes(3000), [1] * 9
        threading.Thread(target=churn, daemon=True).start()
        def work():
            threads = [threading.Thread(target=bytes, args=[9000]) for _ in range(4)]
            [thread.start() for thread in threads], [thread.join() for thread in threads]
    """,
    "fork": """
        import os
        def work():
            if not (child := os.fork()): os._exit(len(bytes(9000)) != 9000)
            assert os.waitpid(child, 0)[1] == 0
    """,
    "dlopen": """
        import _ctypes, ctypes
        def work(): _ctypes.dlclose(_ctypes.dlopen("libresolv.so.2", ctypes.RTLD_LOCAL))
    """,
    "tracemalloc": "import tracemalloc\ntracemalloc.start()\ndef work(): pass",
    "tracemalloc-inside": """
        import tracemalloc
        def work():
            tracemalloc.start()
            block = bytes(9000)
            assert tracemalloc.get_traced_memory()[0] >= 9000
            tracemalloc.stop()
    """,
    "memray": """
        import memray
        def work():
            with memray.Tracker(destination=memray.FileDestination("capture", overwrite=True)):
                bytes(9000)
    """,
}
GRAPHS = """
import ctypes, functools, itertools, random, sys
from pytest_gpuleak import check

libc = ctypes.CDLL(None)
libc.malloc.restype = ctypes.c_void_p
keys = itertools.count()
A, B, C = [], {}, []

class Node: pass

def wrapped(size, shape):
    value = bytes(size)
    for layer in shape:
        if layer == "cycle":
            node = Node()
            node.value, node.me, value = value, node, node
        else:
            value = {"list": [value], "tuple": (value, None), "dict": {"value": value}}[layer]
    return value

def native(size, links):
    address = libc.malloc(size // links)
    for _ in range(links - 1):
        following, address = address, libc.malloc(size // links)
        ctypes.c_void_p.from_address(address).value = following
    return address

def in_a(size, shape): A.append(wrapped(size, shape))
def in_b(size, shape): B[next(keys)] = wrapped(size, shape)
def in_c(size, shape): C.append(native(size, 1 + len(shape)))
def lose(size, shape): native(size, 1 + len(shape))
def garbage(size, shape): wrapped(size, [*shape, "cycle"])
def cached(size, shape): cache(next(keys), size, shape)
@functools.lru_cache(6)
def cache(key, size, shape): return wrapped(size, shape)

HOLDERS = {in_a: "A", in_b: "B", in_c: "C", lose: "native", garbage: None, cached: None}
for seed in range(int(sys.argv[1]), int(sys.argv[1]) + 6):
    draw = random.Random(seed)
    def shape(): return tuple(draw.choices(["list", "tuple", "dict", "cycle"], k=draw.randrange(4)))
    steps = draw.sample(list(HOLDERS), draw.randint(1, 6))
    planted = {step: (12 * draw.randrange(2000, 9000), shape()) for step in steps}
    def body():
        for step, arguments in planted.items(): step(*arguments)
    result = check(body, max_runs=40)
    found = {cause.id: cause.amounts["host"] for cause in result.shares}
    wanted = {f"__main__.{HOLDERS[s]}": size for s, (size, _) in planted.items() if HOLDERS[s]}
    assert result.verdict == ("leak" if wanted else "clean"), (seed, result)
    assert found.keys() == wanted.keys(), (seed, found, wanted)
    for holder, size in wanted.items():  # the rest is the objects around the bytes
        assert -64 <= found[holder] - size < 1200, (seed, found, wanted)
"""


@pytest.mark.parametrize(
    ("neighbour", "python"),
    [
        *((name, None) for name in NEIGHBOURS),
        *((n, "debian") for n in ("threads", "fork", "dlopen")),
    ],
)
def test_a_leak_is_explained_beside(project, neighbour, python):
    needs.packages(*{neighbour} & {"memray"})
    if python:
        needs.python_of(f"python-{python}", project)
    project.write(NEIGHBOURS[neighbour], "neighbour.py").write("""
        from neighbour import work
        KEPT = []
        def test_leak(): work(), KEPT.append(bytes(40_000))
        def test_after(): work()
    """)
    outcome = project.check("--gpuleak-threshold=8k")
    assert outcome.verdicts == {"test_leak": "leak", "test_after": "clean"}
    assert "test_it.KEPT" in outcome["test_leak"]["causes"]


@pytest.mark.parametrize("how", ["turned off", "not built"])
def test_without_it_pythons_objects_keep_their_holders_and_lines(project, how):
    if how == "not built":
        no_libraries = shutil.ignore_patterns("*.so")
        package = "pytest_gpuleak"
        shutil.copytree(needs.ROOT / package, project.path / package, ignore=no_libraries)
    outcome = project.write(KINDS).check(*["--gpuleak-host-ledger=off"] * (how == "turned off"))
    assert outcome.verdicts == {"test_leak": "leak", "test_clean": "clean"}
    (cause,) = outcome.report["causes"]
    assert (cause["id"], cause["origins"][0]["line"]) == ("test_it.KEPT", 6)
    error = 0.2 if how == "not built" else 0.05  # only C can weigh malloc's per-thread caches
    assert cause["amounts"]["host"] == pytest.approx(4096, rel=error)


def test_without_it_an_entry_from_a_free_list_is_new_too(project):
    outcome = project.write("""
        OLD, KEPT = [[] for _ in range(3000)], []
        def test_it():
            OLD.pop()
            KEPT.append([bytes(4096)])
    """).check("--gpuleak-host-ledger=off")
    assert outcome["test_it"]["causes"] == ["test_it.KEPT"]


def test_it_is_off_in_a_tests_own_run_and_afterwards(project):
    outcome = project.write("""
        import ctypes, sys
        def hooks():
            allocator = (ctypes.c_void_p * 5)()
            ctypes.pythonapi.PyMem_GetAllocator(2, allocator)
            return list(allocator), sys.gettrace()
        AT_IMPORT, KEPT = hooks(), []
        def test_leak():
            KEPT.append(bytes(4096))
            assert len(KEPT) > 1 or hooks() == AT_IMPORT
        def test_after(): assert hooks() == AT_IMPORT
    """).check()
    assert outcome.verdicts == {"test_leak": "leak", "test_after": "clean"}


@pytest.mark.parametrize("first_seed", [0, 6, 12])
def test_each_byte_of_a_random_graph_comes_back_with_its_holder(project, first_seed):
    assert project.write(GRAPHS, "graphs.py").python("graphs.py", first_seed).status == 0


def test_too_many_blocks_to_follow_keep_their_holder_and_amount(project):
    outcome = project.write("""
        KEPT = []
        def test_it(): KEPT.append([n + 0.5 for n in range(20_000)])
    """).check()
    (cause,) = outcome.report["causes"]
    assert (cause["id"], cause["amounts"]["host"]) == (
        "test_it.KEPT",
        pytest.approx(810e3, rel=0.05),
    )


@pytest.mark.parametrize("kind", ["bytearray", "numpy.ones"])
def test_a_number_inside_an_old_container_is_no_pointer_to_its_storage(project, kind):
    """A set has its hashes inside it, and a dict its version. The heap can have such addresses."""
    outcome = project.write(f"""
        import collections, ctypes, numpy
        class Key:
            def __hash__(self): return self.address + 4096
        KEPT, KEY, SETS = collections.deque(maxlen=300), Key(), [set() for _ in range(100)]
        def test_it():
            KEPT.append({kind}(1 << 16))
            KEY.address = ctypes.addressof(ctypes.c_char.from_buffer(KEPT[-1]))
            SETS[len(KEPT)].add(KEY)
    """).check()
    assert outcome.verdicts == {"test_it": "clean"}
    assert "into test_it.KEPT" in outcome.findings("test_it")["bounded-growth"]


def test_a_table_of_addresses_that_no_run_fills_is_no_holder(project):
    """A meter's own table is such a one. Here a callback fills it during our collections."""
    outcome = project.write("""
        import ctypes, gc
        malloc, LATEST, table = ctypes.CDLL(None).malloc, (ctypes.c_void_p * 1)(), {0: []}
        malloc.restype = ctypes.c_void_p
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(table))
        HIDDEN = id(table) ^ 1 << 62
        del table
        def note(phase, info):
            ctypes.cast(HIDDEN ^ 1 << 62, ctypes.py_object).value[LATEST[0]] = None
        gc.callbacks.append(note)
        def test_it(): LATEST[0] = malloc(100_000)
    """).check()
    assert outcome["test_it"]["causes"] == ["test_it.test_it"]
    assert "through a dict" not in outcome.output
