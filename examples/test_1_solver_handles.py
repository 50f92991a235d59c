"""A FiPy solver that outlives its solve keeps AMGX vectors and a matrix alive.

AMGX then aborts the process when it is finalized. With --gpuleak-isolate the abort is put on
the test that caused it.
"""

import importlib

import pytest

pytest.importorskip("pyamgx", reason="needs pyamgx and an NVIDIA GPU")
fipy = pytest.importorskip("fipy")
solvers = importlib.import_module("fipy.solvers.pyamgx")
solvers.PyAMGXSolver.precon = None  # FiPy 4.0.3 reads this before it sets it

MESH = fipy.Grid1D(nx=50)
history = []


def diffuse(solver):
    field = fipy.CellVariable(mesh=MESH)
    field.constrain(1.0, MESH.facesLeft)
    (fipy.TransientTerm() == fipy.DiffusionTerm()).solve(field, dt=1.0, solver=solver)
    return field.value[0]


def test_fixed():
    with solvers.LinearPCGSolver() as solver:
        assert diffuse(solver) > 0


def test_leaking():
    solver = solvers.LinearPCGSolver()  # leaks amgx.Vector 2
    assert diffuse(solver) > 0
    history.append(solver)
