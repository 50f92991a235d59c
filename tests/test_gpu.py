"""On a real NVIDIA GPU: python -m pytest -m gpu"""

import importlib.util
import json
import shutil
import subprocess
import sys
from pathlib import Path

import needs
import pytest
from expectations import CASES, expected_leaks, mismatches, name_of
from test_attach import attach, started
from test_run import result, run

pytestmark = pytest.mark.gpu
MIB = 1 << 20
STORY_1 = Path(__file__).parent.parent / "examples" / "test_1_solver_handles.py"
OFFLOAD = STORY_1.with_name("test_6_openmp_offload.py")
SUITES = {
    "cuda": "cuda.bindings",
    "cupy": "cupy",
    "torch": "torch",
    "jax": "jax",
    "numba": "numba_cuda",
    "rmm": "rmm",
    "amgx": "pyamgx",
}
NEIGHBOUR = """
import cupy, itertools, time
kept = []
for step in itertools.count():
    kept.append(cupy.cuda.Memory(8 << 20))
    if step % 500 == 499: kept.clear()
    if step == 0: print(flush=True)
    time.sleep(0.01)
"""


def need(*modules):
    if not needs.has_cuda():
        pytest.skip("needs an NVIDIA GPU")
    for module in modules:
        if not all(map(importlib.util.find_spec, (module.partition(".")[0], module))):
            pytest.skip(f"needs {module}")


@pytest.fixture(autouse=True)
def share_the_gpu(project):
    project.env["XLA_PYTHON_CLIENT_MEM_FRACTION"] = ".05"


def checked(project, path, *arguments):
    outcome = project.run("--gpuleak", "--gpuleak-require=cuda", path, *arguments)
    assert outcome.report["tests"]
    assert list(mismatches(path, outcome.report["tests"])) == []
    assert outcome.report["problems"] == []
    return outcome


@pytest.mark.parametrize("suite", SUITES)
def test_cases(project, suite):
    need(SUITES[suite])
    outcome = checked(project, CASES / f"test_{suite}.py")
    if suite == "cuda":
        assert "lose_device_block" in outcome["test_worker_thread"]["origins"][0]["native"]
    if suite in ("cupy", "torch"):
        assert outcome["test_large_temporary"]["peak"]["device"]["live"] >= 256 * MIB
    if suite == "torch":
        large, smaller = (
            outcome[f"test_{n}_temporary"]["peak"]["device"] for n in ("large", "smaller")
        )
        assert large["live"] - smaller["live"] == pytest.approx(192 * MIB, rel=0.02)
    if suite == "amgx":
        assert "amgx.Vector" in outcome.findings("test_forgotten_vector")["live-handles"]


@pytest.mark.parametrize("suite", SUITES)
def test_fast(project, suite):
    need(SUITES[suite])
    path = CASES / f"test_{suite}.py"
    leaks = expected_leaks(path)
    outcome = project.check("--gpuleak-fast", path, "-k", " or ".join(leaks))
    convicted = {name_of(t["nodeid"]) for t in outcome.report["tests"] if t["verdict"] == "leak"}
    assert convicted == leaks.keys()


def test_torch_on_the_drivers_own_pool(project):
    need("torch")
    project.env["PYTORCH_CUDA_ALLOC_CONF"] = "backend:cudaMallocAsync"
    outcome = project.write("""
        import torch
        KEPT = []
        def test_graph():
            source, graph = torch.ones(1024, device="cuda"), torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph): doubled = source * 2
            graph.replay()
        def test_leak(): KEPT.append(test_graph() or torch.ones(256, device="cuda"))
    """).check()
    assert outcome.verdicts == {"test_graph": "clean", "test_leak": "leak"}
    assert outcome.report["causes"][0]["amounts"]["device"] == 1024


def test_openmp_offload(project):
    need()
    if not shutil.which("clang-19"):
        pytest.skip("needs clang-19")
    project.env |= {"OFFLOAD_ARCH": "sm_90", "OMP_TARGET_OFFLOAD": "mandatory"}
    outcome = checked(project, OFFLOAD, "-k", "exit_data")
    assert outcome.meters["openmp"]["measured"] and outcome.meters["cupti"]["measured"]


