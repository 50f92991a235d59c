"""The first release wrote the files beside this one, with this suite as test_it.py."""

import threading

KEPT, NEVER = [], threading.Event()


def test_list():
    KEPT.append(bytes(8192))


def test_thread():
    threading.Thread(target=NEVER.wait, daemon=True).start()


def test_elsewhere():
    KEPT.append(bytes(4096))


def test_clean():
    pass
