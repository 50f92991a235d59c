"""Notes on a test's own failure, where the check may know the reason."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

import pytest

from pytest_gpuleak.engine.timeline import Timeline
from pytest_gpuleak.report.text import printable
from pytest_gpuleak.units import format_size

_NO_MEMORY = re.compile(
    r"MemoryError|out.?of.?memory|RESOURCE_EXHAUSTED|ALLOCATION_FAIL|can(no|.)?t allocate",
    re.IGNORECASE,
)
_KEEPERS_NAMED = 5


def on_failure(
    report: pytest.TestReport, repeated: Sequence[str], timeline: Timeline
) -> Iterator[str]:
    """`repeated` are the latest tests that had repeats."""
    crash = getattr(report.longrepr, "reprcrash", None)
    if crash and timeline.keepers and _NO_MEMORY.search(crash.message):
        keepers = timeline.keepers.most_common(_KEEPERS_NAMED)
        lines = (
            f"  {format_size(n)} on the {place}: {printable(who)}" for (who, place), n in keepers
        )
        yield "\n".join(["Earlier tests left this much memory alive:", *lines])
    if repeated:
        which = "this test" if repeated[-1] == report.nodeid else "earlier tests"
        names = ", ".join(map(printable, reversed(repeated)))
        yield (
            f"The leak check repeated {which} (last: {names}), and the repeats may have caused "
            "this by changing shared state.\nIf it passes with --no-gpuleak, mark the test that "
            "changes that state no_leakcheck."
        )


def attach(report: pytest.TestReport, note: str) -> None:
    if hasattr(report.longrepr, "addsection"):
        report.longrepr.addsection("gpuleak note", note)  # type: ignore[union-attr]
    else:
        report.sections.append(("gpuleak note", note))
