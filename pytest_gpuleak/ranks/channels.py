"""Ways to reach the other ranks that leave the tests' own communicators alone."""

from __future__ import annotations

import os
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from importlib import import_module
from multiprocessing.connection import Connection
from typing import Any, Protocol

_FIRST_PAUSE, _LONGEST_PAUSE = 1e-5, 0.01
_STORE_SECONDS = 60
_ROOM = 1 << 16  # bytes that a socket takes before anyone reads


class Channel(Protocol):
    rank: int
    size: int

    def send(self, message: bytes) -> None:
        """To all the others. It does not wait for them."""

    def receive(self, rank: int) -> bytes | None:
        """That rank's next message, if it has come. Raises OSError or EOFError if it is gone."""


def wait_for(arrived: Callable[[], object], deadline: float) -> Any:
    """What it returns, once that is not None. Raises TimeoutError at the deadline."""
    pause = _FIRST_PAUSE
    while (found := arrived()) is None:
        if time.monotonic() > deadline:
            raise TimeoutError
        time.sleep(pause := min(pause * 1.5, _LONGEST_PAUSE))
    return found


class _Store:
    """torchrun's own key-value store, which lives in its agent."""

    def __init__(self, rank: int, size: int, deadline: float) -> None:
        where = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        self._store = import_module("torch.distributed").TCPStore(
            *where, is_master=False, timeout=timedelta(seconds=_STORE_SECONDS)
        )
        self.rank, self.size, self._counts = rank, size, [0] * size
        # The store outlives a restart of the workers, with the messages of the failed attempt.
        restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        attempt = "gpuleak" if restarts == "0" else f"gpuleak/restart-{restarts}"
        self._prefix = f"{attempt}/{self._store.add(f'{attempt}/sessions/{rank}', 1)}"

    def _key(self, rank: int, back: int = 0) -> str:
        return f"{self._prefix}/{rank}/{self._counts[rank] - back}"

    def send(self, message: bytes) -> None:
        self._store.set(self._key(self.rank), message)
        self._store.delete_key(self._key(self.rank, back=2))  # all have answered the one since
        self._counts[self.rank] += 1

    def receive(self, rank: int) -> bytes | None:
        if not self._store.check([key := self._key(rank)]):
            return None
        self._counts[rank] += 1
        return bytes(self._store.get(key))


class _Mpi:
    """A copy of the world's communicator."""

    def __init__(self, rank: int, size: int, deadline: float) -> None:
        self.rank, self.size = rank, size
        self._mpi = sys.modules["mpi4py.MPI"]
        self._world, request = self._mpi.COMM_WORLD.Idup()
        wait_for(lambda: request.Test() or None, deadline)
        self._others = [other for other in range(size) if other != rank]
        self._sending: list[tuple[Any, bytes]] = []

    def send(self, message: bytes) -> None:
        if self._mpi.Is_finalized():
            raise ConnectionError("the tests have finalized MPI")
        self._sending = [pair for pair in self._sending if not pair[0].Test()]
        self._sending += ((self._world.Isend(message, other), message) for other in self._others)

    def receive(self, rank: int) -> bytes | None:
        if not self._world.Iprobe(rank, status=(status := self._mpi.Status())):
            return None
        self._world.Recv(message := bytearray(status.Get_count()), rank)
        return bytes(message)


class _Sockets:
    """Between the ranks of one machine. The sockets have no file, and take only this user."""

    def __init__(self, rank: int, size: int, deadline: float) -> None:
        job = f"\0gpuleak-{os.getuid()}-{os.environ['SLURM_JOB_ID']}-{os.environ['SLURM_STEP_ID']}"
        self._peers: dict[int, Connection] = {}

        def connected(other: int) -> socket.socket | None:
            with socket.socket(socket.AF_UNIX) as client:
                return None if client.connect_ex(f"{job}-{other}") else client.dup()

        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(f"{job}-{rank}")
            listener.listen(size)
            for other in range(rank):
                self._peers[other] = self._trusted(wait_for(lambda: connected(other), deadline))  # noqa: B023
                self._peers[other].send_bytes(b"%d" % rank)
            for _ in range(rank + 1, size):
                listener.settimeout(max(deadline - time.monotonic(), _LONGEST_PAUSE))
                peer = self._trusted(listener.accept()[0])
                wait_for(lambda: peer.poll() or None, deadline)  # noqa: B023
                self._peers[int(peer.recv_bytes())] = peer
        self._waiting: dict[int, list[bytes]] = {other: [] for other in self._peers}
        self.rank, self.size = rank, size

    @staticmethod
    def _trusted(connection: socket.socket) -> Connection:
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        if memoryview(credentials).cast("I")[1] != os.getuid():
            raise ConnectionError("another user's process answered")
        connection.setblocking(True)
        return Connection(connection.detach())

    def send(self, message: bytes) -> None:
        """Two large messages would block each other, so the lower rank's goes first."""
        for other, peer in sorted(self._peers.items()):
            if other < self.rank and len(message) > _ROOM and peer.poll(_STORE_SECONDS):
                self._waiting[other].append(peer.recv_bytes())
            with suppress(BrokenPipeError):  # `receive` will tell
                peer.send_bytes(message)

    def receive(self, rank: int) -> bytes | None:
        if self._waiting[rank]:
            return self._waiting[rank].pop()
        return self._peers[rank].recv_bytes() if self._peers[rank].poll() else None


def prepare_for_use_at_exit() -> None:
    """Import the modules that PyTorch needs and that cannot be imported once threads have ended."""
    import_module("concurrent.futures.process")
    import_module("concurrent.futures.thread")


def connect(rank: int, size: int, deadline: float) -> Channel | None:
    """None where the launcher offers no way. Every rank must call it."""
    mpi = sys.modules.get("mpi4py.MPI")
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        return _Store(rank, size, deadline)
    if mpi and mpi.Is_initialized() and not mpi.Is_finalized() and mpi.COMM_WORLD.size > 1:
        return _Mpi(mpi.COMM_WORLD.rank, mpi.COMM_WORLD.size, deadline)
    if os.environ.get("SLURM_STEP_NUM_NODES") == "1" and "SLURM_STEP_ID" in os.environ:
        return _Sockets(rank, size, deadline)
    return None
