import json
import signal
import subprocess
from multiprocessing import get_context
from pathlib import Path

import needs
import pytest

from pytest_gpuleak.model import Cause, Growth, Result
from pytest_gpuleak.report.baseline import MOST_BYTES, Baseline
from pytest_gpuleak.report.causes import gather
from pytest_gpuleak.report.files import FileError
from pytest_gpuleak.report.run import Run

SUITE = """
import os
KEPT = []
def leak(name): KEPT.append(bytes(int(os.environ.get(name, 0))))
def test_b(): leak("B")
def test_a(): leak("A")
"""
RELEASED = Path(__file__).with_name("released")
USE, UPDATE = "--gpuleak-baseline=known.json", "--gpuleak-update-baseline"
# Format 1, as released. It must open in every later release.
FORMAT_1 = """{
  "format": 1,
  "leaks": {
    "tests/deep/test_it.py::test_it[a\\\\b]": {"host": 4096, "opencl.kernel": 1.0}
  }
}
"""
NODEID = "tests/deep/test_it.py::test_it[a\\b]"


def leaking(nodeid=NODEID, kind="host", per_run=4096, label=""):
    growth = Growth("m", kind, "bytes", per_run, 0, True, [0, 1], label)
    return Result(nodeid, "leak", growth=[growth])


def standing(path, result):
    Baseline(path).compare(result)
    return result.baseline


def causes_in(path):
    return {cause: list(tests) for cause, tests in json.loads(path.read_text())["causes"].items()}


def test_the_life_of_a_baseline(project):
    project.write(SUITE)
    file = project.path / "known.json"
    assert project.check(USE).status == 4
    assert project.check(USE, UPDATE, env={"A": "8192", "B": "8192"}).status == 0
    written = file.read_text()
    assert causes_in(file) == {"test_it.KEPT": ["test_it.py::test_a", "test_it.py::test_b"]}

    known = project.check(USE, "--gpuleak-strict", env={"A": "8192", "B": "9000"})
    assert (known.status, max(test["runs"] for test in known.report["tests"]) <= 10) == (0, True)
    changed = project.check(USE, env={"A": "20000"})
    assert (changed["test_a"]["baseline"], changed["test_b"]["baseline"]) == ("worse", "fixed")
    assert "1 failed" in changed.last_line
    assert "fixed test_it.py::test_b" in changed.output
    assert file.read_text() == written

    project.check(USE, UPDATE, "-k", "test_b")
    assert causes_in(file) == {"test_it.KEPT": ["test_it.py::test_a"]}


def test_a_new_test_may_meet_a_known_cause_but_not_a_new_one(project):
    project.write(SUITE).check(USE, UPDATE, env={"A": "8192"})
    outcome = project.write(
        f"{SUITE}OTHER = []\ndef test_c(): leak('A'); OTHER.append(bytes(4096))"
    ).check(USE, env={"A": "8192", "B": "50000"})
    assert [test["failed"] for test in outcome.report["tests"]] == [False, False, True]
    assert [(c["id"], c["baseline"]) for c in outcome.report["causes"]] == [
        ("test_it.OTHER", "new"),
        ("test_it.KEPT", "known"),
    ]


def test_a_released_baseline_gives_its_results_and_migrates(project):
    """It has the thread as host memory."""
    project.write((RELEASED / "suite.py").read_text()).write(
        (RELEASED / "baseline.json").read_text(), "known.json"
    )
    outcome = project.check(USE)
    assert [test["baseline"] for test in outcome.report["tests"]] == [*["known"] * 3, None]
    assert outcome.status == 0

    project.check(USE, UPDATE, "-k", "not elsewhere")
    assert causes_in(project.path / "known.json") == {
        "test_it.KEPT": ["test_it.py::test_list"],
        "test_it.test_thread": ["test_it.py::test_thread"],
        "test_it.py::test_elsewhere": ["test_it.py::test_elsewhere"],
    }
    assert project.check(USE).status == 0


