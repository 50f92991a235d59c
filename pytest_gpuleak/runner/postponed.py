"""Long runs, which wait for the last test: they may use up what no meter sees."""

from __future__ import annotations

from dataclasses import replace

from pytest_gpuleak.checking import numbers, repeats
from pytest_gpuleak.checking.check import Check
from pytest_gpuleak.checking.repeats import RankGroup, RepeatError, Vote
from pytest_gpuleak.checking.session import Session
from pytest_gpuleak.checking.watchdog import BlockedError, Watchdog
from pytest_gpuleak.model import Result
from pytest_gpuleak.runner.rerun import Rerun
from pytest_gpuleak.settings import Settings

_OF_THE_OWN_RUN = ("peak", "kept", "unmeasured-limit")  # kinds of finding


def check_again(
    first: Result,
    runs: Rerun,
    session: Session,
    given: Settings,
    watchdog: Watchdog,
    group: RankGroup,
) -> Result:
    """The new check's verdict, with what the first one measured of the test's own run."""
    runs.resume()
    # Other tests may have stocked a library's free lists, which hide a leak until they are empty.
    min_runs = max(given.min_runs, min(numbers.CAREFUL_RUNS, given.max_runs))
    settings = replace(given.without_limits(), min_runs=min_runs, is_min_runs_given=True)
    check = Check(session, settings, runs)
    try:
        with watchdog.installed(), watchdog.watching(first.runs + 1, given.max_time):
            runs.repeat(traced=False)
        result = repeats.finish(check, runs.repeat, watchdog, group)
    except (RepeatError, BlockedError) as error:
        group.agree(Vote(False, False, given.max_time, f"a repeat {error}", True, watchdog.fired))
        return replace(first, reason=f"after the other tests, a repeat {error}")
    finally:
        check.close()
        runs.close()
    result.findings += (f for f in first.findings if f.kind in _OF_THE_OWN_RUN)
    own = {
        name: getattr(first, name)
        for name in ("kept", "peak", "fixtures", "before", "after", "started_device")
    }
    return replace(result, runs=first.runs + result.runs, **own)