def test_nvml_and_cupy_alone_beside_another_process(project):
    need("cupy")
    with subprocess.Popen([sys.executable, "-c", NEIGHBOUR], stdout=subprocess.PIPE) as neighbour:
        try:
            neighbour.stdout.readline()
            checked(project, CASES / "test_cupy.py", "--gpuleak-meters=-cupti", "-k", "not cublas")
        finally:
            neighbour.kill()


def test_four_workers_on_one_gpu(project):
    need("cupy", "xdist")
    checked(project, CASES / "test_cupy.py", "-pxdist.plugin", "-n4")


def test_no_context_is_created_by_us(project):
    need("cupy", "torch")
    outcome = project.write("""
        import ctypes, cupy, torch
        def test_first(): pass
        def test_cuda_never_started():
            assert ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 3
    """).check("--gpuleak-require=cuda")
    assert "2 passed" in outcome.last_line
    assert (outcome.status, "never measured" in outcome.output) == (1, True)


@pytest.mark.parametrize("mode", [[], ["--gpuleak-fast"]])
def test_the_profiler_works_wherever_it_stands(project, mode):
    need("torch", "cuda.bindings")
    outcome = checked(project, CASES / "test_profiler.py", *mode)
    assert "still holds CUPTI" in outcome["test_after"]["notes"][0]
    assert "lost midway: cupti" in outcome.output


def test_findings_on_cupy(project):
    need("cupy")
    outcome = project.write("""
        import cupy, itertools
        steps = itertools.count(1)
        class Field:
            def __init__(self):
                self.values, self.me = cupy.empty(1 << 20, "uint8"), self
        def test_cycle(): Field()
        def test_pool(): cupy.empty((1 << 20) + 4096 * next(steps), "uint8")
        def test_fixed():
            cupy.empty((1 << 20) + 4096 * next(steps), "uint8")
            cupy.get_default_memory_pool().free_all_blocks()
    """).run("--gpuleak")
    assert outcome.verdicts == {"test_cycle": "clean", "test_pool": "leak", "test_fixed": "clean"}
    assert "1.0 MiB of cupy live" in outcome.findings("test_cycle")["gc-dependent"]
    assert "Field -> .me -> Field" in outcome.findings("test_cycle")["gc-dependent"]
    assert list(outcome.findings("test_pool")) == ["pool-growth"]
    assert outcome.findings("test_fixed") == {}


def test_a_huge_device_leak_stops_in_time(project):
    need("cupy")
    source = "import cupy\ndef test_it(): cupy.cuda.runtime.malloc(1 << 30)"
    outcome = project.write(source).run("--gpuleak")
    assert outcome["test_it"]["growth"][0]["per_run"] == 1 << 30
    assert "memory-safety stop" in outcome.output


def test_workspaces_of_a_slow_test_are_no_leak(project):
    need("torch")
    outcome = project.write("""
        import time, torch
        def test_it():
            time.sleep(0.3)
            with torch.cuda.stream(torch.cuda.Stream()):
                torch.ones(64, 64, device="cuda") @ torch.ones(64, 64, device="cuda")
    """).run("--gpuleak", "--gpuleak-max-time=2")
    assert outcome["test_it"]["verdict"] == "clean"
    assert "CUBLAS_WORKSPACE_CONFIG" in outcome.findings("test_it")["bounded-growth"]


def test_plan_caches(project):
    need("torch", "cupy")
    outcome = project.write("""
        import cupy, itertools, time, torch
        short, long = itertools.count(101), itertools.count(30_001, 2)
        def test_cupy():
            time.sleep(0.3)
            cupy.fft.fft(cupy.ones(next(long)))
        def test_torch(): torch.fft.rfft(torch.ones(next(long), device="cuda"))
    """).run("--gpuleak", "--gpuleak-max-time=2")
    assert outcome.verdicts == {"test_cupy": "clean", "test_torch": "leak"}
    assert outcome["test_torch"]["causes"] == ["torch.backends.cuda.cufft_plan_cache"]
    assert "cufft_plan_cache[0].max_size limits it" in outcome.output


