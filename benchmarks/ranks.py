"""What the check costs on clean collectives, under mpiexec."""

import os
import tempfile
from pathlib import Path

from running import GPULEAK, pytest_run

SUITE = """
import numpy as np, pytest
from mpi4py import MPI
@pytest.mark.parametrize("n", range(200))
def test_sum(n): MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, np.ones(1 << 20))
"""


def main():
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "test_sums.py")).write_text(SUITE)
        for library in Path("/usr/lib").glob("*/libmpich.so.12"):  # mpi4py asks for another name
            Path(folder, "libmpi.so.12").symlink_to(library)
            os.environ["LD_LIBRARY_PATH"] = folder
        for size in ("2", "4"):
            prefix = ["mpiexec", "-n", size]
            plain = pytest_run(path, prefix=prefix)
            checked = pytest_run(path, "--gpuleak", plugins=[GPULEAK], prefix=prefix)
            clean = sum(test["verdict"] == "clean" for test in checked.results)
            print(
                f"{size} ranks: {checked.seconds / plain.seconds:.1f} times, {clean} of 200 clean"
            )


if __name__ == "__main__":
    main()
