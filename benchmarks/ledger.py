"""What the CUDA ledger adds to a kernel launch and to an allocation. Needs a GPU and nvcc."""

import ctypes
import statistics
import subprocess
import tempfile
from pathlib import Path

from pytest_gpuleak.meters.support.cupti_subscription import subscription

ROUNDS = 40


def main():
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "libtimed.so")
        source = Path(__file__).with_name("ledger.cu")
        subprocess.run(["nvcc", "-shared", "-Xcompiler", "-fPIC", "-o", path, source], check=True)
        library = ctypes.CDLL(str(path))
    ledger = subscription()
    for name, calls in (("launch", 1), ("malloc_and_free", 2), ("async_malloc_and_free", 2)):
        timed = library[name]
        timed.restype = ctypes.c_double
        timed()
        off, on = [], []
        for _ in range(ROUNDS):  # interleaved, so that drift hits both alike
            off.append(timed())
            ledger.acquire()
            on.append(timed())
            ledger.release()
        plain, watched = statistics.median(off), statistics.median(on)
        print(
            f"{name}: {plain:.2f} µs plain, {watched:.2f} µs watched: "
            f"{watched / plain:.3f} times, {(watched - plain) / calls:+.2f} µs per call"
        )


if __name__ == "__main__":
    main()
