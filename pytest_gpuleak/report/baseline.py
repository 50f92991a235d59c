"""Known leaks: a sorted file of causes, each with one line for each test that shows it.

An entry whose cause is a test's own id accepts whatever that test leaks, up to its amounts. That
is what every entry of format 1 did, so those are read as such.
"""

from __future__ import annotations

import json
import math
import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import pairwise
from pathlib import Path, PureWindowsPath
from statistics import median_low, stdev
from typing import Any

from pytest_gpuleak.model import KINDS, Cause, Result
from pytest_gpuleak.report import causes, files
from pytest_gpuleak.report.causes import Shared
from pytest_gpuleak.report.run import Run
from pytest_gpuleak.units import KIB, MIB, format_amount

FORMAT = 2
MOST_BYTES = 16 * MIB
_CLEARLY_WORSE = 1.25
_FAR_MORE, FAR_MORE = 4, "Leaks far more than any test in the baseline"
_SURE = 2  # standard errors
_HOST_NOISE = KIB / 2
_PEAK_NOISE = {"host": 8 * MIB, "device": MIB}  # the host's is polled, and can miss a brief one
_CLOSE = 0.1  # a smaller change is noise, and not worth a line in a diff

Amounts = dict[str, float]


def _key(name: str) -> str:
    """The same on every system. A backslash in a parameter is not a separator."""
    path, separator, rest = name.partition("::")
    return re.sub(r"\\+", "/", path).removeprefix("./") + separator + rest


def rounded(amounts: Amounts) -> Amounts:
    return {what: round(size, None if size >= 100 else 3) for what, size in sorted(amounts.items())}


def _is_amount(value: object) -> bool:
    return isinstance(value, (int, float)) and not isinstance(value, bool) and 0 <= value < math.inf


def _is_a_list_of_names(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)


def _function_of(share: Cause) -> str | None:
    """Return the project's function that leaks, by a name that moving lines does not change."""
    if not (line := share.line_to_change):
        return None
    file, _, function = line
    return ".".join(filter(None, [PureWindowsPath(file).stem, function]))


def _margin(result: Result, what: str) -> float:
    """Return by how much its amount may be too high, since its runs were few and unlike."""
    every = ([b - a for a, b in pairwise(g.samples)] for g in result.leaks if g.what == what)
    steps = [some for some in every if some[1:] and not result.history]
    return sum(_SURE * stdev(some) / math.sqrt(len(some)) for some in steps if _varies(some))


def _varies(steps: list[int]) -> bool:
    """Return whether most steps differ from the usual one. A lone leap is no doubt."""
    usual = median_low(steps)
    return 2 * sum(abs(step - usual) > _CLOSE * abs(usual) for step in steps) >= len(steps)


def _is_close(known: Amounts, now: Amounts) -> bool:
    return known.keys() == now.keys() and all(
        math.isclose(known[what], size, rel_tol=_CLOSE) for what, size in now.items()
    )


def _is_clearly_worse(what: str, size: float, known: float) -> bool:
    return size > known * _CLEARLY_WORSE + (_HOST_NOISE if what == "host" else 0)


def _every_id(share: Cause) -> list[str]:
    return [*share.all_names, *share.renamed_from]


def _total(every: Iterable[Amounts]) -> Counter[str]:
    total: Counter[str] = Counter()
    for amounts in every:
        total.update(amounts)
    return total


def _note_renamed(shares: list[Cause], entries: dict[str, Amounts], result: Result) -> None:
    """Take the new causes for known ones if they leak what the test's vanished entries did."""
    shown = {_key(name) for share in causes.shares_of(result) for name in share.all_names}
    vanished = {cause: amounts for cause, amounts in entries.items() if cause not in shown}
    new = [share for share in shares if share.baseline == "new"]
    before, now = _total(vanished.values()), _total(share.amounts for share in new)
    # Host memory comes with a leak of any other kind, and an older entry may lack it.
    has_the_same_kinds = before.keys() - {"host"} == now.keys() - {"host"}
    leaking = now.keys() & result.amounts().keys()
    is_worse = any(_is_clearly_worse(what, now[what], before[what]) for what in leaking)
    if vanished and has_the_same_kinds and not is_worse:
        for share in new:
            share.baseline, share.renamed_from = "known", sorted(vanished)


def false_renames(shown: list[Shared]) -> Iterator[str]:
    """Yield a problem for each cause that passed as renamed, though a test shows its old id."""
    names = {_key(name): shared for shared in shown for name in shared.cause.all_names}
    for shared in shown:
        for old in names.keys() & shared.cause.renamed_from:
            yield (
                f"{shared.cause.id} is not in the baseline, and is no new name for {old}, "
                f"which {names[old].tests[0]} still shows"
            )


