import multiprocessing
import os
import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.shared_memory import SharedMemory

import pytest

KEPT, NEVER = [], threading.Event()
SHARED_POOL = ThreadPoolExecutor(4)


def keep(size):
    KEPT.append(b"x" * size)  # leaks host 1048576 in test_worker_that_keeps


@pytest.fixture(scope="module")
def worker():
    with multiprocessing.get_context("fork").Pool(1) as pool:
        yield pool


def test_worker_that_keeps(worker):
    worker.apply(keep, [1 << 20])


def test_worker_that_does_not(worker):
    assert len(worker.apply(bytes, [1 << 16])) == 1 << 16


def test_descriptor(tmp_path):
    os.open(tmp_path, os.O_RDONLY)  # leaks os.fd 1
    (tmp_path / "closed").write_text("again")


def test_socket():
    KEPT.append(socket.socket())  # leaks os.fd 1


def test_thread():
    threading.Thread(target=NEVER.wait, daemon=True).start()  # leaks os.thread 1


def test_process():
    os.posix_spawnp("true", ["true"], {})  # leaks os.process 1


def test_shared_memory():
    SharedMemory(create=True, size=1 << 16).close()  # leaks host 65536


def test_shared_memory_unlinked():
    block = SharedMemory(create=True, size=1 << 16)
    block.close()
    block.unlink()


def test_shared_memory_of_another_process():
    subprocess.run(["sh", "-c", f"head -c 65536 /dev/zero >>/dev/shm/{os.environ['CASE_NAME']}"])


def test_a_pool_that_fills_once():
    SHARED_POOL.submit(time.sleep, 0.01)


def test_a_thread_that_ends_late():
    threading.Timer(0.4, int).start()


def test_a_short_lived_child():
    subprocess.run(["true"], check=True)
