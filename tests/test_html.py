"""The page, in a real browser."""

import needs
import pytest
from playwright.sync_api import expect, sync_playwright

from pytest_gpuleak.model import Growth, Origin, Result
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

    def show(results, **options):
        run = Run()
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


def leak(nodeid, size=4096):
    samples = [size * run + run * run % 97 for run in range(401)]
    return Result(
        nodeid,
        "leak",
        runs=403,
        warmup=1,
        growth=[
            Growth("malloc", "host", "bytes", size, 1024, True, samples, "heap", fitted_from=200)
        ],
        origins=[Origin("solver/step.py", 41, "residual", "r = np.empty(512)  # <b>", size)],
        holders=["solver.step._history (list) -> [39] -> ndarray"],
    )


def names(page):
    return page.locator("tr.test td:first-child > :first-child").all_text_contents()


def test_plots_sorting_and_filtering(show):
    page = show(
        [Result("a", "clean", runs=3), leak("c"), leak("b", 9000), Result("d", "unmeasured")]
    )
    assert names(page) == ["b", "c", "d", "a"]
    detail = page.locator("tr.detail").first
    for part in ("circle.samples", "polyline.fit", "polyline.threshold", "rect.warmup"):
        expect(detail.locator(part).first).to_be_visible()
    expect(detail).to_contain_text("solver/step.py:41")
    expect(detail).to_contain_text("Held by solver.step._history")
    page.get_by_role("button", name="Test").click()
    assert names(page) == ["a", "b", "c", "d"]
    page.get_by_label("Verdict").select_option("leak")
    page.get_by_label("Filter tests").fill("8.8 KiB")
    assert names(page) == ["b"]
    page.locator("tr.test button").click()
    expect(page.locator("tr.detail")).to_have_count(0)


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
        Result(i, "clean") if n % leak_every else leak(i, 2000 + n) for n, i in enumerate(ids)
    )
    assert (tmp_path / "report.html").stat().st_size < 5_000_000
    expect(page.locator("#shown")).to_have_text("200 of 10000 tests shown")
    page.get_by_label("Filter tests").fill("[9999]")
    expect(page.locator("tr.test")).to_have_count(1)
