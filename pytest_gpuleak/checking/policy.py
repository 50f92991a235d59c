"""The policy: screen, explain, judge, wait. docs/verdicts.md says the same in words.

Growth is excused only by a stop that was seen, by a declared limit within `max_cache`, or by the
user. Time only cuts the waiting short.
"""

from __future__ import annotations

from collections.abc import Callable, Generator
from math import inf
from typing import NamedTuple

from pytest_gpuleak.checking import numbers, verdicts
from pytest_gpuleak.checking.budget import Budget, End
from pytest_gpuleak.checking.explaining import Explainer, missed_the_rise
from pytest_gpuleak.checking.judging import Judgement
from pytest_gpuleak.checking.probe import Probe, Rising
from pytest_gpuleak.checking.runs import Runs
from pytest_gpuleak.checking.session import Session
from pytest_gpuleak.checking.verdicts import Decision
from pytest_gpuleak.checking.waits import Waits
from pytest_gpuleak.sampling import trend
from pytest_gpuleak.sampling.layers import Role
from pytest_gpuleak.sampling.trend import Shape, Trend
from pytest_gpuleak.settings import MARKED_MIN_RUNS, Settings
from pytest_gpuleak.subject import Subject

# These only say when things are done; they decide no verdict.
_STRETCH = 16  # the meters are looked at again after a 16th more runs
_EXPLAIN_AGAIN_AFTER = 32  # times as many runs, in case other holders have taken over
_STALE_AFTER = 3  # times as many runs, when the wait is over
_SLOW_PART = 10  # a screen that has taken this part of max_time is dearer than an explanation
_SMALLEST_NATIVE_RECORD = 64  # bytes per run: less cannot stand for a scarce native resource

_MORE_RUNS_FOLLOW, _NO_RUN_FOLLOWS = inf, 0  # as the number of runs that are wanted


