"""The second release wrote baseline.json beside this file, with this suite as test_it.py."""

import collections
import ctypes
import weakref

import torch

MODEL, BATCH = torch.nn.Linear(64, 64), torch.ones(32, 64)
LOG, TOTALS, HOOKED = collections.deque(), {"loss": 0}, torch.nn.ReLU()
total = 0


class Resource:
    def __init__(self):
        self.data = bytes(30_000)


def test_container():
    LOG.append(bytes(20_000))


def test_native():
    ctypes.CDLL(None).malloc(40_000)


def test_finalizer():
    resource = Resource()
    weakref.finalize(resource, id, resource)


def test_sum_of_losses():
    global total
    total += MODEL(BATCH).square().sum()


def test_sum_in_a_dict():
    TOTALS["loss"] = TOTALS["loss"] + MODEL(BATCH).square().sum()


def test_hook():
    mask = torch.ones(4096)
    HOOKED.register_forward_hook(lambda module, inputs, output: output * mask)
