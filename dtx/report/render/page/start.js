"use strict";
// Text from the model enters the page only as text nodes, through append() and textContent.

const report = JSON.parse(document.getElementById("data").textContent);
const PAGE_ROWS = 200;
const FEW_LAYERS = 24;
const ONE_DECIMAL = new Intl.NumberFormat("en", { minimumFractionDigits: 1, maximumFractionDigits: 1, roundingMode: "halfEven", useGrouping: false });
const byId = (id) => document.getElementById(id);
const largest = (numbers) => numbers.reduce((a, b) => Math.max(a, b), 0);
const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
let plan, rowLimit;

function fill(node, attributes, children) {
  for (const [key, value] of Object.entries(attributes)) node.setAttribute(key, value);
  for (const child of children.flat()) node.append(child);
  return node;
}
const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

function scaled(value, base, units) {
  let power = 0;
  while (value >= base ** (power + 1) && power < units.length - 1) power++;
  return `${power ? ONE_DECIMAL.format(value / base ** power) : value} ${units[power]}`;
}
const size = (bytes) => scaled(bytes, 1024, ["B", "KiB", "MiB", "GiB", "TiB"]);
const flops = (total) => scaled(total, 1000, ["FLOP", "kFLOP", "MFLOP", "GFLOP", "TFLOP", "PFLOP"]);
const rough = (isGuessed) => (isGuessed ? "~" : "");
const mark = (cost) => rough(plan.guesses.some((guess) => guess.affects.includes(cost)));
const bar = (kind, share) => html("span", { class: `bar ${kind}`, style: `width:${(share || 0) * 99}%` });
const breakable = (name) => name.split(/(?<=\/)/).flatMap((part) => [part, html("wbr", {})]);
const note = (text) => html("p", { class: "faint" }, text);

// `columns` holds a title and a class for each column.
function table(columns, rows) {
  const cells = (tag, row) => html("tr", {}, row.map((cell, at) => html(tag, { class: columns[at][1] || "" }, cell)));
  const titles = columns.map(([title]) => title);
  return html("table", {}, titles.some(Boolean) ? cells("th", titles) : [], rows.map((row) => cells("td", row)));
}

function drawSummary() {
  const figure = (title, value, detail, mood = "") =>
    html("div", { class: "figure" }, title, html("b", { class: mood }, value), html("span", { class: "faint" }, detail));
  const held = largest(report.weights);
  const share = report.allWeights ? `${Math.round((100 * held) / report.allWeights)}% of ${size(report.allWeights)}` : "";
  const peak = largest(report.weights.map((bytes, device) => bytes + plan.activations[device]));
  const checked = report.validation;
  const [verdict, mood] = !checked ? ["not run", "faint"] : checked.passed ? ["passed", "good"] : ["failed", "bad"];
  byId("summary").replaceChildren(
    figure("Weights per device", size(held), share),
    figure("Peak per device", mark("memory") + size(peak), "weights and activations"),
    figure("Traffic per call", mark("traffic") + size(plan.traffic), mark("collectives") + count(plan.collectives, "collective")),
    figure("Work per device", mark("work") + flops(largest(plan.flops)), `${count(plan.fallbacks.length, "op")} run whole`),
    figure("Validation", verdict, "against the original", mood),
  );
  byId("assumed").textContent = plan.assumed;
}

function drawGuesses() {
  const rows = plan.guesses.map((guess) => [guess.section, breakable(guess.line), guess.what, guess.affects.join(", ")]);
  const columns = [["spec section"], ["line that settles it", "name"], ["what"], ["affects"]];
  byId("guesses").querySelector("div").replaceChildren(table(columns, rows));
  byId("guesses").hidden = !rows.length;
}

