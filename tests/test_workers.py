"""Child processes: those that `multiprocessing` starts, and the others."""

import needs
import pytest
from test_run import result, run

POOL = """
    import multiprocessing, os, psutil, pytest
    KEPT = []
    def scratch(): return len(b"x" * (4 << 20))
    def keep(): KEPT.append(bytes(8192))
    def looks(): return psutil.Process().num_threads(), psutil.Process().num_fds()
    @pytest.fixture(scope="module")
    def pool():
        with multiprocessing.get_context(os.environ["START"]).Pool(int(os.environ["SIZE"])) as pool:
            pool.map(int, range(8))
            yield pool
    def test_scratch(pool): pool.apply(scratch)
    def test_keep(pool): pool.apply(keep)
    def test_looks(pool): print("worker has", pool.apply(looks))
"""


@pytest.mark.parametrize(
    ("start", "size"), [("fork", "1"), ("spawn", "1"), ("forkserver", "1"), ("fork", "2")]
)
def test_a_workers_leak_has_a_holder_and_a_line(project, start, size):
    project.write(POOL).env |= {"START": start, "SIZE": size}
    outcome = project.run("--gpuleak", "--gpuleak-max-runs=40", "-s")
    assert list(outcome.verdicts.values()) == ["clean", "leak", "clean"]
    (cause,) = outcome.report["causes"]
    assert (cause["id"], cause["origins"][0]["line"]) == ("test_it.KEPT", 5)
    assert cause["amounts"]["host"] == pytest.approx(8192, rel=0.05)
    assert "worker has (2, " in outcome.output


@pytest.mark.parametrize(
    ("size", "stay"), [(2, 9), (2, 14), (3, 5), pytest.param(20, 1, marks=pytest.mark.slow)]
)
def test_however_the_workers_take_turns(project, size, stay):
    outcome = project.write(f"""
        import itertools, multiprocessing, pytest
        KEPT, calls = [], itertools.count()
        def work(pipe):
            for size in iter(pipe.recv, None):
                pipe.send(KEPT.append(bytes(size)))
        @pytest.fixture(scope="module")
        def pipes():
            fork, pairs = multiprocessing.get_context("fork"), []
            for _ in range({size}):
                pairs.append(fork.Pipe())
                fork.Process(target=work, args=pairs[-1][1:], daemon=True).start()
                pairs[-1][0].send(0), pairs[-1][0].recv()
            return [ours for ours, _ in pairs]
        def test_keep(pipes):
            pipe = pipes[next(calls) // {stay} % {size}]
            pipe.send(8192), pipe.recv()
    """).run("--gpuleak", "--gpuleak-max-runs=40", "--gpuleak-max-time=300")
    (cause,) = outcome.report["causes"]
    assert (cause["id"], cause["origins"][0]["line"]) == ("test_it.KEPT", 6)
    assert cause["amounts"]["host"] == pytest.approx(8192, rel=0.05)
    assert "gained 1 entry" in cause["holder"]


def test_it_can_be_turned_off(project):
    outcome = project.write("""
        import multiprocessing, psutil
        def threads(): return psutil.Process().num_threads()
        def test_it():
            with multiprocessing.get_context("fork").Pool(1) as pool:
                assert pool.apply(threads) == 1
    """).check("--gpuleak-meters=-children")
    assert outcome.status == 0


@pytest.mark.parametrize(
    "wait", ["True", "libc.poll(struct.pack('ihh', requests, 1, 0), 1, -1) == 1"]
)
def test_asking_interrupts_no_system_call(project, wait):
    outcome = project.write(f"""
        import ctypes, multiprocessing, os, pytest, struct
        def serve(requests, replies):
            libc, byte = ctypes.CDLL(None), ctypes.create_string_buffer(1)
            while {wait} and libc.read(requests, byte, 1) == 1: os.write(replies, byte.raw)
        @pytest.fixture(scope="module")
        def echo():
            (requests, ours), (answers, replies) = os.pipe(), os.pipe()
            fork = multiprocessing.get_context("fork")
            fork.Process(target=serve, args=(requests, replies), daemon=True).start()
            os.close(requests), os.close(replies)
            return lambda: os.write(ours, b"x") and os.read(answers, 1)
        @pytest.mark.parametrize("n", range(2))
        def test_it(echo, n): assert echo() == b"x"
    """).check()
    assert (outcome.status, set(outcome.verdicts.values())) == (0, {"clean"})
    assert [test["reason"] for test in outcome.report["tests"]] == [None, None]  # it did answer


def test_other_children_say_what_was_not_seen(project):
    outcome = project.write("""
        import pytest, subprocess, sys
        from subprocess import PIPE
        def test_ended(): subprocess.run([sys.executable, "-c", "sum(range(10**7))"])
        @pytest.fixture(scope="module")
        def server():
            with subprocess.Popen(["cat"], bufsize=0, stdin=PIPE, stdout=PIPE) as cat: yield cat
        def test_lives_on(server): server.stdin.write(b"x"), server.stdout.read(1)
        def test_leaves_it_idle(server): pass
    """).check()
    assert "they were not measured" in outcome["test_ended"]["notes"][0]
    assert "child processes, so only a leak of over" in outcome["test_lives_on"]["reason"]
    assert outcome["test_leaves_it_idle"]["reason"] is None


def test_a_data_loaders_workers_under_run(project):
    needs.python_of("frameworks", project)
    project.write(
        """
        import sys, time, torch
        SEEN = []
        class Data(torch.utils.data.Dataset):
            def __len__(self): return 2000
            def __getitem__(self, index):
                if sys.argv[1:]: SEEN.append(bytes(50_000))
                return torch.ones(4)
        model = torch.nn.Linear(4, 1)
        optimiser = torch.optim.SGD(model.parameters())
        for batch in torch.utils.data.DataLoader(Data(), num_workers=2):
            time.sleep(0.005)
            model(batch).sum().backward()
            optimiser.step()
    """,
        "train.py",
    )
    assert result(run(project, "train.py", "keep")) == ("leak", ["__main__.SEEN"])
    assert result(run(project, "train.py")) == ("clean", [])
