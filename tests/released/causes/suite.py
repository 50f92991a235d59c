"""The first release with causes wrote the files beside this one, with this suite as test_it.py."""

import collections
import ctypes
import functools
import itertools
import os

import pytest

LOG, TABLES, KEYS = [], {"vendor": [], "own": []}, itertools.count()
ALIAS = {"log": LOG}
BUFFER = bytearray()


class Model:
    instances = collections.deque()  # noqa: RUF012

    def __init__(self):
        self.weights, self.biases = {}, {}

    def add_layer(self):
        key = next(KEYS)
        self.weights[key] = bytes(8192)
        self.biases[key] = bytes(4096)


MODEL = Model()


@functools.cache
def compiled(key):
    return bytes(4096)


@pytest.fixture(scope="module")
def history():
    return []


def lose():
    ctypes.CDLL(None).malloc(8192)


def test_list():
    LOG.append(bytes(8192))


def test_key():
    TABLES["vendor"].append(bytes(8192))


def test_class():
    Model.instances.append(bytes(8192))


def test_two_tables():
    MODEL.add_layer()


def test_cache():
    compiled(next(KEYS))


def test_fixture(history):
    history.append(bytes(8192))


def test_buffer():
    BUFFER.extend(bytes(8192))


def test_native():
    lose()


def test_descriptor():
    os.open(os.devnull, os.O_RDONLY)
