"""From a final decision to the result that users read. As pure as the decision."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from statistics import median_low

from pytest_gpuleak.engine import accounts, layers, trend
from pytest_gpuleak.engine.accounts import Account, Share, Standing
from pytest_gpuleak.engine.case import Case
from pytest_gpuleak.engine.decision import Decision, Final
from pytest_gpuleak.engine.filling import Filling, Phase
from pytest_gpuleak.engine.layers import Role, Series
from pytest_gpuleak.engine.recording import Known
from pytest_gpuleak.engine.trend import Shape
from pytest_gpuleak.meters.base import HEAP, Layer
from pytest_gpuleak.model import Cause, Finding, Growth, Origin, Result
from pytest_gpuleak.units import KIB, format_amount, format_size, plural

_WORTH_A_FINDING = 32 * KIB  # on the host, where small caches fill all the time
_MOST_ORIGINS = 5
_SIZE_CLASS = 1.3
_BYTE_BUFFERS = ("BytesIO", "bytearray")


def _leaked(account: Account) -> float:
    """Per run. Where the counters are too noisy, what was counted piling up."""
    leaking = [share for share in account.shares if share.standing is Standing.LEAK]
    in_place = account.fills_a_buffer
    counted, total = sum(share.counted for share in leaking), account.total(Standing.LEAK)
    if account.series.from_blocks and counted:
        return sum(share.counted or share.per_run for share in leaking)
    if account.trend.shape is Shape.STEADY and not in_place:
        rounded = account.series.rounds_up and counted < total < counted * _SIZE_CLASS
        return counted if rounded else total
    in_stairs = counted and trend.runs_per_rise(account.series.own) > 1  # traced over whole steps
    if account.falls or in_place or in_stairs:
        return counted
    harmless = account.total(Standing.BOUNDED, Standing.TOOL, Standing.PENDING)
    return max(account.trend.per_run - harmless, counted / 2)


def _growth(series: Series, account: Account | None, case: Case) -> Growth:
    channel = series.channel
    found = account.trend if account else trend.fit(series.raw, series.allowed, final=True)
    rate = _leaked(account) if account else found.per_run
    if not account and series.role is Role.BACKSTOP:  # stray pages are no rate
        rate = median_low(trend.steps_of(series.raw) or [0])
    growth = Growth(
        channel.meter,
        channel.kind,
        channel.unit,
        round(float(rate), 3),
        case.settings.threshold(channel.kind),
        account is not None,
        list(series.own if account else series.raw),
        channel.label,
        channel.device,
        channel.resolution,
        channel.layer is Layer.RESERVED,
        found.fitted_from,
    )
    if account and channel.api == HEAP and channel.layer is Layer.ALLOCATOR:
        for other in case.series:
            if other.channel.api == HEAP and other.channel.layer is Layer.SYSTEM:
                resident = trend.fit(other.own, 0, final=True).per_run
                growth.resident = round(min(max(resident, 0), rate))
    return growth


def _entries(count: float) -> str:
    figure = format_amount(count, "count")
    return f"{figure} {'entry' if figure == '1' else 'entries'}"


def _a(noun: str) -> str:
    return f"{'an' if noun[:1].lower() in 'aeiou' or noun.startswith('lru') else 'a'} {noun}"


def _limit(filling: Filling, case: Case) -> str:
    container = filling.container
    size = format_size(full := accounts.size_when_full(filling, case.fillings, case.accounts))
    setting = f"; {container.setting} limits it" if container.setting else ""
    if not container.limit:
        return f"holds {size} by now{setting}"
    holds = f" and would hold {size} when full" if full else ""  # it may hold only handles
    return f"takes {_entries(container.limit)}{holds}{setting}"


def _holder(share: Share, case: Case) -> str:
    if not share.filling:
        return share.site.holder if share.site else ""
    container, filling = share.filling.container, share.filling
    start = f"{container.id}, {_a(container.noun)}"
    if container.path.startswith("native code"):
        return container.path
    outgrown = container.limit and max(container.lengths, default=0) > container.limit
    if container.policy != "keeps" and not outgrown:
        most = format_size(case.settings.max_cache)
        return f"{start} that {_limit(filling, case)} (max_cache is {most})"
    if not filling.gain:
        return f"{start} that grows in each run"
    steps = trend.steps_of(container.lengths)
    gain = format_size(filling.gain) if container.noun in _BYTE_BUFFERS else _entries(filling.gain)
    when = f"in each of {len(steps):,} runs" if len(steps) > 1 == len(set(steps)) else "per run"
    return f"{start} that gained {gain} {when}"


def _origins(share: Share, account: Account, amount: float, case: Case) -> list[Origin]:
    """Where this share was allocated. For native memory, where its owners were."""
    evidence = share.container or share.site
    channel = account.series.channel
    every = evidence.origins if evidence else []
    if not every:  # a native cache owns blocks that seemed to have no holder
        every = [
            o for site in case.recording.sites if site.key == account.key for o in site.origins
        ]
    found = [origin for origin in every if origin.what == channel.what] or every
    total = sum(origin.per_run for origin in found)
    scale = amount / total if total and not 0.8 < amount / total < 1.25 else 1
    names = {"meter": channel.meter, "unit": channel.unit, "what": channel.what}
    return [replace(o, per_run=round(o.per_run * scale, 3), **names) for o in found]  # type: ignore[arg-type]


def _ranked(origins: list[Origin]) -> list[Origin]:
    """Bytes before handles, the largest first, and each line once."""
    by_line: dict[tuple[str, int], Origin] = {}
    for origin in origins:
        by_line.setdefault((origin.file, origin.line), origin)
    return sorted(by_line.values(), key=lambda o: (o.unit != "bytes", -o.per_run))[:_MOST_ORIGINS]


def _causes(case: Case) -> list[Cause]:
    causes: dict[str, Cause] = {}
    for account in case.leaking:
        shares = sorted(case.shares(Standing.LEAK, [account]), key=lambda share: -share.per_run)
        what, total = account.series.channel.what, sum(share.per_run for share in shares)
        for share in shares:
            amount = _leaked(account) * share.per_run / total
            kind = "container" if share.filling else "function" if share.site else "test"
            cause = causes.setdefault(share.id, Cause(share.id, kind, holder=_holder(share, case)))
            cause.amounts[what] = round(cause.amounts.get(what, 0) + amount, 3)
            cause.origins += _origins(share, account, amount, case)
            cause.path = cause.path or (share.container.path if share.container else cause.holder)
    for cause in causes.values():
        cause.origins = _ranked(cause.origins)
    return sorted(causes.values(), key=Cause.rank)


def _stopped(series: Series, case: Case) -> Finding | None:
    steps = trend.steps_of(series.own)
    rises = [run for run, step in enumerate(steps, 1) if step > series.allowed]
    total = min(series.own[-1] - series.own[0], series.raw[-1] - series.raw[0])
    least = _WORTH_A_FINDING if series.channel.kind == "host" else 1
    stopped = len(rises) >= 3 and rises[-1] <= len(steps) - 3
    if not stopped or total < max(least, sum(steps[run - 1] for run in rises) / 2):
        return None
    amount = format_amount(total, series.channel.unit)
    caches = [f for f in case.fillings if f.phase is Phase.STOPPED and f.stopped_at]
    cache = max(caches, key=lambda f: f.container.per_run.get(series.channel.key, 0), default=None)
    where = f", when {cache.container.id} was full" if cache else ""
    run = case.recording.run_number(rises[-1])
    return Finding(
        "bounded-growth", f"{series.name} grew by {amount} and stopped at run {run}{where}"
    )


def _bounded(case: Case) -> Iterator[Finding]:
    seen = set()
    for account in case.accounts:
        for share in case.shares(Standing.BOUNDED, [account]):
            filling = share.filling
            name = share.id if filling else None  # one long run speaks for all native memory
            if name in seen or (filling and not filling.container.limit):
                continue
            seen.add(name)
            if filling:
                how = f"into {share.id}, {_a(filling.container.noun)} that {_limit(filling, case)}"
            else:
                long_run = case.recording.long_run
                end = f": {long_run.message}" if long_run and long_run.message else ""
                how = f"in {share.id}, and stopped in a long run{end}"
            rate = format_amount(share.per_run, account.series.channel.unit)
            yield Finding("bounded-growth", f"{account.series.name} grows by {rate} per run {how}")


def _findings(case: Case, clean: bool) -> list[Finding]:
    found = list(_bounded(case))
    if clean and not found:
        exact = (series for series in case.series if series.role is Role.EXACT)
        found += [*filter(None, (_stopped(series, case) for series in exact))][:1]
    for series, rate in case.growing_pools:
        if case.measured < 3 or rate <= 0:
            continue
        message = (
            f"{series.name} was still growing by {format_size(rate)} per run after "
            f"{plural(case.measured, 'run')}, to {format_size(series.raw[-1])}, "
            "while the pool's live bytes were flat"
        )
        found.append(Finding("pool-growth", message))
    return found


def _blindness(case: Case) -> str | None:
    """Without an exact meter, a leak can hide in all the memory that is resident already."""
    samples = case.recording.samples
    resident = [s[0] for c, s in samples.items() if c.api == HEAP and c.layer is Layer.SYSTEM]
    if not resident or layers.has_exact_heap(samples):
        return None
    least = format_size(resident[0] / case.measured)
    return f"no exact meter covers the heap, so only a leak of over {least} per run is ruled out"


def result(decision: Decision) -> Result:
    case, final = decision.case, decision.outcome
    assert isinstance(final, Final)
    recording = case.recording
    found = Result(recording.name, final.verdict, final.reason, rule=decision.rule)
    leaking = {a.series.channel: a for a in case.leaking} if final.verdict == "leak" else {}
    series = case.series if case.measured else []
    if not case.measured and final.verdict == "clean" and recording.first_run:
        series = layers.compose(recording.first_run, case.settings, 1)

    def order(one: Series) -> tuple[bool, bool]:
        return (
            one.channel not in leaking,
            one.channel not in leaking and one.channel.unit == "count",
        )

    found.growth = [
        _growth(one, leaking.get(one.channel), case)
        for one in sorted(series, key=order)
        if any(one.raw) or one.channel.kind == "device"
    ]
    if case.measured:
        found.findings = _findings(case, final.verdict == "clean")
    if final.verdict == "clean" and case.measured:
        found.reason = _blindness(case)
    if leaking:
        found.shares = _causes(case)
        found.causes = [cause.id for cause in found.shares]
        found.origins = _ranked([origin for cause in found.shares for origin in cause.origins])
        found.holders = [cause.path for cause in found.shares if cause.path]
    return found


def settled(decision: Decision) -> dict[str, Known]:
    """What later tests need not find out again, by what each cause is known as."""
    case, final = decision.case, decision.outcome
    if not isinstance(final, Final) or not case.recording.traced:
        return {}
    known: dict[str, Known] = {
        f.container.id: "bounded"
        for f in case.fillings
        if f.phase in (Phase.STOPPED, Phase.EMPTIED) and f.container.policy != "keeps"
    }
    known |= {s.known_as: "bounded" for s in case.shares(Standing.BOUNDED, case.accounts)}
    if final.verdict == "inconclusive":
        known |= {s.known_as: "undecided" for s in case.shares(Standing.PENDING, case.accounts)}
    if final.verdict == "leak":
        known |= {s.known_as: "leak" for s in case.shares(Standing.LEAK, case.leaking)}
    return known
