import pytest
import rmm

KEPT = []


@pytest.fixture(scope="module", autouse=True)
def pool():
    rmm.reinitialize(pool_allocator=True, initial_pool_size=1 << 26)


def test_reuse():
    assert rmm.DeviceBuffer(size=1 << 20).size == 1 << 20


def test_buffer():
    KEPT.append(rmm.DeviceBuffer(size=1024))  # leaks device 1024
