"use strict";
const PAGE = 200;
const OPEN_AT_FIRST = 5;
const ORDER = ["leak", "inconclusive", "unmeasured", "clean"];
const byId = (id) => document.getElementById(id);

// Users' text only ever goes in as a text node.
function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}
const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(Math.abs(bytes), 1)) / 10));
  const unit = ["B", "KiB", "MiB", "GiB", "TiB"][power];
  return `${(bytes / 1024 ** power).toFixed(power ? 1 : 0)} ${unit}`;
}

function figure(plot, warmup) {
  const [left, right, top, bottom] = [64, 372, 8, 160];
  const [fitFrom, start, slope] = plot.fit;
  const last = plot.x.at(-1);
  const low = Math.min(0, ...plot.y);
  const high = Math.max(low + 1, ...plot.y, start + slope * last);
  const x = (sample) => left + ((sample + warmup) / (last + warmup)) * (right - left);
  const y = (value) => bottom - ((value - low) / (high - low)) * (bottom - top);
  const line = (name, ...points) =>
    svg("polyline", { class: name, points: points.map(([a, b]) => `${x(a)},${y(b)}`).join(" ") });
  const label = (at, to, anchor, text) => svg("text", { x: at, y: to, "text-anchor": anchor }, text);
  const amount = (value) => (plot.unit === "bytes" ? size(value) : `${+value.toFixed(2)}`);
  const allowedUntil = plot.threshold ? Math.min(last, high / plot.threshold) : last;
  const title = `${plot.name}${plot.reserved ? " (reserve)" : ""}: ${amount(slope)} per run`;
  const drawing = svg(
    "svg",
    { viewBox: "0 0 380 180", role: "img", "aria-label": title },
    svg("rect", { class: "warmup", x: left, y: top, width: Math.max(warmup ? 3 : 0, x(0) - left), height: bottom - top }),
    line("axis", [-warmup, high], [-warmup, low], [last, low]),
    line("threshold", [0, 0], [allowedUntil, plot.threshold * allowedUntil]),
    ...plot.x.map((at, i) => svg("circle", { class: "samples", cx: x(at), cy: y(plot.y[i]), r: 2.5 })),
    line("fit", [fitFrom, start + slope * fitFrom], [last, start + slope * last]),
    label(left - 5, top + 8, "end", amount(high)),
    label(left - 5, bottom, "end", amount(low)),
    label(left, bottom + 15, "start", "start"),
    label(right, bottom + 15, "end", `run ${last + warmup}`),
  );
  const legend = [["samples", "● samples"], ["fit", "— fit"], ["threshold", "╌ threshold"], ["warmup", "■ warm-up"]];
  const keys = legend.map(([name, text]) => html("span", { class: name }, text));
  return html("figure", {}, html("p", {}, title), drawing, html("figcaption", {}, ...keys));
}

function detail(test) {
  const plots = (test.plots ?? []).map((plot) => figure(plot, test.warmup ?? 0));
  const body = html("div", {}, ...plots, html("pre", {}, test.report));
  return html("tr", { class: "detail" }, html("td", { colspan: 6 }, body));
}

function rows(test) {
  const name = html(test.report ? "button" : "span", {}, test.id);
  const tags = [test.baseline, ...(test.findings ?? [])].filter(Boolean).join(", ");
  const number = (value, extra) => html("td", { class: `number ${extra}` }, value || "");
  const row = html(
    "tr",
    { class: "test" },
    html("td", {}, name, html("div", { class: "what" }, [tags, test.what].filter(Boolean).join(": "))),
    html("td", { class: test.verdict }, test.verdict),
    number(test.growth && size(test.growth), ""),
    number(test.runs, "wide"),
    number(test.host && size(test.host), "wide"),
    number(test.device && size(test.device), "wide"),
  );
  if (!test.report) return [row];
  name.setAttribute("aria-expanded", Boolean(test.open));
  name.onclick = () => {
    test.open = !test.open;
    name.setAttribute("aria-expanded", test.open);
    if (test.open) row.after(detail(test));
    else row.nextSibling.remove();
  };
  return test.open ? [row, detail(test)] : [row];
}

function start(data) {
  const rank = (test) => ORDER.indexOf(test.verdict) - (test.findings ? 0.5 : 0);
  const keys = { id: (test) => test.id, verdict: rank };
  let limit = PAGE;

  function draw() {
    const words = byId("search").value.toLowerCase().split(/\s+/);
    const verdict = byId("verdict").value;
    const matching = data.tests.filter((test) => {
      const text = `${test.id} ${test.what ?? ""}`.toLowerCase();
      const wanted = verdict === "findings" ? test.findings : !verdict || test.verdict === verdict;
      return wanted && words.every((word) => text.includes(word));
    });
    byId("tests").replaceChildren(...matching.slice(0, limit).flatMap(rows));
    byId("shown").textContent = `${Math.min(limit, matching.length)} of ${matching.length} tests shown`;
    byId("more").hidden = matching.length <= limit;
  }

  for (const button of document.querySelectorAll("[data-sort]")) {
    const [name, heading] = [button.dataset.sort, button.parentNode];
    const key = keys[name] ?? ((test) => test[name] ?? 0);
    button.onclick = () => {
      const now = heading.getAttribute("aria-sort");
      const ascending = now ? now === "descending" : name in keys;
      for (const other of heading.parentNode.children) other.removeAttribute("aria-sort");
      heading.setAttribute("aria-sort", ascending ? "ascending" : "descending");
      data.tests.sort((a, b) => ((key(a) > key(b)) - (key(a) < key(b))) * (ascending ? 1 : -1));
      draw();
    };
  }
  byId("search").oninput = byId("verdict").onchange = () => {
    limit = PAGE;
    draw();
  };
  byId("more").onclick = () => {
    limit += PAGE;
    draw();
  };
  byId("counts").textContent = data.counts;
  byId("watched").textContent = data.meters[0];
  byId("meters").append(...data.meters.slice(1).map((line) => html("p", {}, line)));
  byId("notes").append(...data.notes.map((line) => html("p", {}, line)));
  data.tests.sort((a, b) => rank(a) - rank(b) || (b.growth ?? 0) - (a.growth ?? 0));
  for (const test of data.tests.slice(0, OPEN_AT_FIRST)) test.open = Boolean(test.plots);
  draw();
}

const stored = JSON.parse(byId("data").textContent);
if (typeof stored === "string") {
  const packed = new Blob([Uint8Array.from(atob(stored), (character) => character.charCodeAt(0))]);
  new Response(packed.stream().pipeThrough(new DecompressionStream("gzip"))).json().then(start);
} else {
  start(stored);
}
