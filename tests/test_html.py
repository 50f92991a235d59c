"""The page, in a real browser."""

import re
from dataclasses import replace

import needs
import pytest

from pytest_gpuleak.model import Cause, Finding, Growth, MeterStatus, Origin, Result
from pytest_gpuleak.ranks import merging
from pytest_gpuleak.report import html_report, json_report
from pytest_gpuleak.report.run import Run

expect = needs.module("playwright.sync_api").expect
NASTY = "t.py::test[</script><img src=x onerror=alert(1)>\"'<!--\x07/*data*/]"
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


@pytest.fixture(scope="module")
def browser():
    with needs.module("playwright.sync_api").sync_playwright() as playwright:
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
    peak = {"host": {"rise": 1 << 20}, "device": {"rise": 1 << 30}}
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


def test_the_rise_is_shown_and_sorted_by_and_an_exceeded_limit_is_red(show):
    def peaking(name, live, rise, **more):
        return Result(
            name, "clean", peak={"host": {"live": live << 20, "rise": rise << 20}}, **more
        )

    over = peaking("large", 300, 200, findings=[Finding("peak", "a run rose")], failed=True)
    page = show([peaking("empty", 453, 0), over, peaking("small", 400, 1)])
    page.get_by_role("button", name="Host rise").click()
    assert names(page) == ["large", "small", "empty"]
    expect(page.locator("tr.test td.leak")).to_have_text(["over a limit"])
    expect(page.locator("#counts.leak")).to_contain_text("1 over a limit")
    expect(page.locator("#tests")).not_to_contain_text("453")


def test_the_timeline_puts_each_step_on_what_kept_it(project, show):
    project.write("""
        import pytest
        KEPT = {}
        def keep(mib): KEPT.setdefault(mib, bytearray(mib << 20))
        @pytest.fixture(scope="module")
        def data(): return bytearray(20 << 20)
        def test_first(): keep(50)
        def test_fails(): keep(40); assert False
        def test_innocent(): pass
        @pytest.mark.no_leakcheck
        def test_opted_out(): keep(30)
        def test_uses(data): pass
        def test_last(): pass
    """).run("--gpuleak", "--tb=no")
    page = show(json_report.read(project.path / "report.json"))
    listed = [text.partition(": +")[0] for text in page.locator(".kept a").all_inner_texts()]
    assert [text.replace("test_it.py::", "") for text in listed][:4] == [
        "test_first",
        "test_fails",
        "test_opted_out",
        "fixture data, in test_uses",
    ]
    assert not any("innocent" in text or "last" in text for text in listed)


def test_merged_shards_have_a_timeline_each(pair, show):
    pair.write("def test_a(): pass\ndef test_b(): pass", "test_other.py")
    for name in ("it", "other"):
        pair.plain(
            "--gpuleak", "--gpuleak-max-runs=9", f"--gpuleak-json={name}.json", f"test_{name}.py"
        )
    pair.python("-m", "pytest_gpuleak", "merge", "it.json", "other.json", "--json=all.json")
    titles = show(json_report.read(pair.path / "all.json")).locator("#timeline figure > p")
    expect(titles).to_have_text(["host memory, shard 1", "host memory, shard 2"])


def test_a_run_that_pytest_exit_ended_says_so(project, show):
    project.write("import pytest\ndef test_a(): pytest.exit('enough', 0)\ndef test_b(): pass")
    project.run("--gpuleak")
    run = json_report.read(project.path / "report.json")
    page = show(run, {"interrupted": run.interrupted, "cut_short_by": run.cut_short_by})
    expect(page.locator("#warnings")).to_contain_text("cut short by pytest.exit()")


def two_causes():
    both = leak("both", 9000, cause="a.NEW")
    first = replace(both.shares[0], amounts={"host": 3000}, baseline="new")
    both.shares = [first, replace(first, id="a.OLD", amounts={"host": 6000}, baseline="known")]
    both.baseline = "new"
    return both


