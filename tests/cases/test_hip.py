import collections
import ctypes
import mmap
import os
from ctypes import byref, c_size_t, c_void_p

import pytest

hip = ctypes.CDLL(f"{os.environ['ROCM_PATH']}/lib/libamdhip64.so")
SIZE = c_size_t(4096)
KEPT, RING = [], collections.deque()


def made(function, *arguments):
    handle = c_void_p()
    assert function(byref(handle), *arguments) == 0
    return handle


@pytest.fixture(scope="module")
def stream():
    return made(hip.hipStreamCreate)


def test_malloc():
    assert hip.hipMalloc(byref(c_void_p()), SIZE) == 0  # leaks device 4096


def test_on_the_second_gpu():
    assert hip.hipSetDevice(1) == 0
    assert hip.hipMalloc(byref(c_void_p()), SIZE) == 0  # leaks device 4096
    assert hip.hipSetDevice(0) == 0


def test_host_malloc():
    assert hip.hipHostMalloc(byref(c_void_p()), SIZE, 0) == 0  # leaks pinned 4096


def test_registered():
    KEPT.append(mmap.mmap(-1, 4096))
    start = byref(ctypes.c_char.from_buffer(KEPT[-1]))
    assert hip.hipHostRegister(start, SIZE, 0) == 0  # leaks pinned 4096


def test_async(stream):
    assert hip.hipMallocAsync(byref(c_void_p()), SIZE, stream) == 0  # leaks device 4096


def test_paired(stream):
    assert hip.hipFree(made(hip.hipMalloc, SIZE)) == 0
    assert hip.hipHostFree(made(hip.hipHostMalloc, SIZE, 0)) == 0
    assert hip.hipFreeAsync(made(hip.hipMallocAsync, SIZE, stream), stream) == 0


def test_stream_made_and_destroyed():
    assert hip.hipStreamDestroy(made(hip.hipStreamCreate)) == 0


def test_ring_of_older_blocks():
    RING.extend(made(hip.hipMalloc, SIZE) for _ in range(501 - len(RING)))
    assert hip.hipFree(RING.popleft()) == 0
