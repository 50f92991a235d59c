"""A pytest plugin that runs unchanged tests under one of the peers."""

import pytest


def pytest_addoption(parser):
    parser.addoption("--memray-limit", help="mark every test limit_leaks with this size")
    parser.addoption("--psleak-tolerance", type=int, help="run every test under psleak")
    parser.addoption("--torch-leak-check", action="store_true")


def pytest_collection_modifyitems(config, items):
    for item in items if config.option.memray_limit else ():
        item.add_marker(pytest.mark.limit_leaks(config.option.memray_limit))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    options = item.config.option
    if options.torch_leak_check:
        from torch.testing._internal.common_utils import CudaMemoryLeakCheck

        with CudaMemoryLeakCheck(None, item.nodeid):
            return (yield)
    result = yield
    if options.psleak_tolerance is not None:
        import psleak

        # Its other checkers flag cycles and threads, which are no leaks of memory.
        psleak.MemoryLeakTestCase().execute(
            item.runtest,
            tolerance=options.psleak_tolerance,
            checkers=psleak.Checkers.only("memory"),
        )
    return result