def test_the_released_cause_ids_still_accept_their_leaks(project):
    folder = RELEASED / "causes"
    written = (folder / "baseline.json").read_text()
    project.write((folder / "suite.py").read_text()).write(written, "known.json")
    outcome = project.check(USE)
    assert {test["baseline"] for test in outcome.report["tests"]} == {"known"}
    offered = [f"--gpuleak-ignore={cause}" for cause in json.loads(written)["causes"]]
    ignoring = project.check(*offered)
    assert set(ignoring.verdicts.values()) == {"leak"}
    assert (outcome.status, ignoring.status, ignoring.report["unused_ignores"]) == (0, 0, [])


def test_a_released_baseline_holds_where_an_id_was_corrected(project):
    needs.python_of("frameworks", project)
    folder = RELEASED / "holders"
    project.write((folder / "suite.py").read_text())
    outcome = project.write((folder / "baseline.json").read_text(), "known.json").check(USE)
    assert [test["baseline"] for test in outcome.report["tests"]] == ["known"] * 6
    assert outcome["test_sum_of_losses"]["causes"] == ["test_it.total"]
    assert outcome.status == 0


def test_a_renamed_cause_is_known_until_it_grows_or_the_old_one_is_back(project):
    project.write(SUITE).check(USE, UPDATE, env={"A": "8192"})
    project.write(SUITE.replace("KEPT", "RENAMED"))
    outcome = project.check(USE, env={"A": "8192"})
    assert (outcome.status, outcome["test_a"]["baseline"]) == (0, "known")
    assert outcome.report["causes"][0]["renamed_from"] == ["test_it.KEPT"]
    assert "renamed" in outcome.output
    assert project.check(USE, env={"A": "65536"}).status == 1

    both = f"{SUITE}\nOTHER = []\ndef test_a(): OTHER.append(bytes(8192))"
    assert project.write(both).check(USE, env={"B": "8192"}).status == 1

    project.write(SUITE.replace("KEPT", "RENAMED")).check(USE, UPDATE, env={"A": "8192"})
    assert causes_in(project.path / "known.json") == {"test_it.RENAMED": ["test_it.py::test_a"]}


@pytest.mark.parametrize(
    "saved",
    [
        FORMAT_1.encode(),
        FORMAT_1.encode("utf-8-sig"),
        FORMAT_1.encode("utf-16"),
        FORMAT_1.replace("\n", "\r\n").encode(),
        json.dumps(json.loads(FORMAT_1), indent="\t").encode(),
        FORMAT_1.replace("/", "\\\\").encode(),
    ],
    ids=["plain", "bom", "utf-16", "crlf", "tabs", "windows"],
)
def test_other_ways_of_saving_read_the_same(tmp_path, saved):
    path = tmp_path / "known.json"
    path.write_bytes(saved)
    assert standing(path, leaking()) == "known"
    assert standing(path, leaking(kind="handles", label="opencl.kernel", per_run=1)) == "known"
    assert standing(path, leaking(kind="device")) == "worse"
    assert standing(path, leaking(NODEID.replace("\\", "/"))) == "new"


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (FORMAT_1[:-12], "truncated"),
        ("", "truncated"),
        (FORMAT_1.replace('"format": 1', '"format": 3'), "upgrade"),
        ("[" * 100_000, "nested deeper"),
        (" " * (MOST_BYTES + 1), "size limit"),
        (FORMAT_1.replace("4096", '"4 KiB"'), "must give numbers"),
        (FORMAT_1.replace("4096", "NaN"), "not a number"),
        ('{"format": 1, "tests": []}', '"leaks"'),
        ('{"format": 2, "causes": {"a.b": 3}}', '"a.b" table'),
        (FORMAT_1.replace("4096", "9" * 400), "too large"),
    ],
    ids=range(10),
)
def test_a_bad_baseline_is_refused_by_name(tmp_path, content, words):
    path = tmp_path / "known.json"
    path.write_text(content)
    with pytest.raises(FileError, match=words) as error:
        Baseline(path, may_be_missing=True)
    assert str(path) in str(error.value)