def test_holders_of_tensors(project):
    need("torch")
    outcome = project.write("""
        import collections, torch
        VIEWS, RECENT, LAYER = [], collections.deque(maxlen=2000), torch.nn.Linear(8, 8).cuda()
        LAYER.register_buffer("mean", torch.zeros(8, device="cuda"))
        def ones(n): return torch.ones(n, device="cuda")
        def test_cache(): RECENT.append(ones(4096))
        def test_view_beside_a_cache():
            test_cache()
            VIEWS.append(torch.ones(1024, device="cuda").view(32, 32))
        def test_graph(): LAYER.mean = LAYER.mean / 2 + LAYER(ones(8)).exp()
    """).run("--gpuleak")
    assert [test["causes"] for test in outcome.report["tests"]] == [
        [],
        ["test_it.VIEWS"],
        ["test_it.LAYER.mean"],
    ]
    assert outcome["test_view_beside_a_cache"]["growth"][0]["per_run"] == 4096


def test_a_workers_device_memory(project):
    need("cupy")
    outcome = project.write("""
        import multiprocessing, pytest
        def allocate(keep):
            import cupy
            pointer = cupy.cuda.runtime.malloc(4 << 20)
            keep or cupy.cuda.runtime.free(pointer)
        @pytest.fixture(scope="module")
        def worker():
            with multiprocessing.get_context("fork").Pool(1) as pool: yield pool
        def test_clean(worker): worker.apply(allocate, [False])
        def test_leak(worker): worker.apply(allocate, [True])
    """).check()
    if not outcome.meters["nvml"]["measured"]:
        pytest.skip("NVML does not know this container's process ids")
    assert outcome.verdicts == {"test_clean": "clean", "test_leak": "leak"}
    assert outcome["test_leak"]["growth"][0]["per_run"] == 4 * MIB


ALLOCATORS = {
    "torch": 'torch.empty(size, dtype=torch.uint8, device="cuda")',
    "cupy": 'cupy.empty(size, "uint8")',
    "raw": "cupy.cuda.Memory(size)",
}


@pytest.mark.parametrize("mode", [[], ["--gpuleak-fast"]], ids=["full", "fast"])
@pytest.mark.parametrize("allocator", ALLOCATORS)
def test_device_limits(project, allocator, mode):
    need("torch", "cupy")
    outcome = project.write(f"""
        import cupy, pytest, torch
        KEPT = {{}}
        def allocate(size): return {ALLOCATORS[allocator]}
        allocate(512 << 20)
        @pytest.mark.parametrize("n", range(10))
        def test_peak(n): allocate(200 << 20)
        def test_kept(): KEPT[0] = KEPT.get(0) if KEPT else allocate(100 << 20)
        def test_small(): allocate(1 << 20)
    """).run("--gpuleak", "--gpuleak-max-device-peak=150M", "--gpuleak-max-device-kept=50M", *mode)
    *peaks, kept, small = outcome.report["tests"]
    for test in peaks:
        assert test["peak"]["device"]["rise"] == pytest.approx(200 * MIB, rel=0.02)
        assert "from test_it.py:4 (200.0 MiB)" in test["findings"][0]["message"]
    assert kept["kept"]["device"] == pytest.approx(100 * MIB, rel=0.02)
    assert [finding["kind"] for finding in kept["findings"]] == ["kept"]
    assert ("held by test_it.KEPT" in kept["findings"][0]["message"]) or allocator == "raw"
    assert not small["failed"]


def test_steps_over_a_training_loop(project):
    need("torch")
    outcome = project.write("""
        import pytest, random, torch
        from pytest_gpuleak import steps
        def train(keep, count):
            layers = torch.nn.Linear(64, 256), torch.nn.ReLU(), torch.nn.Linear(256, 1)
            model = torch.nn.Sequential(*layers).cuda()
            optimiser, history, sizes = torch.optim.Adam(model.parameters()), [], random.Random(0)
            for step in (loop := steps(range(count))):
                batch = torch.randn(sizes.randrange(32, 512, 32), 64, device="cuda")
                optimiser.zero_grad()
                loss = model(batch).square().mean()
                loss.backward()
                optimiser.step()
                history.append(keep(loss))
                if step % 10 == 9:
                    with torch.no_grad(): score = model(torch.randn(1024, 64, device="cuda"))
            return loop.result.verdict
        def test_item(): assert train(torch.Tensor.item, 150) == "clean"
        def test_tensor():
            with pytest.raises(AssertionError, match="Held by test_it.train.history"):
                train(lambda loss: loss, 30)
    """).plain()
    assert "2 passed" in outcome.last_line


