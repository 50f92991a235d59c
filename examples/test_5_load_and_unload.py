"""Loading and unloading a native library loses memory, with no Python object to point at."""

import _ctypes
import ctypes
import shutil
import subprocess
from pathlib import Path

import pytest


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    if not shutil.which("cc"):
        pytest.skip("no C compiler")
    folder, source = tmp_path_factory.mktemp("offload"), Path(__file__).with_name("offload.c")
    for name in ("LEAKING", "FIXED"):
        command = ["cc", "-shared", "-fPIC", f"-D{name}", "-o", folder / f"{name}.so", source]
        subprocess.run(command, check=True)
    return folder


def load_and_unload(path):
    library = ctypes.CDLL(str(path))  # leaks host 16112 in test_leaking
    assert library.is_ready()
    _ctypes.dlclose(library._handle)


def test_leaking(libraries):
    load_and_unload(libraries / "LEAKING.so")


def test_fixed(libraries):
    load_and_unload(libraries / "FIXED.so")
