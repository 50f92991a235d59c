"""Removing the folders that repeats get from `tmp_path` and `tmp_path_factory`."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pytest

from pytest_gpuleak.runner import internals


class TemporaryFolders:
    """The latest repeat's folders stay.

    pytest would otherwise give the next repeat the same names, and the test may have left the
    process pointing into them.
    """

    def __init__(self, config: pytest.Config) -> None:
        self._factory = internals.tmp_path_factory(config)
        self._latest: list[Path] = []

    @contextmanager
    def for_a_repeat(self) -> Iterator[None]:
        factory, made = self._factory, []
        if factory is None or "mktemp" in vars(factory):
            yield
            return

        def mktemp(*args: Any, **kwargs: Any) -> Path:
            made.append(type(factory).mktemp(factory, *args, **kwargs))
            return made[-1]

        vars(factory)["mktemp"] = mktemp
        try:
            yield
        finally:
            del vars(factory)["mktemp"]
            if made:  # else the test may still be using the earlier ones
                self._remove(self._latest)
                self._latest = made

    @staticmethod
    def _remove(folders: list[Path]) -> None:
        for folder in folders:
            with suppress(OSError):
                if not Path(os.getcwd()).is_relative_to(folder):
                    shutil.rmtree(folder, ignore_errors=True)
