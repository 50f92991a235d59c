"""Compiles the C helpers beside this file."""

import ctypes
import shutil
import subprocess
from pathlib import Path

import pytest


def build(folder, source, *flags, compiler="cc", loader=ctypes.CDLL):
    if not shutil.which(compiler):
        pytest.skip(f"no {compiler}")
    library = folder / f"lib{Path(source).stem}.so"
    position_independent = ["-Xcompiler", "-fPIC"] if compiler == "nvcc" else ["-fPIC"]
    command = [compiler, "-shared", *position_independent, "-o", library]
    subprocess.run([*command, Path(__file__).with_name(source), *flags], check=True)
    return loader(str(library))
