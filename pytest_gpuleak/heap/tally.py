"""Adding up surviving blocks by the line that is shown for them."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence

from pytest_gpuleak.heap import frames, source
from pytest_gpuleak.heap.lines import Change
from pytest_gpuleak.meters.base import Block, Channel, Frame, Stack
from pytest_gpuleak.model import Origin

_MOST_ORIGINS = 5
_NEGLIGIBLE = 1 / 20  # of the whole


def _by_line(blocks: Iterable[Block], home: str | None) -> dict[Frame, list[Block]]:
    lines = defaultdict(list)
    for block in blocks:
        if line := frames.lead(block.stack, home):
            lines[line].append(block)
    return lines


def total(blocks: Iterable[Block]) -> float:
    return sum(block.amount for block in blocks)


def _origin(line: Frame, blocks: list[Block], channel: Channel, home: str | None) -> Origin:
    by_stack: Counter[tuple[Stack, str | None]] = Counter()
    for block in blocks:
        by_stack[block.stack, block.native] += block.amount  # type: ignore[assignment]
    (stack, native), _ = by_stack.most_common(1)[0]
    inner, library = source.allocator(stack, home), None
    if inner and not frames.is_users(inner.file, home) and inner != line:
        library = f"{source.dotted_name(inner)} ({frames.display_path(inner.file)}:{inner.line})"
    return Origin(
        frames.display_path(line.file),
        line.line,
        source.function_at(line).rpartition(".")[2],
        source.text_at(line),
        per_run=round(total(blocks), 3),
        unit=channel.unit,
        meter=channel.meter,
        native=native,
        stack=frames.short_stack(stack, home),
        library=library,
        what=channel.what,
    )


def origins(blocks: Sequence[Block], channel: Channel, home: str | None) -> list[Origin]:
    """The lines that allocated most of these blocks, whose amounts are per run."""
    lines = list(_by_line(blocks, home).items())
    lines.sort(key=lambda entry: (-total(entry[1]), not frames.is_users(entry[0].file, home)))
    large = [one for one in lines[1:_MOST_ORIGINS] if total(one[1]) >= total(blocks) * _NEGLIGIBLE]
    return [_origin(line, found, channel, home) for line, found in lines[:1] + large]


def from_changes(
    changes: Sequence[Change], expected: float, kept_objects: Collection[str], home: str | None
) -> list[Block]:
    """The rises of a counter that no fall undid, as far as they add up to `expected`.

    A counter does not say which block a fall freed. Falls are matched with rises of their size,
    and where that leaves a choice, a line whose Python objects also survived is preferred.
    """
    falls = Counter(c.before - c.after for c in changes if c.after < c.before)
    rises = [Block(c.stack, c.after - c.before) for c in changes if c.after > c.before]
    rises.sort(key=lambda block: frames.place(frames.lead(block.stack, home)) in kept_objects)
    unmatched = []
    for block in rises:
        if falls[int(block.amount)]:
            falls[int(block.amount)] -= 1
        else:
            unmatched.append(block)
    lines = _by_line(unmatched or rises, home)

    def rank(line: Frame) -> tuple[bool, bool, float]:
        size, is_idle = total(lines[line]), frames.place(line) not in kept_objects
        return size < expected * _NEGLIGIBLE, is_idle, abs(size - expected)

    found: list[Block] = []
    for blocks in map(lines.__getitem__, sorted(lines, key=rank)):
        if (left := expected - total(found)) > 2 * expected * _NEGLIGIBLE:
            scale = min(1, left / total(blocks))
            found += [block._replace(amount=block.amount * scale) for block in blocks]
    return found
