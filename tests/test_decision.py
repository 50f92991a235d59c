"""Each rule of the decision, on the case that it is there for, and real recordings replayed."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
from series import DEFAULTS, HEAP, LIVE, MIB, RESERVED, RSS, SHARED, STREAMS, series

from pytest_gpuleak.engine import outcome, replay
from pytest_gpuleak.engine.decision import RULES, Final, Step, decide
from pytest_gpuleak.engine.recording import LongRun, Recording, Stop
from pytest_gpuleak.explain.evidence import Container, Site

RECORDINGS = sorted(Path(__file__).with_name("recordings").glob("*.json"))
SEARCHED = {"traced": True, "searched": True, "can_trace": True, "seconds_left": 20}


def growing(runs, size=4096, **more):
    return Recording("test", {HEAP: series(lambda run: size, runs)}, **more)


def holding(runs, size=4096, policy="keeps", limit=None, **more):
    lengths = list(range(runs + 1))
    per_run = {"heap": size}
    container = Container(
        "m.held", policy=policy, limit=limit, gain=1, intake=1, per_run=per_run, lengths=lengths
    )
    return growing(runs, size, containers=[container], **SEARCHED | more)


def steps(*sizes, **more):
    return Recording("test", {HEAP: series(sizes.__getitem__, len(sizes))}, **more)


UNHELD = SEARCHED | {"located": True, "sites": [Site("m.function", "heap", 4096)]}
POOL = {LIVE: series(lambda run: 0, 9), RESERVED: series(lambda run: 2 * MIB, 9)}
EXAMPLES = {
    "no-meter": (Recording("test", {SHARED: [0, 0, 0]}), "unmeasured"),
    "one-run-kept-nothing": (growing(0, fast=True, first_run={HEAP: [0, 64]}), "clean"),
    "too-few-runs": (growing(1, 0), Step.RUN),
    "still": (growing(2, 0), "clean"),
    "screen": (growing(3, can_trace=True), Step.RUN),
    "trace": (growing(4, can_trace=True), Step.SEARCH),
    "locate": (growing(4, **SEARCHED), Step.LOCATE),
    "search": (growing(4, traced=True, can_trace=True), Step.SEARCH),
    "known-leak": (holding(4, known={"m.held": "leak"}), "leak"),
    "untrusted": (growing(400, doubt="a device was still busy"), "inconclusive"),
    "too-little-to-convict": (steps(*[2000, 2300] * 10, stop=Stop.TIME), "inconclusive"),
    "native-cache": (growing(16, can_run_elsewhere=True, **UNHELD), Step.RUN_ELSEWHERE),
    "confirm": (holding(400), "leak"),
    "wait-for-eviction": (
        holding(20, policy="evicts", known={"m.held": "undecided"}),
        "inconclusive",
    ),
    "unclear": (steps(9000, -5000, 30_000, 2000, 7000, stop=Stop.TIME), "inconclusive"),
    "watch-it-fill": (holding(10, policy="limited", limit=128), Step.RUN),
    "growing-pool": (Recording("test", POOL, traced=True), Step.RUN),
    "explained": (holding(10, policy="limited", limit=4096), "clean"),
}


def decided(recording, settings=DEFAULTS, rules=RULES):
    found = decide(recording, settings, rules)
    return found.rule, getattr(found.outcome, "verdict", found.outcome)


@pytest.mark.parametrize("rule", RULES)
def test_no_rule_can_be_deleted(rule):
    name = rule.__name__.replace("_", "-")
    recording, expected = EXAMPLES[name]
    assert decided(recording) == (name, expected)
    others = [other for other in RULES if other is not rule]
    try:
        assert decided(recording, rules=others)[1] != expected
    except (ValueError, LookupError):  # later rules rely on it
        assert name in ("still", "explained")


def test_every_example_has_its_rule():
    assert list(EXAMPLES) == [rule.__name__.replace("_", "-") for rule in RULES]


@pytest.mark.parametrize("seconds", [0.001, 1])
@pytest.mark.parametrize("policy", ["limited", "evicts"])
@pytest.mark.parametrize("limit", [16, 400, 8192])
def test_a_cache_that_fits_is_never_convicted(limit, policy, seconds):
    for runs in (3, 12, min(limit, 400)):
        for stop in (None, Stop.TIME):
            recording = holding(runs, 30_000, policy, limit, seconds_per_run=seconds, stop=stop)
            assert decided(recording)[1] in ("clean", Step.RUN)


def test_max_cache_is_for_a_cache_that_fills_slowly():
    assert decided(holding(400, 100_000, "limited", 4096))[1] == "leak"
    assert decided(holding(20, 10 * MIB, "limited", 128, stop=Stop.TIME))[1] == "clean"
    roomy = replace(DEFAULTS, max_cache=512 * MIB)
    assert decided(holding(400, 100_000, "limited", 4096), roomy)[1] == "clean"


def test_a_limit_that_the_code_does_not_keep_to():
    assert decided(holding(400, policy="evicts", limit=32))[1] == "leak"


def test_eviction_without_a_stated_limit_gets_more_runs():
    assert decided(holding(400, policy="evicts"))[1] == Step.RUN
    assert decided(holding(10_000, policy="evicts"))[1] == "inconclusive"


def test_a_cache_does_not_excuse_the_native_leak_beside_it():
    recording = holding(400, 6000, "limited", 10_000, **UNHELD)
    recording.samples = {HEAP: series(lambda run: 6000 + 4096)}
    result = outcome.result(decide(recording, DEFAULTS))
    assert (result.causes, result.amounts()) == (["m.function"], {"host": 4096})


def test_a_small_cache_does_not_excuse_a_large_uneven_leak():
    recording = holding(4, 1600, "limited", 10_000, located=True)
    recording.samples = steps(1000, 17_000, 18_000, 31_000).samples
    assert decided(recording) == ("unclear", Step.RUN)
    recording.samples = steps(1000, 1200, 18_000, 31_000).samples  # entries of random sizes
    assert decided(recording) == ("explained", "clean")


def test_only_a_steady_resident_set_adds_to_a_caches_size():
    def verdict(*resident):
        recording = holding(4, 8000, "limited", 2048, stop=Stop.TIME)
        recording.containers[0].may_own = ["host"]
        recording.samples[RSS] = series(lambda run: resident[run] * MIB, 4)
        return decided(recording)[1]

    assert (verdict(9, 13, -7, 8), verdict(3, 3, 3, 3)) == ("clean", "leak")


@pytest.mark.parametrize(
    ("ended", "verdict"), [("grew", "leak"), ("stopped", "clean"), ("undecided", "inconclusive")]
)
def test_a_long_run_elsewhere_decides(ended, verdict):
    assert decided(growing(16, long_run=LongRun(ended, 5000), **UNHELD))[1] == verdict


def test_growth_before_a_failing_repeat_is_judged():
    assert decided(holding(30, stop=Stop.FAILURE, stop_detail="run 32 failed"))[1] == "leak"
    assert decided(growing(3, stop=Stop.FAILURE, stop_detail="run 5 failed"))[1] == "inconclusive"


@pytest.mark.parametrize("path", RECORDINGS, ids=lambda path: path.stem)
def test_real_recordings(path):
    saved = replay.load(path)
    found = decide(saved.recording, saved.settings)
    assert isinstance(found.outcome, Final)
    assert found.outcome.verdict == saved.verdict == path.stem.rpartition("-")[2]
    assert Recording.from_json(json.loads(json.dumps(saved.recording.to_json()))) == saved.recording


def test_a_run_can_be_recorded_and_replayed(pair):
    outcome = pair.check("-vv", env={"GPULEAK_RECORDINGS": "saved"})
    assert "leak test_it.py::test_leak: by the rule confirm" in outcome.output
    replayed = pair.python("-m", "pytest_gpuleak.engine.replay", *(pair.path / "saved").iterdir())
    assert (
        "test_leak: was leak, now Final(verdict='leak', reason=None) by confirm" in replayed.output
    )


def cache(name, limit, lengths, **more):
    facts = {"gain": 1, "intake": 1, "opaque": 1, "library": "m", "lengths": list(lengths)}
    return Container(name, policy="limited", limit=limit, **facts, **more)


def test_a_cache_that_passes_its_limit_excuses_no_other():
    def beside_a_small_cache(runs):
        large = cache("m.large", 2048, range(runs + 1), per_run={"heap": MIB})
        caches = [large, cache("m.small", 12, range(runs + 1))]
        return decide(growing(runs, MIB, containers=caches, **SEARCHED), DEFAULTS)

    assert beside_a_small_cache(6).rule == "watch-it-fill"
    assert beside_a_small_cache(400).outcome.verdict == "leak"


def test_events_that_come_with_cached_arrays_are_no_leak():
    events = STREAMS._replace(label="cuda.event", incidental=True)
    samples = {LIVE: series(lambda run: 4096), events: series(lambda run: 2)}
    caches = [cache("m.cache", 2048, range(401), per_run={LIVE.key: 4096})]
    recording = Recording("test", samples, containers=caches, **SEARCHED)
    assert decided(recording)[1] == "clean"
    assert decided(replace(recording, sites=[Site("m.record", events.key, 2)]))[1] == "leak"


def test_a_limit_that_was_outgrown_is_not_quoted():
    result = outcome.result(decide(holding(400, policy="evicts", limit=1), DEFAULTS))
    assert result.shares[0].holder.endswith("that gained 1 entry in each of 400 runs")


BLOCKS = HEAP._replace(meter="mimalloc", native_heap=False, counts_blocks=True)


def counting_blocks(step, runs, **more):
    samples = {HEAP: series(lambda run: 0, runs), BLOCKS: series(step, runs)}
    return Recording("test", samples, **more)


def test_a_few_tiny_blocks_that_go_do_not_offset_large_ones_that_stay():
    def step(run):
        return {4: -9, 14: -11}.get(run, 1)

    found = [
        decided(counting_blocks(step, runs, python_per_run=4096, **UNHELD))[1]
        for runs in range(5, 401)
    ]
    assert found == [Step.RUN] * 395 + ["leak"]


def test_a_count_of_blocks_that_keeps_coming_back_is_clean():
    sawtooth = counting_blocks(
        lambda run: 1 if run % 20 else -19, 400, python_per_run=4096, **UNHELD
    )
    assert decided(sawtooth)[1] == "clean"


def test_among_counted_blocks_a_leak_has_the_size_that_was_traced():
    """A cache of larger blocks has filled since, so the average block is too large."""
    containers = holding(400).containers
    recording = counting_blocks(
        lambda run: 1, 400, python_per_run=4500, containers=containers, **SEARCHED
    )
    assert outcome.result(decide(recording, DEFAULTS)).amounts() == {"host": 4096}
