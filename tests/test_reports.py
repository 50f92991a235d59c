"""JSON, merging, JUnit, annotations and the step summary."""

import json
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest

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
    _, properties, message = annotation.split("::")
    file, line, title = properties.removeprefix("warning ").split(",")
    assert (file, line) == ("file=test_it.py", "line=5")
    assert title.replace("%3A", ":").replace("%2C", ",").replace("%25", "%").endswith(shown)
    assert message.startswith(("Leak: 4.0 KiB", "Leak: 4.1 KiB"))

    tags, texts, parser = set(), [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), texts.append
    summary = (project.path / "summary.md").read_text("utf-8")
    parser.feed(summary)
    assert (tags, shown in texts) == ({"p", "table", "tr", "th", "td"}, True)
    assert not set("|`*") & set(summary)

    found = ElementTree.parse(project.path / "junit.xml").iter("property")
    properties = [(element.get("name"), element.get("value")) for element in found]
    assert properties.count(("gpuleak.verdict", "leak")) == 1
    assert ("gpuleak.origin", "test_it.py:5") in properties
