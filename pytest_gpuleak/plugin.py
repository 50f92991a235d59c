"""The entry point. It declares options and markers, and loads the rest only when it is wanted.

PYTEST_DONT_REWRITE
"""

from __future__ import annotations

from typing import Any

import pytest

from pytest_gpuleak import hookspecs, options

_MARKERS = (
    f"leakcheck({', '.join(options.PER_TEST)}): check this test for leaks, also without --gpuleak",
    "no_leakcheck(reason): never check this test for leaks",
)


def pytest_addhooks(pluginmanager: pytest.PytestPluginManager) -> None:
    pluginmanager.add_hookspecs(hookspecs)


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("gpuleak", "host and GPU memory leaks")
    every_test = "check every test that is not marked no_leakcheck"
    group.addoption("--gpuleak", action="store_true", default=None, help=every_test)
    group.addoption("--no-gpuleak", action="store_true", help="check no test, marked or not")
    parser.addini("gpuleak", every_test, default=None)
    for name, (metavar, text) in options.ALL.items():
        shape: dict[str, Any] = {"metavar": metavar} if metavar else {"action": "store_true"}
        shape |= {"action": "append"} if name == "ignore" else {}
        group.addoption(options.flag(name), default=None, help=text, **shape)
        parser.addini(options.ini_key(name), text, default=None)


def _is_asked_for(config: pytest.Config, arguments: object) -> bool:
    """Whether any setting of ours is given. Most runs end here."""
    for key in ("gpuleak", *map(options.ini_key, options.ALL)):
        try:
            if getattr(arguments, key, None) is not None or config.getini(key) is not None:
                return True
        except (TypeError, pytest.UsageError):  # a TOML number or boolean
            return True
    return False


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    if _is_asked_for(early_config, early_config.known_args_namespace):
        from pytest_gpuleak.runner import startup

        startup.before_conftests(early_config)


def pytest_configure(config: pytest.Config) -> None:
    for marker in _MARKERS:
        config.addinivalue_line("markers", marker)
    if _is_asked_for(config, config.option):
        from pytest_gpuleak.runner import startup

        startup.configure(config)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_finish(session: pytest.Session) -> None:
    if not session.config.getoption("no_gpuleak") and (
        session.config.pluginmanager.has_plugin("gpuleak-checker")
        or any(item.get_closest_marker("leakcheck") for item in session.items)
    ):
        from pytest_gpuleak.runner import startup

        startup.after_collection(session.config)


@pytest.hookimpl(tryfirst=True)
def pytest_report_from_serializable(config: pytest.Config, data: dict[str, Any]) -> None:
    # An xdist controller collects nothing, so this is how it learns of marked tests.
    if "gpuleak" in data:
        from pytest_gpuleak.runner import startup

        startup.reporter_of(config)
