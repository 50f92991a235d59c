"""The plan and the verdict, on made-up cases and on real recordings."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
from series import HEAP, LIVE, MIB, NVML, RESERVED, SHARED, STREAMS, ended, judged, series

from pytest_gpuleak.engine import replay
from pytest_gpuleak.engine.case import Case
from pytest_gpuleak.engine.plan import Step, plan
from pytest_gpuleak.engine.recording import Recording, Stop
from pytest_gpuleak.engine.verdict import verdict
from pytest_gpuleak.explain.holder import Holder
from pytest_gpuleak.meters import children
from pytest_gpuleak.settings import Settings

RECORDINGS = sorted(Path(__file__).with_name("recordings").glob("*.json"))
DEFAULTS = Settings()
TRACED = {"can_trace": True, "rechecked": True, "located": True, "seconds_per_run": 0.001}


def growing(runs, size=4096, **more):
    return Recording("test", {HEAP: series(lambda run: size, runs)}, **more)


def steps(*sizes, **more):
    return Recording("test", {HEAP: series(sizes.__getitem__, len(sizes))}, **more)


def container(runs, size=4096, bound="none", limit=0, **more):
    facts = {"per_run": {"heap": size}, "intake": 1, "lengths": list(range(runs + 1)), "group": 0}
    return Holder("m.held", noun="list", bound=bound, limit=limit, **facts | more)


def lost(size=4096, key="heap", **more):
    return Holder("m.function", "lost", per_run={key: size}, group=1, **more)


def traced(runs, size, *holders, **more):
    return growing(runs, size, holders=list(holders), surveyed_at=runs, **TRACED | more)


def holding(runs, size=4096, bound="none", limit=0, **more):
    return traced(runs, size, container(runs, size, bound, limit), **more)


def decided(recording, settings=DEFAULTS):
    case = Case(recording, settings)
    return plan(case) or verdict(case).verdict


@pytest.mark.parametrize(
    ("rule", "recording", "expected"),
    [
        ("no-meter", Recording("test", {SHARED: [0, 0, 0]}), "unmeasured"),
        ("one-run-kept-nothing", growing(0, fast=True, first_run={HEAP: [0, 64]}), "clean"),
        ("too-few-runs", growing(1, stop=Stop.FAILURE), "inconclusive"),
        ("still", growing(2, 0), "clean"),
        ("known-leak", holding(4, known={"m.held": "leak"}), "leak"),
        ("untrusted", growing(20, doubt="a device was busy", stop=Stop.END), "inconclusive"),
        ("too-little-to-convict", steps(*[2000, 2300] * 10, stop=Stop.END), "inconclusive"),
        ("native-cache", traced(5000, 4096, lost()), "leak"),
        ("confirm", holding(2500), "leak"),
        ("wait-for-eviction", holding(20, bound="guessed", stop=Stop.TIME), "inconclusive"),
        ("unclear", steps(9000, -5000, 30_000, 2000, 7000, stop=Stop.TIME), "inconclusive"),
        ("explained", holding(10, bound="enforced", limit=4096), "clean"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_rule(rule, recording, expected):
    assert (decided(recording), verdict(Case(recording, DEFAULTS)).rule) == (expected, rule)


POOL = {LIVE: series(lambda run: 0, 9), RESERVED: series(lambda run: 2 * MIB, 9)}
PLANS = {
    "too few runs": (growing(1, 0), Step.RUN),
    "a warm-up": (growing(3, can_trace=True), Step.RUN),
    "growth": (growing(4, can_trace=True), Step.TRACE),
    "uneven growth while torch.compile recompiles": (
        steps(190_000, 120_000, 70_000, 180_000, can_trace=True, doubt="it compiled"),
        Step.RUN,
    ),
    "growth with no block": (traced(4, 4096, located=False), Step.LOCATE),
    "a new leak": (holding(4, rechecked=False), Step.RECHECK),
    "an old trace": (replace(traced(400, 4096, lost()), surveyed_at=4), Step.TRACE),
    "native growth": (traced(16, 4096, lost(), others_follow=True), Step.WAIT),
    "a list": (holding(400, others_follow=True), Step.RUN),
    "signs of eviction": (holding(9000, bound="guessed"), Step.RUN),
    "a limit in reach": (holding(10, bound="enforced", limit=4096, seconds_left=20), Step.RUN),
    "a growing pool": (Recording("test", POOL), Step.RUN),
}


@pytest.mark.parametrize("what", PLANS)
def test_the_next_step(what):
    recording, step = PLANS[what]
    assert decided(recording) == step


@pytest.mark.parametrize("limit", [16, 400, 8192])
def test_a_cache_that_fits_is_never_convicted(limit):
    for runs in (3, 12, min(limit, 400)):
        for stop in (None, Stop.TIME):
            assert decided(holding(runs, 30_000, "enforced", limit, stop=stop)) in (
                "clean",
                Step.RUN,
            )


def test_max_cache_is_for_a_cache_that_fills_slowly():
    large = holding(400, 100_000, "enforced", 4096, stop=Stop.TIME)
    assert (decided(large), decided(large, Settings(max_cache=512 * MIB))) == ("leak", "clean")
    assert decided(holding(20, 10 * MIB, "enforced", 128, stop=Stop.TIME)) == "clean"


@pytest.mark.parametrize(("beside", "expected"), [(0, "clean"), (4 * MIB, "leak")])
def test_a_caches_size_includes_what_the_driver_takes_for_its_handles(beside, expected):
    cache = container(80, bound="enforced", limit=2048, per_run={STREAMS.key: 1})
    samples = {STREAMS: series(lambda run: 1, 80), NVML: series(lambda run: beside, 80)}
    recording = Recording("test", samples, holders=[cache], surveyed_at=80, **TRACED)
    assert decided(replace(recording, stop=Stop.TIME)) == expected


@pytest.mark.parametrize("runs", [3, 40, 400, 10_000])
@pytest.mark.parametrize("stop", [None, *Stop])
def test_a_guess_never_makes_a_test_clean(runs, stop):
    assert decided(holding(runs, bound="guessed", stop=stop)) != "clean"


def test_a_limit_that_was_outgrown_excuses_nothing_and_is_not_quoted():
    (cause,) = judged(holding(400, bound="enforced", limit=32)).shares
    assert cause.holder.endswith("that gained 1 entry in each of 400 runs")


def test_a_full_cache_that_frees_nothing_leaks_once_it_has_replaced_every_entry():
    def after(runs):
        full = container(runs, bound="enforced", limit=100, lengths=[100] * (runs + 1))
        return decided(traced(runs, 4096, full, stop=Stop.TIME))

    assert (after(50), after(200)) == ("inconclusive", "leak")


def test_a_cache_does_not_excuse_the_native_leak_beside_it():
    result = judged(traced(400, 134_096, container(400, 130_000, "enforced", 500), lost()))
    assert (result.causes, result.amounts()) == (["m.function"], {"host": 4096})


def test_lost_blocks_from_a_filling_caches_own_line_are_not_convicted():
    cache = container(20, 6000, "enforced", 10_000, lines=["m.py:3"])
    assert decided(traced(20, 10_096, cache, lost(lines=["m.py:3"]))) == "inconclusive"


def test_a_native_cache_is_not_given_what_a_cycle_keeps():
    cache = container(400, 0, "enforced", 1000, state="cache", fills=["heap"], per_run={})
    cycle = replace(lost(), state="cycle")
    assert judged(traced(400, 4096, cache, lost())).verdict == "clean"
    assert judged(traced(400, 4096, cache, cycle)).verdict == "leak"


def test_a_small_cache_does_not_excuse_a_large_uneven_leak():
    recording = holding(4, 1600, "enforced", 100_000)
    recording.samples = steps(1000, 17_000, 18_000, 31_000).samples
    assert decided(recording) == Step.RUN


def test_growth_before_a_failing_repeat_is_judged():
    assert decided(holding(30, stop=Stop.FAILURE, stop_detail="run 32 failed")) == "leak"
    assert decided(growing(3, stop=Stop.FAILURE, stop_detail="run 5 failed")) == "inconclusive"


def test_events_that_come_with_cached_arrays_are_no_leak():
    events = STREAMS._replace(label="cuda.event", incidental=True)
    recording = traced(400, 0, container(400, 0, "enforced", 2048, per_run={LIVE.key: 4096}))
    recording.samples = {LIVE: series(lambda run: 4096), events: series(lambda run: 2)}
    assert decided(recording) == "clean"


def test_the_drivers_figure_stands_with_the_handles_that_take_it():
    modules = STREAMS._replace(label="cuda.module")
    recording = traced(400, 0, container(400, per_run={modules.key: 2}))
    recording.samples = {modules: series(lambda run: 2), NVML: series(lambda run: 4 * MIB)}
    (cause,) = judged(recording).shares
    assert (cause.id, cause.amounts) == ("m.held", {"cuda.module": 2, "device": 4 * MIB})


@pytest.mark.parametrize(("runs", "wanted"), [(10, Step.RUN), (20, "leak")])
def test_a_known_leak_does_not_end_the_runs_while_a_pool_grows(runs, wanted):
    recording = holding(runs, 200_000, known={"m.held": "leak"})
    recording.samples |= {LIVE: [0] * (runs + 1), RESERVED: series(lambda run: 20 * MIB, runs)}
    assert decided(recording, Settings(max_runs=20)) == wanted
    assert judged(recording).amounts().get("device") == (20 * MIB if wanted == "leak" else None)


BLOCKS = HEAP._replace(meter="mimalloc", native_heap=False, counts_blocks=True)


def counting_blocks(step, runs, *holders):
    samples = {HEAP: series(lambda run: 0, runs), BLOCKS: series(step, runs)}
    return replace(traced(runs, 0, *holders), samples=samples)


def test_a_few_tiny_blocks_that_go_do_not_offset_large_ones_that_stay():
    def step(run):
        return {4: -9, 14: -11}.get(run, 1)

    counted = Settings(may_run_long=False)
    found = [decided(counting_blocks(step, n, container(n)), counted) for n in range(5, 401)]
    assert found == [Step.RUN] * 395 + ["leak"]


def test_among_counted_blocks_a_leak_has_the_size_that_was_traced():
    """A cache of larger blocks has filled since, so the average block is too large."""
    full = container(400, 400, "enforced", 1, lengths=[1] * 401, group=2)
    assert judged(counting_blocks(lambda run: 1, 400, container(400), full)).amounts() == {
        "host": 4096
    }


@pytest.mark.parametrize("path", RECORDINGS, ids=lambda path: path.stem)
def test_real_recordings(path):
    saved, _ = replay.load(path)
    assert decided(saved.recording, saved.settings) == path.stem.rpartition("-")[2]
    assert Recording.from_json(json.loads(json.dumps(saved.recording.to_json()))) == saved.recording


def test_a_run_can_be_recorded_and_replayed_and_shows_its_facts(pair):
    outcome = pair.check("-vv", env={"GPULEAK_RECORDINGS": "saved"})
    assert "leak test_it.py::test_leak: by the rule confirm" in outcome.output
    assert "KiB test_it.KEPT: held, length 19, bound none, so leak" in outcome.output
    replayed = pair.python("-m", "pytest_gpuleak.engine.replay", *(pair.path / "saved").iterdir())
    assert "test_leak: was leak, now Final(verdict='leak', rule='confirm'" in replayed.output


def test_more_steps_in_a_measured_run_than_in_a_traced_one_are_no_second_cause():
    kept = container(400, 8192, lengths=[run * 5 // 4 for run in range(401)])
    in_flight = Holder("m.request", "unseen", per_run={"heap": 3000}, group=1)
    recording = traced(400, 10_240, kept, in_flight, is_live=True, runs_to_drain=32, stop=Stop.END)
    assert judged(recording).causes == ["m.held"]


@pytest.mark.parametrize(("runs", "expected"), [(100, "inconclusive"), (3000, "leak")])
def test_a_cache_that_is_found_late_excuses_no_more_runs_than_fill_it(runs, expected):
    cache = container(0, 64, "enforced", 200, lines=["m.py:1"])
    recording = traced(runs, 4096, cache, lost(lines=["m.py:1"]), stop=Stop.TIME)
    assert decided(recording) == expected


@pytest.mark.parametrize(
    ("runs", "stop", "wanted"),
    [(20, Stop.TIME, "clean"), (40, Stop.TIME, "leak"), (20, Stop.SAFETY, "leak")],
)
def test_a_reserve_must_outlast_its_warm_up(runs, stop, wanted):
    recording = traced(runs, 0, stop=stop)
    reserve = {RESERVED._replace(warmup=33): series(lambda run: 20 * MIB, runs)}
    recording.samples |= {LIVE: [0] * (runs + 1), **reserve}
    assert decided(recording) == wanted


def test_growth_that_is_in_doubt_is_not_worth_tracing():
    assert decided(growing(6, 300_000, can_trace=True)) is Step.TRACE
    assert decided(growing(6, 300_000, can_trace=True, doubt="it recompiles")) is Step.RUN


@pytest.mark.parametrize(("intake", "cause"), [(0, "m.function"), (1, "m.held")])
def test_only_a_container_that_gains_names_a_larger_loss_beside_it(intake, cause):
    small = Holder("m.held", per_run={"heap": 112}, intake=intake, group=1)
    assert judged(traced(400, 150_000, small, lost(149_000))).causes == [cause]


def bystander(runs, **more):
    return container(runs, bound="tool", by_clock=True, group=2, **more)


def test_another_threads_entries_of_unknown_weight_convict_no_test():
    unweighed = bystander(16, size=8, in_place=True)
    on_our_line = Holder("m.test", "unseen", per_run={"heap": 28_000})
    recording = traced(16, 28_000, unweighed, on_our_line, stop=Stop.TIME)
    assert decided(recording) == "inconclusive"


def test_another_threads_entries_do_not_explain_a_buffers_leaps():
    samples = {HEAP: series(lambda run: 20_000 + 18_000 * (run % 3 == 0), 10)}
    recording = replace(traced(10, 0, bystander(10, size=20_000)), samples=samples)
    recording.holders[0].per_run["heap"] += 4000
    assert decided(recording) is Step.RUN


def test_growth_that_the_first_trace_left_unexplained_is_traced_again_at_the_end():
    recording = replace(traced(400, 11_400, bystander(400, size=10_000)), surveyed_at=4)
    assert decided(recording) is Step.TRACE
    assert decided(replace(recording, surveyed_at=400)) is Step.RUN


@pytest.mark.parametrize(("pool", "leaks"), [(LIVE, True), (children.LIVE["device"], False)])
def test_only_a_childs_own_pools_excuse_growth_of_its_heap(pool, leaks):
    heap = children.LIVE["host"]
    result = ended({pool: series(lambda run: MIB, 20), heap: series(lambda run: 3000, 20)})
    assert {growth.label: growth.exceeded for growth in result.growth}[heap.label] == leaks


def test_a_long_run_does_not_end_just_as_the_growth_slows():
    samples = {HEAP: series(lambda run: 30_000 if run < 560 else 5000 + 9000 * (run % 2), 650)}
    recording = replace(traced(650, 0, lost(64)), samples=samples)
    assert decided(recording) is Step.RUN
    assert decided(replace(recording, stop=Stop.TIME)) == "inconclusive"


def test_another_threads_container_that_is_found_at_the_last_run_passes_no_leak():
    found_late = bystander(400, size=16_000, lengths=[210])
    recording = traced(400, 13_000, found_late, lost(16_400))
    assert decided(recording) is Step.RUN
    assert decided(recording, Settings(may_run_long=False)) == "inconclusive"


def test_such_a_container_on_the_host_leaves_no_doubt_of_a_leak_on_the_device():
    recording = traced(8, 0, bystander(8, lengths=[5]), lost(MIB, LIVE.key), stop=Stop.TIME)
    recording.samples[LIVE] = series(lambda run: MIB, 8)
    assert decided(recording) == "leak"


@pytest.mark.parametrize(("size", "expected"), [(1100, "clean"), (1200, "leak")])
def test_a_tools_bytes_do_not_lift_steady_growth_over_the_threshold(size, expected):
    tools = Holder("runtime", "lost", bound="tool", per_run={"heap": 128})
    recording = traced(5000, size, tools, lost(size - 128))
    assert decided(recording) == expected


def test_steady_growth_within_the_error_of_other_entries_gets_a_long_run():
    recording = traced(400, 11_400, bystander(400, size=10_000))
    assert decided(recording) is Step.RUN
    assert decided(recording, Settings(may_run_long=False)) == "inconclusive"
    assert decided(traced(5000, 11_400, bystander(5000, size=10_000))) == "inconclusive"


def test_a_meter_that_fell_overall_is_not_said_to_grow():
    result = judged(steps(80_000, -90_000, 30_000, -30_000, stop=Stop.TIME))
    assert result.reason.startswith("malloc heap was still rising and falling after 4")
