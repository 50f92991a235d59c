"""The snapshot of the heap: what it sees, and that it disturbs nothing. Each walk is tested."""

import shutil
import subprocess

import needs
import pytest

PRELUDE = """
import sys
from pytest_gpuleak import check, holders
from pytest_gpuleak.native import walk
if sys.argv[1] == "python": walk.library = lambda: None
else: assert walk.library()
def causes(function):
    return sorted(check(function, max_runs=8, host_ledger=sys.argv[1] == "c").causes)
"""
BUSY_THREADS = """
import numpy, threading, time
ERRORS, is_done = [], False
def pause(): time.sleep(0.0002)
def builds_tuples(): tuple(pause() for _ in range(30))
def resizes_an_array():
    values = numpy.zeros(8)
    pause()
    values.resize(16)
def changes_a_dict(table={}):
    table.update((n, [n]) for n in range(20))
    table.clear(), pause()
def keep_busy(work):
    try:
        while not is_done: work()
    except Exception as error: ERRORS.append(error)
THREADS = [threading.Thread(target=keep_busy, args=[work], daemon=True)
           for work in (builds_tuples, resizes_an_array, changes_a_dict)]
for thread in THREADS: thread.start()
"""
RANDOM_GRAPHS = """
import collections, itertools, random
keys = itertools.count()
class Node: pass
class Slotted: __slots__ = ["value"]

def wrapped(value, layer):
    if layer in (Node, Slotted):
        node = layer()
        node.value = value
        return node
    if layer == "cycle":
        node = Node()
        node.value, node.me = value, node
        return node
    if layer == "closure": return lambda: value
    return {"value": value} if layer is dict else layer([value])

LAYERS = [Node, Slotted, "cycle", "closure", dict, list, tuple, collections.deque]
ADDERS = {
    list: "{}.append({})", collections.deque: "{}.append({})", dict: "{}[next(keys)] = {}",
}
def entry(layers):
    value = bytes(60_000)
    for layer in layers: value = wrapped(value, layer)
    return value

for seed in range(int(sys.argv[2]), int(sys.argv[2]) + 2):
    draw, lines, wanted, SHAPES = random.Random(seed), [], [], []
    for number in range(draw.randint(1, 4)):
        kind, name = draw.choice(list(ADDERS)), f"ROOT_{seed}_{number}"
        value = kind()
        for _ in range(depth := draw.randrange(3)): value = wrapped(value, Node)
        globals()[name], path = value, name + ".value" * depth
        SHAPES.append(draw.choices(LAYERS, k=draw.randrange(4)))
        lines.append(ADDERS[kind].format(path, f"entry(SHAPES[{number}])"))
        lines.append(f"entry(SHAPES[{number}] + ['cycle'])")
        wanted.append(f"__main__.{path}")
    del value
    with open(f"body_{seed}.py", "w") as file:
        file.write("def body():\\n" + "".join(f"    {line}\\n" for line in lines))
    exec(compile(open(file.name).read(), file.name, "exec"))
    found = causes(body)
    assert found == sorted(wanted), (seed, found, wanted)
is_done = True
for thread in THREADS: thread.join()
assert not ERRORS, ERRORS
"""
each_walk = pytest.mark.parametrize("walk", ["c", "python"])


def assert_passes(project, source, *arguments, **keywords):
    outcome = project.write(PRELUDE + source, "main.py").python("main.py", *arguments, **keywords)
    assert (outcome.status, outcome.output) == (0, "")


@pytest.mark.parametrize(("walk", "first_seed"), [("c", 0), ("c", 2), ("c", 4), ("python", 0)])
def test_each_holder_of_a_random_graph_is_found_beside_busy_threads(project, walk, first_seed):
    assert_passes(project, BUSY_THREADS + RANDOM_GRAPHS, walk, first_seed)


