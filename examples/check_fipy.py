"""FiPy has its own test runner, so call the check directly: python examples/check_fipy.py"""

import fipy

from pytest_gpuleak import assert_no_leak, check

MESH = fipy.Grid1D(nx=500)
history = []


def solve():
    field = fipy.CellVariable(mesh=MESH)
    field.constrain(1.0, MESH.facesLeft)
    with fipy.DefaultSolver() as solver:
        (fipy.TransientTerm() == fipy.DiffusionTerm()).solve(field, dt=1.0, solver=solver)
    return field


def solve_and_keep():
    history.append(solve().value.copy())


if __name__ == "__main__":
    print(assert_no_leak(solve))
    print(check(solve_and_keep))
