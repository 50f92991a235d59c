"""The plugin of an isolated process: it runs one test, and sends its reports to the parent."""

from __future__ import annotations

import ctypes
import json
import os
import signal
import sys
import warnings
from collections.abc import Generator
from typing import Any

import pytest

from pytest_gpuleak.runner import isolate

_PR_SET_PDEATHSIG = 1
# What the parent does for the whole session, and other plugins' options for it.
_LEFT_TO_THE_PARENT: dict[str, object] = {
    "numprocesses": None,
    "dist": "no",
    "distload": False,
    "tx": [],
    "xmlpath": None,
    "htmlpath": None,
    "report_log": None,
    "log_file": os.devnull,
    "usepdb": False,
    "forked": False,
    "pyargs": False,
    "stepwise": False,
    "lf": False,
    "cacheclear": False,
    "keyword": "",
    "deselect": None,
}


class Child:
    """Writes what the parent needs to know into a file, one JSON line for each message."""

    def __init__(self, config: pytest.Config, order: dict[str, Any]) -> None:
        self._config, self._order = config, order
        self.session = order["session"]

    def send(self, kind: str, data: object) -> None:
        with open(self._order["messages"], "a", encoding="utf-8", closefd=False) as file:
            file.write(json.dumps([kind, data], default=str) + "\n")

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None]:
        wanted = [item for item in items if isolate.address(item) == self._order["address"]]
        yield
        items[:] = wanted[:1]

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        config = self._config
        self.send("report", config.hook.pytest_report_to_serializable(config=config, report=report))

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage, when: str) -> None:
        if when == "runtest":
            found = warning_message
            self.send(
                "warning", [found.message, found.category.__name__, found.filename, found.lineno]
            )

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        if excinfo.type in (KeyboardInterrupt, pytest.exit.Exception):
            self.send("exit", str(excinfo.value) or "interrupted")

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None]:
        yield
        self.send("finished", int(session.exitstatus))


def _end_with(parent: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent:  # it has ended already
            os._exit(1)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_cmdline_main(config: pytest.Config) -> Generator[None, object, object]:
    order = json.loads(os.environ.pop(isolate.ORDER_VARIABLE))
    _end_with(order["parent"])
    changes = _LEFT_TO_THE_PARENT | {"basetemp": order["basetemp"], "randomly_seed": order["seed"]}
    vars(config.option).update({k: v for k, v in changes.items() if hasattr(config.option, k)})
    config.args = order["address"][:1]
    config.pluginmanager.register(Child(config, order), "gpuleak-child")
    return (yield)
