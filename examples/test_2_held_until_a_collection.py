"""OpenCL kernels that are never released, or only when the garbage collector happens to run.

The collector feels no pressure from device memory, so a reference cycle can hold it for long.
"""

import pytest

cl = pytest.importorskip("pyopencl")

SOURCE = "kernel void clear(global int *values) { values[get_global_id(0)] = 0; }"
registry = []


@pytest.fixture(scope="module")
def program(queue):
    return cl.Program(queue.context, SOURCE).build()


class Operation:
    def __init__(self, queue, program):
        self.queue = queue
        self.kernel = cl.Kernel(program, "clear")  # leaks opencl.kernel 1 in test_never_released
        self.on_done = None

    def run(self):
        values = cl.Buffer(self.queue.context, cl.mem_flags.WRITE_ONLY, 4096)
        self.kernel(self.queue, (1024,), None, values).wait()
        return self.on_done() if self.on_done else True

    def report(self):
        return True


def test_never_released(queue, program):
    registry.append(Operation(queue, program))
    assert registry[-1].run()


def test_released_by_a_collection(queue, program):
    operation = Operation(queue, program)
    operation.on_done = operation.report  # a bound method refers back to its object
    assert operation.run()


def test_fixed(queue, program):
    assert Operation(queue, program).run()
