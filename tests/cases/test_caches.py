import collections
import ctypes
import functools
import io
import itertools
import logging.handlers
import os
import random
import re
import secrets
import weakref

import cachetools
import numpy as np

fresh = itertools.count(10**6)
BESIDE, RING, RECENT, BY_AGE = [], [None] * 3000, [], {}
TOOLS = cachetools.LRUCache(2048)
TRANSCRIPT = io.BytesIO()
log = logging.getLogger("buffered")
log.propagate = False
log.addHandler(logging.handlers.MemoryHandler(3000, target=logging.NullHandler()))


@functools.lru_cache(8192)
def table(key):
    return bytes(8192)


@functools.lru_cache(10**8)
def endless(key):
    return bytes(50_000)  # leaks host 50000 in test_a_bound_that_no_machine_holds


class Lru(collections.OrderedDict):
    def put(self, key, value):
        self[key] = value
        if len(self) > 5000:
            self.popitem(last=False)


class Batch:
    """It says nothing of a limit that could be read."""

    def __init__(self):
        self.rows, self.added = [], 0

    def add(self, row):
        self.rows.append(row)
        self.added += 1
        if self.added % 600 == 0:
            self.flush()

    def flush(self):
        self.rows.clear()


class Pool:
    """Its limit has nothing to do with its history."""

    max_size = 10_000

    def __init__(self):
        self.history = []


class Model:
    pass


LRU, BATCH, POOL = Lru(), Batch(), Pool()
MODELS, NOTES = collections.deque(maxlen=1000), weakref.WeakKeyDictionary()


def test_declared():
    table(next(fresh))


def test_declared_in_an_attribute():
    TOOLS[next(fresh)] = bytes(4096)


def test_declared_as_a_capacity():
    log.warning("%s", "x" * 2000 + str(next(fresh)))


def test_limit_in_the_code():
    LRU.put(next(fresh), bytes(4096))


def test_limit_in_a_slice():
    RECENT.append(bytes(4096))
    del RECENT[:-2000]


def test_eviction_with_no_limit_to_read():
    BATCH.add(bytes(4096))


def test_fixed_slots():
    RING[next(fresh) % len(RING)] = np.ones(512)


def test_entries_of_random_sizes(sizes=random.Random(1), cache=collections.deque(maxlen=4000)):  # noqa: B006, B008
    cache.append(bytes(sizes.randrange(1000, 60_000)))


def test_a_weak_table_follows_its_keys():
    MODELS.append(Model())
    NOTES[MODELS[-1]] = bytes(4096)


def test_regular_expressions():
    assert not re.match(f"{next(fresh)}-{'ab' * 100}", "")


def test_environment_values(monkeypatch):
    monkeypatch.setenv("GPULEAK_CASE", secrets.token_hex(2000))


def test_a_bound_that_no_machine_holds():
    endless(next(fresh))


def test_a_list_beside_a_cache():
    table(next(fresh))
    BESIDE.append(bytes(4096))  # leaks host 4096


def test_malloc_beside_a_cache():
    table(next(fresh))
    ctypes.CDLL(None).malloc(200_000)  # leaks host 200000


def test_a_list_beside_swings(sizes=random.Random(3), latest=[None]):  # noqa: B006, B008
    latest[0] = bytes(sizes.randrange(100_000))
    BESIDE.append(bytes(10_000))  # leaks host 10000


def test_an_unrelated_limit():
    POOL.history.append(bytes(4096))  # leaks host 4096


def test_a_removal_that_bounds_nothing():
    BY_AGE[next(fresh)] = bytes(4096)  # leaks host 4096
    BY_AGE.pop("stale", None)
    if os.environ.get("GPULEAK_CASE_FIXED"):
        BY_AGE.clear()


def test_a_buffer():
    TRANSCRIPT.write(bytes(6000))  # leaks host 6000 somewhere


def test_a_chain(head=Model()):  # noqa: B008
    head.link = getattr(head, "link", None), bytes(4096)  # leaks host 4096
