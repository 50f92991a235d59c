import plans


def test_leaking():
    assert plans.create() in plans.live


def test_fixed():
    plan = plans.create()
    assert plan in plans.live
    plans.release(plan)
