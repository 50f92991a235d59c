"""Made-up channels and series, and ways to have them decided."""

from itertools import accumulate

from pytest_gpuleak.engine import outcome
from pytest_gpuleak.engine.case import Case
from pytest_gpuleak.engine.plan import plan
from pytest_gpuleak.engine.recording import Recording, Stop
from pytest_gpuleak.engine.verdict import verdict
from pytest_gpuleak.meters.base import Channel, Layer
from pytest_gpuleak.settings import Settings

MIB, RUNS = 1 << 20, 400
HEAP = Channel("malloc", "heap", "host", Layer.LIVE, "heap", native_heap=True)
RSS = Channel("rss", "resident", "host", Layer.SYSTEM, "heap", None, 4096)
LIVE = Channel("pool", "live", "device", Layer.LIVE, "cuda", 0)
RESERVED = Channel("pool", "reserved", "device", Layer.RESERVED, "cuda", 0, in_allocator=True)
LEDGER = Channel("cupti", "driver calls", "device", Layer.ALLOCATOR, "cuda", 0)
NVML = Channel("nvml", "process", "device", Layer.SYSTEM, "cuda", 0, 2 * MIB)
SHARED = Channel("hip", "all processes", "device", Layer.SHARED, "rocm", 0)
STREAMS = Channel("cupti", "cuda.stream", "handles", Layer.LIVE, "cuda", 0, host_cost=65536)
DEFAULTS = Settings(may_run_long=False)


def series(step, runs=RUNS):
    return list(accumulate((round(step(run)) for run in range(runs)), initial=10**7))


def judged(recording, settings=DEFAULTS):
    case = Case(recording, settings)
    return outcome.result(case, verdict(case))


def ended(samples, stop=Stop.END, **more):
    return judged(Recording("test", samples, stop=stop, **more))


def adaptive(samples, settings=DEFAULTS):
    """Feed the samples as a check does, until there is a verdict."""
    runs = 2
    while True:
        seen = {channel: values[: runs + 1] for channel, values in samples.items()}
        recording = Recording("test", seen, rechecked=True)
        if not plan(Case(recording, settings)):
            return judged(recording, settings)
        runs = min(RUNS, runs + 1 + runs // 16)
