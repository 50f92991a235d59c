"""A pytest plugin that makes a clean test's runs and samples, and judges and reports nothing.

Its cost is the least that a check with these meters can take.
"""

import pytest
from _pytest.runner import runtestprotocol

from pytest_gpuleak import garbage
from pytest_gpuleak.meters.opening import open_meters
from pytest_gpuleak.sampling.sampler import Sampler

METERS = open_meters(())


def pytest_addoption(parser):
    parser.addoption("--repeats", type=int, default=0)


def freeze():
    return garbage.freeze(may_collect_all=False)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    sampler = Sampler(METERS)
    sampler.take_first(garbage.freeze)
    garbage.thaw()
    for _ in range(item.config.getoption("repeats")):
        runtestprotocol(item, log=False, nextitem=item.parent)
        sampler.take(freeze)
        sampler.retake(garbage.collect, hide_change=True)
    outcome = yield
    sampler.take(garbage.collect if item.config.getoption("repeats") else freeze)
    garbage.thaw()
    return outcome