// A card for each stage. Between two stands all that passes that cut, whichever stage it is for.
function drawStages() {
  byId("stages").hidden = !plan.staging;
  if (!plan.staging) return;
  const { stages, crossings, idle } = plan.staging;
  const most = largest(stages.map((stage) => stage.weight_bytes + stage.activation_bytes));
  const card = (stage, at) => html("div", { class: "stage" },
    html("b", {}, `Stage ${at}`),
    html("div", { class: "track" }, bar("weights", stage.weight_bytes / most), bar("activations", stage.activation_bytes / most)),
    `${size(stage.weight_bytes)} + ${mark("memory")}${size(stage.activation_bytes)}`,
    html("div", { class: "track" }, bar("busy", stage.busy_share)),
    `${Math.round(100 * stage.busy_share)}% busy, ${mark("work")}${flops(stage.flops)}`,
    html("p", { class: "faint" }, breakable(`Layers: ${stage.layers || "none"}`)));
  const passing = (found, arrow) => !found.length ? [] : [html("div", {},
    rough(found.some((each) => each.guessed)) + size(found.reduce((sum, each) => sum + each.bytes, 0)), html("div", {}, arrow))];
  const cut = (at) => html("div", { class: "cut" },
    passing(crossings.filter((each) => each.source < at && each.target >= at), "\u27f6"),
    passing(crossings.filter((each) => each.source >= at && each.target < at), "\u27f5"));
  byId("idle").textContent = idle;
  byId("pipeline").replaceChildren(...stages.flatMap((stage, at) => [...(at ? [cut(at)] : []), card(stage, at)]));
  const rows = crossings
    .flatMap((each) => each.tensors.map(([name, bytes]) => ({ ...each, name, bytes })))
    .sort((a, b) => b.bytes - a.bytes)
    .map(({ source, target, name, bytes, guessed }) => [source, target, breakable(name), rough(guessed) + size(bytes)]);
  const columns = [["from stage"], ["to stage"], ["tensor", "name"], ["in one call", "number"]];
  byId("crossings").replaceChildren(rows.length ? table(columns, rows) : note("Nothing passes between stages."));
}

function drawMesh() {
  const [lastAxis, width] = report.mesh.at(-1);
  const places = (row) =>
    report.mesh.slice(0, -1).reduceRight(
      ([rest, names], [axis, length]) => [Math.floor(rest / length), [`${axis} ${rest % length}`, ...names]],
      [row, []],
    )[1];
  const across = (make) => Array.from({ length: width }, (_, at) => make(at));
  const rows = Array.from({ length: report.weights.length / width }, (_, row) =>
    html("tr", {}, html("th", {}, places(row).join(", ")), across((at) => html("td", {}, row * width + at))),
  );
  const head = html("tr", {}, html("th", {}), across((at) => html("th", {}, `${lastAxis} ${at}`)));
  byId("mesh").replaceChildren(html("table", {}, head, rows), note(`${count(report.weights.length, "device")}, numbered row-major.`));
}

function drawMemory() {
  const runs = [];
  const merge = report.weights.length > 8;
  report.weights.forEach((weights, device) => {
    const figures = [weights, plan.activations[device], plan.flops[device], plan.sent[device]];
    if (merge && String(runs.at(-1)?.figures) === String(figures)) runs.at(-1).last = device;
    else runs.push({ first: device, last: device, figures });
  });
  const most = largest(runs.map(({ figures }) => figures[0] + figures[1]));
  const rows = runs.map(({ first, last, figures: [weights, live, work, sent] }) => [
    first === last ? first : `${first}–${last}`,
    [bar("weights", weights / most), bar("activations", live / most)],
    size(weights), mark("memory") + size(live), mark("work") + flops(work), mark("traffic") + size(sent),
  ]);
  const numbers = ["weights", "activations", "work", "sent"].map((title) => [title, "number"]);
  byId("memory").replaceChildren(table([["device"], ["", "bars"], ...numbers], rows));
}

function drawTraffic(id, totals) {
  const rows = totals.map(([name, bytes, guessed]) => [
    breakable(name), bar("traffic", bytes / totals[0][1]), rough(guessed) + size(bytes),
  ]);
  const columns = [["", "name"], ["", "bars"], ["", "number"]];
  byId(id).replaceChildren(rows.length ? table(columns, rows) : note("Nothing moves between devices."));
}

