"use strict";
const [LEFT, RIGHT, TOP, BOTTOM] = [72, 372, 8, 160];
const STEPS_LISTED = 5;

// Users' text only ever goes in as a text node.
function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.filter(Boolean));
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

// The frame of a plot: scales for both axes, and a way to finish it.
function axes([first, last], [low, high], amount) {
  const x = (value) => LEFT + ((value - first) / (last - first)) * (RIGHT - LEFT);
  const y = (value) => BOTTOM - ((value - low) / (high - low)) * (BOTTOM - TOP);
  const line = (name, points) =>
    svg("polyline", { class: name, points: points.map(([a, b]) => `${x(a)},${y(b)}`).join(" ") });
  const label = (at, to, anchor, text) => svg("text", { x: at, y: to, "text-anchor": anchor }, text);
  function figure(title, ends, legend, ...marks) {
    const drawing = svg(
      "svg",
      { viewBox: "0 0 380 180", role: "group", "aria-label": title },
      line("axis", [[first, high], [first, low], [last, low]]),
      ...marks,
      label(LEFT - 5, TOP + 8, "end", amount(high)),
      label(LEFT - 5, BOTTOM, "end", amount(low)),
      label(LEFT, BOTTOM + 15, "start", ends[0]),
      label(RIGHT, BOTTOM + 15, "end", ends[1]),
    );
    const keys = Object.entries(legend).map(([name, text]) => html("span", { class: name }, text));
    return html("figure", {}, html("p", {}, title), drawing, html("figcaption", {}, ...keys));
  }
  return { x, y, line, figure };
}

function growthFigure(plot) {
  const [fitFrom, start, slope] = plot.fit;
  const last = plot.x.at(-1);
  const low = Math.min(0, ...plot.y);
  const high = Math.max(low + 1, ...plot.y, start + slope * last);
  const amount = (value) => (plot.unit === "bytes" ? size(value) : `${+value.toFixed(2)}`);
  const { x, y, line, figure } = axes([-plot.warmup, last], [low, high], amount);
  const allowedUntil = plot.threshold ? Math.min(last, high / plot.threshold) : last;
  const warmup = Math.max(plot.warmup ? 3 : 0, x(0) - LEFT);
  return figure(
    `${plot.name}${plot.reserved ? " (reserve)" : ""}: ${amount(slope)} per ${plot.per}`,
    ["start", `${plot.per} ${last + plot.warmup}`],
    { samples: "● samples", fit: "— fit", threshold: "╌ threshold", warmup: "■ warm-up" },
    svg("rect", { class: "warmup", x: LEFT, y: TOP, width: warmup, height: BOTTOM - TOP }),
    line("threshold", [[0, 0], [allowedUntil, plot.threshold * allowedUntil]]),
    ...plot.x.map((at, i) => svg("circle", { class: "samples", cx: x(at), cy: y(plot.y[i]), r: 2.5 })),
    line("fit", [[fitFrom, start + slope * fitFrom], [last, start + slope * last]]),
  );
}

// `link` gives the address and the name of the test with a number.
function timelineFigure(curve, link) {
  const levels = curve.points.map(([, live, reserved]) => live ?? reserved ?? 0);
  const high = curve.points.reduce((most, [, live, reserved]) => Math.max(most, live ?? 0, reserved ?? 0), 1);
  const { x, y, line, figure } = axes([0, levels.length - 1], [0, high], size);
  const points = (column) => curve.points.flatMap((point, i) => (point[column] === null ? [] : [[i, point[column]]]));
  const steps = curve.steps.map(([i, step, who]) => {
    const [href, name] = link(curve.points[i][0]);
    return { i, href, words: `${who ? `${who}, in ` : ""}${name}: +${size(step)}` };
  });
  const dot = ({ i, href, words }) =>
    svg("a", { href }, svg("title", {}, words), svg("circle", { class: "samples", cx: x(i), cy: y(levels[i]), r: 4 }));
  const drawn = figure(
    curve.name,
    ["start", `test ${levels.length - 1}`],
    { live: "— live", reserved: "╌ reserved" },
    line("reserved", points(2)),
    line("live", points(1)),
    ...steps.map(dot),
  );
  const item = ({ href, words }) => html("li", {}, html("a", { href }, words));
  drawn.append(html("ul", { class: "kept" }, ...steps.slice(0, STEPS_LISTED).map(item)));
  return drawn;
}

function duration(seconds) {
  if (seconds < 120) return `${+seconds.toFixed(1)} s`;
  return seconds < 7200 ? `${Math.round(seconds / 60)} min` : `${+(seconds / 3600).toFixed(1)} h`;
}

// One process's memory over its whole life. `link` gives the address of a cause.
function historyFigure(curve, link) {
  const [first, last] = [curve.points[0], curve.points.at(-1)];
  const high = curve.points.reduce((most, point) => Math.max(most, point.live, point.reserved), 1);
  const { x, y, line, figure } = axes([first.seconds, Math.max(last.seconds, first.seconds + 0.01)], [0, high], size);
  const points = (name) => curve.points.map((point) => [point.seconds, point[name]]);
  const when = ({ seconds, steps }) => `${duration(seconds)}${steps ? `, step ${steps.toLocaleString("en")}` : ""}`;
  const words = (cause) => `${cause.id} began at ${when(cause)}`;
  const mark = (cause) =>
    svg(
      "a",
      { href: link(cause.id) },
      svg("title", {}, words(cause)),
      line("began", [[cause.seconds, 0], [cause.seconds, high]]),
      svg("circle", { class: "began", cx: x(cause.seconds), cy: y(cause.live), r: 4 }),
    );
  const hasReserve = curve.points.some((point) => point.reserved);
  const drawn = figure(
    curve.name,
    [duration(first.seconds), when(last)],
    { live: "— live", ...(hasReserve && { reserved: "╌ reserved" }), ...(curve.causes.length && { began: "● a cause began" }) },
    hasReserve && line("reserved", points("reserved")),
    line("live", points("live")),
    ...curve.causes.map(mark),
  );
  const item = (cause) => html("li", {}, html("a", { href: link(cause.id) }, words(cause)));
  drawn.append(html("ul", { class: "kept" }, ...curve.causes.map(item)));
  return drawn;
}

// A whole and its parts as one bar, with a legend in the same order and the same colours.
function accountFigure({ title, parts }) {
  const swatch = (index) => `part part-${index % 6}`;
  const slices = parts.map(([name, bytes], i) =>
    html("span", { class: swatch(i), style: `flex-grow: ${bytes}`, title: `${name}: ${size(bytes)}` }),
  );
  const key = ([name, bytes], i) => html("li", {}, html("span", { class: swatch(i) }), html("b", {}, size(bytes)), " ", name);
  const bar = html("div", { class: "bar", role: "img", "aria-label": title }, ...slices);
  return html("figure", { class: "account" }, html("p", {}, title), bar, html("ul", {}, ...parts.map(key)));
}