def test_causes_are_counted_and_filtered_by_their_own_standing(show):
    ignored = leak("third", cause="a.THEIRS")
    ignored.shares[0].ignored = True
    page = show([two_causes(), ignored])
    expect(page.locator("#standing")).to_have_text("Causes: 1 new, 1 known, 1 ignored")
    for standing, cause in {"new": "a.NEW", "known": "a.OLD", "ignored": "a.THEIRS"}.items():
        page.get_by_role("link", name=f"1 {standing}").click()
        expect(page.locator(".cause h3")).to_have_text([cause])


def test_a_causes_plot_shows_its_own_part(show):
    plots = show([two_causes()]).locator(".cause figure > p")
    assert [text.rpartition(": ")[2] for text in plots.all_text_contents()] == [
        "2.9 KiB per run",
        "5.9 KiB per run",
    ]


def test_a_command_is_copied_by_keyboard_with_its_spaces(show):
    result = leak("a")
    result.command = "pytest 'test_it.py::test_it[two  spaces]'"
    page = show([result])
    page.get_by_role("button", name="Copy: Check it alone").press("Enter")
    page.locator("#search").press("Control+V")
    expect(page.locator("#search")).to_have_value(result.command)


def test_links_on_a_phone_and_to_what_is_missing(show):
    tall = leak("tall", cause="a.TALL")
    tall.notes = [f"note {n}" for n in range(60)]
    page = show([tall, leak("other")])
    page.set_viewport_size({"width": 360, "height": 640})
    page.evaluate("location.hash = 'cause=a.TALL'")
    expect(page.locator(".linked h3")).to_be_in_viewport()
    page.evaluate("location.hash = 'test=gone'")
    expect(page.locator("#missing")).to_have_text("This report has no test gone")


def test_a_program_its_ranks_and_a_cycle(show):
    result = leak("train.py")
    links = "Module -> native code -> Hook -> .module -> Module"
    result.shares[0].holder, result.shares[0].ranks = f"a cycle through native code: {links}", [1]
    page = show([result], {"is_program": True})
    expect(page.locator(".cycle li")).to_have_text(links.split(" -> "))
    expect(page.locator(".tag.rank")).to_have_text("rank 1")
    expect(page.locator("#subjects")).to_have_text("Programs")


def test_a_programs_history_in_its_own_words(show):
    result = leak("train.py")
    result.run_is, result.runs = "step", 4000
    cause = result.shares[0]
    cause.began, cause.pids, cause.total = 10.0, [7], {"host": 200 << 20}
    result.history = [
        {"seconds": n / 10, "steps": 20 * n, "pid": pid, "device": 0, "reserved": 0}
        | {"host": (10 << 20) + (pid == 7) * max(n - 100, 0) * (2 << 20)}
        for pid in (6, 7)
        for n in range(201)
    ]
    page = show([result], {"is_program": True, "interrupted": True})
    figures = page.locator("#histories figure")
    expect(figures.locator("> p")).to_have_text(
        ["Process 7: host memory", "Process 6: host memory"]
    )
    expect(figures.first).to_contain_text("210.0 MiB")
    expect(figures.first.locator("li")).to_have_text(f"{cause.id} began at 10 s, step 2,000")
    assert float(figures.first.locator("circle.began").get_attribute("cx")) == (72 + 372) / 2
    words = page.locator("body").inner_text().replace("pytest", "") + page.locator(
        "#search"
    ).get_attribute("placeholder")
    assert not re.search(r"\b(tests?|runs?)\b", words.replace(cause.id, ""), re.IGNORECASE)


