"""How a child of `multiprocessing` is asked for its figures. It imports this as it starts.

The child has no thread and no descriptor of ours. On a signal that is otherwise ignored, its main
thread connects to the parent, answers one question, and goes on.
"""

from __future__ import annotations

import json
import os
import signal
import socket
import struct
import threading
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import Any

_SECONDS = 10  # that a child waits for its parent
_PAUSE = 0.02
_ANSWERING = threading.Lock()


def _address(parent: int, child: int) -> str:
    return f"\0gpuleak-{parent}-{child}"


def _is_from(connection: socket.socket, pid: int) -> bool:
    peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("3i"))
    return bool(struct.unpack("3i", peer)[0] == pid)


def _send(connection: socket.socket, message: object) -> None:
    connection.sendall(json.dumps(message).encode())
    connection.shutdown(socket.SHUT_WR)


def _receive(connection: socket.socket) -> Any:
    return json.loads(b"".join(iter(partial(connection.recv, 1 << 16), b"")))


def _answer(parent: int, is_forked: bool, number: int, frame: object) -> None:
    if not _ANSWERING.acquire(blocking=False):
        return
    try:
        with suppress(Exception), socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(_SECONDS)
            connection.connect(_address(parent, os.getpid()))
            if _is_from(connection, parent):
                agent = import_module("pytest_gpuleak.child_agent").agent(is_forked)
                question, *arguments = _receive(connection)
                _send(connection, getattr(agent, question)(*arguments))
    finally:
        _ANSWERING.release()


def listen(parent: int, is_forked: bool) -> None:
    """In the child."""
    if signal.getsignal(signal.SIGURG) == signal.SIG_DFL:
        signal.signal(signal.SIGURG, partial(_answer, parent, is_forked))


def _call(child: int, seconds: float) -> socket.socket:
    """A signal that comes just before a blocking call is not handled, so it is sent again."""
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(_address(os.getpid(), child))
        listener.listen()
        listener.settimeout(_PAUSE)
        for _ in range(round(seconds / _PAUSE)):
            os.kill(child, signal.SIGURG)
            with suppress(TimeoutError):
                return listener.accept()[0]
    raise TimeoutError


def ask(child: int, question: list[object], seconds_to_begin: float, seconds: float) -> Any:
    """In the parent. Raises OSError or ValueError if there is no answer."""
    with _call(child, seconds_to_begin) as connection:
        if not _is_from(connection, child):
            raise ConnectionError("another process answered")
        connection.settimeout(seconds)
        _send(connection, question)
        return _receive(connection)
