"""`holders`: what keeps memory alive now."""

import textwrap

import needs

SCRIPT = """
import functools, sys, weakref
import numpy as np
from pytest_gpuleak import holders
def array(mib): return np.ones(mib << 17)
class Registry: latest = array(9)
@functools.cache
def load(name): return array(8)
def closure():
    table = array(7)
    return lambda: table
def fail():
    batch = array(6)
    raise ValueError
VIEW, lookup = array(10)[:2], closure()
load("model")
try: fail()
except ValueError as error: LAST_ERROR = error
FIRST = [array(5)]
SECOND = {"same": FIRST[0]}
"""


def output(project, source):
    project.write(source, "main.py")
    return project.execute([project.executable, "main.py"]).output


def test_the_largest_first_with_what_only_each_keeps(project):
    report = output(project, f"{SCRIPT}print(holders())")
    assert [line for line in report.splitlines() if line.startswith("__main__")][:5] == [
        "__main__.VIEW: 10.0 MiB of host memory that only it keeps",
        "__main__.Registry.latest: 9.0 MiB of host memory that only it keeps",
        "__main__.load: 8.0 MiB of host memory that only it keeps",
        "__main__.lookup.table: 7.0 MiB of host memory that only it keeps",
        "__main__.LAST_ERROR.tb_frame.batch: 6.0 MiB of host memory that only it keeps",
    ]
    assert "__main__.FIRST: 5.0 MiB of host memory that others keep too" in report


def test_what_keeps_one_object(project):
    report = output(project, f"{SCRIPT}print(*sorted(one.id for one in holders(FIRST[0])))")
    assert report == "__main__.FIRST __main__.SECOND\n"


def test_it_keeps_nothing_alive(project):
    source = """
        def main():
            model = array(1)
            reference, found = weakref.ref(model), holders(model)
            del model
            print(found[0].id, reference())
        main()
    """
    assert output(project, SCRIPT + textwrap.dedent(source)) == "__main__.main.model None\n"


def test_ipythons_history(project):
    needs.packages("IPython")
    source = """
        from IPython.core.interactiveshell import InteractiveShell
        shell = InteractiveShell.instance()
        for cell in ("import numpy as np, pytest_gpuleak", "model = np.ones(20 << 17)", "model",
                     "del model", "print(pytest_gpuleak.holders())"):
            shell.run_cell(cell, store_history=True)
    """
    project.env["IPYTHONDIR"] = str(project.path)
    assert "IPython's history: 20.0 MiB of host memory that only it keeps" in output(
        project, source
    )


def test_tensors_with_their_gradients(project):
    needs.python_of("frameworks", project)
    source = """
        import torch
        from pytest_gpuleak import holders
        model = torch.nn.Linear(2048, 2048, bias=False)
        model(torch.ones(2048)).sum().backward()
        optimiser = torch.optim.SGD(model.parameters())
        del model
        print(holders())
    """
    assert "__main__.optimiser.param_groups: 32.0 MiB of host" in output(project, source)
