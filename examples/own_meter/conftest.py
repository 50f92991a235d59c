import plans

from pytest_gpuleak import Meter


def pytest_gpuleak_meters():
    return [Meter("plans", "handles", lambda: len(plans.live))]


def pytest_gpuleak_settle():
    plans.flush()
