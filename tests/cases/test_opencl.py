import os

import numpy as np
import pyopencl as cl
import pyopencl.array as cla
import pyopencl.tools
import pytest
from building import build

from pytest_gpuleak.meters.support import opencl

KEPT = []
SOURCE = "kernel void twice(global float *a) { a[get_global_id(0)] *= 2; }"
READ_WRITE = cl.mem_flags.READ_WRITE
ONES = np.ones(1024, np.float32)


def new_context():
    return cl.Context(cl.get_platforms()[0].get_devices()[:1])


@pytest.fixture(scope="module")
def context():
    return new_context()


@pytest.fixture(scope="module")
def queue(context):
    return cl.CommandQueue(context)


@pytest.fixture(scope="module")
def program(context):
    return cl.Program(context, SOURCE).build()


@pytest.fixture(scope="module")
def pool(queue):
    return cl.tools.MemoryPool(cl.tools.ImmediateAllocator(queue))


@pytest.fixture(scope="module")
def cllib(tmp_path_factory):
    loader = opencl.loaders()[0]  # the linker's own choice may have no layers
    flags = loader, f"-Wl,--disable-new-dtags,-rpath,{os.path.dirname(loader)}"
    library = build(tmp_path_factory.mktemp("cllib"), "cllib.c", *flags)
    assert library.start() == 0
    return library


def test_untouched_buffer(context):
    KEPT.append(cl.Buffer(context, READ_WRITE, 4096))  # leaks device 4096


def test_filled_buffer(queue):
    KEPT.append(cla.to_device(queue, np.ones(1 << 15)).data)  # leaks device 262144


def test_buffer_from_a_pool(pool):
    pool.allocate(65536)
    KEPT.append(pool.allocate(4096))  # leaks device 4096


def test_buffer_kept_by_its_sub_buffer(context):
    buffer = cl.Buffer(context, READ_WRITE, 8192)  # leaks device 8192
    KEPT.append(buffer.get_sub_region(0, 1024))


def test_image(context):
    form = cl.ImageFormat(cl.channel_order.RGBA, cl.channel_type.FLOAT)
    KEPT.append(cl.create_image(context, READ_WRITE, form, (32, 32)))  # leaks device 16384


def test_shared_virtual_memory(context):
    flags = cl.svm_mem_flags.READ_WRITE
    KEPT.append(cl.SVMAllocation(context, 4096, 0, flags))  # leaks device 4096


@pytest.mark.leakcheck(max_runs=40)
def test_program(context):
    KEPT.append(cl.Program(context, SOURCE).build())  # leaks opencl.program 1


def test_kernel(program):
    KEPT.append(cl.Kernel(program, "twice"))  # leaks opencl.kernel 1


def test_event(queue):
    KEPT.append(cl.enqueue_marker(queue))  # leaks opencl.event 1


def test_queue(context):
    KEPT.append(cl.CommandQueue(context))  # leaks opencl.queue 1


def test_sampler(context):
    modes = cl.addressing_mode.CLAMP, cl.filter_mode.NEAREST
    KEPT.append(cl.Sampler(context, False, *modes))  # leaks opencl.sampler 1


def test_c_library(cllib):
    cllib.use_buffer(4096, 0, 0)  # leaks device 4096


def test_c_library_one_release_short(cllib):
    cllib.use_buffer(4096, 2, 2)  # leaks device 4096


@pytest.mark.leakcheck(max_runs=12)
def test_fresh_context_with_arithmetic():
    queue = cl.CommandQueue(new_context())
    assert (cla.to_device(queue, ONES) * 2).get()[0] == 2  # leaks opencl.context 1


def test_c_library_balanced(cllib):
    cllib.use_buffer(4096, 2, 3)


def test_build_and_run(context, queue):
    array = cla.to_device(queue, ONES)
    cl.Kernel(cl.Program(context, SOURCE).build(), "twice")(queue, ONES.shape, None, array.data)
    assert array.get()[0] == 2


def test_arithmetic_and_reductions(queue):
    array = cla.to_device(queue, ONES)
    assert cla.sum(array * 2 + array).get() == 3072
    assert cla.dot(array, array).get() == 1024


def test_fresh_context():
    queue = cl.CommandQueue(new_context())
    assert cla.to_device(queue, ONES).get()[0] == 1


def test_fresh_context_with_caches_cleared():
    queue = cl.CommandQueue(new_context())
    assert (cla.to_device(queue, ONES) * 2).get()[0] == 2
    cl.tools.clear_first_arg_caches()


def test_pool_reuse(queue, pool):
    assert (cla.to_device(queue, ONES, allocator=pool) + 1).get()[0] == 2


def test_fresh_pool(queue):
    pool = cl.tools.MemoryPool(cl.tools.ImmediateAllocator(queue))
    assert cla.zeros(queue, 1024, np.float32, allocator=pool).get()[0] == 0


def test_work_left_in_the_queue(queue):
    array = cla.zeros(queue, 1 << 20, np.float32)
    for _ in range(20):
        array = array + 1


def test_work_left_in_a_released_queue(context):
    queue = cl.CommandQueue(context)
    cl.enqueue_fill_buffer(queue, cl.Buffer(context, READ_WRITE, 1 << 28), ONES[0], 0, 1 << 28)


@pytest.fixture(scope="module")
def blocked_queue(context):
    queue, gate = cl.CommandQueue(context), cl.UserEvent(context)
    cl.enqueue_marker(queue, wait_for=[gate])
    yield queue
    gate.set_status(cl.command_execution_status.COMPLETE)
    queue.finish()


def test_blocked_queue(blocked_queue):
    assert blocked_queue.device.name


def test_host_leak_after_a_blocked_queue(blocked_queue):
    KEPT.append(bytes(4096))  # leaks host 4096
