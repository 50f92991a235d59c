"""`holders`, `assert_freed`, the notebook extension, and the account when memory runs out."""

import json
import textwrap

import needs
import pytest
from test_run import run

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


@pytest.mark.parametrize(
    ("keeping", "holder", "remedy"),
    [
        ("VIEW = array(40)[:2]", "__main__.VIEW", ".copy()"),
        ("(c := [array(40)]).append(c); gc.disable(); del c", "a cycle that waits", "gc.collect()"),
        ("(c := [array(40)]).append(c); gc.freeze(); del c", "a frozen cycle", "gc.unfreeze()"),
        ("atexit.register([array(40)].copy)", "native code", "atexit.register()"),
    ],
)
def test_each_holder_is_listed_once_with_how_to_free_it(project, keeping, holder, remedy):
    source = f"{SCRIPT}import atexit, gc, json\n{keeping}\nprint(json.dumps(holders().to_json()))"
    found = json.loads(output(project, source))
    (large,) = (one for one in found["holders"] if one["host"] >= 40 << 20)
    assert large["id"].startswith(holder) and remedy in large["remedy"]
    assert sum(found["host"]["parts"].values()) == found["host"]["total"]
    assert found["host"]["parts"][large["id"]] == pytest.approx(40 << 20, rel=0.01)


def test_only_what_has_been_added(project):
    source = """
        before = holders()
        FIRST.append(array(3))
        VIEW = array(10)[:2]  # as much as before
        print([(one.id, one.total >> 20) for one in holders(since=before)])
        print(holders(since=holders()))
    """
    lines = output(project, SCRIPT + textwrap.dedent(source)).splitlines()
    assert lines == ["[('__main__.FIRST', 3)]", "Nothing has gained 64.0 KiB or more"]


def test_assert_freed_collects_and_keeps_nothing(project):
    source = """
        from pytest_gpuleak import assert_freed
        class Model:
            def __init__(self): self.me = self
        assert_freed(weakref.ref(Model()))
        MODELS = [Model()]
        reference = weakref.ref(MODELS[0])
        try: assert_freed(reference)
        except AssertionError as error: print(failure := error)
        MODELS.clear()
        assert_freed(reference)
        assert_freed(Model())
    """
    report = output(project, SCRIPT + textwrap.dedent(source))
    assert report.startswith("The Model is still alive.\n__main__.MODELS\n")
    assert report.endswith("TypeError: assert_freed() takes a weakref.ref, not the Model itself\n")


def test_the_example(project):
    report = project.python(needs.ROOT / "examples" / "unload_a_model.py").output
    assert "__main__.Model.size: 64.0 MiB" in report and "the model is gone" in report


KERNEL = """
    import tempfile
    from jupyter_client.manager import KernelManager
    manager = KernelManager(transport="ipc", ip=tempfile.mkdtemp() + "/k")
    manager.start_kernel()
    (client := manager.client()).start_channels()
    client.wait_for_ready(60)
    def show(message): print(message["content"].get("text", ""), end="")
    try:
        for cell in CELLS:
            print("CELL", cell)
            client.execute_interactive(cell, output_hook=show, timeout=60)
    finally:
        client.stop_channels(), manager.shutdown_kernel(now=True)
"""


def test_in_a_jupyter_kernel(project):
    needs.packages("ipykernel")
    project.env |= {"IPYTHONDIR": str(project.path), "JUPYTER_RUNTIME_DIR": str(project.path)}
    again = "RESULTS.append(np.ones(40 << 17))"
    cells = ["%load_ext pytest_gpuleak", "import numpy as np; RESULTS = []", again, again]
    cells += ["x = np.ones(40 << 17)"] * 2 + ["np.ones(16 << 17)"] * 4 + ["1 / 0"]
    cells += ["import pytest_gpuleak; print(pytest_gpuleak.holders())"]
    told = output(project, f"CELLS = {cells}{textwrap.dedent(KERNEL)}").split("CELL ")[1:]
    assert ["this cell left" in one for one in told] == [0, 0, 1, 1, 1] + [0] * 7
    assert "__main__.RESULTS: 40.0 MiB of host memory" in told[3]
    assert "IPython's history: 64.0 MiB of host memory that only it keeps" in told[-1]
    assert told[-1].count(" MiB of host memory") == 3 and "%reset -f out" in told[-1]


