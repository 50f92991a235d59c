"""The verdict as a pure function, on generated series."""

import math
import random
from itertools import accumulate

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest_gpuleak.engine.verdict import Stop, is_settled, judge

from pytest_gpuleak.meters.base import Channel, Layer
from pytest_gpuleak.settings import Settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

MIB = 1 << 20
HEAP = Channel("malloc", "heap", "host", Layer.LIVE, "heap")
LIVE = Channel("pool", "live", "device", Layer.LIVE, "cuda", 0)
RESERVED = Channel("pool", "reserved", "device", Layer.RESERVED, "cuda", 0, in_allocator=True)
LEDGER = Channel("cupti", "driver calls", "device", Layer.ALLOCATOR, "cuda", 0)
NVML = Channel("nvml", "process", "device", Layer.SYSTEM, "cuda", 0, 2 * MIB)
SHARED = Channel("hip", "all processes", "device", Layer.SHARED, "rocm", 0)
STREAMS = Channel("cupti", "cuda.stream", "handles", Layer.LIVE, "cuda", 0, host_cost=65536)
RUNS = 400


def series(step, runs=RUNS):
    return list(accumulate((round(step(run)) for run in range(runs)), initial=10**7))


def paged(samples):
    return [-(-value // (2 * MIB)) * 2 * MIB for value in samples]


def adaptive(samples, settings=Settings()):  # noqa: B008
    """Feed the samples one run at a time, as the engine does."""
    length = len(next(iter(samples.values())))
    for count in (*range(3, 40), *range(40, length, 10)):
        seen = {channel: values[:count] for channel, values in samples.items()}
        if count < length and is_settled(seen, settings, 6):
            return judge(seen, settings, Stop.FLAT, 6)
    return judge(samples, settings, Stop.RUNS, 6)


def convicted(judgement):
    return {channel: growth.per_run for channel, growth in judgement.leaks.items()}


@given(st.integers(1500, 10**8), st.integers(0, RUNS - 1), st.sampled_from([0, 544_768, -200_000]))
def test_steady_growth_is_exact_despite_one_step(size, at, jump):
    samples = series(lambda run: size + jump * (run == at))
    assert convicted(adaptive({HEAP: samples})) == {HEAP: size}


@given(st.integers(0, RUNS - 1), st.integers(1, 10**9))
def test_one_step_is_clean(at, size):
    samples = {HEAP: series(lambda run: size * (run == at))}
    assert adaptive(samples).verdict == "clean"
    assert judge(samples, Settings(), Stop.FIXED, 6).verdict == "clean"


@given(st.integers(2, 40), st.integers(0, 39))
def test_a_staircase_is_a_leak(period, phase):
    samples = series(lambda run: 4096 * period * ((run + phase) % period == 0))
    assert convicted(judge({HEAP: samples}, Settings(), Stop.RUNS, 6)) == {HEAP: 4096}


def test_a_small_leak_behind_large_pages():
    samples = paged(series(lambda run: 4096, 4000))
    assert convicted(judge({NVML: samples}, Settings(), Stop.FIXED, 6)) == {NVML: 4096}


@given(st.integers(3, 280), st.integers(16_384, 10**7))
def test_a_cache_that_fills_is_clean_and_a_finding(entries, size):
    judgement = adaptive({HEAP: series(lambda run: size * (run < entries))})
    assert judgement.verdict == "clean"
    (finding,) = judgement.findings
    assert finding.kind == "bounded-growth"
    assert f"stopped at run {entries + 1}" in finding.message


@pytest.mark.parametrize(
    "step",
    [
        lambda run: 10**6 / (run + 1),
        lambda run: 10**5 / math.sqrt(run + 1),
        lambda run: 10**4 * math.exp(-run / 300),
        lambda run: 10**4 * math.exp(-run / 1000),
    ],
)
def test_fading_growth_is_inconclusive(step):
    judgement = adaptive({HEAP: series(step)})
    assert judgement.verdict == "inconclusive"
    assert "more and more slowly" in judgement.reason


def test_growth_that_has_died_out_is_clean_when_time_runs_out():
    """A library that loads code on demand: a late, rare load must not keep the verdict open."""

    def judged(*loads):
        samples = {STREAMS: series(lambda run: run in loads, 88)}
        assert not is_settled(samples, Settings(), 6)
        return judge(samples, Settings(), Stop.TIME, 6)

    assert judged(0, 1, 2, 4, 7, 11, 16, 25, 36, 80).verdict == "clean"
    rare = judged(3, 20, 30, 41, 80, 84)
    assert rare.verdict == "inconclusive"
    assert "growing by 0.0" in rare.reason


@pytest.mark.parametrize(("leak", "verdict"), [(0, "clean"), (MIB, "leak")])
@pytest.mark.parametrize("entries", [1, 16])
def test_a_full_cache_of_random_sizes_is_judged_alike_whenever_time_runs_out(
    entries, leak, verdict
):
    draw = random.Random(0)
    sizes = [draw.randrange(1 << 18) for _ in range(200)]
    held = [sum(sizes[: run + 1][-entries:]) + leak * run for run in range(200)]
    verdicts = {
        judge({LEDGER: held[:count]}, Settings(), Stop.TIME, 6).verdict for count in range(80, 200)
    }
    assert verdicts == {verdict}


def test_a_lucky_climb_of_a_full_cache_is_no_leak():
    for seed in range(300):
        draw = random.Random(seed)
        sizes = [draw.randrange(1 << 18) for _ in range(130)]
        held = [sum(sizes[run : run + 64]) for run in range(65)]
        assert judge({LEDGER: held}, Settings(), Stop.TIME, 6).verdict != "leak", seed


@pytest.mark.parametrize(
    ("runs", "stop", "erratic", "verdict"),
    [
        (10, Stop.TIME, LIVE, "inconclusive"),
        (10, Stop.TIME, HEAP, "leak"),
        (10, Stop.FIXED, LIVE, "leak"),
        (40, Stop.TIME, LIVE, "leak"),
    ],
)
def test_few_regular_runs_do_not_convict_beside_erratic_device_growth(runs, stop, erratic, verdict):
    samples = {
        STREAMS: series(lambda run: 1, runs),
        erratic: series(lambda run: 100 * MIB / (run + 1), runs),
    }
    judgement = judge(samples, Settings(), stop, 3)
    assert judgement.verdict == verdict
    assert any(growth.exceeded for growth in judgement.growth) == (verdict == "leak")


@given(st.integers(0, 10**6), st.sampled_from([HEAP, LIVE]), st.integers(100, 10**7))
def test_wandering_is_never_a_leak(seed, channel, spread):
    draw = random.Random(seed)
    assert adaptive({channel: [draw.randrange(spread) for _ in range(RUNS)]}).verdict != "leak"


@given(st.integers(0, 10**6), st.integers(50, 400))
def test_a_cache_of_random_keys_is_never_a_leak(seed, keys):
    draw, seen = random.Random(seed), set()
    samples = [seen.add(draw.randrange(keys)) or 8192 * len(seen) for _ in range(RUNS + 1)]
    assert adaptive({HEAP: samples}).verdict != "leak"


@given(st.integers(0, 10**6))
def test_uneven_growth_is_a_leak(seed):
    draw = random.Random(seed)
    samples = series(lambda run: draw.randrange(6000, 10_000))
    assert convicted(adaptive({HEAP: samples})) == {HEAP: pytest.approx(8000, rel=0.1)}


@given(st.integers(5, 290))
def test_a_sawtooth_is_never_a_leak(period):
    assert adaptive({HEAP: [8192 * (run % period) for run in range(RUNS + 1)]}).verdict != "leak"


def test_few_runs_convict_only_of_identical_growth():
    def verdict(*steps):
        return judge({HEAP: list(accumulate(steps, initial=0))}, Settings(), Stop.TIME, 3).verdict

    assert verdict(4096, 4096, 4096) == "leak"
    assert (
        verdict(4096, 4096)
        == verdict(*[1104] * 9)
        == verdict(4096, 2500, 3300, 1800)
        == "inconclusive"
    )


def test_small_growth_in_a_slow_test_convicts_only_if_it_does_not_jitter():
    """The steps of a clean OpenCL sort, while small caches filled."""
    steps = [2640, 2624, 2544, 2320, 2464, 7568, 1856, 2256, 2224, 2448, 2816, 1920, 1824, 2656]
    steps += [1872, 2096, 1840, 1840, 2320, 38560, 1824, 1712]

    def verdicts(steps):
        samples = list(accumulate(steps, initial=0))
        cuts = range(4, len(samples) + 1)
        return {judge({HEAP: samples[:n]}, Settings(), Stop.TIME, 3).verdict for n in cuts}

    assert verdicts(steps) == {"inconclusive"}
    assert verdicts([2200 + 64 * (run % 8 == 0) for run in range(60)]) == {"leak"}


def test_one_leak_on_every_layer_is_reported_once():
    live = series(lambda run: 1 << 16)
    samples = {LIVE: live, RESERVED: paged(live), LEDGER: paged(live), NVML: paged(live)}
    judgement = adaptive(samples | {HEAP: series(lambda run: 1500)})
    assert (convicted(judgement), judgement.findings) == ({LIVE: 1 << 16}, [])


def test_two_leaks_are_both_reported():
    samples = {LIVE: series(lambda run: 1024), HEAP: series(lambda run: MIB)}
    assert convicted(adaptive(samples)) == {LIVE: 1024, HEAP: MIB}


def test_a_growing_reserve_is_only_a_finding():
    reserved = series(lambda run: 2 * MIB)
    samples = {LIVE: series(lambda run: 0), RESERVED: reserved, LEDGER: reserved, NVML: reserved}
    judgement = adaptive(samples | {HEAP: series(lambda run: 2000)})
    assert judgement.verdict == "clean"
    assert [finding.kind for finding in judgement.findings] == ["pool-growth"]


def test_a_device_wide_figure_never_convicts():
    assert adaptive({SHARED: series(lambda run: 8 * MIB)}).verdict == "clean"


def test_an_allowed_handle_excuses_its_host_memory_too():
    samples = {STREAMS: series(lambda run: 1), HEAP: series(lambda run: 5000)}
    assert convicted(adaptive(samples)) == {STREAMS: 1}
    assert adaptive(samples, Settings(allow=frozenset({"cuda.stream"}))).verdict == "clean"
