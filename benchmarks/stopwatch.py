"""A pytest plugin that times the tests, without start-up and collection."""

import time

import pytest


@pytest.hookimpl(wrapper=True)
def pytest_runtestloop():
    began = time.perf_counter()
    try:
        return (yield)
    finally:
        print(f"\ntests took {time.perf_counter() - began:.3f} s")
