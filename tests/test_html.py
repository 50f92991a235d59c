"""The page, in a real browser."""

import needs
import pytest
from playwright.sync_api import expect, sync_playwright

from pytest_gpuleak.model import Cause, Finding, Growth, MeterStatus, Origin, Result
from pytest_gpuleak.report import html_report
from pytest_gpuleak.report.run import Run

NASTY = "t.py::test[</script><img src=x onerror=alert(1)>\"'<!--\x07/*data*/]"
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        path = needs.program("chromium")
        yield playwright.chromium.launch(executable_path=path, args=OFFLINE)


@pytest.fixture
def show(browser, tmp_path):
    trouble = []

    def show(results, about=None, **options):
        run = Run()
        vars(run).update(about or {})
        for result in results:
            run.add(result)
        html_report.write(tmp_path / "report.html", run)
        page = browser.new_page(**options)
        for event in ("pageerror", "dialog"):
            page.on(event, lambda happening: trouble.append(happening))
        page.on("request", lambda r: r.url.startswith("file:") or trouble.append(r.url))
        page.goto((tmp_path / "report.html").as_uri())
        return page

    yield show
    assert trouble == []


def rising(size, meter="malloc", kind="host", label="heap", exceeded=True, **more):
    samples = [size * run + run * run % 97 * (size > 1000) for run in range(401)]
    unit = "count" if kind == "handles" else "bytes"
    return Growth(meter, kind, unit, size, 1024, exceeded, samples, label, fitted_from=100, **more)


def leak(nodeid, size=4096, cause=None, baseline=None, growth=None, origins=1, **more):
    growth = growth or rising(size)
    lines = [
        Origin("solver/step.py", 41 + n, "residual", "r = np.empty(512)  # <b>", size)
        for n in range(origins)
    ]
    holder = "solver.step._history, a list"
    share = Cause(
        cause or f"of.{nodeid}",
        "container",
        {growth.what: growth.per_run},
        holder,
        "",
        lines,
        baseline,
    )
    more |= {"shares": [share], "baseline": baseline, "command": f"pytest --gpuleak {nodeid}"}
    return Result(nodeid, "leak", runs=403, warmup=1, growth=[growth], **more)


def names(page):
    return page.locator("tr.test .name").all_text_contents()


def causes(page):
    return page.locator(".cause h3").all_text_contents()


def test_a_cause_stands_once_with_all_that_is_known(show):
    page = show([leak(f"t{n}", cause="solver.step._history", origins=5) for n in range(8)])
    card = page.locator(".cause")
    for part in ("circle.samples", "polyline.fit", "polyline.threshold", "rect.warmup"):
        expect(card.locator(part).first).to_be_visible()
    for words in (
        "in 8 tests",
        "Held by solver.step._history",
        "step.py:45",
        "pytest --gpuleak t0",
        "--gpuleak-ignore=",
    ):
        expect(card).to_contain_text(words)


def test_size_ranks_leaks_and_handles_have_an_amount(show):
    finding = [Finding("gc-dependent", "only a collection frees it")]
    handles = rising(2, "cupti", "handles", "cuda.stream")
    results = [Result("clean", "clean"), leak("handles", growth=handles)]
    page = show([*results, leak("small", 3000, findings=finding), leak("large", 10**6)])
    assert causes(page) == ["of.large", "of.small", "of.handles"]
    assert names(page) == ["large", "small", "handles", "clean"]
    page.get_by_role("button", name="Per run").click()
    assert names(page) == ["large", "small", "handles", "clean"]
    expect(page.locator("tr.test").nth(2)).to_contain_text("2 handles")


def test_against_a_baseline(show):
    fixed = Result("mended", "clean", baseline="fixed")
    page = show([leak("old", 10**6, baseline="known"), leak("fresh", baseline="new"), fixed])
    assert causes(page) == ["of.fresh", "of.old"]
    verdicts = page.locator("tr.test td:nth-child(2)")
    assert (
        len(set(verdicts.evaluate_all("cells => cells.map(c => getComputedStyle(c).color)"))) == 3
    )
    page.get_by_role("link", name="1 fixed").click()
    expect(page.locator("tr.test .name")).to_have_text(["mended"])


def test_search_finds_tags_findings_and_causes(show):
    pool = Result("b", "clean", findings=[Finding("pool-growth", "a reserve was swelling")])
    page = show([leak("a", cause="mesh.CACHE", baseline="known"), pool, Result("c", "clean")])
    for words, found in {
        "known": "a",
        "pool-growth": "b",
        "swelling": "b",
        "mesh.cache": "a",
    }.items():
        page.get_by_label("Search").fill(words)
        assert names(page) == [found]


