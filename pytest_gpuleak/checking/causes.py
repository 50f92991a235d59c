"""The causes of a leak, as users read them. Holders that one mistake fills are one cause."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

from pytest_gpuleak.checking import remedies
from pytest_gpuleak.checking.judging import Judgement, MeterGrowth, Standing
from pytest_gpuleak.heap import frames
from pytest_gpuleak.heap.holder import Holder
from pytest_gpuleak.model import Cause, Origin
from pytest_gpuleak.sampling.layers import Role
from pytest_gpuleak.settings import Settings
from pytest_gpuleak.subject import Subject
from pytest_gpuleak.units import format_amount, format_size

_MOST_ORIGINS = 5
BYTE_BUFFERS = ("BytesIO", "bytearray")
_UNHELD = "native code, or nothing: no Python object reaches it"


class _Part(NamedTuple):
    growth: MeterGrowth
    holder: Holder
    per_run: float


def entries(count: float) -> str:
    figure = format_amount(count, "count")
    return f"{figure} {'entry' if figure == '1' else 'entries'}"


def _with_an_article(noun: str) -> str:
    return (
        f"{'an' if noun[:1].lower() in 'aeiou' or noun.startswith(('lru', 'nd')) else 'a'} {noun}"
    )


def nobody(holder: Holder) -> str:
    """Return what holds blocks that no root leads to."""
    if not holder.noun:
        return _UNHELD
    lost = _with_an_article(holder.noun)
    return (
        f"{lost} whose reference count is too high, or that native code keeps: "
        "no Python object reaches it"
    )


def what_it_is(holder: Holder) -> str:
    """Such as "app.CACHE, an lru_cache"."""
    return f"{holder.id}, {_with_an_article(holder.noun)}"


def with_its_limit(cache: Holder, judgement: Judgement) -> str:
    full = judgement.size_when_full(cache)
    holds = f" and would hold {format_size(full)} when full" if full else ""  # or only handles
    setting = f"; {cache.setting} limits it" if cache.setting else ""
    return f"{what_it_is(cache)} that takes {entries(cache.limit)}{holds}{setting}"


def _how_it_grows(holder: Holder, subject: Subject) -> str:
    if holder.limit and holder.length == holder.limit:
        return "that is full, while its entries get larger"
    if holder.entries_per_run <= 0:
        return "whose autograd graph grows" if holder.has_a_graph else "that grows in each run"
    per_run = holder.entries_per_run / subject.steps_per_run
    gain = format_size(per_run) if holder.noun in BYTE_BUFFERS else entries(per_run)
    return f"that gained {gain} per {'step' if subject.is_live else 'run'}"


def _in_words(part: _Part, judgement: Judgement, settings: Settings, subject: Subject) -> str:
    holder = part.holder
    if holder.evidence == "cycle":
        return f"a cycle through native code, which the collector cannot free: {holder.path}"
    if not holder.is_container:
        return part.growth.series.channel.held_by or (nobody(holder) if holder.per_run else "")
    if holder.path.startswith("native code"):
        return holder.path
    if judgement.is_filling(holder):
        return (
            f"{with_its_limit(holder, judgement)} (max_cache is {format_size(settings.max_cache)})"
        )
    words = f"{what_it_is(holder)} {_how_it_grows(holder, subject)}"
    if holder.is_filled_by_a_thread:
        words += "; a thread that the test did not start fills it"
    return words


def _origins(part: _Part, judgement: Judgement) -> list[Origin]:
    """Where it was allocated. A native cache has the lines of the blocks that nothing holds."""
    channel = part.growth.series.channel
    unheld = (other for other in judgement.holders if not other.is_container)
    every = part.holder.origins or [origin for other in unheld for origin in other.origins]
    found = [origin for origin in every if origin.what == channel.what] or part.holder.origins
    total = sum(origin.per_run for origin in found)
    scale = part.per_run / total if total and not 0.8 < part.per_run / total < 1.25 else 1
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


def _members(parts: list[_Part], judgement: Judgement, known: Collection[str]) -> list[Holder]:
    """The one that gives the cause its id comes first: a container, known if any is, and heavy."""
    weights = {part.holder: part.per_run for part in reversed(parts)}
    members = list(dict.fromkeys([*weights, *judgement.group_of(parts[0].holder)]))
    lost = sum(sum(h.per_run.values()) for h in members if h.evidence in ("cycle", "lost"))

    has_a_cycle = any(holder.evidence == "cycle" for holder in members)

    def rank(holder: Holder) -> tuple[bool, bool, bool, bool, float]:
        """A container's entries may stand for a larger native loss, unless a cycle explains it."""
        may_have_tokens = holder.entries_per_run > 0 and not has_a_cycle
        explains = holder.is_container and (may_have_tokens or sum(holder.per_run.values()) >= lost)
        is_known, is_a_cycle = holder.known_as in known, holder.evidence == "cycle"
        return explains, not holder.is_a_copy, is_known, is_a_cycle, weights.get(holder, 0)

    return sorted(members, key=rank, reverse=True)


