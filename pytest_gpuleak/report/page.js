const TESTS_AT_ONCE = 200;
const CAUSES_AT_ONCE = 30;
const CAUSES_OPEN = 5;
const TESTS_NAMED = 5;
const VERDICTS = ["leak", "inconclusive", "unmeasured", "clean"];
const STANDINGS = ["new", "worse", "known", "ignored"];
const ACCEPTED = ["known", "ignored"];
const byId = (id) => document.getElementById(id);

// The address holds all that is chosen, so that links, Back and reloading show the same page.
const chosen = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
const address = (state) => `#${new URLSearchParams(Object.entries(state).filter(([, value]) => value))}`;

// A long name breaks after its separators, and within a word only if it has to.
const breakable = (name) => name.split(/(?<=::|[/._[,])(?=[^/._:])/).flatMap((part) => [part, html("wbr", {})]);
const tag = (name, text = name) => name && html("span", { class: `tag ${name}` }, text);
const plots = (list) => list?.length && html("div", { class: "plots" }, ...list.map(growthFigure));
const link = (kind, id) => html("a", { href: address({ [kind]: id }) }, ...breakable(id));
const anchor = (kind, id) =>
  html("a", { class: "anchor", href: address({ [kind]: id }), "aria-label": `Link to this ${kind}` });

// The clipboard's own interface is refused to a page that was opened from a plain HTTP server.
function command(label, text) {
  if (!text) return null;
  const code = html("code", {}, ...breakable(text));
  const copy = html("button", { class: "copy", "aria-label": `Copy: ${label}` }, "Copy");
  copy.onclick = () => {
    getSelection().selectAllChildren(code);
    copy.textContent = document.execCommand("copy") ? "Copied" : "Selected";
  };
  return html("p", { class: "soft" }, `${label}: `, code, " ", copy);
}

function causeCard(cause, open, linked) {
  const accepted = ACCEPTED.includes(cause.state);
  const more = cause.tests.length - TESTS_NAMED;
  const all = html("a", { href: address({ cause: cause.id }) }, `and ${more} more, in the table`);
  const story = html(
    "div",
    {},
    cause.holder && html("p", {}, "Held by ", ...breakable(cause.holder)),
    cause.links.length && html("ol", { class: "cycle" }, ...cause.links.map((step) => html("li", {}, step))),
    cause.package && html("p", {}, `Inside the installed package ${cause.package}`),
    cause.path && html("p", { class: "soft" }, ...breakable(cause.path)),
    cause.origins && html("pre", {}, ...breakable(cause.origins)),
    cause.remedy && html("p", { class: "remedy" }, html("b", {}, "Remedy: "), cause.remedy),
    ...cause.notes.map((note) => html("p", { class: "soft" }, note)),
    command("Check it alone", cause.command),
    command("Accept it", cause.accept),
    html(
      "ul",
      {},
      ...cause.tests.slice(0, TESTS_NAMED).map((test) => html("li", {}, link("test", test.id))),
      more > 0 && html("li", {}, all),
    ),
  );
  const card = html(
    "details",
    { class: `cause${accepted ? " accepted" : ""}${linked ? " linked" : ""}` },
    html(
      "summary",
      {},
      html("h3", {}, ...breakable(cause.id)),
      tag(cause.state),
      cause.ranks && tag("rank", cause.ranks),
      anchor("cause", cause.id),
      html("p", { class: accepted ? "known" : "leak" }, cause.headline),
    ),
    html("div", { class: "columns" }, story, plots(cause.plots) || null),
  );
  card.open = linked || (open && !accepted);
  return card;
}

function perRun(test) {
  const handles = test.handles && `${+test.handles.toFixed(2)} handle${test.handles === 1 ? "" : "s"}`;
  return [test.bytes && size(test.bytes), handles].filter(Boolean).join(", ");
}

function verdictCell(test) {
  if (test.over) return html("td", { class: "leak" }, test.verdict === "clean" ? "over a limit" : `${test.verdict}, over a limit`);
  const colour = test.failed ? "leak" : ACCEPTED.includes(test.state) ? "known" : test.verdict;
  return html("td", { class: colour }, test.verdict);
}

function testRows(test, linked) {
  const detail = () => {
    const story = html("div", {}, test.report && html("pre", {}, test.report), command("Check it alone", test.command));
    const body = html("div", { class: "columns" }, story, plots(test.plots) || null);
    return html("tr", { class: "detail" }, html("td", { colspan: 6 }, body));
  };
  const toggle = (test.report || test.command) && html("button", { class: "toggle", "aria-label": "Details" });
  const number = (label, value) => html("td", { class: "number", "data-label": label }, value || null);
  const causes = test.causes.flatMap((cause, i) => [i ? " and " : "from ", link("cause", cause.id)]);
  const row = html(
    "tr",
    { class: `test${linked ? " linked" : ""}` },
    html(
      "td",
      {},
      toggle,
      html("span", { class: "name" }, ...breakable(test.id)),
      tag(test.state),
      ...(test.state === "fixed" ? [] : (test.fixed ?? [])).map((cause) => tag("fixed", `fixed: ${cause}`)),
      ...(test.findings ?? []).map((kind) => tag("finding", kind)),
      anchor("test", test.id),
      html("div", { class: "soft" }, test.what && `${test.what} `, ...causes),
    ),
    verdictCell(test),
    number(`per ${test.per ?? "run"}`, perRun(test)),
    number(test.per ? "steps" : "runs", test.runs),
    number("host rise", test.host && size(test.host)),
    number("device rise", test.device && size(test.device)),
  );
  if (!toggle) return [row];
  test.open ||= linked;
  toggle.setAttribute("aria-expanded", Boolean(test.open));
  toggle.onclick = () => {
    test.open = !test.open;
    toggle.setAttribute("aria-expanded", test.open);
    if (test.open) row.after(detail());
    else row.nextSibling.remove();
  };
  return test.open ? [row, detail()] : [row];
}

function compare(one, other) {
  const differs = one.findIndex((value, i) => value !== other[i]);
  return differs < 0 ? 0 : one[differs] < other[differs] ? -1 : 1;
}

// Each gives the values to sort by, in the order of a first click on its heading.
const growth = (test) => [-(test.bytes ?? 0), -(test.handles ?? 0)];
const SORTS = {
  id: (test) => [test.id],
  growth,
  verdict: (test) => [
    !test.failed,
    VERDICTS.indexOf(test.verdict) + (test.state === "fixed" || test.findings ? -1.5 : 0) * (test.verdict === "clean"),
    ACCEPTED.includes(test.state),
    ...growth(test),
  ],
  runs: (test) => [-(test.runs ?? 0)],
  host: (test) => [-(test.host ?? 0)],
  device: (test) => [-(test.device ?? 0)],
};

function start(data) {
  const limits = {};
  for (const cause of data.causes) {
    cause.tests = [];
    cause.standing = cause.state ?? "new";
    cause.text = [cause.id, cause.holder, cause.origins].join(" ");
  }
  for (const test of data.tests) {
    test.causes = (test.causes ?? []).map((number) => data.causes[number]);
    for (const cause of test.causes) cause.tests.push(test);
    const own = [test.id, test.verdict, test.state, test.what, test.findings, test.report];
    test.text = [...own, ...test.causes.map((cause) => cause.text)].join(" ").toLowerCase();
  }

  for (const cause of data.causes) cause.tests.sort((a, b) => compare(growth(a), growth(b)));

  function matching(state) {
    const words = (state.q ?? "").toLowerCase().split(/\s+/);
    const shown = (test) =>
      STANDINGS.includes(state.show)
        ? test.causes.some((cause) => cause.standing === state.show)
        : ["findings", "over", "fixed"].includes(state.show)
          ? test[state.show] || test.state === state.show
          : [test.over ? test.verdict.replace("clean", "") : test.verdict, test.state].includes(state.show);
    return data.tests.filter(
      (test) =>
        (!state.show || shown(test)) &&
        (!state.cause || test.causes.some((cause) => cause.id === state.cause)) &&
        words.every((word) => test.text.includes(word)),
    );
  }

  function draw() {
    const state = chosen();
    const sort = Object.hasOwn(SORTS, state.sort) ? state.sort : "verdict";
    if (byId("search").value !== (state.q ?? "")) byId("search").value = state.q ?? "";
    byId("show").value = state.show ?? "";
    for (const button of document.querySelectorAll("[data-sort]")) {
      const ascending = ["id", "verdict"].includes(sort) !== Boolean(state.reverse);
      if (button.dataset.sort !== sort) button.parentNode.removeAttribute("aria-sort");
      else button.parentNode.setAttribute("aria-sort", ascending ? "ascending" : "descending");
    }
    const keyed = matching(state).map((test) => [SORTS[sort](test), test]);
    const tests = keyed.sort((a, b) => compare(a[0], b[0]) * (state.reverse ? -1 : 1)).map(([, test]) => test);
    const rows = tests.filter((test, i) => i < limits.tests || test.id === state.test);
    byId("tests").replaceChildren(...rows.flatMap((test) => testRows(test, test.id === state.test)));
    const from = state.cause && [", from one cause. ", html("a", { href: "#" }, "Show all")];
    byId("shown").replaceChildren(`${rows.length} of ${tests.length} ${data.program ? "programs" : "tests"} shown`, ...(from || []));
    byId("more").hidden = tests.length <= limits.tests;

    const stands = (cause) => !STANDINGS.includes(state.show) || cause.standing === state.show;
    const relevant = new Set(tests.flatMap((test) => test.causes).filter(stands));
    const causes = data.causes.filter((cause) => (state.cause ? cause.id === state.cause : relevant.has(cause)));
    const cards = causes.slice(0, limits.causes).map((c, i) => causeCard(c, i < CAUSES_OPEN, c.id === state.cause));
    byId("causes").replaceChildren(...cards);
    byId("more-causes").hidden = causes.length <= limits.causes;
    const absent = ["test", "cause"].find((kind) => state[kind] && !data[`${kind}s`].some(({ id }) => id === state[kind]));
    byId("missing").hidden = !absent;
    byId("missing").textContent = absent ? `This report has no ${absent} ${state[absent]}` : "";
    byId("causes-section").hidden = !causes.length;
    byId("timeline-section").hidden = !data.timeline.length || Boolean(state.q || state.show || state.cause);
  }

  function arrive() {
    Object.assign(limits, { tests: TESTS_AT_ONCE, causes: CAUSES_AT_ONCE });
    draw();
    const target = document.querySelector("#missing:not([hidden]), .linked");
    target?.setAttribute("tabindex", "-1");
    target?.focus({ preventScroll: true });
    target?.scrollIntoView({ block: "start" });
  }

  function choose(changes) {
    history.replaceState(null, "", address({ ...chosen(), test: "", ...changes }));
    draw();
  }

  for (const button of document.querySelectorAll("[data-sort]")) {
    const { sort } = button.dataset;
    const again = () => (chosen().sort ?? "verdict") === sort && !chosen().reverse;
    button.onclick = () => choose({ sort, reverse: again() ? "1" : "" });
  }
  byId("search").oninput = () => choose({ q: byId("search").value, cause: "" });
  byId("show").onchange = () => choose({ show: byId("show").value, cause: "" });
  byId("more").onclick = () => draw((limits.tests += TESTS_AT_ONCE));
  byId("more-causes").onclick = () => draw((limits.causes += CAUSES_AT_ONCE));
  addEventListener("hashchange", arrive);
  // A link to the address that the page has already fires no `hashchange`.
  addEventListener("click", (event) => {
    if (event.target.closest?.("a")?.getAttribute("href") === location.hash) arrive();
  });
  addEventListener("pageshow", draw);

  document.title = byId("title").textContent = data.project ? `Leaks in ${data.project}` : "Leak report";
  byId("date").textContent = ["pytest-gpuleak", data.date].filter(Boolean).join(", ");
  const fixed = data.tests.filter((test) => test.state === "fixed" || test.fixed).length;
  const fixedLink = fixed && ["; ", html("a", { href: address({ show: "fixed" }) }, `${fixed} fixed`)];
  byId("counts").append(data.counts, ...(fixedLink || []));
  byId("counts").classList.toggle("leak", data.tests.some((test) => test.failed));
  const standings = STANDINGS.map((name) => [name, data.causes.filter((cause) => cause.standing === name).length]);
  const counted = standings.filter(([, count]) => count);
  const links = counted.map(([name, count]) => html("a", { href: address({ show: name }) }, `${count} ${name}`));
  byId("standing").append(...links.flatMap((one, i) => [i ? ", " : "Causes: ", one]));
  if (data.program) {
    byId("subjects").textContent = "Programs";
    document.querySelector("[data-sort=id]").textContent = "Program";
    document.querySelector("[data-sort=growth]").textContent = `Per ${data.tests[0]?.per ?? "step"}`;
    byId("search").placeholder = "Search causes and findings";
    byId("rise").textContent = "A rise is the highest live memory, less that at the start and what imports took.";
    byId("timeline-section").replaceChildren();
    document.querySelector("[data-sort=runs]").textContent = "Steps";
  }
  byId("watched").textContent = data.meters[0];
  byId("meters").append(...data.meters.slice(1).map((line) => html("p", {}, line)));
  byId("warnings").append(...data.warnings.map((line) => html("p", {}, line)));
  const toTest = (number) => [address({ test: data.tests[number].id }), data.tests[number].id];
  byId("timeline")?.append(...data.timeline.map((curve) => timelineFigure(curve, toTest)));
  byId("histories").append(...data.histories.map((curve) => historyFigure(curve, (cause) => address({ cause }))));
  const accountCard = ({ id, request, bars, holders }) =>
    html(
      "div",
      { class: "cause" },
      html("h3", {}, ...breakable(id)),
      html("p", { class: "leak" }, request),
      html("div", { class: "plots" }, ...bars.map(accountFigure)),
      html("pre", {}, holders),
    );
  byId("accounts").append(...data.accounts.map(accountCard));
  byId("accounts-section").hidden = !data.accounts.length;
  byId("histories-section").hidden = !data.histories.length;
  arrive();
}

const stored = JSON.parse(byId("data").textContent);
if (typeof stored === "string") {
  const packed = new Blob([Uint8Array.from(atob(stored), (character) => character.charCodeAt(0))]);
  new Response(packed.stream().pipeThrough(new DecompressionStream("gzip"))).json().then(start);
} else {
  start(stored);
}