@pytest.mark.parametrize("sanitizer", ["undefined", "address"])
def test_the_walk_under_sanitizers(project, sanitizer):
    package = project.path / "pytest_gpuleak"
    shutil.copytree(needs.ROOT / package.name, package)
    native, compiler = package / "native", needs.program("cc")
    flags = "-shared", "-fPIC", f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all", "-O1"
    sources = *native.glob("heap_*.c"), native / "ledger.c"
    subprocess.run([compiler, *flags, *sources, "-o", native / "libgpuleak_heap.so"], check=True)
    if sanitizer == "undefined":
        assert_passes(project, BUSY_THREADS + RANDOM_GRAPHS, "c", 6)
        return
    # This sanitizer replaces malloc, so there is no meter for a check. One snapshot needs none.
    runtime = subprocess.check_output([compiler, "-print-file-name=libasan.so"], text=True).strip()
    env = {"LD_PRELOAD": runtime, "ASAN_OPTIONS": "detect_leaks=0", "PYTHONMALLOC": "malloc"}
    source = """
import collections, functools, io, numpy, weakref
LARGE = [bytes(1 << 20), {n: str(n) for n in range(5000)}, numpy.ones(9), io.BytesIO(), {1 << 70},
         collections.deque([()], 3), functools.lru_cache(3)(len), weakref.WeakSet([int])]
assert "__main__.LARGE" in [one.id for one in holders()]
"""
    command = "setarch", "-R", project.executable, "main.py", "c"
    outcome = project.write(PRELUDE + source, "main.py").execute(command, env)
    assert (outcome.status, outcome.output) == (0, "")


@each_walk
def test_contexts_frames_and_frozen_objects_are_seen(project, walk):
    source = """
import contextvars, gc
FROZEN, variable = [], contextvars.ContextVar("log")
variable.set([])
gc.freeze()
frozen = gc.get_freeze_count()
def main():
    local = []
    def body():
        FROZEN.append(bytes(20_000))
        variable.get().append(bytes(20_000))
        local.append(bytes(20_000))
    return causes(body)
found = main()
assert found == ["__main__.FROZEN", "__main__.main.local", "contextvars.log"], found
assert 0.9 * frozen < gc.get_freeze_count() <= frozen
"""
    assert_passes(project, source, walk)


def test_no_container_that_grew_is_mistaken_for_a_neighbour_that_did_not(project):
    source = """
import random
from pytest_gpuleak.heap import growth
from pytest_gpuleak.heap.roots import Roots
from pytest_gpuleak.heap.snapshot import Snapshot
LISTS, draw = [[None] for _ in range(20_000)], random.Random(0)
before = Snapshot(Roots())
for _ in range(30):
    grown = draw.sample(LISTS, 100)
    # The variable of a for loop would stay, and give one of the lists a name.
    any(one.append(bytes(draw.randrange(1000, 40_000))) for one in grown)
    after = Snapshot(Roots())
    found = growth.growing([before, after], 1, growth.LongAgo(0))
    assert set(map(id, grown)) <= {after.table.addresses[one.row] for one in found}
    before = after
"""
    assert_passes(project, source, "c")


def test_a_container_that_is_filled_in_some_runs_is_weighed_over_all_of_them(project):
    source = """
from pytest_gpuleak.heap import growth
from pytest_gpuleak.heap.roots import Roots
from pytest_gpuleak.heap.kinds import Unseen
from pytest_gpuleak.heap.snapshot import Snapshot
KEPT = [None] * 100
del KEPT[60:]  # which leaves spare room, so the list itself stays the same size
def per_run(*rounds):
    snapshots = Snapshots([Snapshot(Roots())])
    for sizes in rounds:
        KEPT.extend(map(bytes, sizes))
        snapshots.append(Snapshot(Roots()))
    found = growth.growing(snapshots, 5, growth.LongAgo(0))
    (kept,) = (one for one in found if snapshots[-1].table.addresses[one.row] == id(KEPT))
    return sum(kept.per_run.values())
class Snapshots(list, Unseen): pass
assert 3000 < per_run([10_000], [10_000, 10_000]) < 3050
assert 2000 < per_run([10_000], [900_000]) < 2050  # one leap is not the usual growth
"""
    assert_passes(project, source, "c")


@each_walk
def test_it_runs_none_of_the_users_code_and_keeps_no_reference(project, walk):
    source = """
import gc, weakref
CALLS = []
def spy(self, *arguments): CALLS.append(arguments)
hooks = dict.fromkeys("__len__ __iter__ __sizeof__ __repr__ __getattr__ __bool__".split(), spy)
Spy, SpyList, SpyDict = (type("Spy", (base,), hooks) for base in (object, list, dict))
KEPT, OTHERS = SpyList(), [Spy(), SpyDict(a=1)]
assert causes(lambda: KEPT.append([Spy(), SpyDict(data=bytes(20_000))])) == ["__main__.KEPT"]
assert not CALLS, CALLS
entry = weakref.ref(KEPT[-1][0])
gc.disable()
KEPT.clear()
assert entry() is None
assert gc.get_freeze_count() < 1000
"""
    assert_passes(project, source, walk)