def test_the_account_is_drawn_to_scale(show):
    result = Result("test_big.py::test_it", "unmeasured", "it failed")
    device = {"index": 0, "total": 4 << 30, "parts": {"<b>loss</b>": 3 << 30, "left over": 1 << 30}}
    asked_for = {"size": 1 << 30, "place": "device"}
    result.account = {"holders": [], "devices": [device], "asked_for": asked_for}
    page = show([result])
    expect(page.locator("#accounts .leak")).to_contain_text("GPU memory, when it asked for 1.0 GiB")
    expect(page.locator("#accounts li").first).to_have_text("3.0 GiB <b>loss</b>")
    large, small = (part.bounding_box()["width"] for part in page.locator(".bar .part").all())
    assert large / small == pytest.approx(3, rel=0.01)


def test_the_line_that_stores_and_the_remedy_stand_on_the_card(show):
    result = leak("a")
    result.shares[0].stored_at = {"file": "net.py", "line": 9, "function": "size"}
    result.shares[0].remedy = "Give the cache a <b>maxsize</b>."
    card = show([result]).locator(".cause")
    expect(card.locator("pre").first).to_contain_text(re.compile(r"^Stored at net.py:9 in size"))
    expect(card.locator(".remedy")).to_have_text("Remedy: Give the cache a <b>maxsize</b>.")


def test_a_postponed_test_keeps_its_place_in_the_timeline_and_rises_by_what_it_keeps(project, show):
    project.write("""
        import ctypes
        KEPT = {}
        def test_first(): pass
        def test_postponed():
            if not KEPT: KEPT[0] = bytearray(60 << 20)
            ctypes.CDLL(None).malloc(40_000)
        def test_last(): pass
    """).run("--gpuleak", "--gpuleak-max-runs=200", "--tb=no")
    run = json_report.read(project.path / "report.json")
    (postponed,) = (result for result in run if result.verdict == "leak")
    assert postponed.peak["host"]["rise"] >= postponed.kept["host"] > 59 << 20
    expect(show(run).locator(".kept a")).to_have_text([re.compile(r"test_postponed: \+60")])


def test_ranks_show_the_worst_and_what_any_of_them_kept(show):
    def of_rank(size, kept):
        level = {"live": (100 << 20) + kept}
        sizes = {"kept": {"host": kept}, "before": {"host": 100 << 20}, "after": {"host": level}}
        return leak("a", size, cause="a.KEPT", **sizes)

    last = Result("b", "clean", before={"host": 150 << 20}, after={"host": {"live": 150 << 20}})
    page = show([merging.merged([of_rank(4000, 0), of_rank(90_000, 50 << 20)]), last])
    expect(page.locator(".cause")).to_contain_text("the most on rank 1")
    expect(page.locator(".kept a")).to_have_text([re.compile(r"a: \+50")])


def test_a_limit_stands_on_top_and_is_not_counted_as_clean(show):
    over = Result("large", "clean", findings=[Finding("peak", "it rose")], notes=["a note"] * 9)
    page = show([Result("small", "clean"), over])
    expect(page.locator("#warnings")).to_contain_text("large is over a limit: it rose")
    expect(page.locator("#counts")).to_contain_text("1 clean, 1 over a limit")


def test_a_cause_that_is_fixed_beside_another(show):
    page = show([leak("both", baseline="known", fixed=["a.GONE"]), Result("other", "clean")])
    page.get_by_role("link", name="1 fixed").click()
    expect(page.locator("tr.test")).to_have_text([re.compile("both.*fixed: a.GONE")])


def test_a_link_takes_the_focus_also_at_its_second_click(show):
    page = show([leak(f"t{n}") for n in range(12)])
    for _ in range(2):
        page.locator("tr.test").get_by_role("link", name="of.t3", exact=True).click()
        expect(page.locator(".cause.linked")).to_be_focused()
        expect(page.locator(".cause.linked h3")).to_be_in_viewport()
        page.get_by_label("Search").focus()


def test_buttons_are_large_enough_for_a_finger(show):
    page = show([leak("a")], viewport={"width": 390, "height": 800}, has_touch=True, is_mobile=True)
    boxes = [button.bounding_box() for button in page.locator("button:visible").all()]
    assert min(min(box["width"], box["height"]) for box in boxes) >= 44
