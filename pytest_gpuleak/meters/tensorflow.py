"""TensorFlow's allocators, on the CPU and on each GPU."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress

from pytest_gpuleak.meters.base import Channel, IdleError, Layer, Reading, UnavailableError
from pytest_gpuleak.meters.support import imports
from pytest_gpuleak.meters.support.gpu_library import GpuLibrary

# Its pool comes from malloc, so the heap may grow by as much beside them.
_ON_HOST = Channel("tensorflow", "tensors", "host", Layer.LIVE, "tensorflow", host_cost=1.25)


class Tensorflow(GpuLibrary):
    name = "tensorflow"
    rocm_build = "tensorflow_rocm-*.dist-info"

    def __init__(self) -> None:
        super().__init__()
        self.waits_for = "the tests did not start TensorFlow"

    def probe(self) -> bool:
        imports.require_installed(self.name)
        try:
            return super().probe()
        except UnavailableError:  # it has figures for the CPU too
            return False

    def read(self) -> Iterable[Reading]:
        # Any public call would start the runtime, after which it can no longer be configured.
        context = imports.imported("tensorflow.python.eager.context").context_safe()
        if context is None or not context._initialized:
            raise IdleError(self.waits_for)
        gpus = range(len(context.list_logical_devices("GPU")))
        readings = []
        for device, channel in (("CPU:0", _ON_HOST), *((f"GPU:{n}", self.live(n)) for n in gpus)):
            with suppress(ValueError):  # its allocator keeps no figures, as plain malloc does not
                readings.append((channel, context.get_memory_info(device)["current"]))
        if not readings:
            raise IdleError("TensorFlow allocates through malloc, which has its own meter")
        return readings


SOURCES = [Tensorflow]