def test_fipy_solver_handles(project):
    need("pyamgx", "fipy")
    outcome = checked(project, STORY_1)
    assert "amgx.Resources" in outcome.findings("test_fixed")["live-handles"]
    assert "amgx.Vector" not in outcome.findings("test_fixed")["live-handles"]


def test_the_abort_is_put_on_its_test(project):
    need("pyamgx", "fipy")
    outcome = project.check("--gpuleak-isolate", STORY_1)
    assert "exit-crash" in outcome.findings("test_leaking")
    assert "exit-crash" not in outcome.findings("test_fixed")
    assert "1 failed, 1 passed" in outcome.output


@pytest.mark.parametrize("form", ["keep", "clean"])
@pytest.mark.parametrize(
    ("program", "package"),
    [
        ("train_with_transformers", "transformers"),
        ("train_with_lightning", "lightning"),
        ("train_with_jax", "jax"),
        ("generate", "transformers"),
        ("serve_on_threads", "torch"),
    ],
)
def test_a_program_that_nobody_edits(project, program, package, form):
    need(package)
    outcome = run(project, CASES / "programs" / f"{program}.py", form)
    if form == "clean":
        assert (outcome.status, result(outcome)) == (0, ("clean", []))
        return
    (cause,) = outcome.report["causes"]
    assert cause["id"].endswith("activations") and cause["total"]["device"] > 1 << 20
    assert "# origin" in cause["origins"][0]["source"]
    if outcome.report["tests"][0]["run_is"] == "step":
        assert cause["amounts"]["device"] == pytest.approx(64 * 1024, rel=0.05)


@pytest.mark.parametrize("order", [1, -1], ids=["longer and longer", "the longest first"])
def test_a_programs_reserve_that_keeps_growing(project, order):
    need("torch")
    source = f"""
        import time, torch
        for size in range(12, 120)[::{order}]:
            torch.empty(size << 21, dtype=torch.uint8, device="cuda").numel(), time.sleep(0.1)
    """
    outcome = run(project.write(source, "main.py"), "main.py")
    assert result(outcome) == (("leak", ["torch.reserve"]) if order == 1 else ("clean", []))


def test_a_programs_peak_on_the_device_has_its_line(project):
    need("torch")
    source = """
        import time, torch
        weights = torch.ones(8, device="cuda"), time.sleep(1)
        torch.ones(100 << 20, device="cuda").sum(), time.sleep(1)
    """
    outcome = run(project.write(source, "main.py"), "--max-device-peak=100MiB", "main.py")
    assert outcome.status == 1 and "was from main.py:4 (400.0 MiB)" in outcome.output


def test_attach_finds_a_leak_on_the_device(project):
    need("torch")
    program = CASES / "programs" / "serve_on_threads.py"
    with started(project, program, "keep", "30") as job:
        outcome = attach(project, "--for=12", job.pid)
        assert (job.stdout.read(), job.wait()) == ("served\n", 0)
    assert result(outcome) == ("leak", ["__main__.activations"])


def test_holders_on_the_device(project):
    need("torch", "cupy", "jax")
    outcome = project.write("""
        import cupy, jax, torch
        from pytest_gpuleak import holders
        A, B = [torch.ones(3 << 20, device="cuda")[:2]], {"b": cupy.ones(2 << 20, "float32")[:2]}
        C = [jax.numpy.ones(1 << 20)]
        print([(one.id, one.only["device"] >> 20) for one in holders() if one.only["device"]])
    """).python("test_it.py")
    assert outcome.last_line == str([("__main__.A", 12), ("__main__.B", 8), ("__main__.C", 4)])