def test_a_bad_baseline_is_left_untouched(pair):
    outcome = pair.write(FORMAT_1[:-12], "known.json").check(USE, UPDATE)
    assert (outcome.status, "Traceback" in outcome.output) == (4, False)
    assert (pair.path / "known.json").read_text() == FORMAT_1[:-12]


def test_an_update_keeps_what_it_does_not_know(tmp_path):
    path = tmp_path / "known.json"
    path.write_text(FORMAT_1.replace("{", '{"owner": "solvers",', 1))
    Baseline(path).update([Result(NODEID, "inconclusive"), leaking("a.py::test")])
    assert json.loads(path.read_text()) == {
        "format": 2,
        "owner": "solvers",
        "causes": {
            "a.py::test": {"a.py::test": {"host": 4096}},
            NODEID: json.loads(FORMAT_1)["leaks"],
        },
    }


def test_a_process_killed_while_writing_leaves_the_old_file(project):
    outcome = project.write(FORMAT_1, "known.json").python(
        "-c",
        """if True:
        import os, pathlib, signal
        from pytest_gpuleak.report.files import write_atomically
        def chunks():
            yield "x" * (1 << 20)
            os.kill(os.getpid(), signal.SIGKILL)
        write_atomically(pathlib.Path("known.json"), chunks())
    """,
    )
    assert outcome.status == -signal.SIGKILL
    assert (project.path / "known.json").read_text() == FORMAT_1


def _update(path, name, barrier):
    baseline = Baseline(path, may_be_missing=True)
    barrier.wait()
    baseline.update([leaking(name)])


def test_updates_at_the_same_moment_lose_nothing(tmp_path):
    path, names, context = tmp_path / "known.json", list("abcdefgh"), get_context("fork")
    barrier = context.Barrier(len(names))
    shards = [context.Process(target=_update, args=(path, name, barrier)) for name in names]
    for shard in shards:
        shard.start()
    for shard in shards:
        shard.join()
    assert (list(causes_in(path)), list(tmp_path.iterdir())) == (names, [path])


@pytest.mark.parametrize("added", ["ac", "ae", "ce", "ef"])
def test_branches_that_each_accept_a_cause(tmp_path, added):
    """They conflict only where no known cause sorts between the two."""
    paths = ours, _, _ = [tmp_path / name for name in ("ours", "base", "theirs")]
    for path, more in zip(paths, (added[0], "", added[1]), strict=True):
        Baseline(path, may_be_missing=True).update([*map(leaking, f"bd{more}")])
    conflicts = subprocess.run([needs.program("git"), "merge-file", *paths]).returncode
    if added == "ef":
        with pytest.raises(FileError, match="has git's conflict markers"):
            Baseline(ours)
    else:
        assert (conflicts, list(causes_in(ours))) == (0, sorted(f"bd{added}"))


def test_a_new_test_that_leaks_far_more_into_a_known_cause_is_pointed_out(project):
    project.write(SUITE).check(USE, UPDATE, env={"A": "4096"})
    for size, is_pointed_out in (("5000", False), ("409600", True)):
        outcome = project.check(USE, env={"A": "4096", "B": size})
        told = "known test_it.py::test_b: Leaks far more than any test" in outcome.output
        assert (outcome.status, told) == (0, is_pointed_out)


def test_a_new_function_that_leaks_into_a_known_holder_fails(project):
    project.write("""
        import os
        FIGURES = []
        def plot(): FIGURES.append(bytearray(50_000))
        def test_plot(): plot()
        def test_fit():
            if os.environ.get("CHANGED"): FIGURES.append(bytearray(50_000))
        def test_plot_again():
            if os.environ.get("CHANGED"): plot()
    """).check(USE, UPDATE)
    outcome = project.check(USE, env={"CHANGED": "1"})
    assert [test["baseline"] for test in outcome.report["tests"]] == ["known", "new", "known"]
    assert outcome.status == 1


