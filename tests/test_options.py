"""What is checked, with which settings, and how bad input is refused."""

import needs
import pytest

MARKED = """
import pytest
KEPT = []
def leak(): KEPT.append(bytes(4096))
def test_plain(): leak()
@pytest.mark.leakcheck(max_runs=12)
def test_marked(): leak()
@pytest.mark.no_leakcheck(reason="a log")
def test_opted_out(): leak()
"""


def test_what_is_checked(project):
    project.write(MARKED)
    assert project.run().verdicts == {"test_marked": "leak"}
    everything = project.check()
    assert everything.verdicts["test_plain"] == "leak"
    assert everything["test_opted_out"]["reason"] == "opted out: a log"
    nothing = project.plain("--gpuleak", "--no-gpuleak")
    assert nothing.status == 0
    assert "gpuleak watch" not in nothing.output


def test_a_marker_alone_starts_the_check(project):
    outcome = project.write(MARKED).plain()
    assert "1 failed, 2 passed" in outcome.last_line
    assert "gpuleak watching: malloc" in outcome.output


def test_unused_it_loads_and_hooks_nothing(project):
    outcome = project.write("""
        import sys
        def test_idle(pytestconfig):
            ours = {name.partition(".")[2] for name in sys.modules if "gpuleak" in name}
            assert ours == {"", "plugin", "options", "hookspecs"}
            assert not {"pynvml", "psutil"} & set(sys.modules)
            assert not [f for f in sys.meta_path if type(f).__module__.startswith("pytest_gpuleak")]
            for name, hook in vars(pytestconfig.hook).items():
                if name.startswith("pytest_runtest"):
                    assert not [i for i in hook.get_hookimpls() if "gpuleak" in i.plugin_name]
    """).plain()
    assert outcome.status == 0


def test_the_closest_marker_wins_over_command_line_and_ini(project):
    project.write("[pytest]\ngpuleak = true\ngpuleak_threshold = 1\ngpuleak_runs = 3", "pytest.ini")
    outcome = project.write("""
        import pytest
        pytestmark = pytest.mark.no_leakcheck
        def test_module(): pass
        @pytest.mark.leakcheck(threshold="64 KiB")
        class TestClass:
            def test_class(self): pass
            @pytest.mark.leakcheck(warmup=4)
            @pytest.mark.parametrize("n", [0, pytest.param(1, marks=pytest.mark.no_leakcheck)])
            def test_function(self, n): pass
    """).run("--gpuleak-host-threshold=2k")
    runs = {t["nodeid"].rpartition("::")[2]: t["runs"] for t in outcome.report["tests"]}
    assert runs == {"test_module": 1, "test_class": 4, "test_function[0]": 7, "test_function[1]": 1}
    assert outcome["test_class"]["growth"][0]["threshold"] == 65536
    assert outcome["test_it.py::TestClass::test_function[0]"]["growth"][0]["threshold"] == 2048


@pytest.mark.skipif(pytest.version_tuple < (9,), reason="native TOML came with pytest 9")
def test_toml_numbers_and_booleans(pair):
    (pair.path / "pytest.ini").unlink()
    pair.write("[tool.pytest]\ngpuleak = true\ngpuleak_threshold = 8192", "pyproject.toml")
    assert pair.run().verdicts == {"test_leak": "clean", "test_clean": "clean"}


def test_no_warmup_measures_the_first_run(pair):
    outcome = pair.run("--gpuleak", "--gpuleak-warmup=0", "--gpuleak-runs=12")
    assert outcome.verdicts == {"test_leak": "leak", "test_clean": "clean"}
    assert outcome["test_clean"]["runs"] == 12


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--gpuleak-threshold=1,5 MB"], ["--gpuleak-threshold", "'1,5 MB'", "1.5"]),
        (["--gpuleak-max-runs=0"], ["--gpuleak-max-runs", "at least 1"]),
        (["--gpuleak-min-runs=9", "--gpuleak-max-runs=3"], ["--gpuleak-min-runs (9)"]),
        (["-o", "gpuleak_max_time=soon"], ["gpuleak_max_time", "'soon'"]),
        (["-o", "gpuleak_strict=maybe"], ["gpuleak_strict", "true or false"]),
        (["--gpuleak", "--gpuleak-meters=maloc"], ["'maloc'", "did you mean 'malloc'"]),
        (["--gpuleak", "--gpuleak-require=cudda"], ["did you mean 'cuda'"]),
        (["--gpuleak-update-baseline"], ["--gpuleak-baseline FILE"]),
        (["--gpuleak-json=a", "--gpuleak-html=a"], ["a file each"]),
        (["--gpuleak", "--gpuleak-json=test_it.py/report.json"], ["cannot be written"]),
        (["--gpuleak", "--gpuleak-html=."], ["it is a directory"]),
    ],
)
def test_usage_errors(pair, arguments, words):
    outcome = pair.plain(*arguments)
    assert outcome.status == 4
    assert [word for word in words if word not in outcome.output] == []
    assert "Traceback" not in outcome.output
    assert "passed" not in outcome.output


def test_a_bad_marker_is_an_error_of_its_test(project):
    outcome = project.write("""
        import pytest
        @pytest.mark.leakcheck(treshold=1)
        def test_keyword(): pass
        @pytest.mark.leakcheck(threshold="lots")
        def test_value(): pass
        @pytest.mark.leakcheck("1 MiB")
        def test_positional(): pass
        @pytest.mark.no_leakcheck(reson="x")
        def test_opt_out(): pass
        def test_fine(): pass
    """).plain()
    assert "1 passed, 4 errors" in outcome.last_line
    for words in ("did you mean 'threshold'", "'lots' is not a size", "keywords only", "'reason'"):
        assert words in outcome.output
    assert "Traceback" not in outcome.output


def test_meter_selection(pair):
    outcome = pair.check("--gpuleak-meters=-pymalloc,rss")
    watched = {name for name, meter in outcome.meters.items() if meter["measured"]}
    assert (watched, outcome.verdicts["test_leak"]) == ({"malloc", "locked", "os", "shm"}, "leak")


def test_no_meter_is_never_a_clean_verdict(pair):
    needs.no_gpu()
    outcome = pair.check("--gpuleak-meters=nvml")
    assert set(outcome.verdicts.values()) == {"unmeasured"}
    nvml = outcome.meters["nvml"]
    assert (nvml["available"], nvml["reason"], nvml["resolution"]) == (
        False,
        "no NVIDIA driver",
        None,
    )
