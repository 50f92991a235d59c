"""Registering the checker and the reporter, once they are wanted."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

import pytest

from pytest_gpuleak.report.files import FileError
from pytest_gpuleak.runner import setup
from pytest_gpuleak.settings import SettingError

if TYPE_CHECKING:
    from pytest_gpuleak.runner.checker import Checker
    from pytest_gpuleak.runner.reporter import Reporter

_SETUP = pytest.StashKey[setup.Setup]()


@contextmanager
def _usage_errors() -> Iterator[None]:
    try:
        yield
    except (SettingError, FileError) as error:
        raise pytest.UsageError(f"gpuleak: {error}") from None


def _setup_of(config: pytest.Config) -> setup.Setup:
    if _SETUP not in config.stash:
        config.stash[_SETUP] = setup.read(config, config.option)
    return config.stash[_SETUP]


def before_conftests(config: pytest.Config) -> None:
    """A conftest.py may start OpenCL, ROCr or OpenMP, and each takes tools only as it starts."""
    with _usage_errors():
        early = setup.read(config, config.known_args_namespace)
    if (early.every_test or early.opencl_layer) and not early.off:
        from pytest_gpuleak.meters import built_in
        from pytest_gpuleak.meters.meter_set import Selection

        for source in filter(Selection(early.meters).__contains__, built_in()):
            with suppress(Exception):  # opening the meter fails again, and reports why
                source.prepare()


def configure(config: pytest.Config) -> None:
    with _usage_errors():
        if _setup_of(config).wants_report and not config.getoption("help", False):
            checker = _checker_of(config)
            if config.getoption("dist", "no") != "no":  # no collection follows in this process
                checker.check_meters()


def after_collection(config: pytest.Config) -> None:
    with _usage_errors():
        _checker_of(config).check_meters()


def reporter_of(config: pytest.Config) -> Reporter | None:
    """Only the main process reports: workers and isolated tests send it plain data."""
    from pytest_gpuleak.runner.reporter import Reporter

    manager = config.pluginmanager
    if hasattr(config, "workerinput") or manager.has_plugin("gpuleak-child"):
        return None
    if not manager.has_plugin("gpuleak-reporter"):
        manager.register(Reporter(config, _setup_of(config)), "gpuleak-reporter")
    reporter: Reporter | None = manager.get_plugin("gpuleak-reporter")
    return reporter


def _checker_of(config: pytest.Config) -> Checker:
    from pytest_gpuleak.runner.checker import Checker

    checker: Checker | None = config.pluginmanager.get_plugin("gpuleak-checker")
    if checker is None:
        checker = Checker(config, _setup_of(config), reporter_of(config))
        config.pluginmanager.register(checker, "gpuleak-checker")
    return checker