@pytest.mark.slow
def test_a_leak_of_varying_size_passes_its_own_baseline_and_fails_when_doubled(project):
    project.write("""
        import os, random, pytest
        OUTPUTS, SIZES = [], random.Random(os.environ["SEED"])
        @pytest.mark.parametrize("n", range(6))
        def test_it(n):
            OUTPUTS.append(bytearray(SIZES.randrange(2_000, 40_000) * int(os.environ["TIMES"])))
    """)
    options = "--gpuleak", "--gpuleak-max-runs=1000", USE
    project.run(*options, UPDATE, env={"SEED": "0", "TIMES": "1"})
    for seed, times, standing in ("1", "1", "known"), ("2", "1", "known"), ("3", "2", "worse"):
        outcome = project.run(*options, env={"SEED": seed, "TIMES": times})
        assert {test["baseline"] for test in outcome.report["tests"]} == {standing}


def test_the_gate_looks_for_no_holder_unless_the_amount_differs(project):
    project.write(
        """
        from pytest_gpuleak import Meter
        POOL = []
        def pytest_gpuleak_meters(): return [Meter("pool", "device", lambda: sum(POOL))]
    """,
        "conftest.py",
    ).write("""
        import os, conftest
        def allocate(): conftest.POOL.append(4096)
        def test_it():
            allocate()
            if os.environ.get("MORE"): conftest.POOL.append(4096)
    """)
    gate = USE, "--gpuleak-fast", "--gpuleak-meters=pool"
    ((cause,),) = (test["causes"] for test in project.check(*gate, UPDATE).report["tests"])
    same = project.check(*gate)["test_it"]
    assert (same["baseline"], same["causes"], same["runs"]) == ("known", [cause], 5)
    assert project.check(*gate, env={"MORE": "1"})["test_it"]["failed"]


def leaking_into(nodeid=NODEID, ignored=(), **amounts):
    """Each cause has an amount on the host, or else amounts by kind."""
    by_cause = {name: n if isinstance(n, dict) else {"host": n} for name, n in amounts.items()}
    result = Result(nodeid, "leak")
    for kind in {kind for some in by_cause.values() for kind in some}:
        total = sum(some.get(kind, 0) for some in by_cause.values())
        result.growth += leaking(kind=kind, per_run=total).growth
    at = {"file": "app.py", "line": 1, "function": "fill"}
    result.take_causes(
        [Cause(c, "container", n, ignored=c in ignored, stored_at=at) for c, n in by_cause.items()]
    )
    return result


def recorded(path, *results):
    run = Run()
    for result in results:
        run.add(result)
    Baseline(path, may_be_missing=True).update(run)
    return path


def test_an_ignored_or_fixed_cause_leaves_nothing_to_the_others(tmp_path):
    path = recorded(tmp_path / "known.json", leaking_into(X=500_000, Y=4000))
    assert standing(path, leaking_into(X=500_000, Y=500_000, ignored="X")) == "worse"
    assert standing(path, leaking_into(Y=500_000)) == "worse"
    assert standing(path, leaking_into(X=900_000, Y=4000, ignored="X")) == "known"
    assert standing(path, leaking_into(X=490_000, Y=14_000)) == "known"


def test_a_new_test_that_leaks_another_kind_into_a_known_cause_is_pointed_out(tmp_path):
    path = recorded(tmp_path / "known.json", leaking_into(X=4000))
    result = leaking_into("test_new.py::test_it", X={"host": 4000, "device": 1 << 30})
    assert standing(path, result) == "known"
    (note,) = result.notes
    assert "1.0 GiB of device per run into X" in note


def test_a_cause_that_is_known_in_one_test_and_ignored_in_another_is_accepted(tmp_path):
    path = recorded(tmp_path / "known.json", leaking_into(X=4000))
    results = [leaking_into(X=4000), leaking_into("test_new.py::test_it", X=4000, ignored="X")]
    for result in results:
        Baseline(path).compare(result)
    for order in (results, results[::-1]):
        assert [shared.cause.accepted for shared in gather(order)] == [True]