def test_a_block_that_is_freed_just_before_the_snapshot_was_not_lost(project):
    source = """
import ctypes
from pytest_gpuleak.heap.blocks import ROOTED, UNHELD
from pytest_gpuleak.heap.ledger_recorder import LedgerRecorder
from pytest_gpuleak.heap.roots import Roots
from pytest_gpuleak.heap.snapshot import Snapshot
from pytest_gpuleak.native.heap import HostLedger
ledger, in_flight = HostLedger(), []
assert ledger.open()
recorder = LedgerRecorder(ledger)
for round_ in (0, 1):
    with recorder.recording():
        in_flight.append(bytes(200_000))
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(bytes(100_000)))
    recorder.end_round(round_)
in_flight.clear()  # as another thread does when its request ends
snapshot = Snapshot(Roots())
recorder.find_owners(snapshot, [])
every = recorder.allocations(snapshot.handed_down({0: UNHELD}))
owners = {(round(one.size, -5), one.owner) for one in every if one.size > 90_000}
assert owners == {(100_000, UNHELD), (200_000, ROOTED)}, owners
"""
    assert_passes(project, source, "c")


def test_a_tensors_block_has_its_line_though_later_blocks_hold_its_address(project):
    """An old buffer stands in for a device's pool, whose own records keep addresses too."""
    needs.python_of("frameworks", project)
    source = """
import ctypes, torch
from pytest_gpuleak.heap.blocks import UNHELD, MeterBlock
from pytest_gpuleak.heap.ledger_recorder import LedgerRecorder
from pytest_gpuleak.heap.roots import Roots
from pytest_gpuleak.heap.snapshot import Snapshot
from pytest_gpuleak.meters.base import Block
from pytest_gpuleak.native.heap import HostLedger
libc, pool, ledger = ctypes.CDLL(None), bytearray(4096), HostLedger()
libc.malloc.restype = ctypes.POINTER(ctypes.c_uint64)
weight = torch.ones(1024, requires_grad=True)
def save_in_a_graph():
    return weight * torch.frombuffer(pool, dtype=torch.float32)
address = torch.frombuffer(pool, dtype=torch.float32).data_ptr()
assert ledger.open()
recorder = LedgerRecorder(ledger)
recorder.end_round(0)
with recorder.recording():
    product = save_in_a_graph()
    libc.malloc(64)[2] = address
recorder.end_round(1)
ctypes.pythonapi.Py_IncRef(ctypes.py_object(product.grad_fn))
del product
snapshot = Snapshot(Roots())
recorder.find_owners(snapshot, [MeterBlock("device", 1, Block((), 4096, address=address))])
(found,) = (a for a in recorder.allocations(snapshot.handed_down({0: UNHELD})) if a.key == "device")
assert found.stack[0].line == save_in_a_graph.__code__.co_firstlineno + 1, found.stack
"""
    outcome = project.write(source, "main.py").execute([project.executable, "main.py"])
    assert outcome.status == 0, outcome.output


def test_a_meters_record_of_a_block_is_no_pointer_to_it(project):
    source = """
from pytest_gpuleak.heap.roots import Roots
from pytest_gpuleak.heap.snapshot import Snapshot
from pytest_gpuleak.meters.base import Block
start = 1 << 46
KEPT = [start + 4096], [Block((), 1, address=start + 8192)]
pointers = Snapshot(Roots()).table.pointers
assert (start + 4096 in pointers, start + 8192 in pointers) == (True, False)
"""
    assert_passes(project, source, "c")


def test_the_common_mistakes_in_pytorch_have_their_variable(project):
    needs.python_of("frameworks", project)
    outcome = project.write("""
        import torch
        MODEL, BATCH = torch.nn.Linear(64, 64), torch.ones(32, 64)
        total, LOSSES = 0, []
        def test_a_sum_of_losses():
            global total
            total += MODEL(BATCH).square().sum()
        def test_a_list_of_losses(): LOSSES.append(MODEL(BATCH).square().sum())
        def test_a_hook():
            mask = torch.ones(4096)
            MODEL.register_forward_hook(lambda *arguments: mask.sum() and None)
    """).check()
    assert [test["causes"] for test in outcome.report["tests"]] == [
        ["test_it.total"],
        ["test_it.LOSSES"],
        ["test_it.MODEL._forward_hooks"],
    ]
