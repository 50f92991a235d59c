"""Judging each holder by itself, and what the holders leave of each meter's growth."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from math import inf
from statistics import median_low

from pytest_gpuleak.checking import numbers
from pytest_gpuleak.checking.probe import Rising
from pytest_gpuleak.heap.holder import Holder
from pytest_gpuleak.meters.base import HEAP, Layer
from pytest_gpuleak.sampling import layers, trend
from pytest_gpuleak.sampling.layers import Role, Series
from pytest_gpuleak.sampling.trend import Shape, Trend
from pytest_gpuleak.settings import Settings

_LONG_FULL = 1.25  # a cache that has taken this many times its limit has been full for a while
_SIZE_CLASS = 1.3  # an allocator with size classes hands out up to this many times what was asked


class Standing(Enum):
    """What a holder's growth means."""

    LEAK = auto()
    EXCUSED = auto()  # it has a declared limit, or belongs to a tool
    UNDECIDED = auto()  # a tear-down is still to run, or a cache beside it is still filling


@dataclass(eq=False)
class MeterGrowth:
    """One meter's growth per run, and the part of it that each holder has."""

    series: Series
    trend: Trend
    parts: dict[Holder, float] = field(default_factory=dict)
    unexplained: float = 0  # that no snapshot or ledger shows, beyond the error of their weights
    leaked: float = 0  # above 0 only if that is over the threshold

    @property
    def is_steady(self) -> bool:
        return self.trend.shape is Shape.STEADY

    @property
    def gained(self) -> int:
        return self.series.own[-1] - self.series.own[0]


def _rest_by_blocks(growth: MeterGrowth, holders: Sequence[Holder], rest: float) -> float:
    """Give what objects leave to cycles, native caches and lost blocks. Return what is left.

    Blocks that pile up may only have replaced older ones, so they get no more than the meter has.
    """
    for evidence in ("cycle", "cache", "lost"):
        claims = {h: growth.series.amount_in(h.per_run) for h in holders if h.evidence == evidence}
        for cache in claims:
            if growth.series.channel.key in cache.fills and cache.entries_per_run > 0:
                claims[cache] = min(rest, cache.entries_per_run * (cache.largest_entry or inf))
        if (claimed := sum(claims.values())) > 0 and rest > 0:
            scale = min(1, rest / claimed)
            growth.parts |= {holder: claim * scale for holder, claim in claims.items() if claim}
            rest -= claimed * scale
    return rest


def _divided(rising: Rising, holders: Sequence[Holder], nobody: Holder) -> MeterGrowth:
    """Divide a meter's growth among the holders. `nobody` gets what cannot be traced."""
    growth, series = MeterGrowth(*rising), rising.series
    objects = ((h, series.amount_in(h.per_run)) for h in holders if h.evidence == "object")
    growth.parts = {holder: amount for holder, amount in objects if amount}
    # What another thread adds in a run depends on the run's speed, so it is taken off last.
    by_threads = sum(n for holder, n in growth.parts.items() if holder.is_filled_by_a_thread)
    rate = rising.trend.per_run
    if not growth.is_steady and series.channel.is_live_heap:
        rate = min(rate, trend.rate_of_troughs(series.own))
    rest = rate - sum(growth.parts.values()) + by_threads
    rest = _rest_by_blocks(growth, holders, rest) - by_threads
    tolerance = numbers.TOLERANCE * (2 if series.rounds_up else 1)
    if rest > tolerance * sum(growth.parts.values()):
        growth.unexplained = rest
        located = {h: series.amount_in(h.per_run) for h in holders if h.evidence == "counter"}
        if not growth.is_steady:
            return growth
        # Uneven growth may have been slower in the traced runs, and so be the holders' own.
        is_even = 4 * growth.trend.scatter < growth.trend.per_run
        if 4 * (weight := sum(located.values())) > rest:
            growth.parts |= {holder: rest * n / weight for holder, n in located.items() if n}
        elif is_even or all(holder.limit or holder.is_tools for holder in growth.parts):
            growth.parts[nobody] = rest
    return growth


