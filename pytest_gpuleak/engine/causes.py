"""The causes of a leak, as users read them. Holders that one mistake fills are one cause."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from math import inf

from pytest_gpuleak.engine import trend
from pytest_gpuleak.engine.accounts import Account, Share, Standing
from pytest_gpuleak.engine.case import Case
from pytest_gpuleak.engine.layers import Role
from pytest_gpuleak.engine.trend import Shape
from pytest_gpuleak.explain.holder import Holder
from pytest_gpuleak.model import Cause, Origin
from pytest_gpuleak.units import format_amount, format_size

_MOST_ORIGINS = 5
_SIZE_CLASS = 1.3
_BYTE_BUFFERS = ("BytesIO", "bytearray")
_UNHELD = "native code, or nothing: no Python object reaches it"
_MISCOUNTED = "native code, or a reference count that is too high: no Python object reaches it"


def leaked(account: Account) -> float:
    """Per run: by the counters, unless they are too rough and the holders were counted."""
    shares = [share for share in account.shares if share.standing is Standing.LEAK]
    weighed = sum(share.per_run for share in shares)
    series = account.series
    others = [share.per_run for share in account.shares if share not in shares]
    total = account.trend.per_run
    is_rough = series.from_blocks or any(share.holder.in_place for share in shares)
    is_exact = account.trend.shape is Shape.STEADY and not is_rough
    is_exact &= sum(others) <= series.allowed
    is_rounded = series.rounds_up and weighed < total < weighed * _SIZE_CLASS
    return total if is_exact and not is_rounded else weighed


def entries(count: float) -> str:
    figure = format_amount(count, "count")
    return f"{figure} {'entry' if figure == '1' else 'entries'}"


def what_it_is(holder: Holder) -> str:
    """Such as "app.CACHE, an lru_cache"."""
    noun = holder.noun
    article = "an" if noun[:1].lower() in "aeiou" or noun.startswith("lru") else "a"
    return f"{holder.id}, {article} {noun}"


def with_its_limit(holder: Holder, case: Case) -> str:
    full = case.size_when_full(holder)
    holds = f" and would hold {format_size(full)} when full" if full else ""  # or only handles
    setting = f"; {holder.setting} limits it" if holder.setting else ""
    takes = entries(holder.limit or max(holder.lengths))
    return f"{what_it_is(holder)} that takes {takes}{holds}{setting}"


def _in_words(holder: Holder, held_by: str, case: Case) -> str:
    if holder.state == "cycle":
        return f"a cycle through native code, which the collector cannot free: {holder.path}"
    if holder.state in ("lost", "unseen"):
        return held_by or (_MISCOUNTED if holder.noun else _UNHELD) * bool(holder.per_run)
    course, start = case.course(holder), what_it_is(holder)
    if holder.path.startswith("native code"):
        return holder.path
    if course.stopped_since is not None:
        return f"{start} that gets no longer, while what it drops is not freed"
    if max(holder.lengths, default=1) <= holder.limit:
        most = format_size(case.settings.max_cache)
        return f"{with_its_limit(holder, case)} (max_cache is {most})"
    if not holder.lengths:
        return f"{start} that grows in each run"
    steps = trend.steps_of(holder.lengths)
    per_run = course.gain / case.recording.steps_per_run
    gain = format_size(per_run) if holder.noun in _BYTE_BUFFERS else entries(per_run)
    is_even = len(steps) > 1 and set(steps) == {per_run}
    when = f"in each of {len(steps):,} runs" if is_even else "per run"
    return f"{start} that gained {gain} {when}"


def _origins(holder: Holder, account: Account, amount: float, case: Case) -> list[Origin]:
    """Where it was allocated. A buffer and a native cache have their lines from the counters."""
    channel = account.series.channel
    unheld = (other for other in case.recording.holders if other.state in ("lost", "unseen"))
    every = holder.origins or [origin for other in unheld for origin in other.origins]
    found = [origin for origin in every if origin.what == channel.what] or holder.origins
    total = sum(origin.per_run for origin in found)
    scale = amount / total if total and not 0.8 < amount / total < 1.25 else 1
    names = {"meter": channel.meter, "unit": channel.unit, "what": channel.what}
    return [replace(o, per_run=round(o.per_run * scale, 3), **names) for o in found]  # type: ignore[arg-type]


def ranked(origins: list[Origin]) -> list[Origin]:
    """Bytes before handles, the largest first, and each line once."""
    by_line: dict[tuple[str, int], Origin] = {}
    for origin in origins:
        key = origin.file, origin.line
        if (first := by_line.setdefault(key, origin)) is not origin and first.what == origin.what:
            by_line[key] = replace(first, per_run=round(first.per_run + origin.per_run, 3))
    return sorted(by_line.values(), key=lambda o: (o.unit != "bytes", -o.per_run))[:_MOST_ORIGINS]


def open_members(one: Holder, case: Case) -> list[Holder]:
    """The holders of its cause that nothing bounds, however little they gain."""
    members = (h for h in case.recording.holders if h.group == one.group)
    unbounded = (holder for holder in members if holder.bound in ("none", "guessed"))
    return [holder for holder in unbounded if not case.course(holder).stopped_since]


def _members(shares: list[Share], case: Case) -> list[Holder]:
    """The one that gives the cause its id comes first: a container, known if any is, and heavy."""
    weights = {id(share.holder): share.per_run for share in reversed(shares)}
    found = {id(share.holder): share.holder for share in shares}
    found |= {id(holder): holder for holder in open_members(shares[0].holder, case)}
    unheld = sum(sum(h.per_run.values()) for h in found.values() if h.state in ("cycle", "lost"))

    def rank(holder: Holder) -> tuple[bool, bool, float]:
        """An attribute that merely changed beside a larger loss does not explain that."""
        explains = bool(holder.intake) or sum(holder.per_run.values()) >= unheld
        is_known = holder.known_as in case.recording.known
        return holder.is_container and explains, is_known, weights.get(id(holder), 0)

    return sorted(found.values(), key=rank, reverse=True)


def _cause(parts: list[tuple[Account, Share, float]], case: Case) -> Cause:
    leader, *_ = members = _members([share for _, share, _ in parts], case)
    words = _in_words(leader, parts[0][0].series.channel.held_by, case)
    if leader.is_container:
        cause = Cause(leader.id, "container", holder=words, path=leader.path)
    else:
        cause = Cause(leader.id, "function" if leader.per_run else "test", holder=words, path=words)
    for account, share, amount in parts:
        what = account.series.channel.what
        cause.amounts[what] = round(cause.amounts.get(what, 0) + amount, 3)
        if account in case.leaking:
            cause.origins += _origins(share.holder, account, amount, case)
    cause.origins = ranked(cause.origins)
    _, *cause.names = dict.fromkeys(name for holder in members for name in holder.all_names)
    return cause


def causes(case: Case) -> list[Cause]:
    """What is too small to be a cause by itself is shared out among those that are."""
    groups: dict[int, list[tuple[Account, Share, float]]] = defaultdict(list)
    for account in case.leaking:
        large = {share.holder.group for share in case.shares(Standing.LEAK, [account])}
        shares = [s for s in account.shares if s.standing is Standing.LEAK]
        shares = [share for share in shares if share.holder.group in large]
        scale = leaked(account) / sum(share.per_run for share in shares)
        if inf > account.rest.at_most > 2 * account.rest.per_run:  # the rest may be only noise
            shares = [share for share in shares if share.is_counted] or shares
        for share in shares:
            groups[share.holder.group].append((account, share, share.per_run * scale))
    for account in case.companions:
        for share in account.shares if account.series.role is Role.EXACT else ():
            if share.holder.group in groups and account.series.channel.kind == "host":
                groups[share.holder.group].append((account, share, share.per_run))
    found = [_cause(parts, case) for parts in groups.values()]
    # The most exact account comes first, so no device memory leaks if that one counts handles.
    if case.leaking[0].series.channel.kind == "handles" and (size := case.taken_by_handles):
        found[0].amounts.setdefault("device", round(size, 3))
    return sorted(found, key=Cause.rank)