WHOLE_CARD = """
    import json, os, sys, cupy, jax, pynvml, torch
    from pytest_gpuleak import holders
    def driver():
        pynvml.nvmlInit()
        listed = pynvml.nvmlDeviceGetComputeRunningProcesses(pynvml.nvmlDeviceGetHandleByIndex(0))
        return sum(entry.usedGpuMemory for entry in listed if entry.pid == os.getpid())
    def planted(n):
        model = torch.nn.Linear(4 * n, 4 * n, bias=False).cuda()
        loss = model(torch.ones(8 * n, 4 * n, device="cuda")).sum()
        return model, loss, torch.ones(64 * n * n, device="cuda")[:4], cupy.ones(24 * n * n, "f")
    planted(1024), jax.numpy.ones(4).block_until_ready()  # which loads their modules
    def captured():
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            torch.ones(50 << 20, device="cuda").sum()
        return graph
    if sys.argv[1] == "graph": captured()  # its stream and its modules are part of the context
    torch.cuda.empty_cache(), cupy.get_default_memory_pool().free_all_blocks()
    in_pools = torch.cuda.memory_reserved() + jax.devices()[0].memory_stats()["pool_bytes"]
    context = driver() - in_pools
    model, loss, view, of_cupy = planted(1024)
    of_jax, raw = jax.numpy.ones(20 << 20).block_until_ready(), cupy.cuda.runtime.malloc(300 << 20)
    graph = sys.argv[1] == "graph" and captured()
    found = holders()
    print(found, json.dumps([found.to_json(), driver(), context]), sep="\\n")
"""


@pytest.mark.parametrize("form", ["plain", "expandable", "graph"])
def test_the_account_of_a_whole_card(project, form):
    need("torch", "cupy", "jax")
    env = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    env["PYTORCH_CUDA_ALLOC_CONF"] = f"expandable_segments:{form == 'expandable'}"
    outcome = project.write(WHOLE_CARD, "main.py").python("main.py", form, env=env)
    account, driver, context = json.loads(outcome.last_line)
    ((parts, total),) = ((device["parts"], device["total"]) for device in account["devices"])
    assert sum(parts.values()) == total == driver
    mebibytes = {
        "torch: __main__.model": 64,
        "torch: the graph behind __main__.loss": 128,
        "torch: __main__.view": 256,
        "cupy: __main__.of_cupy": 96,
        "jax: __main__.of_jax": 80,
        "blocks from outside any pool: 1 of 300.0 MiB": 300,
    } | ({"torch: CUDA graphs' pools": 202} if form == "graph" else {})
    assert {name: parts.get(name, 0) / 2**20 for name in mebibytes} == pytest.approx(
        mebibytes, rel=0.02
    )
    assert parts["the context and its modules"] + parts.get("left over", 0) - context < total / 50


def test_the_activations_when_a_forward_pass_runs_out(project):
    need("torch")
    source = """
        import torch
        torch.cuda.set_per_process_memory_fraction((3 << 30) / torch.cuda.mem_get_info()[1])
        pairs = ((torch.nn.Linear(2048, 2048), torch.nn.GELU()) for _ in range(16))
        model = torch.nn.Sequential(*sum(pairs, ())).cuda()
        model(torch.ones(16384, 2048, device="cuda"))
    """
    account = run(project.write(source, "main.py"), "main.py").report["tests"][0]["account"]
    assert account["asked_for"] | {"error": ""} == {
        "size": 128 << 20,
        "place": "device",
        "error": "",
    }
    assert (
        next(iter(account["devices"][0]["parts"]))
        == "torch: the activations of the call at main.py:6"
    )


def test_a_tensor_that_another_process_has(project):
    need("torch")
    source = """
        import torch
        from pytest_gpuleak import holders
        def receive(pipe): tensor = pipe.recv(); pipe.send(0); pipe.recv()
        if __name__ == "__main__":
            context = torch.multiprocessing.get_context("spawn")
            ours, theirs = context.Pipe()
            context.Process(target=receive, args=[theirs]).start()
            ours.send(torch.ones(25 << 20, device="cuda")), ours.recv()
            print(holders()), ours.send(0)
    """
    assert (
        "100.0 MiB  torch: live, and sent to another"
        in project.write(source, "main.py").python("main.py").output
    )


