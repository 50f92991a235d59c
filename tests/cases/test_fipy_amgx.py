import os

os.environ["FIPY_SOLVERS"] = "pyamgx"

import fipy
from fipy.solvers.pyamgx import LinearPCGSolver
from fipy.solvers.pyamgx.pyAMGXSolver import PyAMGXSolver

PyAMGXSolver.precon = None  # FiPy 4.0.3 reads it before setting it
KEPT = []
MESH = fipy.Grid1D(nx=50)


def solve(solver):
    field = fipy.CellVariable(mesh=MESH)
    field.constrain(1.0, MESH.facesLeft)
    (fipy.TransientTerm() == fipy.DiffusionTerm()).solve(field, dt=1.0, solver=solver)
    assert field.value[0] > 0


def test_with_block():
    with LinearPCGSolver() as solver:
        solve(solver)


def test_solver_kept():
    solver = LinearPCGSolver()  # leaks amgx.Vector 2
    solve(solver)
    KEPT.append(solver)