class Policy(NamedTuple):
    """Decides one check. `decide` is a generator that yields whenever the subject must run."""

    runs: Runs
    probe: Probe
    budget: Budget
    explainer: Explainer
    session: Session
    settings: Settings
    subject: Subject
    is_fast: bool
    tell: Callable[[Decision], None]  # a leak that a program has shown so far

    def decide(self) -> Generator[bool, None, Decision]:
        probe, budget, explainer = self.probe, self.budget, self.explainer

        if not self.settings.may_repeat:
            return verdicts.NO_REPEATS

        # 1. Screen: leave if the meters are still.
        if not probe.has_a_meter and probe.may_get_a_meter:
            yield from self.runs.measured()
        if not probe.has_a_meter:
            return verdicts.NO_METER
        if cleared := self._kept_nothing_at_first():
            return cleared
        while self._may_run(self.settings.most_runs) and self._screen_goes_on():
            yield from self.runs.measured()
            if cleared := self._kept_nothing_at_first():
                return cleared
        if probe.measured < self.settings.fewest_runs and not budget.runaway:
            return verdicts.cut_short(budget, "too-few-runs")

        if known := self._as_in_the_baseline():
            return known

        wanted = self.settings.most_runs
        while self._rising(wanted):
            # 2. Explain what still grows, unless that is only garbage or a pool that was missed.
            is_last = not self._may_run(wanted)
            if self._needs_explaining(wanted, is_last):
                if self._was_misled():
                    return (yield from self._afresh())
                yield from explainer.explain(self._rising(wanted), is_last)
            while unexplained := explainer.next_to_locate(self._judge(wanted).unexplained()):
                yield from explainer.locate(unexplained)

            # 3. Judge each holder. A known cause or a declared limit needs no wait.
            judgement = self._judge(wanted)
            wanted = self._waits.runs_to_wait(judgement, explainer.explained_at is not None)
            if not self._may_run(wanted):
                return self._verdict(judgement, wanted)
            if self._must_postpone(judgement, wanted):
                return verdicts.POSTPONED
            if self.subject.is_live and probe.measured >= self.settings.max_runs:
                self.tell(self._verdict_so_far(judgement))  # the program may be killed meanwhile
            del judgement  # it would be on the heap at the next sample

            # 4. Wait for the growth to stop, on the meters alone.
            if (yield from self._wait(wanted)):
                return (yield from self._afresh())

        if budget.end is End.FAILURE:
            return verdicts.cut_short(budget, "failed-repeat")
        if self._creeps():
            yield from explainer.explain([])
        return verdicts.STILL

    @property
    def _waits(self) -> Waits:
        return Waits(self.budget, self.session, self.settings)

    def _may_run(self, most: float) -> bool:
        return not self.budget.end and self.probe.measured < most

    def _is_careful(self) -> bool:
        """Return whether there is still time for the extra runs that find a rare or hidden leak."""
        settings = self.settings
        is_marked = settings.is_marked and settings.min_runs == MARKED_MIN_RUNS
        is_wanted = (is_marked and not self.subject.is_live) or self.probe.has_coarse_heap
        is_cheap = self.budget.seconds_per_run * numbers.CAREFUL_RUNS < self.settings.max_time
        return is_wanted and is_cheap and not settings.runs

    def _still_runs(self) -> int:
        if not self._is_careful():
            return numbers.STILL_RUNS
        affordable = int(numbers.CAREFUL_SECONDS / self.budget.seconds_per_run)
        return max(min(numbers.CAREFUL_RUNS, affordable), self.settings.min_runs)

    def _rising(self, wanted: float) -> list[Rising]:
        """Return the meters whose growth has not stopped.

        `wanted` is the number of measured runs that the check means to reach. Once it is reached,
        or the budget has ended, the samples are judged as final: a shorter stop will do.
        """
        probe, runaway = self.probe, self.budget.runaway
        found = probe.rising(self._still_runs(), is_final=not self._may_run(wanted))
        # A buffer's spare room shows only as resident memory, while the heap's figure is still.
        is_resident = any(one.series.channel.is_resident for one in found)
        if is_resident and not any(one.series.channel.is_live_heap for one in found):
            heaps = (series for series in probe.series() if series.channel.is_live_heap)
            found[:0] = (Rising(heap, Trend(Shape.LEVEL, 0)) for heap in heaps)
        return [one._replace(trend=one.series.if_runaway(runaway) or one.trend) for one in found]

    def _kept_nothing_at_first(self) -> Decision | None:
        """Return `clean` if the subject's own run and its first repeat are enough for that."""
        probe, settings = self.probe, self.settings
        has_usual_warm_up = probe.first == 1  # the own run, and no other
        if probe.has_coarse_heap or self.budget.end is End.FAILURE or not has_usual_warm_up:
            return None
        if self.is_fast and probe.measured < 2:
            latest = probe.series() if probe.measured else probe.own_run()
            stayed = latest and all(series.stayed(part_of_threshold=1) for series in latest)
            return verdicts.STILL._replace(series=latest) if stayed else None
        if probe.measured != 1 or settings.is_min_runs_given or probe.coarse_children:
            return None
        own_run = probe.own_run()
        if not own_run or not all(series.stayed(part_of_threshold=1) for series in own_run):
            return None
        repeat = probe.series()
        if not all(series.stayed(part_of_threshold=0.5) for series in repeat):
            return None
        # Resident memory comes in whole pages, so a rise in just one of the two runs means nothing.
        for run in (repeat, own_run):
            if not any(series.may_have_just_risen() for series in run):
                return verdicts.STILL._replace(series=repeat)
        return None

    def _screen_goes_on(self) -> bool:
        """Return whether more runs are cheaper than an explanation. Most warm-ups end soon."""
        measured, budget = self.probe.measured, self.budget
        if measured < self.settings.fewest_runs:
            return True
        if not (rising := self._rising(_MORE_RUNS_FOLLOW)):
            return self._is_careful() and measured < self._still_runs()
        is_slow = budget.seconds_spent() * _SLOW_PART > self.settings.max_time
        is_ending = budget.runs_left() < numbers.STILL_RUNS
        ignored_roles = {Role.RESERVE}
        if not (is_slow or is_ending):
            # The resident set often rises for a dozen runs, as malloc moves through its free pages.
            # While runs are cheap, that alone is no reason to take snapshots early.
            ignored_roles.add(Role.BACKSTOP)
        series = [one.series for one in rising if one.series.role not in ignored_roles]
        rises = max((one.rises_in_the_last(numbers.STILL_RUNS) for one in series), default=0)
        is_last_chance = is_ending and rises == measured
        enough_rises = 2 if is_slow else numbers.STILL_RUNS
        keeps_rising = measured >= numbers.STILL_RUNS and rises >= enough_rises
        return not (keeps_rising or is_last_chance or measured >= trend.RUNS_TO_SEE_SWINGS)

    def _as_in_the_baseline(self) -> Decision | None:
        """Return a fast test's verdict if every run gains exactly what its baseline entry has.

        A second leak would change that amount, so the search for holders could tell nothing new.
        """
        if not (self.is_fast and self.settings.baseline_cause) or self.budget.end:
            return None
        cause, amounts = self.settings.baseline_cause
        rising = self._rising(_NO_RUN_FOLLOWS)
        judgement = Judgement(rising, [], self.settings, cause)
        exact = [one.series for one in rising if one.series.role is Role.EXACT]
        is_the_same = all(
            set(trend.steps_of(series.own)) == {amounts.get(series.channel.what)}
            for series in exact
        )
        is_all_exact = all(growth.series in exact for growth in judgement.meters)
        if not (judgement.leaks and is_all_exact and is_the_same):
            return None
        reason = "it leaks exactly what the baseline has, so its holder was not looked for"
        groups = frozenset(holder.group for holder in judgement.convicted())
        return Decision("leak", "known-leak", reason, judgement, groups)

    def _needs_explaining(self, wanted: float, is_last: bool) -> bool:
        """Return whether to look for the holders now. `is_last`: the verdict follows."""
        explained_at, measured = self.explainer.explained_at, self.probe.measured
        if explained_at is not None:
            if measured >= _STALE_AFTER * explained_at:
                return True
            return is_last and missed_the_rise(self._rising(wanted), self.explainer.holders)
        judged = self._judge(wanted).meters  # a reserve within max_cache is not among them
        if self.settings.runs:  # no run is added for growth that may have ended already
            judged = [one for one in judged if one.leaked or one.series.rises_in_the_last(1)]
        return bool(judged) and not verdicts.is_in_doubt(judged, self._doubt())

    def _doubt(self) -> str | None:
        return self.probe.sampler.unsettled or self.subject.doubt(self.runs.executions)

    def _was_misled(self) -> bool:
        """Try a full collection, a pause and a search for pools. Return whether that showed the
        samples so far to be void."""
        end = self.budget.end
        if self.settings.runs or (end and not end.allows_traced_runs):
            return False
        judged = self._judge(_NO_RUN_FOLLOWS).meters
        channels = [one.series.channel for one in judged if one.series.role is not Role.BACKSTOP]
        is_sudden = end is End.SAFETY and self.explainer.explained_at is None
        self.runs.has_moved_the_meters = True
        if self.probe.growth_was_garbage(channels, may_be_freed_late=is_sudden):
            return True
        return self.explainer.explained_at is None and not end and self.probe.finds_new_pools()

    def _afresh(self) -> Generator[bool, None, Decision]:
        self.probe.start_afresh()
        self.budget.start_afresh()
        self.explainer.explained_at = None
        return (yield from self.decide())

    def _judge(self, wanted: float) -> Judgement:
        explainer, end = self.explainer, self.budget.end
        holders = [] if explainer.explained_at is None else explainer.holders
        for_safety = end in (End.SAFETY, End.ALLOWANCE)
        return Judgement(
            self._rising(wanted), holders, self.settings, self.subject.name, for_safety
        )

    def _must_postpone(self, judgement: Judgement, wanted: int) -> bool:
        """Thousands of runs can use up what native code keeps, such as MPI's communicators."""
        is_long = min(wanted, self.budget.runs_left()) > self.settings.max_runs
        if not (is_long and self.subject.others_follow):
            return False
        return judgement.kept_natively() > _SMALLEST_NATIVE_RECORD

    def _next_judgement(self, wanted: int) -> int:
        """Return after how many measured runs the growth is to be judged again."""
        measured, explained_at = self.probe.measured, self.explainer.explained_at
        until = max(2 * measured, _EXPLAIN_AGAIN_AFTER * (explained_at or 0))
        if self.subject.is_live and measured < self.settings.max_runs:
            return min(wanted, self.settings.max_runs)
        has_a_break = self.budget.is_explaining_cheap and wanted >= _STALE_AFTER * until
        return until if has_a_break else wanted

    def _wait(self, wanted: int) -> Generator[bool, None, bool]:
        """Run until the growth stops or is due to be judged. Return whether it was garbage."""
        probe, until = self.probe, self._next_judgement(wanted)
        self.runs.has_moved_the_meters = True
        while self._may_run(until) and self._rising(_MORE_RUNS_FOLLOW):
            stretch = min(1 + probe.measured // _STRETCH, until - probe.measured)
            if probe.measured + stretch == wanted and self._waits_for_the_clock():
                yield from self.runs.measured(stretch - 1)
                stretch = 1
                self.budget.pause_until(numbers.SHORTEST_WAIT)
            yield from self.runs.measured(stretch)
            if probe.is_a_full_collection_due() and self._was_misled():
                return True
        return False

    def _waits_for_the_clock(self) -> bool:
        """Return whether to pause before the last run: some buffers are emptied by a timer."""
        if not self.settings.may_run_long or self.subject.is_live:
            return False
        return bool(self._waits.new_leaks(self._judge(_MORE_RUNS_FOLLOW)))

    def _verdict_so_far(self, judgement: Judgement) -> Decision:
        was_explained = self.explainer.explained_at is not None
        return verdicts.of(judgement, self.budget, was_explained, self._doubt())

    def _verdict(self, judgement: Judgement, wanted: int) -> Decision:
        """Return the verdict, and note its causes so that later tests need not wait for them."""
        decision = self._verdict_so_far(judgement)
        if decision.verdict != "leak":
            return decision
        rule = "grows" if self._waits.new_leaks(judgement) else "known-leak"
        confirmed = self._waits.note(judgement, is_complete=self.probe.measured >= wanted)
        return decision._replace(rule=rule, confirmed=confirmed)

    def _creeps(self) -> bool:
        """Return whether a marked test's heap rose in every run, by too little to count."""
        if not self.settings.is_marked or self.subject.is_live or self.budget.end:
            return False
        heaps = (series for series in self.probe.series() if series.channel.is_live_heap)
        return any(min(trend.steps_of(series.own), default=0) > 0 for series in heaps)
