import numpy as np
import pyamgx
import pytest
import scipy.sparse
from pyamgx import Vector

MATRIX = scipy.sparse.diags([-1.0, 4.0, -1.0], [-1, 0, 1], (100, 100), format="csr")
SETTINGS = {"config_version": 2, "solver": {"solver": "CG", "max_iters": 100}}


@pytest.fixture(scope="module")
def amgx():
    pyamgx.initialize()
    config = pyamgx.Config().create_from_dict(SETTINGS)
    return config, pyamgx.Resources().create_simple(config)


def solve(config, resources):
    matrix = pyamgx.Matrix().create(resources).upload_CSR(MATRIX)
    right = Vector().create(resources).upload(np.ones(100))
    answer = Vector().create(resources)  # leaks amgx.Vector 1 in test_forgotten_vector
    solver = pyamgx.Solver().create(resources, config)
    solver.setup(matrix)
    solver.solve(right, answer.upload(np.zeros(100)))
    assert np.allclose(MATRIX @ answer.download(), 1)
    for handle in (solver, right, matrix):
        handle.destroy()
    return answer


def test_complete_solve(amgx):
    solve(*amgx).destroy()


def test_forgotten_vector(amgx):
    solve(*amgx)


def test_forgotten_config(amgx):
    pyamgx.Config().create_from_dict(SETTINGS)  # leaks amgx.Config 1


@pytest.mark.leakcheck(allow="amgx.Config")
def test_accepted_config(amgx):
    pyamgx.Config().create_from_dict(SETTINGS)