class Judgement:
    """What the rising meters and their holders amount to.

    Attributes:
        meters: the growth that is judged, the most exact first.
        companions: growth that only comes with a leak on a more exact meter.
        pools: the reserves that grow while their pool's live bytes do not.
    """

    def __init__(
        self,
        rising: Sequence[Rising],
        holders: Sequence[Holder],
        settings: Settings,
        name: str,
        was_stopped_for_safety: bool = False,
    ) -> None:
        """`name` is the test's, which stands for the growth that nothing was found for."""
        self.holders, self._settings = holders, settings
        self.runs = len(rising[0].series.own) - 1 if rising else 0
        nobody = Holder(name, "counter", group=-1)
        if not any(holder.is_buffer for holder in holders):
            rising = _without_rare_leaps(rising)
        self._every = [_divided(one, holders, nobody) for one in _not_seen_more_exactly(rising)]
        live = {g.series.channel.meter for g in self._every if g.series.role is not Role.RESERVE}
        self.pools = [g for g in self._every if g.series.channel.meter not in live]
        self.device_bytes_of_handles = _device_bytes_of_handles(rising)
        self.meters: list[MeterGrowth] = []
        self.companions: list[MeterGrowth] = []
        for growth in self._every:
            if self._is_judged(growth, was_stopped_for_safety) and not self._comes_along(growth):
                growth.leaked = self._leaked(growth)
                self.meters.append(growth)
            else:
                self.companions.append(growth)

    def _is_judged(self, growth: MeterGrowth, was_stopped_for_safety: bool) -> bool:
        if growth.series.role is not Role.RESERVE:
            return True
        is_warm = self.runs > growth.series.channel.warmup or was_stopped_for_safety
        return is_warm and growth in self.pools and growth.gained > self._settings.max_cache

    def runs_until_it_stops(self, cache: Holder) -> float:
        """Return the further runs in which a cache fills, or if full replaces its entries."""
        if cache.entries_per_run > 0:
            return (cache.limit - cache.length) / cache.entries_per_run
        return cache.limit + numbers.STILL_RUNS - self.runs

    def size_when_full(self, cache: Holder) -> float:
        """Return its bytes on host and device together. Address space is free."""
        real = [
            growth
            for growth in self._every
            if growth.series.role is Role.EXACT or growth.series.channel.layer is Layer.SYSTEM
            if cache in growth.parts
        ]
        per_run = sum(g.parts[cache] for g in real if g.series.channel.unit == "bytes")
        per_run = per_run or cache.per_run.get(HEAP, 0)
        if any(growth.series.channel.kind == "handles" for growth in real):
            per_run += self.device_bytes_of_handles
        return per_run * cache.limit / (cache.entries_per_run or 1)

    def is_filling(self, holder: Holder) -> bool:
        """Return whether it has a declared limit that it has yet to reach, or has just reached."""
        takes_entries = holder.entries_per_run > 0 or holder.length == holder.limit
        return bool(holder.limit) and takes_entries and self.runs_until_it_stops(holder) >= 0

    def cache_beside(self, holder: Holder) -> Holder | None:
        """Return a filling cache that may own this native growth, though no pointer shows it."""
        caches = (
            cache
            for cache in self.holders
            if not holder.is_container and cache.entries_per_run > 0 and self.is_filling(cache)
            if self.runs * cache.entries_per_run < _LONG_FULL * cache.limit
            if cache.lines and set(holder.lines) <= set(cache.lines)
        )
        return min(caches, key=self.runs_until_it_stops, default=None)

    def standing(self, holder: Holder) -> Standing:
        if holder.is_tools or (holder.evidence == "cache" and not holder.limit):
            return Standing.EXCUSED
        if self.is_filling(holder):
            fills_soon = self.runs + self.runs_until_it_stops(holder) <= numbers.RUNS_TO_FILL
            fits = self.size_when_full(holder) <= self._settings.max_cache
            return Standing.EXCUSED if fills_soon or fits else Standing.LEAK
        if holder.has_teardown or self.cache_beside(holder):
            return Standing.UNDECIDED
        return Standing.LEAK

    def parts(self, growth: MeterGrowth, standing: Standing) -> dict[Holder, float]:
        return {h: amount for h, amount in growth.parts.items() if self.standing(h) is standing}

    def proved_parts(self, growth: MeterGrowth) -> dict[Holder, float]:
        """Return the parts that leak. Native ones count only if the meter is steady."""
        leaks = self.parts(growth, Standing.LEAK)
        return {h: amount for h, amount in leaks.items() if growth.is_steady or h.is_container}

    def _leaked(self, growth: MeterGrowth) -> float:
        """Return what leaks per run. The meter gives the figure, where it is steady and exact."""
        series, leaks = growth.series, self.proved_parts(growth)
        buffers = sum(amount for holder, amount in leaks.items() if holder.is_buffer)
        others = sum(growth.parts.values()) - sum(leaks.values())
        leaked = sum(leaks.values())
        if growth.trend.shape is Shape.LEVEL:  # only the resident set rises
            leaked = buffers
        elif not growth.is_steady:  # objects convict by themselves, if the meter bears them out
            if not buffers and 4 * growth.gained < leaked * self.runs:
                leaked = 0
        elif leaks and others <= series.allowed and not (buffers or series.from_blocks):
            by_the_meter = growth.trend.per_run - others
            is_rounded_up = series.rounds_up and leaked < by_the_meter < leaked * _SIZE_CLASS
            leaked = leaked if is_rounded_up else by_the_meter
        return leaked if leaked > series.allowed else 0

    def _comes_along(self, growth: MeterGrowth) -> bool:
        """Return whether this is only what a more exact meter's growth brings: wrappers, a driver's
        records, its rounding, or handles. A container of its own is never that."""
        channel = growth.series.channel
        leaks = [one for one in self.leaks if one.series.channel.kind != "host"]
        groups = {holder.group for leak in leaks for holder in leak.parts}
        for holder, amount in self.parts(growth, Standing.LEAK).items():
            is_apart = holder.entries_per_run > 0 and holder.group not in groups
            if is_apart and amount > growth.series.allowed:
                return False
        in_bytes = [one for one in self.meters if one.series.channel.kind in ("device", "pinned")]
        size = sum(one.leaked for one in in_bytes)
        if channel.incidental:
            return size > 0 or any(self.parts(one, Standing.EXCUSED) for one in in_bytes)
        if growth.series.role is not Role.EXACT:
            return size > 0 and growth.trend.per_run <= channel.granule
        most = min(max(size, numbers.LEAST_BESIDE_DEVICE), numbers.MOST_BESIDE_DEVICE)
        return channel.api == HEAP and bool(leaks) and growth.trend.per_run <= most

    @property
    def leaks(self) -> list[MeterGrowth]:
        return [growth for growth in self.meters if growth.leaked]

    def _with_standing(self, standing: Standing, among: Sequence[MeterGrowth]) -> Iterator[Holder]:
        """Yield the holders that matter by themselves, and the largest on each meter."""
        for growth in among:
            is_leak = standing is Standing.LEAK
            parts = self.proved_parts(growth) if is_leak else self.parts(growth, standing)
            if is_leak or sum(parts.values()) > growth.series.allowed:
                ranked = sorted(parts, key=parts.__getitem__, reverse=True)
                yield from ranked[:1]
                yield from (
                    holder for holder in ranked[1:] if parts[holder] > growth.series.allowed
                )

    def convicted(self, among: Sequence[MeterGrowth] = ()) -> list[Holder]:
        return list(dict.fromkeys(self._with_standing(Standing.LEAK, among or self.leaks)))

    def undecided(self) -> list[Holder]:
        return list(dict.fromkeys(self._with_standing(Standing.UNDECIDED, self.meters)))

    def caches(self) -> list[Holder]:
        """Return the holders that their declared limit excuses."""
        excused = self._with_standing(Standing.EXCUSED, self.meters)
        return list(dict.fromkeys(holder for holder in excused if holder.limit))

    def group_of(self, holder: Holder) -> list[Holder]:
        """Return the holders that the same mistake fills, however little they gain."""
        others = (other for other in self.holders if other.group == holder.group)
        return [
            holder,
            *(h for h in others if h is not holder and self.standing(h) is Standing.LEAK),
        ]

    def kept_natively(self) -> float:
        """Return the growth per run that native code keeps, beside what containers account for."""
        held = {holder.group for holder in self.holders if holder.evidence == "object"}
        return sum(
            amount
            for growth in self._every
            for holder, amount in growth.parts.items()
            if holder.evidence != "object" and not holder.is_tools
            if holder.group not in held or amount > growth.series.allowed
        )

    def _without_a_line(self, growth: MeterGrowth) -> float:
        """Return the growth per run that has no holder, or else whose holder has no origin."""
        rest = growth.unexplained
        if rest > growth.series.allowed or 2 * rest > growth.leaked > 0:
            return rest
        if growth.series.channel.api == HEAP:  # the ledger has seen all that there is to see
            return 0
        leaks = self.parts(growth, Standing.LEAK)
        others = (holder for holder in self.holders if not holder.is_container)
        if any(o.what == growth.series.channel.what for h in others for o in h.origins):
            return 0  # a container with no origin is given these
        return sum(n for holder, n in leaks.items() if holder.is_container and not holder.origins)

    def unexplained(self) -> list[tuple[Rising, float]]:
        """Return the steady meters with growth that reading them between lines may explain."""
        amounts = ((g, self._without_a_line(g)) for g in self.meters if g.is_steady)
        return [(Rising(g.series, g.trend), amount) for g, amount in amounts if amount]

    def unclear(self, was_explained: bool) -> list[MeterGrowth]:
        """Return the meters that are neither steady nor level, and that no excuse covers."""
        return [
            growth
            for growth in self.meters
            if not (growth.is_steady or growth.leaked) and self._is_open(growth, was_explained)
        ]

    def _is_open(self, growth: MeterGrowth, was_explained: bool) -> bool:
        series, leaks = growth.series, sum(self.parts(growth, Standing.LEAK).values())
        if series.role is Role.BACKSTOP or growth.trend.shape is Shape.LEVEL:
            return growth.trend.per_run > series.allowed
        if not was_explained or leaks > series.allowed:
            return True
        if sum(growth.parts.values()) > series.allowed / 4:
            return growth.unexplained > series.allowed
        # Nothing piles up. If the heap has also fallen by all that it gained, it only turns over.
        fall = -min(trend.steps_of(series.own))
        turns_over = series.channel.is_live_heap and fall > max(growth.gained, series.allowed)
        return not turns_over or series.from_blocks