class Baseline:
    """A baseline file. It is read whole when this is created, and written only by `update`."""

    def __init__(self, path: Path, may_be_missing: bool = False) -> None:
        self.path = path
        self._tests: dict[str, dict[str, Amounts]] = {}  # by test, then by cause
        self._peaks: dict[str, Amounts] = {}  # by test
        self._functions: dict[str, set[str]] = {}  # by cause: the project's, that leak into it
        self._other: dict[str, Any] = {}
        if path.exists():
            self._read()
        elif not may_be_missing:
            raise files.FileError(
                f"the baseline {path} does not exist: add --gpuleak-update-baseline to create it"
            )
        self._largest: dict[str, Counter[str]] = {}  # by cause: the most that any one test has
        for entries in self._tests.values():
            for cause, amounts in entries.items():
                self._largest[cause] = self._largest.get(cause, Counter()) | Counter(amounts)

    def _table(self, value: object, name: str) -> dict[str, Any]:
        if not isinstance(value, dict):
            raise files.FileError(f"the baseline {self.path} has no {json.dumps(name)} table")
        return value

    def _amounts(self, test: str, entry: object) -> Amounts:
        if not isinstance(entry, dict) or not all(map(_is_amount, entry.values())):
            raise files.FileError(
                f"the baseline {self.path}: the entry for {test!r} must give numbers, "
                'such as {"host": 2048}'
            )
        return entry

    def _read(self) -> None:
        data = self._other = files.read_json(self.path, "the baseline", FORMAT, MOST_BYTES)
        if data["format"] < FORMAT:
            leaks = self._table(data.pop("leaks", None), "leaks")
            table = {test: {test: entry} for test, entry in leaks.items()}
            # Keys that a user added may have names that this format has a use for.
            for name in data.keys() & {"causes", "peaks", "functions"}:
                data[f"{name} (format 1)"] = data.pop(name)
        else:
            table = self._table(data.pop("causes", None), "causes")
            functions = data.pop("functions", {})
            if isinstance(functions, dict) and all(map(_is_a_list_of_names, functions.values())):
                self._functions = {_key(cause): set(some) for cause, some in functions.items()}
            else:  # a user's own key, from before this one had a use
                data["functions (of the user)"] = functions
            for test, entry in self._table(data.pop("peaks", {}), "peaks").items():
                self._peaks[_key(test)] = self._amounts(test, entry)
        for cause, tests in table.items():
            for test, entry in self._table(tests, cause).items():
                known = self._tests.setdefault(_key(test), {}).setdefault(_key(cause), {})
                amounts = self._amounts(test, entry)
                known |= {what: max(size, known.get(what, 0)) for what, size in amounts.items()}

    def knows(self, cause: str) -> bool:
        return _key(cause) in self._largest

    def amounts(self, test: str) -> Amounts | None:
        """Return the most that a test's entries accept, if it has any."""
        known = _total(self._tests.get(_key(test), {}).values())
        return {what: size * _CLEARLY_WORSE for what, size in known.items()} or None

    def only_cause(self, test: str) -> tuple[str, Amounts] | None:
        """Return the id and the amounts of a test's cause, if it has exactly one."""
        entries = list(self._tests.get(_key(test), {}).items())
        return entries[0] if len(entries) == 1 else None

    def _knows_the_function(self, share: Cause) -> bool:
        """A file that an earlier release wrote has no functions, and accepts any."""
        known = [self._functions[n] for n in map(_key, share.all_names) if n in self._functions]
        function = _function_of(share)
        return not known or function is None or any(function in some for some in known)

    def peak_limits(self, test: str) -> dict[str, int] | None:
        """The rises that are not clearly worse than the test's entry, if it has one."""
        if not (known := self._peaks.get(_key(test))):
            return None
        return {
            place: int(min(known[place], sys.maxsize) * _CLEARLY_WORSE) + noise
            for place, noise in _PEAK_NOISE.items()
            if place in known
        }

    def _note_peaks(self, result: Result) -> None:
        for place, noise in _PEAK_NOISE.items():
            if (rise := result.peak.get(place, {}).get("rise")) is not None:
                known = self._peaks.setdefault(_key(result.nodeid), {})
                before = known.setdefault(place, rise)
                if not math.isclose(before, rise, rel_tol=_CLOSE, abs_tol=noise / 2):
                    known[place] = rise

    def _name_of(self, result: Result) -> str:
        """Under --pyargs, format 1 has a test under pytest's own id."""
        name, alias = _key(result.nodeid), _key(result.pytest_id or "")
        return alias if name not in self._tests and alias in self._tests else name

    def _far_above_the_others(self, share: Cause) -> Iterator[str]:
        """A test with no entry passes for a known cause, but a reviewer should hear of this."""
        names = self._largest.keys() & map(_key, share.all_names)
        for what, size in share.amounts.items() if names else ():
            most = sum(self._largest[name][what] for name in names)
            # Host memory comes with a leak of any other kind, and an older entry may lack it.
            if size > most * _FAR_MORE and (most or what != "host"):
                now, was = (
                    format_amount(n, "bytes" if what in KINDS else "count") for n in (size, most)
                )
                yield f"{FAR_MORE}: {now} of {what} per run into {share.id}, against at most {was}"

    def _allowed(self, entries: dict[str, Amounts], result: Result) -> Counter[str]:
        """Return what a test's entries accept together. Its causes' parts are only estimates.

        A cause that is ignored or fixed leaves nothing to the others. But an earlier release, whose
        entries have no functions, may have listed apart what is now part of another cause.
        """
        shares = causes.shares_of(result)
        judged = {_key(name) for s in shares if not s.ignored for name in _every_id(s)}
        ignored = {_key(name) for s in shares if s.ignored for name in s.all_names}
        gone = (ignored | (self._functions.keys() & result.fixed)) - judged
        return _total(amounts for cause, amounts in entries.items() if cause not in gone)

    def compare(self, result: Result) -> None:
        """Set the standing of the result and of each of its causes."""
        name = self._name_of(result)
        entries = self._tests.get(name, {})
        if result.verdict == "clean" and entries:
            result.baseline = "fixed"
        shares = [share for share in causes.shares_of(result) if not share.ignored]
        for share in shares:
            # A leak that could not be traced here may be any of those that the test is known for.
            untraced = share.kind == "test" and bool(entries)
            known = name in entries or untraced or any(map(self.knows, share.all_names))
            if known and not entries and not self._knows_the_function(share):
                known = False
                result.notes.append(
                    f"The baseline has {share.id}, but not from {_function_of(share)}"
                )
            share.baseline = "known" if known else "new"
        _note_renamed(shares, entries, result)
        if (
            result.verdict in ("clean", "leak")
            and name not in entries
            and all(s.kind != "test" for s in shares)
        ):
            shown = {_key(n) for share in causes.shares_of(result) for n in _every_id(share)}
            result.fixed = sorted(entries.keys() - shown)
        allowed = self._allowed(entries, result)
        leaked = _total(share.amounts for share in shares if share.baseline == "known")
        is_comparable = bool(entries) and result.run_is != "second"  # that hangs on the machine
        for what, size in leaked.items() if is_comparable else ():
            if what not in result.amounts():
                continue  # it only comes with what leaks, and an older entry may lack it
            # Format 1 knew no descriptors, threads or processes, and had them as host memory.
            unheard_of = name in entries and what.startswith("os.") and what not in allowed
            if (
                _is_clearly_worse(what, size - _margin(result, what), allowed[what])
                and not unheard_of
            ):
                was = format_amount(allowed[what], "bytes" if what in KINDS else "count")
                result.notes.append(f"Worse than the baseline, which has {was} for {what}")
                for share in shares:
                    own = sum(entries.get(_key(n), {}).get(what, 0) for n in _every_id(share))
                    if share.baseline == "known" and share.amounts.get(what, 0) > own:
                        share.baseline = "worse"
        for share in () if entries else shares:
            result.notes += self._far_above_the_others(share)
        states = {share.baseline for share in shares}
        result.baseline = next(
            (s for s in ("new", "worse", "known") if s in states), result.baseline
        )

    def update(self, results: Run, with_peaks: bool = False) -> None:
        """Write this run's leaks, and drop the tests found clean. Other entries stay."""
        with files.locked(self.path):
            self._update(results, with_peaks)

    def _update(self, results: Run, with_peaks: bool) -> None:
        current = Baseline(self.path, may_be_missing=True)  # another shard may have written since
        judged = {current._name_of(r) for r in results if r.verdict in ("clean", "leak")}
        kept = {
            c for test, entries in current._tests.items() if test not in judged for c in entries
        }
        current._functions = {c: some for c, some in current._functions.items() if c in kept}
        for result in results:
            if with_peaks:
                current._note_peaks(result)
            if result.verdict in ("clean", "leak"):
                before = current._tests.pop(current._name_of(result), {})
                for share in causes.shares_of(result):
                    cause, now = _key(share.id), rounded(share.amounts)
                    if not share.ignored or not before.keys().isdisjoint(
                        map(_key, share.all_names)
                    ):
                        close = _is_close(before.get(cause, {}), now)
                        entries = current._tests.setdefault(_key(result.nodeid), {})
                        entries[cause] = before[cause] if close else now
                        if function := _function_of(share):
                            current._functions.setdefault(cause, set()).add(function)
        files.write_atomically(self.path, current._lines())

    def _lines(self) -> Iterator[str]:
        def dump(value: object) -> str:
            return json.dumps(value, sort_keys=True)

        def table(entries: dict[str, str], indent: str) -> str:
            lines = (f"\n{indent}  {dump(key)}: {text}" for key, text in sorted(entries.items()))
            return f"{{{','.join(lines)}\n{indent}}}"

        by_cause: dict[str, dict[str, str]] = {}
        for test, entries in self._tests.items():
            for cause, amounts in entries.items():
                by_cause.setdefault(cause, {})[test] = dump(amounts)
        yield "{\n"
        for key, value in sorted((self._other | {"format": FORMAT}).items()):
            yield f"  {dump(key)}: {dump(value)},\n"
        if self._peaks:
            peaks = {test: dump(rises) for test, rises in self._peaks.items()}
            yield f'  "peaks": {table(peaks, "  ")},\n'
        functions = {c: dump(sorted(some)) for c, some in self._functions.items() if c in by_cause}
        if functions:
            yield f'  "functions": {table(functions, "  ")},\n'
        tables = {cause: table(tests, "    ") for cause, tests in by_cause.items()}
        yield f'  "causes": {table(tables, "  ")}\n}}\n'
