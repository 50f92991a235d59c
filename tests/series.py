"""Made-up channels and series, and ways to have them decided."""

from contextlib import closing
from itertools import accumulate
from unittest import mock

from pytest_gpuleak import garbage
from pytest_gpuleak.checking.budget import End
from pytest_gpuleak.checking.check import Check
from pytest_gpuleak.checking.runs import Runs
from pytest_gpuleak.checking.session import Session
from pytest_gpuleak.meters.base import Channel, Layer, Source
from pytest_gpuleak.meters.meter_set import MeterSet
from pytest_gpuleak.settings import Settings
from pytest_gpuleak.subject import Subject

MIB, RUNS = 1 << 20, 400
HEAP = Channel("malloc", "heap", "host", Layer.LIVE, "heap", native_heap=True)
RSS = Channel("rss", "resident", "host", Layer.SYSTEM, "heap", None, 4096)
LIVE = Channel("pool", "live", "device", Layer.LIVE, "cuda", 0)
RESERVED = Channel("pool", "reserved", "device", Layer.RESERVED, "cuda", 0, in_allocator=True)
LEDGER = Channel("cupti", "driver calls", "device", Layer.ALLOCATOR, "cuda", 0)
NVML = Channel("nvml", "process", "device", Layer.SYSTEM, "cuda", 0, 2 * MIB)
SHARED = Channel("hip", "all processes", "device", Layer.SHARED, "rocm", 0)
STREAMS = Channel("cupti", "cuda.stream", "handles", Layer.LIVE, "cuda", 0, host_cost=65536)


def series(step, runs=RUNS):
    return list(accumulate((round(step(run)) for run in range(runs)), initial=10**7))


class Scripted(Source):
    """A meter that reads out given samples, one for each run."""

    kind = "host"

    def __init__(self, name, samples):
        self.name, self.run = name, 0
        self._samples = {c: values for c, values in samples.items() if c.meter == name}

    def read(self):
        return [(channel, values[self.run]) for channel, values in self._samples.items()]


def decided(samples, cut_short=False, **keywords):
    """Check a subject whose meters show these samples, with no traced runs. It may be `cut_short`
    by time when they end."""
    runs = len(next(iter(samples.values()))) - 1
    keywords |= {"max_runs": runs + cut_short, "may_run_long": False, "max_time": 600}
    settings = Settings(is_min_runs_given=True, **keywords)
    meters, subject = MeterSet(), Subject()
    subject.name = "test"
    sources = [Scripted(name, samples) for name in {channel.meter for channel in samples}]
    for source in sources:
        meters.add(source)
    session = Session(meters)
    session.allowance.danger = lambda *_: None
    nothing = dict.fromkeys(["collect", "collect_all", "freeze", "clear_caches"], lambda **_: 0)
    with (
        mock.patch.multiple(garbage, **nothing),
        mock.patch.object(Runs, "in_a_repeat", 1),
        closing(Check(session, settings, subject)) as check,
    ):
        check.end_first_run()
        steps = check.steps()
        try:
            while True:
                next(steps)
                for source in sources:
                    source.run += 1
                if cut_short and sources[0].run == runs:
                    check.budget.update = lambda _: check.budget.stop(End.TIME)
        except StopIteration as end:
            return end.value


def ended(samples, cut_short=False):
    """As `decided`, once all the samples have been taken."""
    runs = len(next(iter(samples.values()))) - 1
    return decided(samples, cut_short, min_runs=runs)