def _without_rare_leaps(rising: Sequence[Rising]) -> list[Rising]:
    """A library's own allocator takes a large block now and then, and fills it run by run.

    The heap's leaps are then too few to judge, so the resident set has to stand for them.
    """
    is_filled = any(s.channel.is_resident and found.shape is Shape.STEADY for s, found in rising)

    def usual(series: Series, found: Trend) -> Trend:
        if is_filled and series.channel.is_live_heap and found.shape is Shape.UNCLEAR:
            steps = trend.steps_of(series.own)
            if trend.runs_per_rise(series.own) > numbers.RARE_LEAP:
                return found._replace(per_run=median_low(steps))
        return found

    return [Rising(series, usual(series, found)) for series, found in rising]


def _not_seen_more_exactly(rising: Sequence[Rising]) -> Iterator[Rising]:
    """Yield the meters whose growth no more exact one accounts for."""
    earlier: list[tuple[Series, float]] = []
    for series, found in rising:
        if (
            series.channel.is_resident and series.role is Role.BACKSTOP
        ):  # fitted with the heap in it
            heap = sum(rate for other, rate in earlier if other.channel.is_live_heap)
            found = found._replace(per_run=found.per_run - max(heap, 0))
            if found.per_run <= series.allowed and found.shape is Shape.STEADY:
                found = found._replace(shape=Shape.UNCLEAR)
        is_steady = found.shape is Shape.STEADY
        if not layers.is_explained(series, found.per_run, earlier, is_steady):
            yield Rising(series, found)
            if is_steady or series.role in (Role.EXACT, Role.RESERVE):
                earlier.append((series, found.per_run))


def _device_bytes_of_handles(rising: Sequence[Rising]) -> float:
    """Return the bytes per run that only the driver's figure shows, as of a module's constants."""
    drivers = (one for one in rising if one.series.role is Role.COARSE)
    steady = (one for one in drivers if one.trend.shape is Shape.STEADY)
    return max(
        (one.trend.per_run for one in steady if one.series.channel.kind == "device"), default=0
    )
