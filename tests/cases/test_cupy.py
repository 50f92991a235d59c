import random

import cupy as cp
import cupyx
import numpy as np
import pytest

KEPT = []
SIZES = random.Random(1)


@pytest.fixture(scope="module")
def private_pool():
    return cp.cuda.MemoryPool()


def test_default_pool():
    scratch = cp.ones(256, cp.float32)
    KEPT.append(scratch + 1)  # leaks device 1024


def test_private_pool(private_pool):
    with cp.cuda.using_allocator(private_pool.malloc):
        KEPT.append(cp.empty(1024, cp.uint8))  # leaks device 1024


def test_stream_ordered_pool():
    with cp.cuda.using_allocator(cp.cuda.MemoryAsyncPool().malloc):
        KEPT.append(cp.empty(1024, cp.uint8))  # leaks device 1024


def test_pinned_pool():
    KEPT.append(cupyx.empty_pinned(65536, np.uint8))  # leaks pinned 65536


def test_raw_malloc():
    cp.cuda.runtime.malloc(8 << 20)  # leaks device 8388608


@pytest.mark.leakcheck(max_runs=40)
def test_cublas_handle():
    cp.cuda.cublas.create()  # leaks device some


def test_fft():
    signal = cp.random.rand(SIZES.choice([256, 1000, 4096, 10_000]))
    assert cp.allclose(cp.fft.ifft(cp.fft.fft(signal)).real, signal)


def test_fft_of_random_length():
    assert cp.fft.fft(cp.ones(SIZES.randrange(100, 5000)))[0].real > 99


def test_solve():
    matrix = cp.random.rand(64, 64) + 64 * cp.eye(64)
    assert cp.allclose(matrix @ cp.linalg.solve(matrix, cp.ones(64)), 1)


def test_random_sizes():
    arrays = [cp.ones(SIZES.randrange(1, 1 << 20)) for _ in range(4)]
    assert all(array.min() == 1 for array in arrays)


def test_fresh_stream():
    with cp.cuda.Stream(non_blocking=True) as stream:
        total = cp.ones(1 << 16).sum()
        stream.synchronize()
        assert total == 1 << 16


def test_transfers():
    assert cp.asarray(np.ones(1 << 16)).get().sum() == 1 << 16


def test_fresh_pool():
    pool = cp.cuda.MemoryPool()
    with cp.cuda.using_allocator(pool.malloc):
        assert cp.ones(1 << 16).sum() == 1 << 16
    pool.free_all_blocks()  # in CuPy 14.2 a pool that is dropped loses its free blocks


def test_large_temporary():
    assert cp.zeros(1 << 28, cp.uint8).max() == 0
