"""A pool that outgrows its contents: nothing leaks, yet the job runs out of memory.

With --gpuleak-max-device-peak=4M the first test fails, and its fixed form passes.
"""

import itertools
import weakref

import pytest

tools = pytest.importorskip("pyopencl.tools")

steps = itertools.count(1)


@pytest.fixture(scope="module")
def pool(queue):
    return tools.MemoryPool(tools.ImmediateAllocator(queue), leading_bits_in_bin_id=16)


class Field:
    def __init__(self, pool, size):
        self.storage = pool.allocate(size)
        self.views = []


def test_dead_arrays_wait_for_the_collector(pool):
    for _ in range(8):
        field = Field(pool, 1 << 20)
        field.views.append(field)
    assert field.storage.size >= 1 << 20


def test_dead_arrays_go_at_once(pool):
    for _ in range(8):
        field = Field(pool, 1 << 20)
        field.views.append(weakref.proxy(field))
    assert field.storage.size >= 1 << 20


def test_no_block_is_ever_reused(pool):
    size = 65536 + 64 * next(steps)
    assert Field(pool, size).storage.size >= size


def test_fixed(pool):
    size = 65536 + 64 * next(steps)
    assert Field(pool, size).storage.size >= size
    pool.free_held()
