"""`steps`, each time in a process of its own."""

import re
import textwrap

import pytest

import pytest_gpuleak


def script(project, source):
    project.write(f"from pytest_gpuleak import steps\n{textwrap.dedent(source)}", "loop.py")
    return project.python("loop.py")


def test_a_leak_is_convicted_at_its_line_within_30_steps(project):
    outcome = script(
        project,
        """
        def train():
            history, seen = [], []
            for step in steps(range(30)):
                seen.append(step)
                history.append(bytes(8192))
                if step == 29: print(seen == list(range(30)))
        train()
    """,
    )
    assert (outcome.status, "True" in outcome.output.splitlines()) == (1, True)
    assert re.search(r"AssertionError: Leak: 8\.[01] KiB of host memory per step", outcome.output)
    assert "Held by __main__.train.history" in outcome.output
    assert "Allocated at loop.py:7 in train" in outcome.output


def test_warm_up_varying_batches_and_evaluation_are_clean(project):
    outcome = script(
        project,
        """
        import random, weakref
        class Batch:
            def __init__(self): self.data = bytes(random.randrange(100_000))
        random.seed(0)
        loop, state = steps(Batch() for _ in range(60)), []
        for step, batch in zip(range(100), loop):
            if step < 3: state.append(bytes(1 << 20))
            if step % 10 == 9: latest = bytes(1 << 18)
        print(loop.result.verdict, loop.result.runs)
    """,
    )
    assert outcome.output == "clean 60\n"


def test_no_item_is_held(project):
    outcome = script(
        project,
        """
        import weakref
        class Item: pass
        for item in steps(Item() for _ in range(200)):
            reference = weakref.ref(item)
            del item
            assert reference() is None
    """,
    )
    assert (outcome.status, outcome.output) == (0, "")


def test_a_leak_that_starts_late(project):
    outcome = script(
        project,
        """
        import time
        kept = []
        for step in steps(range(3000), max_runs=30):
            time.sleep(0.001)
            if step > 500: kept.append(bytes(4096))
    """,
    )
    assert "Held by __main__.kept" in outcome.output


def test_breaking_out_and_too_few_steps(project):
    outcome = script(
        project,
        """
        import gc, itertools, sys, tracemalloc
        kept = []
        for last in (0, 6, 20):
            for step in (loop := steps(itertools.count())):
                kept.append(bytes(4096))
                if step == last: break
            frozen = gc.get_freeze_count() > 5000
            print(loop.result.verdict, frozen, sys.gettrace(), tracemalloc.is_tracing())
        for step in steps(range(2)): pass
    """,
    )
    states = [line for line in outcome.output.splitlines() if line.endswith("False None False")]
    assert [state.split()[0] for state in states] == ["inconclusive", "inconclusive", "leak"]
    assert outcome.status == 0
    assert "too few steps to judge" in outcome.output


def test_inside_a_checked_test(project):
    outcome = project.write("""
        from pytest_gpuleak import steps
        def test_clean():
            for _ in steps(range(20)): bytes(4096)
        def test_leak():
            history = []
            for _ in steps(range(20)): history.append(bytes(4096))
    """).run("--gpuleak")
    assert outcome.verdicts == {"test_clean": "clean", "test_leak": "unmeasured"}
    assert "Held by test_it.test_leak.history" in outcome.output


def test_a_leak_on_every_hundredth_step(project):
    outcome = script(
        project,
        """
        import time
        BEST = []
        for step in steps(range(4000)):
            time.sleep(0.001)
            if step % 100 == 99: BEST.append(bytes(1 << 20))
    """,
    )
    assert "AssertionError: Leak" in outcome.output.partition("Held by __main__.BEST")[2]
    assert 7 < float(re.search(r"Leak: ([\d.]+) KiB", outcome.output)[1]) < 13


def test_bad_input():
    with pytest.raises(TypeError, match="not iterable"):
        pytest_gpuleak.steps(3)
    with pytest.raises(ValueError, match="did you mean 'threshold'"):
        pytest_gpuleak.steps([], treshold=1)


@pytest.mark.parametrize(
    ("first", "longer"),
    [
        ("''", "total + 'x' * 3000"),
        ("np.zeros(0)", "np.append(total, np.ones(500))"),
        ("None", "np.array([total, bytes(3000)], object)"),
    ],
    ids=["text", "array", "chain"],
)
def test_a_variable_that_each_step_replaces_with_more(project, first, longer):
    loop = f"import numpy as np\ntotal = {first}\nfor _ in steps(range(60)): total = {longer}"
    assert "Held by __main__.total" in script(project, loop).output


@pytest.mark.parametrize(("most", "status"), [(1000, 0), (1_000_000, 1)])
def test_a_replay_buffer_is_given_the_steps_to_fill(project, most, status):
    outcome = script(
        project,
        f"""
        replay = []
        for step in steps(range(11_000), max_time=300):
            if len(replay) < {most}: replay.append(bytes(4096))
    """,
    )
    assert "Held by __main__.replay" in outcome.output
    assert (outcome.status, "Withdrawn: __main__.replay" in outcome.output) == (status, not status)


def test_a_coverage_tool_misses_no_line_of_a_traced_step(project):
    branches = "".join(f"\n    if n == {n}:\n        a = 1" for n in range(30))
    source = f"KEPT = []\nfor n in steps(range(30)):\n    KEPT.append(bytes(20_000)){branches}"
    project.write(f"from pytest_gpuleak import steps\n{source}", "loop.py")
    assert "Allocated at loop.py:4" in project.python("-m", "coverage", "run", "loop.py").output
    assert project.python("-m", "coverage", "report", "--include=loop.py").last_line.endswith(
        "100%"
    )


@pytest.mark.parametrize(
    "body",
    [
        "a = numpy.zeros(4); a.resize(8)",
        "resized()",
        "old, model = weakref.ref(model), Model(); gc.collect(); assert old() is None",
        "slots = [numpy.empty(1 << 18, 'u1') for _ in range(2000)]; assert peak() < 200 << 10",
    ],
    ids=["resize", "resize in a function", "a deleted cycle dies", "untouched blocks"],
)
def test_a_checked_step_goes_as_it_would(project, body):
    outcome = script(
        project,
        f"""
        import gc, numpy, weakref
        class Model:
            def __init__(self): self.me = self
        def resized(): a = numpy.zeros(4); a.resize(8)
        def peak(): return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
        KEPT, model = [], Model()
        for n in steps(range(30)):
            KEPT.append(bytes(8192))
            {body}
            if n == 29: print("all steps made")
    """,
    )
    assert "all steps made" in outcome.output.splitlines()
    assert "Held by __main__.KEPT" in outcome.output


def test_a_signal_handlers_exception_is_not_swallowed(project):
    outcome = script(
        project,
        """
        import signal
        from pytest_gpuleak import Meter
        def ring(*_): raise TimeoutError("the deadline")
        signal.signal(signal.SIGALRM, ring)
        n = 0
        def read(): return (n == 3 and signal.raise_signal(signal.SIGALRM)) or 0
        for n in steps(range(30), meters=[Meter("own", "host", read)]): pass
    """,
    )
    assert outcome.last_line == "TimeoutError: the deadline"


def test_each_epoch_gets_the_items_again(project):
    source = """
        from pytest_gpuleak import steps
        loader = steps(range(40))
        print([sum(loader) for epoch in range(2)])
    """
    assert project.write(source, "main.py").python("main.py").last_line == "[780, 780]"