def test_a_test_that_runs_out_of_memory(project):
    outcome = project.write("""
        import numpy as np
        def load(): return np.ones(1 << 40)
        def test_it():
            batches = [bytes(30 << 20)]
            load()
    """).run("--gpuleak", "--gpuleak-html=page.html")
    account = outcome["test_it"]["account"]
    assert (account["holders"][0]["id"], account["asked_for"]["size"]) == (
        "test_it.test_it.batches",
        1 << 43,
    )
    assert "It ran out of host memory" in outcome.output and "batches: 30.0 MiB" in outcome.output
    assert "test_it.test_it.batches" in (project.path / "page.html").read_text()


def test_the_activations_of_a_forward_pass_that_runs_out(project):
    needs.python_of("frameworks", project)
    source = """
        import torch
        layers = [torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.GELU()) for _ in range(4)]
        too_large = torch.nn.Unflatten(0, (1, 1, -1)), torch.nn.Upsample(1 << 24)
        model = torch.nn.Sequential(*layers, *too_large)
        model(torch.ones(16384, 256))
    """
    outcome = run(project.write(source, "main.py"), "main.py")
    (program,) = outcome.report["tests"]
    largest = program["account"]["holders"][0]
    assert (program["verdict"], largest["id"]) == (
        "inconclusive",
        "the activations of the call at main.py:6",
    )
    assert largest["host"] == pytest.approx(9 * 16 << 20, rel=0.05)
    assert "the program ran out of memory" in outcome.output


def test_no_test_runs_twice_and_limits_hold(project):
    outcome = project.write("""
        KEPT, CALLS = [], []
        def test_keeps(): CALLS.append(1), KEPT.append(bytes(8 << 20))
        def test_peaks(): CALLS.append(1), bytearray(64 << 20)
        def test_small_leak(): CALLS.append(1), KEPT.append(bytes(8192))
        def test_last(): assert len(CALLS) == 3
    """).run(
        "--gpuleak",
        "--gpuleak-no-repeats",
        "--gpuleak-strict",
        "--gpuleak-max-host-kept=4MiB",
        "--gpuleak-max-host-peak=32MiB",
    )
    assert {(test["verdict"], test["runs"]) for test in outcome.report["tests"]} == {
        ("unmeasured", 1)
    }
    assert [test["failed"] for test in outcome.report["tests"]] == [True, True, False, False]
    assert (
        "test_it.KEPT" in outcome.findings("test_keeps")["kept"] and "2 passed" in outcome.last_line
    )


def test_what_a_second_thread_adds_under_the_same_name_is_new(project):
    outcome = project.write(
        """
        import threading
        from pytest_gpuleak import holders
        def worker(size, started):
            buffer = bytearray(size)
            started.set(), threading.Event().wait()
        def start(size):
            started = threading.Event()
            threading.Thread(target=worker, args=(size, started), daemon=True).start()
            started.wait()
        start(10 << 20)
        before = holders()
        start(50 << 20)
        first = holders(since=before)[0]
        print(first.id, round(first.total / 2**20))
        """,
        "main.py",
    ).python("main.py")
    assert outcome.output == "__main__.worker.buffer 50\n"


@pytest.mark.parametrize("length", [70, 20_000])
def test_the_end_of_a_long_chain_is_held_by_its_variable(project, length):
    outcome = project.write(
        f"""
        from pytest_gpuleak import holders
        class Node:
            def __init__(self, rest): self.rest = rest
        head = Node(bytearray(80 << 20))
        for _ in range({length}): head = Node(head)
        first = holders()[0]
        print(first.id.startswith("__main__.head"), len(str(first.id + first.path)) < 1000)
        """,
        "main.py",
    ).python("main.py")
    assert outcome.output == "True True\n"


def test_an_error_that_only_speaks_of_memory_gets_no_account(project):
    outcome = project.write("def test_it(): {}['out_of_memory']").check()
    assert (outcome.status, outcome["test_it"]["account"]) == (1, None)