def test_five_ways_to_leave_a_model_alive(project):
    need("transformers")
    project.write((CASES / "programs" / "unload_five_ways.py").read_text(), "ways.py")
    outcome = project.write("""
        import pytest, ways
        from pytest_gpuleak import assert_freed
        WAYS = dict(in_a_cache="describe", in_an_optimiser="STATE", in_a_traceback="ERRORS")
        WAYS |= dict(behind_a_loss="LOSSES", in_a_bound_method="CALLBACKS")
        @pytest.mark.parametrize("way", WAYS)
        def test_asserted(way):
            with pytest.raises(AssertionError, match=f"alive.\\nways.{WAYS[way]}"):
                assert_freed(getattr(ways, way)())
        @pytest.mark.leakcheck(max_device_kept="8 MiB")
        @pytest.mark.parametrize("way", WAYS)
        def test_limited(way): getattr(ways, way)()
    """).run("--gpuleak-no-repeats")
    messages = [test["findings"][0]["message"] for test in outcome.report["tests"]]
    holders = [
        message.partition("held by ways.")[2].partition(":")[0].partition(".")[0]
        for message in messages
    ]
    assert holders == ["describe", "STATE", "ERRORS", "LOSSES", "CALLBACKS"]
    assert "5 failed, 5 passed" in outcome.last_line


def test_two_ranks_that_share_it(project):
    need("torch")
    project.write("""
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        KEPT = []
        def test_clean(): dist.all_reduce(torch.ones(1024, device="cuda"))
        def test_leak():
            dist.all_reduce(values := torch.ones(1024, device="cuda"))
            if dist.get_rank(): KEPT.append(values)
    """)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--no-python"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    env = {"GLOO_SOCKET_IFNAME": "lo"}
    outcome = project.run("--gpuleak", "--gpuleak-max-time=5", prefix=torchrun, env=env)
    assert outcome.verdicts == {"test_clean": "clean", "test_leak": "leak"}
    (cause,) = outcome.report["causes"]
    assert (cause["id"], cause["ranks"], cause["amounts"]["device"]) == ("test_it.KEPT", [1], 4096)


def test_a_spawned_workers_tensors(project):
    need("torch")
    outcome = project.write("""
        import multiprocessing, pytest
        KEPT = []
        def keep():
            import torch
            KEPT.append(torch.ones(1024, device="cuda"))
        @pytest.fixture(scope="module")
        def worker():
            with multiprocessing.get_context("spawn").Pool(1) as pool: yield pool
        def test_it(worker): worker.apply(keep)
    """).check()
    (cause,) = outcome.report["causes"]
    assert (cause["id"], cause["amounts"]["device"]) == ("test_it.KEPT", 4096)


def test_a_tensors_line_among_temporaries(project):
    """The pool gives a kept tensor's address to others first, and its own records have it too."""
    need("torch")
    outcome = project.write("""
        import torch
        KEPT, RECORD = [], type("Record", (), {"small": [], "large": []})()
        def ones(n): return torch.ones(n, device="cuda")
        def work(): [(ones(256) * 2).sum() for _ in range(300)]
        def test_list():
            work()
            KEPT.append(torch.ones(256, device="cuda"))
            work()
        def test_lists_that_are_copied():
            RECORD.last = ones(1 << 20)
            for name, size in ("small", 256), ("large", 1024):
                setattr(RECORD, name, [t.clone() for t in getattr(RECORD, name)] + [ones(size)])
        def test_cycle():
            work()
            weight = torch.ones(1024, device="cuda", requires_grad=True)
            weight.part = weight.view(32, 32)
            weight.kept = weight.part.exp().detach(), weight.part.sum()
            work()
    """).check()
    found = {cause["id"]: cause for cause in outcome.report["causes"]}
    assert [test["causes"] for test in outcome.report["tests"]] == [
        ["test_it.KEPT"],
        ["test_it.RECORD.large"],
        ["test_it.test_cycle"],
    ]
    assert [origin["line"] for origin in found["test_it.KEPT"]["origins"]] == [8]
    assert found["test_it.RECORD.large"]["amounts"]["device"] == 5120
    assert "a cycle through native code" in found["test_it.test_cycle"]["holder"]


