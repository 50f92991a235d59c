import numpy as np
from numba import cuda

KEPT = []


def test_deferred_frees():
    stream = cuda.stream()
    values = cuda.to_device(np.ones(1 << 16), stream)
    stream.synchronize()
    assert values.copy_to_host()[0] == 1


def test_pinned_array():
    assert cuda.pinned_array(1024).size == 1024


def test_array():
    scratch = cuda.device_array(256, np.float32)
    KEPT.append(cuda.device_array_like(scratch))  # leaks device 1024