// One row for each layer, in the order of the run. An arc joins a layer to each one that it feeds.
function drawGraph() {
  const [ROW, SPINE, BAR] = [23, 96, 110];
  const rows = [];
  const rowOf = plan.graph.layers.map((layer) => {
    const last = rows.at(-1);
    if (!byId("every-layer").checked && !layer.bytes && last && !last.bytes) last.others++;
    else rows.push({ ...layer, others: 0 });
    return rows.length - 1;
  });
  const y = (row) => ROW * (row + 0.5);
  const edges = new Map(plan.graph.edges.map(([a, b]) => [`${rowOf[a]} ${rowOf[b]}`, [rowOf[a], rowOf[b]]]));
  const arcs = [...edges.values()].filter(([a, b]) => a !== b).map(([a, b]) => {
    const bend = SPINE - (b === a + 1 ? 0 : Math.min(120, 18 * Math.sqrt(Math.abs(b - a))));
    return svg("path", { d: `M${SPINE} ${y(a)}C${bend} ${y(a)} ${bend} ${y(b)} ${SPINE} ${y(b)}` });
  });
  const most = largest(rows.map((row) => row.bytes));
  const nodes = rows.map((row, at) => {
    const text = (x, attributes, ...words) => svg("text", { x, y: y(at) + 4, ...attributes }, ...words);
    const kinds = svg("tspan", { dx: 12, fill: "var(--traffic)" }, row.kinds.join("; "));
    const name = row.others ? `${row.name} and ${count(row.others, "more layer")}` : row.name;
    const node = svg("g", { class: row.bytes ? "moves" : "quiet" },
      svg("circle", { cx: SPINE, cy: y(at), r: row.bytes ? 6 : 4 }),
      row.bytes ? [
        svg("rect", { x: SPINE + 16, y: y(at) - 5, height: 10, width: Math.max(1, (BAR * row.bytes) / most) }),
        text(SPINE + BAR + 92, { "text-anchor": "end" }, rough(row.guessed) + size(row.bytes)),
      ] : [],
      text(SPINE + BAR + 108, {}, name, kinds));
    node.addEventListener("click", () => {
      byId("search").value = row.name;
      search();
      byId("search").scrollIntoView();
    });
    return node;
  });
  const picture = svg("svg", { height: ROW * rows.length, role: "img", "aria-label": "The graph of layers" }, arcs, nodes);
  byId("graph").replaceChildren(picture);
  picture.setAttribute("width", Math.ceil(picture.getBBox().width) + SPINE);
}

function drawTensors() {
  const words = byId("search").value.toLowerCase().split(/\s+/).filter(Boolean);
  const all = [...plan.ends, ...report.variables, ...plan.tensors];
  const found = all.filter((row) => {
    const text = row.slice(0, -1).join(" ").toLowerCase();
    return words.every((word) => text.includes(word));
  });
  const rows = found.slice(0, rowLimit).map(([name, ...cells]) => {
    const bytes = cells.pop();
    return [breakable(name), ...cells, bytes === null ? "" : (/[?*]/.test(cells[1]) ? mark("memory") : "") + size(bytes)];
  });
  const columns = [["name", "name"], ["op"], ["global"], ["layout"], ["first block"], ["from"], ["block", "number"]];
  byId("tensors").replaceChildren(table(columns, rows));
  byId("shown").textContent = `${rows.length} shown, ${found.length} found, of ${all.length}.`;
  byId("more").hidden = rows.length === found.length;
}

function drawValidation() {
  const result = report.validation;
  if (!result) return byId("validation").append(note("Not run yet. Run dtx validate on this folder."));
  const verdict = (passed) => html("span", { class: passed ? "good" : "bad" }, passed ? "passed" : "failed");
  const rows = result.rows.map(([signature, name, passed, ...rest]) => [signature, name, verdict(passed), ...rest]);
  const columns = [["signature"], ["tensor", "name"], ["result"], ["error", "number"], ["tolerance", "number"]];
  byId("validation").append(
    html("p", {}, verdict(result.passed), result.ranOn ? ` on ${result.ranOn}` : ""),
    html("ul", {}, result.notes.map((text) => html("li", {}, text))),
    table(columns, rows),
  );
}

function search() {
  rowLimit = PAGE_ROWS;
  drawTensors();
}

function drawSignature() {
  plan = report.signatures[byId("signature").selectedIndex];
  byId("every-layer").checked = plan.graph.layers.length <= FEW_LAYERS || !plan.traffic;
  drawSummary();
  drawGuesses();
  drawStages();
  drawMemory();
  drawTraffic("by-kind", plan.byKind);
  drawTraffic("by-layer", plan.byLayer);
  drawGraph();
  search();
}

function start() {
  // A link can open the page at a view: report.html#signature=train&search=kernel
  const asked = new URLSearchParams(location.hash.slice(1));
  const names = report.signatures.map((each) => each.name);
  document.title = byId("model").textContent = `${report.model} on ${report.meshText}`;
  fill(byId("signature"), {}, names.map((name) => html("option", {}, name)));
  byId("signature").selectedIndex = Math.max(0, names.indexOf(asked.get("signature") ?? "serving_default"));
  byId("search").value = asked.get("search") ?? "";
  const warning = ({ message, spec_line }) => html("li", {}, spec_line ? `Spec line ${spec_line}: ` : "", message);
  fill(byId("warnings").querySelector("ul"), {}, report.warnings.map(warning));
  byId("warnings").hidden = !report.warnings.length;
  byId("signature").addEventListener("change", drawSignature);
  byId("every-layer").addEventListener("change", drawGraph);
  byId("search").addEventListener("input", search);
  byId("more").addEventListener("click", () => {
    rowLimit += 5 * PAGE_ROWS;
    drawTensors();
  });
  drawMesh();
  drawValidation();
  drawSignature();
}

start();
