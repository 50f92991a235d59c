"""JSON, merging, JUnit, annotations and the step summary."""

import json
import resource
import shlex
import sys
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import needs
import pytest

from pytest_gpuleak.model import Growth, Result
from pytest_gpuleak.report import ci, timeline
from pytest_gpuleak.report.run import Run

RELEASED = (Path(__file__).with_name("released") / "report.json").read_text()
# Format 1 at its barest, as released. It must open, whole, in every later release.
FORMAT_1 = {
    "format": 1,
    "meters": [
        {
            "name": "nvml",
            "kind": "device",
            "available": False,
            "reason": "no NVIDIA driver",
            "resolution": None,
        }
    ],
    "tests": [
        {
            "nodeid": "tests/test_solve.py::test_step",
            "verdict": "leak",
            "reason": None,
            "runs": 12,
            "growth": [
                {
                    "meter": "cupy",
                    "kind": "device",
                    "unit": "bytes",
                    "per_run": 1024.0,
                    "threshold": 0,
                    "exceeded": True,
                    "samples": [1024, 2048, 3072],
                }
            ],
            "origins": [{"file": "solver/step.py", "line": 41}],
            "findings": [{"kind": "gc-dependent", "message": "..."}],
            "added by": "another tool",
        }
    ],
}
NASTY = "a\n::error::b%0A,<i>|`*é\x1b[31m]]>"


def holds(whole, part):
    if isinstance(part, dict):
        return all(key in whole and holds(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) >= len(part) and all(map(holds, whole, part))
    return whole == part


def test_the_report_has_the_keys_of_format_1(pair):
    report = pair.check().report
    (promised,), test = FORMAT_1["tests"], report["tests"][0]
    assert report["format"] == 1
    assert report["meters"][0].keys() >= FORMAT_1["meters"][0].keys()
    assert test.keys() >= promised.keys() - {"added by"}
    for key in ("growth", "origins"):
        assert test[key][0].keys() >= promised[key][0].keys()


def test_shards_merge(pair):
    pair.write(json.dumps(FORMAT_1), "old.json")
    for shard in ("leak", "clean"):
        pair.plain(
            "--gpuleak", "--gpuleak-runs=4", f"-ktest_{shard}", f"--gpuleak-json={shard}.json"
        )
    arguments = "old.json", "leak.json", "clean.json", "--json", "all.json", "--html", "all.html"
    outcome = pair.python("-m", "pytest_gpuleak", "merge", *arguments)
    assert (outcome.status, outcome.last_line) == (0, "3 tests: 2 leak, 1 clean")
    assert holds(json.loads((pair.path / "all.json").read_text())["tests"], FORMAT_1["tests"])
    assert "test_step" in (pair.path / "all.html").read_text()


@pytest.mark.parametrize(
    "content", ['{"format": 1}', '{"format": 9}', '{"format":1,"meters":[],"tests":[3]}']
)
def test_merging_a_bad_report(project, content):
    outcome = project.write(content, "bad.json").python("-m", "pytest_gpuleak", "merge", "bad.json")
    assert outcome.status == 4
    assert outcome.output.startswith("error: the report bad.json")


def merged(project, content):
    (project.path / "in.json").write_bytes(
        content if isinstance(content, bytes) else content.encode()
    )
    limit = lambda: resource.setrlimit(resource.RLIMIT_DATA, (300 << 20,) * 2)  # noqa: E731
    arguments = "-m", "pytest_gpuleak", "merge", "in.json", "--json=out.json", "--html=out.html"
    return project.python(*arguments, preexec_fn=limit)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_released_report_opens_whole(project, encoding):
    outcome = merged(project, RELEASED.encode(encoding))
    assert (outcome.status, outcome.last_line) == (0, "4 tests: 3 leak, 1 clean")
    assert holds(json.loads((project.path / "out.json").read_text()), json.loads(RELEASED))


def test_a_released_report_with_causes_opens_whole(project):
    written = (Path(__file__).with_name("released") / "causes" / "report.json").read_text()
    assert merged(project, written).last_line == "9 tests: 9 leak"
    assert holds(json.loads((project.path / "out.json").read_text()), json.loads(written))


def test_whole_numbers_may_be_written_as_fractions(project):
    outcome = merged(project, json.dumps(json.loads(RELEASED, parse_int=float)))
    assert (outcome.status, outcome.last_line) == (0, "4 tests: 3 leak, 1 clean")
    assert "test_it.py:3 " in outcome.output.replace("\n", " ")


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"name": "malloc"', '"name": null', "meters[0].name must be text"),
        ('"nodeid": "test_it.py::test_list"', '"nodeid": null', "tests[0].nodeid must be text"),
        ('"verdict": "leak"', '"verdict": ["leak"]', "tests[0].verdict must be one of"),
        ('"threshold": 1024', f'"threshold": {"9" * 400}', "is too large"),
        ("test_list", '\\"' * (8 << 20), "has a text of over"),
    ],
    ids=range(5),
)
def test_a_bad_value_is_refused_by_name(project, old, new, words):
    assert old in RELEASED
    outcome = merged(project, RELEASED.replace(old, new, 1))
    assert (outcome.status, outcome.output.count("\n")) == (4, 1)
    assert "in.json" in outcome.output
    assert words in outcome.output


def test_githubs_limits():
    run = Run()
    run.problems.append("--gpuleak-require=cuda: it was lost midway")
    for number in range(3000):
        growth = Growth("malloc", "host", "bytes", 4096, 1024, True, [0, 4096])
        run.add(Result(f"{number}{'<*' * 200}", "leak", growth=[growth], failed=True))
    assert len(ci.step_summary(run).encode()) < 1 << 20
    commands = list(ci.workflow_commands(run, Path(), Path()))
    assert (len(commands), "lost midway" in commands[0], "2,992 more" in commands[-1]) == (
        10,
        True,
        True,
    )