def _parts_by_group(judgement: Judgement) -> dict[int, list[_Part]]:
    """What is too small to be a cause by itself is shared out among those that are."""
    groups: dict[int, list[_Part]] = defaultdict(list)
    for growth in judgement.leaks:
        large = {holder.group for holder in judgement.convicted([growth])}
        parts = {h: n for h, n in judgement.proved_parts(growth).items() if h.group in large}
        for holder, per_run in parts.items():
            scaled = per_run * growth.leaked / sum(parts.values())
            groups[holder.group].append(_Part(growth, holder, scaled))
    for growth in judgement.companions:
        if growth.series.role is Role.EXACT and growth.series.channel.kind == "host":
            for holder, per_run in judgement.parts(growth, Standing.LEAK).items():
                if holder.group in groups:
                    groups[holder.group].append(_Part(growth, holder, per_run))
    return groups


def _makes_handles(members: list[Holder], judgement: Judgement) -> bool:
    """Return whether these holders, or their lines, keep handles that no cache is known to."""
    lines = {line for holder in members for line in holder.lines}
    return any(
        holder in members or not lines.isdisjoint(holder.lines)
        for growth in judgement.meters
        if growth.series.channel.kind == "handles"
        for holder in growth.parts
        if judgement.standing(holder) is not Standing.EXCUSED
    )


def causes(
    judgement: Judgement,
    confirmed: Collection[int],
    known: Collection[str],
    settings: Settings,
    subject: Subject,
) -> list[Cause]:
    """Return the worst first. `known` are the holders that earlier tests were convicted of."""
    found = []
    leaks_on_a_device = any(leak.series.channel.kind == "device" for leak in judgement.leaks)
    behind_handles = 0 if leaks_on_a_device else judgement.device_bytes_of_handles
    for group, parts in _parts_by_group(judgement).items():
        leader, *_ = members = _members(parts, judgement, known)
        words = _in_words(parts[0]._replace(holder=leader), judgement, settings, subject)
        if leader.is_container:
            cause = Cause(leader.id, "container", holder=words, path=leader.path)
        else:
            kind = "function" if leader.per_run else "test"
            cause = Cause(leader.id, kind, holder=words, path=words)
        for part in parts:
            what = part.growth.series.channel.what
            cause.amounts[what] = round(cause.amounts.get(what, 0) + part.per_run, 3)
            if part.growth.leaked:
                cause.origins += _origins(part, judgement)
        cause.origins = ranked(cause.origins)
        _, *cause.names = dict.fromkeys(name for holder in members for name in holder.all_names)
        cause.package = frames.installed_package(cause.id) if leader.is_container else None
        cause.stored_at = next(filter(None, (holder.stored_at for holder in members)), None)
        cause.remedy, cause.confirmed = remedies.of(leader), group in confirmed
        if behind_handles and _makes_handles(members, judgement):
            cause.amounts["device"], behind_handles = round(behind_handles, 3), 0
        found.append(cause)
    return sorted(found, key=Cause.rank)
