"""An offload runtime maps a staging buffer for each operator run, and never unmaps it.

This is what ROCm's pinned memory looks like from outside. `max_growth` keeps the example
small: without it the check stops at a quarter of the free memory.
"""

import ctypes
import mmap
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="maps are watched on Linux")
staging = []


def run_operator(size, locked=False):
    buffer = mmap.mmap(-1, size)  # leaks host 67108864 in test_leaking
    buffer[:: mmap.PAGESIZE] = b"\1" * (size // mmap.PAGESIZE)
    start = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(buffer)))
    if locked and ctypes.CDLL(None).mlock(start, size):  # leaks pinned 65536 in test_leaking_locked
        pytest.skip("this user may not lock that much memory")
    return buffer


@pytest.mark.leakcheck(max_growth="400 MiB")
def test_leaking():
    staging.append(run_operator(64 << 20))


@pytest.mark.leakcheck(max_growth="1 MiB")
def test_leaking_locked():
    staging.append(run_operator(64 << 10, locked=True))


def test_fixed():
    with run_operator(64 << 20) as buffer:
        assert buffer[0] == 1
