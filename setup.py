"""Builds the C libraries. They use no Python API, and the install goes on without them."""

import os
import sys

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

LIBRARIES = {
    "cuda": ["cuda_ledger.c", "cuda_graphs.c", "ledger.c"],
    "opencl": ["opencl_layer.c", "opencl_queues.c", "opencl_extensions.c", "ledger.c"],
    "rocr": ["rocr_ledger.c", "ledger.c"],
    "openmp": ["openmp_ledger.c", "ledger.c"],
    "heap": [
        "heap_ledger.c",
        "heap_level.c",
        "heap_redirect.c",
        "heap_sites.c",
        "heap_pointers.c",
        "heap_snapshot.c",
        "heap_owners.c",
        "ledger.c",
    ],
    "host": ["host.c", "signals.c", "thread_caches.c"],
}


class BuildLibraries(build_ext):
    def get_ext_filename(self, fullname):
        return os.path.join(*fullname.split(".")) + ".so"


class AnyPythonWheel(bdist_wheel):
    def get_tag(self):
        return "py3", "none", super().get_tag()[2]


setup(
    cmdclass={"build_ext": BuildLibraries, "bdist_wheel": AnyPythonWheel},
    ext_modules=[
        Extension(
            f"pytest_gpuleak.native.libgpuleak_{name}",
            [f"pytest_gpuleak/native/{source}" for source in sources],
            extra_compile_args=["-std=gnu11", "-O2", "-fvisibility=hidden", "-pthread"],
            # nodelete: a driver may still call in after its loader has closed the library.
            extra_link_args=["-pthread", "-lrt", "-ldl", "-Wl,-z,nodelete"],
            optional=not os.environ.get("GPULEAK_REQUIRE_C"),  # a release must have them all
        )
        for name, sources in LIBRARIES.items()
        if sys.platform == "linux"
    ],
)
