"""The children of `multiprocessing`, which can be asked for exact figures."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from pytest_gpuleak.meters.support import children, imports, process
from pytest_gpuleak.workers import messages

_SECONDS_TO_BEGIN, _SECONDS_TO_ANSWER = 2, 60
# A spawned child runs this as it unpickles its process. It may be another Python, without us.
_IN_A_SPAWNED_CHILD = """
try:
    from pytest_gpuleak.workers import messages
    messages.listen({parent}, is_forked=False)
except Exception:
    pass
"""


def _variable(module: str, name: str) -> Any:
    return getattr(sys.modules.get(f"multiprocessing.{module}"), name, None)


def helpers() -> set[int | None]:
    """The ids of `multiprocessing`'s own processes, which run no test's code."""
    tracker = getattr(_variable("resource_tracker", "_resource_tracker"), "_pid", None)
    return {tracker, getattr(_variable("forkserver", "_forkserver"), "_forkserver_pid", None)}


def _listening_thread(pid: int) -> int | None:
    """Return the kernel's id for our thread in a child, if the child has started one."""
    for thread in children.threads(pid):
        with suppress(OSError):  # that thread has just ended
            name = process.read_file(f"/proc/{pid}/task/{thread}/comm").rstrip()
            if name == messages.THREAD_NAME:
                return thread
    return None


class Workers:
    """From its creation until `close`, each new child listens for questions."""

    def __init__(self) -> None:
        self._pid, self._is_open = os.getpid(), sys.platform == "linux"
        self._silent: set[int] = set()
        self.asked: set[int] = set()
        self._settings: dict[str, object] = {}
        self._hook = imports.AfterImport("multiprocessing.util", self._enlist)

    def _enlist(self, util: Any) -> None:
        if self._is_open:
            util.register_after_fork(self, Workers._after_fork)
            self._settings = util.process.current_process()._config  # each child gets a copy
            self._settings.setdefault("gpuleak", self)

    def _after_fork(self) -> None:
        if self._is_open and os.getppid() == self._pid:
            with suppress(RuntimeError):  # no thread can be started
                messages.listen(self._pid, is_forked=True)

    def __reduce__(self) -> tuple[Callable[..., object], tuple[object, ...]]:
        return exec, (_IN_A_SPAWNED_CHILD.format(parent=self._pid) * self._is_open, {})

    def close(self) -> None:
        self._is_open = False
        self._hook.cancel()
        if self._settings.get("gpuleak") is self:
            del self._settings["gpuleak"]

    def listening(self) -> list[int]:
        started = (child._popen for child in list(_variable("process", "_children") or ()))
        pids = (popen.pid for popen in started if popen and popen.returncode is None)
        return [pid for pid in pids if pid not in self._silent and _listening_thread(pid)]

    def ask(self, pid: int, *question: object) -> Any:
        """None if it does not answer, as while native code holds the GIL. It is then left alone."""
        if pid in self._silent or not (thread := _listening_thread(pid)):
            return None
        self.asked.add(pid)
        try:
            return messages.ask(pid, thread, list(question), _SECONDS_TO_BEGIN, _SECONDS_TO_ANSWER)
        except (OSError, ValueError):
            self._silent.add(pid)
            return None

    def end_check(self) -> None:
        for pid in self.asked.intersection(self.listening()):
            self.ask(pid, "end_check")
        self._silent.clear()
        self.asked.clear()
