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


def test_ring_of_older_buffers(ring=[]):  # noqa: B006
    ring += [rmm.DeviceBuffer(size=1024) for _ in range(501 - len(ring))]
    ring.pop(0)


def test_after_setting_the_resource():
    pool = rmm.mr.get_current_device_resource()
    assert not isinstance(pool, rmm.mr.StatisticsResourceAdaptor)
    rmm.mr.set_current_device_resource(pool)
    KEPT.append(rmm.DeviceBuffer(size=2048))  # leaks device 2048


def test_logging_does_not_see_the_adaptor(tmp_path):
    rmm.enable_logging(str(tmp_path / "log.csv"))
    assert str(tmp_path) in rmm.get_log_filenames()[0]
    rmm.disable_logging()
    assert isinstance(rmm.mr.get_current_device_resource(), rmm.mr.PoolMemoryResource)
