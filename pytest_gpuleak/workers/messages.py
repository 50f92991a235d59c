"""How a child of `multiprocessing` is asked for its figures. It imports this as it starts.

The child has one thread of ours, which sleeps until its parent sends a signal to that thread
alone. No system call of the child's own threads is interrupted, and no descriptor stays open. The
thread then connects to the parent, answers one question, and sleeps again.
"""

from __future__ import annotations

import _thread
import ctypes
import json
import os
import platform
import signal
import socket
import struct
from contextlib import suppress
from functools import cache, partial
from importlib import import_module
from typing import Any

_SECONDS = 10  # that a child waits for its parent
THREAD_NAME = b"gpuleak"
_PR_SET_NAME = 15
_libc = cache(partial(ctypes.CDLL, None))
_TGKILL = {"x86_64": 234, "aarch64": 131, "ppc64le": 250}.get(platform.machine())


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


def _answer(parent: int, is_forked: bool) -> None:
    with suppress(Exception), socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(_SECONDS)
        connection.connect(_address(parent, os.getpid()))
        if _is_from(connection, parent):
            agent = import_module("pytest_gpuleak.workers.agent").agent(is_forked)
            question, *arguments = _receive(connection)
            _send(connection, getattr(agent, question)(*arguments))


def _serve(parent: int, is_forked: bool, main_thread: int, ready: _thread.LockType) -> None:
    try:
        _libc().prctl(_PR_SET_NAME, THREAD_NAME)
    finally:
        ready.release()
    while True:
        if signal.sigwaitinfo([signal.SIGURG]).si_pid == parent:
            _answer(parent, is_forked)
        else:  # it was meant for the child's own code
            signal.pthread_kill(main_thread, signal.SIGURG)


def listen(parent: int, is_forked: bool) -> None:
    """In the child: start the thread. It is no `threading.Thread`, so nothing waits for it."""
    if _TGKILL is None:
        return
    ready = _thread.allocate_lock()
    ready.acquire()
    # The thread inherits this mask, so the child's own signals never land on it.
    earlier = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        _thread.start_new_thread(_serve, (parent, is_forked, _thread.get_ident(), ready))
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier)
    ready.acquire(timeout=_SECONDS)


def _call(child: int, thread: int, seconds: float) -> socket.socket:
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(_address(os.getpid(), child))
        listener.listen()
        listener.settimeout(seconds)
        _libc().syscall(_TGKILL, child, thread, int(signal.SIGURG))
        return listener.accept()[0]


def ask(
    child: int, thread: int, question: list[object], seconds_to_begin: float, seconds: float
) -> Any:
    """In the parent. Raises OSError or ValueError if there is no answer."""
    with _call(child, thread, seconds_to_begin) as connection:
        if not _is_from(connection, child):
            raise ConnectionError("another process answered")
        connection.settimeout(seconds)
        _send(connection, question)
        return _receive(connection)
