"""A program's history, and the climbs that are found in it, on generated readings."""

import random
from collections import Counter

import pytest

from pytest_gpuleak.heap.holder import Holder
from pytest_gpuleak.meters.base import HEAP
from pytest_gpuleak.monitor.gauges import LIVE_HEAP
from pytest_gpuleak.monitor.history import MOST_POINTS, History
from pytest_gpuleak.monitor.looks import Suspect
from pytest_gpuleak.monitor.rule import Judgement, Standing
from pytest_gpuleak.monitor.sampling import Moment
from pytest_gpuleak.monitor.tracking import Tracker
from pytest_gpuleak.settings import Settings
from pytest_gpuleak.units import MIB


def followed(level, seconds, in_flight=0, every=0.1):
    """Return the tracker, and its judgement, after a run whose level is this function of time."""
    history, noise = History(), random.Random(0)
    tracker = Tracker(history, Settings())
    for n in range(round(seconds / every)):
        swing = noise.choice([0, 1, 1]) * noise.random() * in_flight
        history.add(n * every, 0, {LIVE_HEAP: int((level(n * every) + swing) * MIB)})
        if n % 4 == 3 and n * every > seconds - 100:
            tracker.review()
    return tracker, Judgement(tracker.climbs, history, [], [], Settings())


@pytest.mark.parametrize("in_flight", [0, 500])
@pytest.mark.parametrize(
    ("level", "is_a_leak"),
    [
        (lambda t: 2 * t, True),
        (lambda t: 10 * (t // 6), True),
        (lambda t: 900 * (t > 1) + 3 * max(t - 20, 0), True),
        (lambda t: 1000 * (t < 5) + 2 * t, True),
        (lambda t: 0.3 * t, False),
        (lambda t: 20 * min(t, 15), False),
        (lambda t: 500 * (t > 22) + 500 * (t > 26), False),
        (lambda t: 30 * (t % 9), False),
    ],
    ids=["steady", "rare", "late", "after a peak", "small", "stops", "two loads", "sawtooth"],
)
def test_the_rule(level, is_a_leak, in_flight):
    _, judgement = followed(level, 32, in_flight)
    assert bool(judgement.having(Standing.LEAK)) == is_a_leak


@pytest.mark.parametrize(("stops_at", "standing"), [(20, Standing.LEAK), (12, Standing.STOPPED)])
def test_growth_after_the_last_review_counts_though_it_is_freed_at_the_end(stops_at, standing):
    tracker, _ = followed(lambda t: 4 * t, 12)
    history = tracker._history
    for tenths in range(120, 200):
        history.add(tenths / 10, 0, {LIVE_HEAP: int(4 * min(tenths / 10, stops_at) * MIB)})
    history.add(20, 0, {LIVE_HEAP: 0})
    tracker.review(is_final=True)
    (share,) = Judgement(tracker.climbs, history, [], [], Settings()).having(standing)
    assert share.total / MIB == pytest.approx(4 * stops_at, rel=0.1)


def test_a_leak_that_slows_its_program_down_is_charged_its_faster_beginning():
    def level(seconds):
        return 20 * (seconds / 10) ** 0.6

    tracker, _ = followed(level, 10)
    tracker.review(is_final=True)
    suspect = Suspect(Holder("app.total", "object"), Moment(4, 0), Moment(7, 0))
    suspect.gained = Counter({HEAP: (level(7) - level(4)) * MIB})
    suspect.retained = {HEAP: level(7) * MIB}
    judgement = Judgement(tracker.climbs, tracker._history, [suspect], [], Settings())
    (share,) = judgement.having(Standing.LEAK)
    assert share.holder is suspect.holder
    assert share.total / MIB == pytest.approx(20, rel=0.1)


def test_a_long_runs_history_is_bounded_and_still_shows_a_late_leak():
    tracker, judgement = followed(lambda t: 100 + 3 * max(t - 2985, 0), 3000)
    history = tracker._history
    assert len(history) < MOST_POINTS and history.seconds[0] == 0
    assert max(b - a for a, b in zip(history.seconds, history.seconds[1:], strict=False)) < 15
    (share,) = judgement.having(Standing.LEAK)
    assert share.climb.start.seconds == pytest.approx(2985, abs=0.5)