def test_links_and_back(show):
    page = show([leak("a", cause="one"), leak("b", cause="two"), Result("c", "clean")])
    page.get_by_label("Show", exact=True).select_option("leak")
    page.locator("tr.test").get_by_role("link", name="two").click()
    expect(page.locator("tr.test .name")).to_have_text(["b"])
    page.reload()
    assert causes(page) == ["two"]
    page.locator(".cause li a").click()
    expect(page.locator("tr.linked .name")).to_have_text("b")
    expect(page.locator("tr.detail")).to_contain_text("pytest --gpuleak b")
    page.go_back()
    page.go_back()
    expect(page.get_by_label("Show", exact=True)).to_have_value("leak")
    expect(page.locator("tr.test .name")).to_have_text(["a", "b"])
    page.goto("about:blank")
    page.go_back()
    expect(page.get_by_label("Show", exact=True)).to_have_value("leak")
    expect(page.locator("tr.test .name")).to_have_text(["a", "b"])


def test_a_name_can_be_selected(show):
    page = show([leak("selectable")])
    page.locator("tr.test .name").dblclick()
    assert page.evaluate("getSelection().toString()") == "selectable"


def test_the_head_tells_the_truth_about_the_run(show):
    lost = MeterStatus("cupti", "device", False, measured=True, lost="a profiler took it")
    about = {"project": "solver", "date": "2026-03-04T05:06:07+00:00", "meters": {"cupti": lost}}
    page = show([], about | {"interrupted": True, "cut_short_by": "-x", "every_test": True})
    for words in ("Leaks in solver", "2026-03-04 05:06", "cut short by -x", "lost midway: cupti"):
        expect(page.locator("header")).to_contain_text(words, use_inner_text=True)
    expect(page.locator("#watched")).to_have_text("watched: nothing")
    expect(page.locator("header")).not_to_contain_text("pass --gpuleak")


def test_a_finding_plots_its_own_meter(show):
    growth = [
        rising(512, "cupy", "device", "live", False),
        rising(1 << 21, "torch", "device", "reserved", False),
    ]
    finding = Finding("pool-growth", "torch reserved was still growing")
    page = show([Result("a", "clean", growth=growth, findings=[finding])])
    page.get_by_role("button", name="Details").click()
    expect(page.locator("tr.detail figure > p")).to_have_text(["torch reserved: 2.0 MiB per run"])


def test_a_step_of_the_timeline_leads_to_its_test(show):
    levels = {"a": 10, "b": 10, "keeper": 500, "d": 500}
    page = show(
        Result(n, "clean", after={"host": {"live": size << 20, "reserved": 1 << 30}})
        for n, size in levels.items()
    )
    page.locator("#timeline a circle").click()
    expect(page.locator("tr.linked .name")).to_have_text("keeper")


def test_a_phone_shows_peaks_and_breaks_names_between_words(show):
    name = "tests/solvers/test_multigrid.py::TestConvergence::test_residual_falls[float64]"
    peak = {"host": {"live": 1 << 20}, "device": {"live": 1 << 30}}
    page = show([leak(name, peak=peak)], viewport={"width": 360, "height": 700})
    expect(page.get_by_text("1.0 GiB")).to_be_visible()
    lines_of_each_part = """name => [...name.childNodes].filter(n => n.data).map(part => {
        const range = document.createRange();
        range.selectNode(part);
        const boxes = [...range.getClientRects()].filter(box => box.width);
        return new Set(boxes.map(box => box.top)).size;
    })"""
    assert set(page.locator("tr.test .name").evaluate(lines_of_each_part)) == {1}


def test_ids_stay_text(show):
    page = show([leak(NASTY)])
    assert names(page) == [NASTY.replace("\x07", "\\x07")]
    assert page.locator("img, b").count() == 0


def test_light_dark_and_a_phone(show):
    backgrounds = set()
    for scheme in ("light", "dark"):
        page = show([leak("x" * 200)], color_scheme=scheme, viewport={"width": 360, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(backgrounds) == 2


@pytest.mark.parametrize("leak_every", [50, 1])
def test_ten_thousand_tests(show, tmp_path, leak_every):
    ids = (
        f"tests/solvers/test_module_{n // 40}.py::TestSolver::test_case[{n}]" for n in range(10_000)
    )
    page = show(
        Result(i, "clean") if n % leak_every else leak(i, 2000 + n, f"cause.{n % 500}")
        for n, i in enumerate(ids)
    )
    assert (tmp_path / "report.html").stat().st_size < 5_000_000
    expect(page.locator("#shown")).to_have_text("200 of 10000 tests shown")
    page.get_by_label("Search").fill("[9999]")
    expect(page.locator("tr.test")).to_have_count(1)
