"""Notes on a test's own failure, where the check may know the reason."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from itertools import islice

import pytest

from pytest_gpuleak.footprint.timeline import Timeline
from pytest_gpuleak.report.text import is_lack_of_memory, printable
from pytest_gpuleak.runner import shared_state
from pytest_gpuleak.units import format_size

_MISTAKE = re.compile(r"(Name|UnboundLocal|Attribute|Import|ModuleNotFound|Syntax|Type)Error\b")
_KEEPERS_NAMED, _TESTS_NAMED, _TESTS_ASKED = 5, 3, 500


def on_failure(
    report: pytest.TestReport,
    item: pytest.Item,
    repeated: Sequence[pytest.Item],
    timeline: Timeline,
) -> Iterator[str]:
    """`repeated` are the tests that had repeats. One is named only if it shares state with this."""
    message = getattr(getattr(report.longrepr, "reprcrash", None), "message", "")
    if timeline.keepers and is_lack_of_memory(message):
        keepers = timeline.keepers.most_common(_KEEPERS_NAMED)
        lines = (
            f"  {format_size(n)} on the {place}: {printable(who)}" for (who, place), n in keepers
        )
        yield "\n".join(["Earlier tests left this much memory alive:", *lines])
    if not repeated or _MISTAKE.match(message):
        return
    state = shared_state.of(item)
    pairs = ((t, shared_state.changed_by(t, state)) for t in reversed(repeated[-_TESTS_ASKED:]))
    if sharing := list(islice((pair for pair in pairs if pair[1]), _TESTS_NAMED)):
        which = "this test" if sharing[0][0] is item else "earlier tests"
        names = ", ".join(printable(test.nodeid) for test, _ in sharing)
        yield (
            f"The leak check repeated {which} (last: {names}), and the repeats may have caused "
            f"this by changing {sharing[0][1]}.\nIf it passes with --no-gpuleak, mark the test "
            "that changes that state no_leakcheck."
        )


def attach(report: pytest.TestReport, note: str) -> None:
    if hasattr(report.longrepr, "addsection"):
        report.longrepr.addsection("gpuleak note", note)  # type: ignore[union-attr]
    else:
        report.sections.append(("gpuleak note", note))
