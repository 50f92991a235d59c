"""How long to wait for growth to stop, and which causes an earlier test has waited for."""

from __future__ import annotations

from math import inf, sqrt
from statistics import fmean, pstdev
from typing import NamedTuple

from pytest_gpuleak.checking import numbers
from pytest_gpuleak.checking.budget import Budget
from pytest_gpuleak.checking.judging import Judgement
from pytest_gpuleak.checking.session import Session
from pytest_gpuleak.heap.holder import Holder
from pytest_gpuleak.meters.base import HEAP
from pytest_gpuleak.sampling import trend
from pytest_gpuleak.settings import Settings

_CHEAP_PART = 4  # a cache is filled out of mere caution if that takes this part of max_time


class Waits(NamedTuple):
    """Each figure is a total of measured runs. The budget can end a wait sooner."""

    budget: Budget
    session: Session
    settings: Settings

    @property
    def _short(self) -> int:
        return self.settings.most_runs

    @property
    def _long(self) -> int:
        return max(numbers.LONG_WAIT, self._short) if self.settings.may_run_long else self._short

    def runs_to_wait(self, judgement: Judgement, was_explained: bool) -> int:
        """Return the number of runs up to which a stop could still change the verdict."""
        if new := self.new_leaks(judgement):
            return self._for_a_leak(new, judgement)
        if any(pool not in judgement.leaks for pool in judgement.pools):
            return self._short  # a pool's reserve grows, and may yet outgrow max_cache
        if judgement.leaks:
            return self._for_a_sure_amount(judgement)  # every cause has had its wait
        if unclear := judgement.unclear(was_explained):
            is_on_host = any(one.series.channel.api == HEAP for one in unclear)
            return self._long if is_on_host else self._short
        return self._for_caches(judgement)

    def _for_a_leak(self, holders: list[Holder], judgement: Judgement) -> int:
        """Caches with no declared limit are kept in containers, or natively on the host."""
        is_on_host = any(leak.series.channel.api == HEAP for leak in judgement.leaks)
        if not is_on_host and not any(holder.evidence == "object" for holder in holders):
            return self._short
        until_too_large = self.settings.max_cache / max(leak.leaked for leak in judgement.leaks)
        return int(min(self._long, max(self._short, until_too_large)))

    def _for_a_sure_amount(self, judgement: Judgement) -> int:
        """An amount that varies needs many runs to go into a baseline, or to be worse than one."""
        known = self.settings.baseline_amounts
        if known is None:  # no baseline is being written, and none has this test
            return 0
        runs = 0.0
        for leak in judgement.leaks:
            steps = trend.steps_of(leak.series.own)
            mean, scatter = fmean(steps), pstdev(steps)
            usual_scatter = pstdev(sorted(steps)[:-1] or steps)  # a lone leap is no variation
            if mean <= 0 or usual_scatter <= mean * numbers.STEADY_AMOUNT / numbers.SURE_ERRORS:
                continue
            at_most = max(mean, leak.leaked) + numbers.SURE_ERRORS * scatter / sqrt(len(steps))
            if at_most > known.get(leak.series.channel.what, 0):
                needed = (scatter / mean / numbers.STEADY_AMOUNT) ** 2
                next_look = min(needed, 2 * len(steps)) if known else needed
                runs = max(runs, numbers.FEWEST_FOR_SCATTER, next_look)
        return int(min(runs, self._short))

    def _for_caches(self, judgement: Judgement) -> int:
        """Until a cache is full it may hide a leak.

        So it is filled if that is cheap, or if it leaves some growth beside it undecided.
        """
        beside = list(filter(None, map(judgement.cache_beside, judgement.undecided())))
        for cache in beside or judgement.caches():
            until_full = judgement.runs + judgement.runs_until_it_stops(cache)
            until_seen = until_full * numbers.STOP_PART / (numbers.STOP_PART - 1)
            runs = int(until_seen) + numbers.STILL_RUNS
            is_cheap = runs <= min(self._short, self.budget.runs_in_max_time() / _CHEAP_PART)
            if is_cheap or (beside and runs <= min(self._long, self.budget.runs_left())):
                return runs
        return 0

    def _earlier_wait(self, holder: Holder, judgement: Judgement) -> float:
        """Return the runs for which an earlier test had time; infinite if no more are needed."""
        members = [h for h in judgement.group_of(holder) if h is holder or h.is_container]
        if any(self.session.accepts(name) for member in members for name in member.all_names):
            return inf
        return max(self.session.waited_for.get(member.known_as, 0) for member in members)

    def new_leaks(self, judgement: Judgement) -> list[Holder]:
        """Return the convicted holders for which no test has waited nearly as long as this can."""
        within_reach = min(self.budget.runs_in_max_time(), numbers.LONG_WAIT)
        convicted = judgement.convicted()
        known = {
            holder.group
            for holder in convicted
            if self._earlier_wait(holder, judgement) * numbers.MUCH_FURTHER > within_reach
        }
        return [holder for holder in convicted if holder.group not in known]

    def note(self, judgement: Judgement, is_complete: bool) -> frozenset[int]:
        """Spare later tests this wait. Return the groups of holders whose leak is confirmed."""
        waited = inf if is_complete else self.budget.runs_in_max_time()
        new, confirmed = self.new_leaks(judgement), set()
        for holder in judgement.convicted():
            runs = max(waited if new else 0, self._earlier_wait(holder, judgement))
            for member in judgement.group_of(holder):
                if member is holder or member.is_container:
                    self.session.waited_for[member.known_as] = runs
            if runs == inf:
                confirmed.add(holder.group)
        return frozenset(confirmed)
