"""The decision from counters alone, on generated series."""

import math
import random
from itertools import accumulate
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from series import (
    HEAP,
    LEDGER,
    LIVE,
    MIB,
    NVML,
    RESERVED,
    RUNS,
    SHARED,
    STREAMS,
    decided,
    ended,
    series,
)

from pytest_gpuleak.checking.extra_steps import ExtraSteps
from pytest_gpuleak.meters.meter_set import MeterSet
from pytest_gpuleak.sampling import trend
from pytest_gpuleak.sampling.allowance import Allowance
from pytest_gpuleak.sampling.layers import Role, Series

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


def paged(samples):
    return [-(-value // (2 * MIB)) * 2 * MIB for value in samples]


def convicted(result):
    return {growth.name: growth.per_run for growth in result.leaks}


def steps_verdict(*steps):
    return ended({HEAP: list(accumulate(steps, initial=0))}, cut_short=True).verdict


@given(st.integers(1500, 10**8), st.integers(0, RUNS - 1), st.sampled_from([0, 544_768, -1000]))
def test_steady_growth_is_exact_despite_one_step(size, at, jump):
    samples = series(lambda run: size + jump * (run == at))
    assert convicted(decided({HEAP: samples})) == {"malloc heap": size}


@given(st.integers(0, RUNS - 1), st.integers(1, 10**9))
def test_one_step_is_clean(at, size):
    samples = {HEAP: series(lambda run: size * (run == at))}
    assert decided(samples).verdict == "clean"
    assert ended(samples, cut_short=True).verdict == "clean" or at >= RUNS - 6


@given(st.integers(2, 40), st.integers(0, 39))
def test_a_staircase_is_a_leak(period, phase):
    samples = series(lambda run: 4096 * period * ((run + phase) % period == 0))
    assert convicted(ended({HEAP: samples})) == {"malloc heap": 4096}


@pytest.mark.parametrize("runs", range(12, 24))
@pytest.mark.parametrize("phase", [0, 1])
def test_a_leak_in_every_other_run_is_steady_after_any_number_of_runs(runs, phase):
    samples = series(lambda run: 8192 * (run % 2 == phase) + 2400 * (run == 1), runs)
    assert trend.fit(samples, 1024, final=True)[:2] == (trend.Shape.STEADY, 4096)


def test_a_small_leak_behind_large_pages():
    samples = paged(series(lambda run: 4096, 4000))
    assert convicted(ended({NVML: samples})) == {"nvml process on device 0": 4096}


@given(st.integers(3, 350), st.integers(16_384, 10**7))
def test_growth_that_stops_is_clean_and_a_finding(entries, size):
    result = decided({HEAP: series(lambda run: size * (run < entries))})
    assert result.verdict == "clean"
    (finding,) = result.findings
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
    result = decided({HEAP: series(step)})
    assert result.verdict == "inconclusive"
    assert "more and more slowly" in result.reason


def test_a_late_rare_load_of_code_does_not_keep_the_verdict_open():
    loads = (0, 1, 2, 4, 7, 11, 16, 25, 36, 80)
    assert ended({STREAMS: series(lambda run: run in loads, 88)}, cut_short=True).verdict == "clean"


@pytest.mark.parametrize("swing", [20_000, 100_000])
def test_a_leak_beside_swings_over_200_seeds(swing):
    def verdicts(leak):
        for seed in range(200):
            draw = random.Random(seed)
            samples = [draw.randrange(swing) + leak * run for run in range(RUNS + 1)]
            yield decided({HEAP: samples}).verdict

    leaking = list(verdicts(10_000))
    assert leaking.count("leak") >= 190
    assert "clean" not in leaking
    assert set(verdicts(0)) == {"clean"}


def test_a_lucky_climb_of_a_full_cache_is_no_leak():
    for seed in range(300):
        draw = random.Random(seed)
        sizes = [draw.randrange(1 << 18) for _ in range(130)]
        held = [sum(sizes[run : run + 64]) for run in range(65)]
        assert ended({LEDGER: held}, cut_short=True).verdict != "leak", seed


@given(st.integers(0, 10**6), st.sampled_from([HEAP, LIVE]), st.integers(100, 10**7))
def test_wandering_is_never_a_leak(seed, channel, spread):
    draw = random.Random(seed)
    assert decided({channel: [draw.randrange(spread) for _ in range(RUNS + 1)]}).verdict != "leak"


@given(st.integers(0, 10**6), st.integers(50, 400))
def test_a_cache_of_random_keys_is_never_a_leak(seed, keys):
    draw, seen = random.Random(seed), set()
    samples = [seen.add(draw.randrange(keys)) or 8192 * len(seen) for _ in range(RUNS + 1)]
    assert decided({HEAP: samples}).verdict != "leak"


@given(st.integers(0, 10**6))
def test_uneven_growth_is_a_leak(seed):
    draw = random.Random(seed)
    samples = series(lambda run: draw.randrange(6000, 10_000))
    assert convicted(decided({HEAP: samples})) == {"malloc heap": pytest.approx(8000, rel=0.1)}


@given(st.integers(5, 390))
def test_a_sawtooth_is_never_a_leak(period):
    assert decided({HEAP: [8192 * (run % period) for run in range(RUNS + 1)]}).verdict != "leak"


def test_few_runs_convict_only_of_growth_that_is_alike():
    assert steps_verdict(4096, 4096, 4096) == steps_verdict(4096, 4096) == "leak"
    assert steps_verdict(4096, 2500) == steps_verdict(4096, 2500, 3300, 1800) == "inconclusive"
    assert steps_verdict(2 * MIB, 2 * MIB, MIB // 2) == "inconclusive"


def test_small_growth_in_a_slow_test_convicts_only_if_it_does_not_jitter():
    """The steps of a clean OpenCL sort, while small caches filled."""
    steps = [2640, 2624, 2544, 2320, 2464, 7568, 1856, 2256, 2224, 2448, 2816, 1920, 1824, 2656]
    steps += [1872, 2096, 1840, 1840, 2320, 38560, 1824, 1712]
    assert {steps_verdict(*steps[:count]) for count in range(4, len(steps) + 1)} == {"inconclusive"}
    assert steps_verdict(*[2200 + 64 * (run % 8 == 0) for run in range(60)]) == "leak"


def test_one_leak_on_every_layer_is_reported_once():
    live = series(lambda run: 1 << 16)
    samples = {LIVE: live, RESERVED: paged(live), LEDGER: paged(live), NVML: paged(live)}
    result = decided(samples | {HEAP: series(lambda run: 1500)})
    assert (convicted(result), result.findings) == ({"pool live on device 0": 1 << 16}, [])


def test_two_leaks_are_both_reported():
    result = decided({LIVE: series(lambda run: 1024), HEAP: series(lambda run: MIB)})
    assert convicted(result) == {"pool live on device 0": 1024, "malloc heap": MIB}


@pytest.mark.parametrize(("step", "verdict"), [(MIB // 2, "clean"), (2 * MIB, "leak")])
def test_a_growing_reserve_is_a_finding_and_past_max_cache_a_leak(step, verdict):
    reserved = series(lambda run: step)
    samples = {LIVE: series(lambda run: 0), RESERVED: reserved, LEDGER: reserved, NVML: reserved}
    result = decided(samples | {HEAP: series(lambda run: 2000)})
    assert (result.verdict, result.amounts()) == (verdict, {"device": step} if result.leaks else {})
    assert [finding.kind for finding in result.findings] == ["pool-growth"]


def test_a_device_wide_figure_never_convicts():
    samples = {SHARED: series(lambda run: 8 * MIB), HEAP: series(lambda run: 0)}
    assert decided(samples).verdict == "clean"


def test_an_allowed_handle_excuses_its_host_memory_too():
    samples = {STREAMS: series(lambda run: 1), HEAP: series(lambda run: 5000)}
    assert convicted(decided(samples)) == {"cuda.stream on device 0": 1}
    assert decided(samples, allow=frozenset({"cuda.stream"})).verdict == "clean"


def test_a_leap_of_the_heap_in_the_last_run_is_no_stop_of_resident_memory():
    resident = [8192 * run for run in range(60)]
    beside_the_heap = [*resident[:-1], resident[-1] - 573_440]
    rising = Series(HEAP, Role.BACKSTOP, resident, beside_the_heap, 16_384, least_rise=1024)
    assert not rising.is_still(5, is_final=True)


def test_thirty_long_waits_leave_the_next_test_hundreds_of_runs(monkeypatch):
    allowance, used = Allowance(MeterSet(), workers=1), [0]
    monkeypatch.setattr(allowance, "free", lambda _: (20_000 * MIB) - used[0])

    def runs_allowed(size):
        samples = [size * run for run in range(8)]
        wanted = range(7, 256 * MIB // size)
        stops = (n for n in wanted if allowance.danger("host", samples, n * size, size, None))
        return next(stops, wanted.stop)

    for _ in range(30):
        grown = runs_allowed(MIB) * MIB
        used[0] += grown
        allowance.charge({"host": grown})
    assert runs_allowed(64 * 1024) > 400


def test_an_arena_that_is_handed_back_is_no_stop_of_resident_memory():
    resident = series(lambda run: -700_000 if run == 12 else 65_536, runs=13)
    rising = Series(HEAP, Role.BACKSTOP, resident, resident, 16_384, least_rise=1024)
    assert not rising.is_still(4, is_final=False)


def test_one_slow_sample_does_not_lower_the_growth_of_the_other_runs():
    subject = SimpleNamespace(steps=0, steps_per_run=4)
    extra_steps, heap = ExtraSteps(subject, capacity=8), [0]
    for sample, made in enumerate([4, 5, 4000, 4, 6], start=1):
        subject.steps += made
        heap.append(subject.steps * 1000)
        extra_steps.count_run(sample)
    assert extra_steps.corrected({"heap": heap[1:]}, 1) == {"heap": [*range(4000, 20_001, 4000)]}