def test_largest_peaks_are_shown_with_v(project):
    project.write("def test_small(): pass\ndef test_large(): assert b'x' * (1 << 28)")
    assert "peak on host" not in project.check().output
    peaks = [line for line in project.check("-v").output.split("\n") if "peak on host" in line]
    assert peaks[0].endswith("test_large")


def test_ids_stay_text(project):
    project.write(
        "[pytest]\ndisable_test_id_escaping_and_forfeit_all_rights_to_community_support = true",
        "pytest.ini",
    ).write(f"""
        import pytest
        KEPT = []
        @pytest.mark.parametrize("name", [{NASTY!r}])
        def test_it(name): KEPT.append(bytes(4096))
    """)
    env = {"GITHUB_ACTIONS": "true", "GITHUB_STEP_SUMMARY": str(project.path / "summary.md")}
    outcome = project.check("--junitxml=junit.xml", "--gpuleak-report-only", env=env)
    shown = "test_it.py::test_it[a\\n::error::b%0A,<i>|`*é\\x1b[31m]]>]"
    assert outcome.report["tests"][0]["nodeid"] == f"test_it.py::test_it[{NASTY}]"
    assert "\x1b" not in outcome.output

    (annotation,) = (line for line in outcome.output.splitlines() if line.lstrip().startswith("::"))
    _, properties, message = annotation.split("::", 2)
    file, line, title = properties.removeprefix("warning ").split(",")
    assert (file, line) == ("file=test_it.py", "line=5")
    assert title == "title=gpuleak%3A test_it.KEPT"
    assert shown.replace("%", "%25") in message
    assert message.startswith(("Leak: 4.0 KiB", "Leak: 4.1 KiB"))

    tags, texts, parser = set(), [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), texts.append
    summary = (project.path / "summary.md").read_text("utf-8")
    parser.feed(summary)
    assert (tags, shown in "".join(texts)) == ({"p", "pre"}, True)
    assert not set("|`*") & set(summary)

    found = ElementTree.parse(project.path / "junit.xml").iter("property")
    properties = [(element.get("name"), element.get("value")) for element in found]
    assert properties.count(("gpuleak.verdict", "leak")) == 1
    assert ("gpuleak.origin", "test_it.py:5") in properties


def test_the_terminal_names_only_the_meters_that_matter(pair):
    needs.no_gpu()
    assert "not watch" not in pair.check().output
    assert "not watched: " in pair.check("-v").output


def test_a_cause_in_an_installed_package(project):
    project.write("KEPT = []\ndef keep(): KEPT.append(bytes(8192))", "site-packages/vendor.py")
    project.write("import vendor\ndef helper(): vendor.keep()\ndef test_it(): helper()")
    outcome = project.check(env={"PYTHONPATH": str(project.path / "site-packages")})
    story = outcome.output.partition("Leak: ")[2].partition("Check it alone")[0]
    assert "inside the installed package vendor" in story
    assert "in vendor.keep (vendor.py:2)" in story and "called from test_it.py:3" in story


def test_the_command_says_python_where_the_tests_need_it(project):
    project.write("KEPT = []", "app.py")
    project.write("import app\ndef test_it(): app.KEPT.append(bytes(8192))", "tests/test_it.py")
    assert project.check()["test_it"]["command"].startswith("python -m pytest --gpuleak")


def test_the_first_use_of_a_gpu_is_not_listed_as_kept():
    run = Run()
    for name, started in (("starts", True), ("keeps", False)):
        run.add(Result(name, "clean", kept={"host": 804 << 20}, started_device=started))
    assert list(timeline.lines(run)) == ["kept 804.0 MiB of host memory: keeps"]


def test_the_doctor_survives_a_closed_pipe(project):
    command = f"set -o pipefail; {sys.executable} -m pytest_gpuleak --no-self-test | true"
    assert project.execute(["bash", "-c", command]) == (0, "", None)


@pytest.mark.parametrize("redirection", [">", ">>"])
def test_a_report_on_standard_output_leaves_the_rest_of_the_log(pair, redirection):
    command = shlex.join(pair.command("--gpuleak", "-ktest_clean", "--gpuleak-json=/dev/stdout"))
    pair.execute(["sh", "-c", f"(echo earlier; {command}) {redirection} log"])
    log = (pair.path / "log").read_text()
    assert log.startswith("earlier\n")
    assert log.index("test session starts") < log.index('"format": 1') < log.index("1 passed")


def test_no_command_writes_a_report_over_a_baseline(project):
    known = '{"format": 2, "causes": {}}'
    project.write(known, "known.json").write("", "main.py")
    options = "--baseline=known.json", "--json=known.json"
    outcome = project.python("-m", "pytest_gpuleak", "run", *options, "main.py")
    assert (outcome.status, "need a file each" in outcome.output) == (4, True)
    assert (project.path / "known.json").read_text() == known


def test_a_test_that_ran_twice_keeps_its_failure():
    results = [Result("test", "clean", failed=True), Result("test", "clean")]
    for order in (results, results[::-1]):
        run = Run()
        for result in order:
            run.add(result)
        assert run.get("test").failed


def test_an_annotation_names_the_file_though_a_fixture_changes_directory(project):
    outcome = project.write(
        """
        import os, pytest
        KEPT = []
        @pytest.fixture(scope="module", autouse=True)
        def elsewhere(): os.chdir("tests")
        def test_it(): KEPT.append(bytes(4096))
        """,
        "tests/test_it.py",
    ).check(env={"GITHUB_ACTIONS": "true"})
    assert "::error file=tests/test_it.py,line=6," in outcome.output
