"""The benchmarks are too slow to run here, but each must still find what it imports."""

import needs
import pytest

FOLDER = needs.ROOT / "benchmarks"


@pytest.mark.parametrize("name", sorted(path.stem for path in FOLDER.glob("*.py")))
def test_it_can_be_imported(project, name):
    project.env["PYTHONPATH"] = str(FOLDER)
    outcome = project.python("-c", f"import {name}")
    if "No module named 'torch'" in outcome.output:
        pytest.skip("needs PyTorch")
    assert outcome.status == 0, outcome.output
