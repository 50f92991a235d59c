import ctypes
import functools
import itertools
import logging
import mmap
import random
import sys
import unittest
import warnings
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
from building import build

KEPT = []
libc = ctypes.CDLL(None)
libc.malloc.restype = libc.mmap.restype = ctypes.c_void_p
fresh = itertools.count(10**6)
log = logging.getLogger(__name__)


@pytest.fixture(scope="module")
def hostlib(tmp_path_factory):
    return build(tmp_path_factory.mktemp("hostlib"), "hostlib.c", "-pthread")


class Node:
    def __init__(self, size):
        self.payload = bytearray(size)
        self.me = self


def test_bytes():
    KEPT.append(bytes(2048))  # leaks host 2048


def test_small_objects():
    KEPT.append([bytes(95) for _ in range(64)])  # leaks host 8768


def test_numpy_array():
    KEPT.append(np.ones(256))  # leaks host 2200


def test_large_numpy_array():
    KEPT.append(np.ones(1 << 15))  # leaks host 262144


def test_growing_dict(table={}):  # noqa: B006
    table[next(fresh)] = bytes(4096)  # leaks host 4096


def test_uneven_sizes(sizes=random.Random(1), kept=[]):  # noqa: B006, B008
    kept.append(bytes(sizes.randrange(6000, 10000)))  # leaks host 8000


def test_malloc():
    libc.malloc(2048)  # leaks host 2048


def test_malloc_in_a_library(hostlib):
    hostlib.lose_block(8192)  # leaks host 8192


def test_native_thread(hostlib):
    hostlib.lose_block_on_thread(4096)  # leaks host 4096


def test_python_thread():
    def work():
        KEPT.append(bytes(4096))  # leaks host 4096

    with ThreadPoolExecutor(1) as pool:
        pool.submit(work).result()


def test_shared_map():
    KEPT.append(mmap.mmap(-1, 16384))  # leaks host 16384


def test_untouched_private_map():
    private = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    libc.mmap(None, 4096, mmap.PROT_READ | mmap.PROT_WRITE, private, -1, 0)  # leaks host 4096


def test_lost_reference():
    block = bytes(4096)  # leaks host 4096
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(block))


@pytest.fixture
def careless():
    KEPT.append(bytes(4096))  # leaks host 4096 in test_fixture


def test_fixture(careless):
    assert KEPT


@pytest.mark.leakcheck
@pytest.mark.parametrize("calls", [itertools.count(start) for start in range(3)])
def test_every_third_call(calls):
    if next(calls) % 3 == 0:
        KEPT.append(bytes(6144))  # leaks host 2048


@functools.lru_cache
def cached(key):
    return bytes(4096)


@functools.lru_cache
def other_cached(key):
    return bytes(16384)


def test_beside_a_filling_cache():
    other_cached(next(fresh))
    KEPT.append(bytes(4096))  # leaks host 4096


class TestClass:
    def test_method(self):
        KEPT.append(bytes(4096))  # leaks host 4096

    def test_state_on_self(self):
        assert not hasattr(self, "block")
        self.block = bytes(1 << 20)


class Case(unittest.TestCase):
    def setUp(self):
        self.block = bytes(65536)

    def test_unittest(self):
        KEPT.append(bytes(4096))  # leaks host 4096

    def test_subtests(self):
        for index in range(5):
            with self.subTest(index=index):
                self.assertEqual(len(self.block), 65536)


def test_lazy_import():
    import xml.dom.minidom

    assert xml.dom.minidom.parseString("<a/>").documentElement.tagName == "a"


@pytest.mark.parametrize("on_call", [1, 2, 3])
def test_one_time_initialisation(on_call, calls=deque(maxlen=9)):  # noqa: B006
    calls.append(on_call)
    if calls.count(on_call) == on_call:
        KEPT.append(bytes(1 << 20))


def test_lru_cache():
    assert len(cached(next(fresh))) == 4096


def test_cycle():
    node = Node(100_000)
    assert node.me is node


def test_replaced_cycle(latest=[None]):  # noqa: B006
    latest[0] = Node(100_000)


def test_ring_of_older_cycles(ring=deque((Node(8192) for _ in range(600)), 600)):  # noqa: B006, B008
    ring.append(Node(8192))


def test_emptied_from_time_to_time(batch=[]):  # noqa: B006
    batch.append(bytes(8192))
    if len(batch) == 20:
        batch.clear()


def test_large_temporaries():
    assert (np.ones(1 << 23) * 2).sum() == 1 << 24


def test_logging():
    for _ in range(50):
        log.warning("message %s", "x" * 200)


def test_warnings():
    for _ in range(20):
        warnings.warn(f"careful {next(fresh)} {'x' * 200}", stacklevel=1)


def test_output():
    print("x" * 20_000)
    print("y" * 20_000, file=sys.stderr)


def test_exceptions():
    with pytest.raises(ValueError, match="x"):
        raise ValueError("x" * 10_000)


def test_built_in_fixtures(
    tmp_path, caplog, capsys, monkeypatch, recwarn, record_property, request
):
    (tmp_path / "file").write_text("x" * 5000)
    log.error("x" * 5000)
    print("x" * 5000)
    monkeypatch.setenv("GPULEAK_CASE", "1")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    warnings.warn("x" * 5000, stacklevel=1)
    record_property("blob", "x" * 5000 + str(next(fresh)))
    request.applymarker(pytest.mark.filterwarnings("default"))
    assert recwarn and (len(caplog.records), len(capsys.readouterr().out)) == (1, 5001)


def test_mocks():
    with mock.patch("os.getcwd", return_value="here") as patched:
        thing = mock.MagicMock()
        thing.method(patched(), bytes(10_000))
        thing.method.assert_called_once()


def test_thread_pool():
    with ThreadPoolExecutor(4) as pool:
        assert sum(map(len, pool.map(bytes, [50_000] * 16))) == 800_000


def test_thread_heap_with_a_rising_peak(counts=itertools.count(200, 2)):  # noqa: B008
    """glibc hands a thread's heap back to the system, but leaves it mapped."""
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: len([bytearray(65536) for _ in range(next(counts))])).result()
    libc.malloc_trim(0)  # also where a stray block pins the top of the heap


def test_random_sizes(sizes=random.Random(2)):  # noqa: B008
    assert all(np.ones(sizes.randrange(1, 3000)).all() for _ in range(5))


@pytest.mark.parametrize("items", [[1, 2, 3]])
def test_mutated_parameter(items):
    assert items.pop() == 3
    items += [bytes(8192), bytes(8192)]
