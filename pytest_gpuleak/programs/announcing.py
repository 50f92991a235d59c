"""Telling each cause as soon as it is found, and withdrawing it if its growth stops."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from pytest_gpuleak.model import Cause, Result
from pytest_gpuleak.report import text


class Announcer:
    def __init__(self, say: Callable[[str], object]) -> None:
        self._say = say
        self._told: dict[str, Cause] = {}  # by id

    def tell(self, found: Result) -> None:
        for cause in found.shares:
            if not cause.accepted and self._told.keys().isdisjoint(cause.all_names):
                self._told[cause.id] = cause
                self._say(text.report(replace(found, shares=[cause], findings=[])))

    def withdraw_all_but(self, causes: list[Cause]) -> None:
        for name in self._told.keys() - {name for cause in causes for name in cause.all_names}:
            del self._told[name]
            self._say(text.printable(f"Withdrawn: {name} is no leak"))
