// Draws the report from the JSON beside it. Every string enters the page as a text node, never as markup.
"use strict";

const report = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);
const colour = (kind) => `var(--${kind})`;

function build(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children.flat());
  return element;
}
const html = (tag, attributes = {}, ...children) => build(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  build(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

function size(bytes) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
  const power = Math.max(0, Math.floor(Math.log2(bytes) / 10));
  return `${Number((bytes / 1024 ** power).toFixed(2))} ${units[power]}`;
}

const place = (line) => (line === 0 ? "the start" : `${report.unit} ${line.toLocaleString("en")}`);
const paragraphs = (texts, attributes = {}) => texts.map((text) => html("p", attributes, text));
const key = (kind, text) => html("li", {}, html("span", { class: "swatch", style: `background:${colour(kind)}` }), text);
const figure = (text) => html("span", { class: "figure" }, text);

function table(element, head, rows) {
  const body = html("tbody");
  for (const cells of rows) body.append(html("tr", {}, cells.map((cell) => html("td", {}, cell))));
  element.replaceChildren(html("thead", {}, html("tr", {}, head.map((cell) => html("th", {}, cell)))), body);
  return element;
}

// ---- Maps of an address range

const STATES = ["live", "awaiting", "free"];
const LEVELS = 16;
const CELLS_PER_ROW = 512;

// Three letters give a cell's sixteenths in each state; a number after them repeats it.
function decode(cells) {
  return [...cells.matchAll(/([a-q]{3})(\d*)/g)].flatMap(([, letters, count]) =>
    Array(Number(count || 1)).fill([...letters].map((letter) => letter.charCodeAt(0) - 97)),
  );
}

function stripRow(cells, label) {
  const outlines = STATES.map(() => "");
  cells.forEach((shares, x) => {
    let top = LEVELS;
    shares.forEach((share, state) => {
      top -= share;
      if (share > 0) outlines[state] += `M${x} ${top}h1v${share}h-1z`;
    });
  });
  const frame = { class: "strip", viewBox: `0 0 ${cells.length} ${LEVELS}`, preserveAspectRatio: "none" };
  const shapes = outlines.map((d, state) => svg("path", { d, fill: colour(STATES[state]) }));
  return svg("svg", { ...frame, role: "img", "aria-label": label }, shapes);
}

function addressMap(map) {
  const strips = map.strips.flatMap((strip) => {
    const [cells, rows] = [decode(strip.cells), []];
    for (let at = 0; at < cells.length; at += CELLS_PER_ROW) {
      rows.push(stripRow(cells.slice(at, at + CELLS_PER_ROW), strip.caption));
    }
    return [html("p", { class: "caption" }, strip.caption), ...rows];
  });
  const legend = html("ul", { class: "legend" }, [
    key("live", `live ${size(map.live)}`),
    key("awaiting", `awaiting a stream ${size(map.awaiting)}`),
    key("free", `free ${size(map.free)}, largest piece ${size(map.largest_free)}`),
    key("unmapped", "unmapped"),
  ]);
  return html("div", { class: "map" }, strips, legend);
}

// ---- Out of memory

function bars(list) {
  const total = (bar) => bar.parts.reduce((sum, part) => sum + part.bytes, 0);
  const longest = Math.max(...list.map(total));
  return list.flatMap((bar) => {
    const parts = bar.parts.filter((part) => part.bytes > 0);
    const piece = (part) => html("div", { style: `width:${(100 * part.bytes) / longest}%;background:${colour(part.kind)}` });
    return [
      html("p", { class: "caption" }, `${bar.label}: ${size(total(bar))}`),
      html("div", { class: "bar" }, parts.map(piece)),
      html("ul", { class: "legend" }, parts.map((part) => key(part.kind, `${part.label} ${size(part.bytes)}`))),
    ];
  });
}

function origin({ headline, stack }) {
  if (stack.length === 0) return headline;
  const frames = stack.map((frame) => html("code", { class: "frame" }, frame));
  return html("details", {}, html("summary", {}, html("code", {}, headline)), frames);
}

function failure(oom) {
  const section = html("section", { class: "failure" }, html("h2", {}, oom.title), paragraphs(oom.paragraphs ?? []));
  if (oom.request) section.append(html("p", { class: "caption" }, "The request came from"), origin(oom.request));
  section.append(...bars(oom.bars ?? []), html("h3", {}, oom.map_title), addressMap(oom.map));
  section.append(html("h3", {}, "Blocks that pin the heap"), html("p", { class: "aside" }, oom.pins_note));
  if (oom.pins.length > 0) {
    const rows = oom.pins.map((pin) => [origin(pin.origin), `${pin.blocks}`, figure(size(pin.bytes)), figure(size(pin.stranded))]);
    const head = ["Allocated at", "Blocks", "Their size", "Free memory pinned"];
    section.append(html("div", { class: "scroll" }, table(html("table", { class: "pins" }), head, rows)));
  }
  return section;
}

// ---- Memory over time

const { lines, series, ooms } = report.timeline;
const MARGIN = { left: 68, right: 8, top: 8 + 14 * ooms.length, bottom: 24 };
let moveCursor = () => {};

function drawChart() {
  const [width, height] = [byId("chart").clientWidth, 280];
  const highest = Math.max(1024, ...series.flatMap((one) => one.values));
  const tick = 2 ** Math.ceil(Math.log2(highest / 6));
  const [last, span] = [Math.max(1, lines.length - 1), width - MARGIN.left - MARGIN.right];
  const x = (point) => MARGIN.left + (span * point) / last;
  const y = (bytes) => height - MARGIN.bottom - ((height - MARGIN.top - MARGIN.bottom) * bytes) / (highest * 1.03);
  const upright = (point, kind) => svg("line", { class: kind, x1: x(point), x2: x(point), y1: MARGIN.top, y2: y(0) });
  const chart = svg("svg", { role: "img", "aria-label": "Requested and reserved memory over time" });

  for (let bytes = 0; bytes <= highest; bytes += tick) {
    chart.append(svg("line", { class: "grid", x1: x(0), x2: x(last), y1: y(bytes), y2: y(bytes) }));
    chart.append(svg("text", { x: MARGIN.left - 8, y: y(bytes) + 4, "text-anchor": "end" }, size(bytes)));
  }
  for (const [share, anchor] of [[0, "start"], [0.5, "middle"], [1, "end"]]) {
    const point = Math.round(share * (lines.length - 1));
    chart.append(svg("text", { x: x(point), y: height - 6, "text-anchor": anchor }, place(lines[point])));
  }
  for (const { kind, values } of series) {
    const outline = values.map((bytes, point) => `${x(point).toFixed(1)},${y(bytes).toFixed(1)}`).join(" ");
    const floor = `${x(values.length - 1)},${y(0)} ${x(0)},${y(0)}`;
    chart.append(
      kind === "requested"
        ? svg("polygon", { class: kind, points: `${outline} ${floor}`, fill: colour(kind), stroke: colour(kind), opacity: 0.5 })
        : svg("polyline", { class: `series ${kind}`, points: outline, stroke: colour(kind) }),
    );
  }
  for (const [nth, { point, label }] of ooms.entries()) {
    const anchor = point > last / 2 ? "end" : "start";
    const text = svg("text", { class: "oom", x: x(point), y: 12 + 14 * nth, "text-anchor": anchor }, label);
    chart.append(upright(point, "oom"), text);
  }
  const cursor = chart.appendChild(upright(0, "cursor"));
  moveCursor = (point) => cursor.setAttribute("transform", `translate(${x(point) - x(0)})`);

  chart.onpointerdown = chart.onpointermove = (event) => {
    if (event.buttons !== 1) return;
    const point = ((event.clientX - chart.getBoundingClientRect().left - MARGIN.left) / span) * last;
    const distances = report.frames.map((frame) => Math.abs(frame.point - point));
    showFrame(distances.indexOf(Math.min(...distances)));
  };
  byId("chart").replaceChildren(chart);
}

function showFrame(index) {
  const { point, line, map } = report.frames[index];
  const reading = ({ kind, label, values }) =>
    key(kind, `${label}: ${point < values.length ? size(values[point]) : "out of memory"}`);
  byId("slider").value = index;
  byId("slider").setAttribute("aria-valuetext", place(line));
  byId("moment").textContent = place(line);
  byId("readout").replaceChildren(...series.map(reading));
  byId("map").replaceChildren(addressMap(map));
  moveCursor(point);
}

// ---- Compactions

function showCompaction(index) {
  const { line, cause, work, cost, before, after } = report.compactions[index];
  const side = (title, map) => [html("h3", {}, title), addressMap(map)];
  byId("compaction").replaceChildren(
    html("p", {}, html("strong", {}, `At ${place(line)}. `), `${cause}. Work: ${work}. Cost: ${cost}.`),
    ...side("Before", before),
    ...side("After, with the new blocks in place", after),
  );
  byId("compactions").querySelector("[aria-current]")?.removeAttribute("aria-current");
  byId("compactions").tBodies[0].rows[index].setAttribute("aria-current", "true");
}

function listCompactions() {
  byId("compaction-note").textContent = report.compaction_note;
  if (report.compactions.length === 0) return;
  const rows = report.compactions.map(({ line, cause, work, cost }, index) => {
    const button = html("button", { type: "button", class: "figure" }, place(line));
    button.onclick = () => showCompaction(index);
    return [button, cause, work, figure(cost)];
  });
  table(byId("compactions"), ["Where", "Cause", "Work", "Cost"], rows);
  showCompaction(report.costliest_compaction);
}

// ---- The page

document.title = `vmheap report on ${report.name}`;
byId("name").textContent = report.name;
byId("verdict").textContent = report.verdict.replace(/ (?=[KMGT]iB)/g, "\u00a0");
if (report.unit === "event") byId("unit").textContent = "Events are the entries of the snapshot's history, in order.";
byId("explanation").append(...paragraphs(report.explanation));
table(byId("comparison"), report.comparison[0], report.comparison.slice(1));
byId("notes").append(...paragraphs(report.notes, { class: "note" }));
byId("failures").append(...report.failures.map(failure));
drawChart();
byId("slider").max = report.frames.length - 1;
byId("slider").oninput = () => showFrame(Number(byId("slider").value));
showFrame(report.first_frame);
listCompactions();
addEventListener("resize", () => {
  drawChart();
  showFrame(Number(byId("slider").value));
});
