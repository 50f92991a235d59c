import pytest


@pytest.fixture(scope="session")
def queue():
    """A queue on the first OpenCL device. With no GPU, PoCL provides one."""
    cl = pytest.importorskip("pyopencl")
    try:
        device = cl.get_platforms()[0].get_devices()[0]
    except (cl.Error, IndexError):
        pytest.skip("no OpenCL device")
    return cl.CommandQueue(cl.Context([device]))
