"""Life beside other plugins, each the real one."""

import json

import pytest

PAIR_VERDICTS = {"test_leak": "leak", "test_clean": "clean"}


def loading(*modules):
    return [f"-p{module}" for module in modules]


@pytest.mark.parametrize(
    "arguments",
    [
        ["-pxdist.plugin", "-n2"],
        ["-ppytest_cov.plugin", "--cov=.", "--cov-context=test"],
        ["-ppytest_timeout", "--timeout=30"],
        ["-ppytest_rerunfailures", "--reruns=2"],
        ["-ppytest_randomly"],
    ],
    ids=lambda arguments: arguments[0][2:],
)
@pytest.mark.parametrize("mode", [[], ["--gpuleak-isolate"]], ids=["together", "isolated"])
def test_same_verdicts(pair, arguments, mode):
    outcome = pair.check(*arguments, *mode)
    assert outcome.verdicts == PAIR_VERDICTS
    assert "1 failed, 1 passed" in outcome.last_line
    assert outcome["test_leak"]["origins"][0]["line"] == 3
    assert outcome.meters["malloc"]["measured"]
    if "--cov=." in arguments:
        assert "100%" in next(line for line in outcome.output.split("\n") if "TOTAL" in line)


def test_all_at_once(pair):
    del pair.env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"], pair.env["PYTEST_PLUGINS"]
    assert pair.check("-n2", "--cov=.", "--timeout=60", "--reruns=1").verdicts == PAIR_VERDICTS


def test_xdist_with_markers_alone(project):
    outcome = project.write("""
        import pytest
        KEPT = []
        @pytest.mark.leakcheck(max_runs=12)
        def test_leak(): KEPT.append(bytes(4096))
        def test_other(): pass
    """).plain("-pxdist.plugin", "-n2")
    assert "1 test: 1 leak" in outcome.output
    assert "watched: malloc" in outcome.output


def test_a_worker_dies(pair):
    pair.write(
        """
        import itertools, os
        calls = itertools.count()
        def test_dies():
            if next(calls): os._exit(1)
    """,
        "test_dying.py",
    )
    outcome = pair.check("-pxdist.plugin", "-n2")
    assert outcome.verdicts == PAIR_VERDICTS | {"test_dies": "unmeasured"}
    assert "exit-crash" in outcome.findings("test_dies")


def test_a_timeout_applies_to_each_run(project):
    outcome = project.write("""
        import time
        def test_sleeps(): time.sleep(0.2)
    """).run("--gpuleak", "--gpuleak-runs=12", "-ppytest_timeout", "--timeout=2")
    assert (outcome.status, outcome["test_sleeps"]["runs"]) == (0, 13)


def test_a_flaky_test_is_left_to_rerunfailures(project):
    outcome = project.write("""
        import itertools
        calls = itertools.count()
        def test_flaky(): assert next(calls)
    """).check("-ppytest_rerunfailures", "--reruns=2")
    assert "1 passed, 1 rerun" in outcome.last_line
    assert outcome.verdicts == {"test_flaky": "unmeasured"}


@pytest.mark.parametrize(
    ("plugin", "marker"), [("pytest_asyncio.plugin", "asyncio"), ("anyio.pytest_plugin", "anyio")]
)
def test_async_tests(project, plugin, marker):
    outcome = project.write(f"""
        import asyncio, pytest
        pytestmark = pytest.mark.{marker}
        KEPT = []
        @pytest.fixture
        def anyio_backend(): return "asyncio"
        async def test_leak(): KEPT.append(await asyncio.sleep(0, bytes(4096)))
        class TestClass:
            async def test_clean(self): await asyncio.gather(asyncio.sleep(0), asyncio.sleep(0))
    """).check(f"-p{plugin}")
    assert outcome.verdicts == PAIR_VERDICTS


def test_mock_and_repeat(project):
    outcome = project.write("""
        import os, pytest
        @pytest.mark.repeat(2)
        def test_mocker(mocker):
            mocker.patch("os.getcwd", return_value=bytes(1 << 16))
            assert mocker.spy(os.path, "join") and os.getcwd()
    """).run("--gpuleak", *loading("pytest_mock", "pytest_repeat"))
    assert list(outcome.verdicts.values()) == ["clean", "clean"]


def test_those_that_cannot_be_repeated_say_why(project):
    del project.env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"], project.env["PYTEST_PLUGINS"]
    outcome = project.write("""
        import pytest
        def test_benchmark(benchmark): benchmark.pedantic(len, ("",))
        @pytest.mark.forked
        def test_forked(): pass
    """).check()
    assert outcome.status == project.plain().status  # pytest-forked 1.7 fails on pytest 9.2
    for name in ("benchmark", "forked"):
        assert outcome[f"test_{name}"]["verdict"] == "unmeasured"
        assert name in outcome[f"test_{name}"]["reason"]
    assert json.dumps(outcome.report).count('"runs": 1,') == 2
