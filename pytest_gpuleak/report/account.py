"""An account of memory in words and for the page, from its JSON."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from pytest_gpuleak.report.text import printable
from pytest_gpuleak.units import format_size

_MOST_HOLDERS, _MOST_PARTS = 10, 14
_PLACES = {"device": "GPU memory", "host": "host memory"}
Account = Mapping[str, Any]


def amounts(sizes: Mapping[str, int]) -> str:
    named = (f"{format_size(sizes[p])} of {what}" for p, what in _PLACES.items() if sizes.get(p))
    return ", ".join(named)


def _holder(holder: Account) -> Iterator[str]:
    shared: Counter[str] = Counter(holder["shared"])
    only = Counter({place: holder[place] for place in _PLACES}) - shared
    parts = [f"{amounts(only)} that only it keeps"] * bool(only)
    parts += [f"{amounts(shared)} that others keep too"] * bool(+shared)
    yield ": ".join(filter(None, [holder["id"], "; ".join(parts)]))
    yield f"    {holder['path']}"
    if holder["remedy"]:
        yield f"    {holder['remedy']}"


def wholes(account: Account) -> Iterator[tuple[str, list[tuple[str, int]]]]:
    """Yield a title and the largest parts for each device, and then for the host."""
    host = [account["host"]] if account.get("host") else []
    for whole in [*account.get("devices", ()), *host]:
        size, others = format_size(whole["total"]), whole.get("other_processes")
        title = (
            f"GPU {whole['index']}: {size} for this process"
            if "index" in whole
            else f"Host: {size} resident"
        )
        parts = sorted(whole["parts"].items(), key=lambda part: -part[1])
        if rest := parts[_MOST_PARTS:]:
            parts[_MOST_PARTS:] = [(f"{len(rest)} smaller parts", sum(size for _, size in rest))]
        yield title + (f", and {format_size(others)} for other processes" if others else ""), parts


def request(account: Account) -> str:
    """Return a sentence on the allocation that failed, if one did."""
    if not (asked := account.get("asked_for")):
        return ""
    size = f", when it asked for {format_size(asked['size'])} more" if asked["size"] else ""
    return f"It ran out of {_PLACES[asked['place']]}{size}. This is what held it."


def holder_lines(account: Account) -> Iterator[str]:
    holders = account["holders"]
    for holder in holders[:_MOST_HOLDERS]:
        yield from map(printable, _holder(holder))
    if more := holders[_MOST_HOLDERS:]:
        most = format_size(more[0]["host"] + more[0]["device"])
        yield f"and {len(more):,} more, of up to {most} each"


def lines(account: Account) -> Iterator[str]:
    yield from filter(None, [request(account)])
    yield from holder_lines(account)
    for title, parts in wholes(account):
        yield printable(title)
        yield from (printable(f"{format_size(size):>13}  {name}") for name, size in parts)


def for_the_page(account: Account) -> dict[str, Any]:
    bars = [
        {"title": printable(title), "parts": [[printable(name), size] for name, size in parts]}
        for title, parts in wholes(account)
    ]
    return {"request": request(account), "bars": bars, "holders": "\n".join(holder_lines(account))}