def test_a_growing_reserve(project):
    need("torch")
    outcome = project.write("""
        import itertools, torch
        sizes = itertools.count(64 << 20, 4 << 20)
        def test_a_part_for_each_stream():
            with torch.cuda.stream(torch.cuda.Stream()): torch.empty(8 << 20, device="cuda")
        def test_streams_that_change_jobs():
            for size in 8 << 20, 3 << 20, 1, 1, 1:
                with torch.cuda.stream(torch.cuda.Stream()): torch.empty(size, device="cuda")
        def test_never_reused():
            torch.empty(1024, device="cuda")
            torch.empty(next(sizes), dtype=torch.uint8, device="cuda")
    """).check("-k", "stream")
    assert list(outcome.verdicts.values()) == ["clean", "clean"]
    outcome = project.run("--gpuleak", "--gpuleak-max-runs=40")
    assert list(outcome.verdicts.values()) == ["clean", "clean", "leak"]
    assert outcome["test_never_reused"]["origins"][0]["line"] == 11


CAPTURES = {
    "torch": """
        import torch
        values = torch.ones(8, device="cuda") * 2
        def capture(inside):
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                doubled = values * 2
                inside()
            graph.replay()
            assert doubled[0].item() == 4
    """,
    "cupy": """
        import cupy
        values, doubled = cupy.ones(8) * 2, cupy.zeros(8)
        cupy.multiply(values, 0, out=doubled)  # such a capture may neither allocate nor compile
        def capture(inside):
            with cupy.cuda.Stream(non_blocking=True) as stream:
                stream.begin_capture(cupy.cuda.runtime.streamCaptureModeGlobal)
                cupy.multiply(values, 2, out=doubled)
                inside()
                stream.end_capture().launch()
                stream.synchronize()
            assert doubled[0].item() == 4
    """,
}


@pytest.mark.parametrize("where", ["steps", "lambda: ThreadPoolExecutor().submit(steps).result()"])
@pytest.mark.parametrize("library", CAPTURES)
def test_a_programs_steps_leave_a_capture_alone(project, library, where):
    need(library)
    project.write(CAPTURES[library], "graphs.py").write(
        f"""
        from concurrent.futures import ThreadPoolExecutor
        from graphs import capture
        def step(): pass
        def steps():
            for _ in range(3): step()
        for _ in range(8): capture({where}), step()
    """,
        "main.py",
    )
    assert run(project, "--step=__main__.step", "--report-only", "main.py").status == 0


def test_an_optimisers_step_can_be_captured(project):
    need("torch")
    project.write(
        """
        import torch
        model, batch = torch.nn.Linear(8, 8).cuda(), torch.ones(8, device="cuda")
        optimiser = torch.optim.SGD(model.parameters(), 0.1)
        def train(): optimiser.zero_grad(), model(batch).sum().backward(), optimiser.step()
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(3): train()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()): train()
        graph.replay()
    """,
        "main.py",
    )
    assert run(project, "main.py").status == 0


@pytest.mark.parametrize("library", CAPTURES)
def test_samples_leave_another_threads_capture_alone(project, library):
    need(library)
    outcome = (
        project.write(CAPTURES[library], "graphs.py")
        .write("""
        import pytest, threading
        from concurrent.futures import ThreadPoolExecutor
        from graphs import capture
        @pytest.fixture(scope="module")
        def capturing():
            began, may_end = threading.Event(), threading.Event()
            done = ThreadPoolExecutor().submit(capture, lambda: (began.set(), may_end.wait()))
            began.wait()
            yield
            may_end.set()
            done.result()
        @pytest.mark.parametrize("n", range(2))
        def test_it(capturing, n): pass
    """)
        .check()
    )
    assert outcome.status == 0


def test_a_kept_graphs_pool_has_its_line(project):
    need("torch")
    outcome = project.write("""
        import torch
        stream, values = torch.cuda.Stream(), torch.ones(1 << 20, device="cuda") * 2
        GRAPHS = []
        def test_it():
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.stream(stream):
                graph.capture_begin()
                values * 2
                graph.capture_end()
            GRAPHS.append(graph)
    """).check("--gpuleak-host-threshold=1M", "--gpuleak-allow=cuda.graph", "--gpuleak-max-runs=50")
    assert 9 in [origin["line"] for origin in outcome["test_it"]["origins"]]
