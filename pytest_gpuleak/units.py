"""Sizes, counts and times: reading what users write, and writing what they read."""

from __future__ import annotations

import math
import numbers
import re

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30

_UNITS = {"": 1, "b": 1, "byte": 1, "bytes": 1}
for _power, _prefix in enumerate("kmgt", start=1):
    _UNITS |= {_prefix: KIB**_power, f"{_prefix}ib": KIB**_power, f"{_prefix}b": 1000**_power}

_DIGITS = r"[0-9]+(?:_[0-9]+)*"
_NUMBER = rf"\+?(?:{_DIGITS}(?:\.(?:{_DIGITS})?)?|\.{_DIGITS})(?:e[+-]?[0-9]+)?"
_LARGEST = 1 << 62


def _quantity(value: object, what: str, advice: str) -> tuple[float, str]:
    """Split a value into a finite number that is not negative, and its unit."""
    problem = f"{value!r} is not {what}"
    if isinstance(value, bool) or not isinstance(value, (str, numbers.Real)):
        raise ValueError(f"{problem}: {advice}")
    text = str(value).strip().lower()
    if text.startswith("-"):
        raise ValueError(f"{problem}: it cannot be negative; {advice}")
    if "," in text:
        raise ValueError(
            f"{problem}: a comma is ambiguous; write 1.5 for a fraction, 1000 or 1_000"
        )
    match = re.fullmatch(rf"({_NUMBER})\s*([a-z]*)", text)
    if not match:
        raise ValueError(f"{problem}: {advice}")
    number = float(match[1])
    if not math.isfinite(number) or number > _LARGEST:
        raise ValueError(f"{problem}: it is too large; {advice}")
    return number, match[2]


def parse_size(value: object) -> int:
    advice = "write bytes, or a number and a unit, such as 4096, 64KiB or 1.5 MB"
    number, unit = _quantity(value, "a size", advice)
    if unit not in _UNITS:
        raise ValueError(f"{value!r} is not a size: unknown unit {unit!r}; {advice}")
    return round(number * _UNITS[unit])


def parse_count(value: object, least: int) -> int:
    advice = f"write a whole number of at least {least}"
    number, unit = _quantity(value, "a count", advice)
    if unit or not number.is_integer() or number < least:
        raise ValueError(f"{value!r} is not a valid count: {advice}")
    return int(number)


def parse_seconds(value: object) -> float:
    advice = "write a number of seconds above 0, such as 30 or 2.5"
    number, unit = _quantity(value, "a time", advice)
    if unit not in ("", "s") or number == 0:
        raise ValueError(f"{value!r} is not a time: {advice}")
    return number


def parse_list(value: object) -> tuple[str, ...]:
    parts = [value] if isinstance(value, str) else value
    if not isinstance(parts, (list, tuple, set, frozenset)) or not all(
        isinstance(part, str) for part in parts
    ):
        raise ValueError(f"{value!r} is not a list of names: separate names with commas")
    return tuple(name for part in parts for name in re.split(r"[,\s]+", part) if name)


def parse_switch(value: object) -> bool:
    text = str(value).strip().lower()
    if text in ("true", "yes", "on", "1"):
        return True
    if text in ("false", "no", "off", "0"):
        return False
    raise ValueError(f"{value!r} is not a switch: write true or false")


def format_size(size: float) -> str:
    for unit, scale in (("TiB", GIB * KIB), ("GiB", GIB), ("MiB", MIB), ("KiB", KIB)):
        if abs(size) >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size:.0f} B"


def format_amount(amount: float, unit: str) -> str:
    if unit == "bytes":
        return format_size(amount)
    return f"{amount:,.2f}".rstrip("0").rstrip(".")


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def ranks_in_words(ranks: list[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"
