// Transfers, each with the spec lines behind it, and the rankings that open to them.

const unaligned = (text) => text.replace(/(?<=\S) {3,}/g, "  "); // as before a comment
const quote = (line) => (report.quotes[line] ? html("code", {}, unaligned(report.quotes[line])) : []);
const lineLink = (line, text = `${report.specName}:${line}`) => link("search", `line ${line}`, text);
const layerLink = (at, text = plan.layers[at].name) => link("layer", plan.layers[at].name, breakable(text));

function causeList(causes) {
  const item = ({ line, author, deed }) =>
    html("p", {}, line ? lineLink(line) : author, " ", quote(line), " ", faint(breakable(deed)));
  return causes.map(item);
}

function turnsText({ bytes, turns, loop, sizeGuessed, turnsGuessed }) {
  return `${rough(sizeGuessed)}${size(bytes / turns)} a turn × ${rough(turnsGuessed)}${count(turns, "turn")} of ${loop ?? "a loop"}`;
}

function transferCard(transfer) {
  const { tensor, weight, node, before, after, causes } = transfer;
  const whole = plan.fallbacks.find((each) => each.node === node);
  const facts = [
    ["loop", (transfer.loop || transfer.turns > 1) && breakable(turnsText(transfer))],
    ["tensor", [breakable(tensor), ` ${transfer.shape}`, weight ? faint(", the weight ", breakable(weight)) : []]],
    ["layout", [html("code", {}, before), " → ", html("code", {}, after)]],
    ["op", [transfer.op, " in ", layerLink(transfer.layer), whole ? faint(`. It runs whole, as ${whole.reason}.`) : []]],
    ["why", causes.length ? causeList(causes) : faint("No pin leads here.")],
  ];
  const title = html("b", {}, `${rough(transfer.guessed)}${size(transfer.bytes)} ${transfer.title}`);
  return html("div", { class: "transfer" },
    html("p", {}, title, " ", faint(report.meanings[transfer.kind] ?? "")),
    html("dl", {}, facts.filter(([, fact]) => fact).map(([name, fact]) => [html("dt", {}, name), html("dd", {}, fact)])));
}

const transferList = (transfers, first = 5) => list(transfers, transferCard, first);
const transfersOf = (total) => total.transfers.map((at) => plan.transfers[at]);

// The title of a row: a bar for its bytes out of `most`, its name and a detail.
function totalTitle({ name, bytes, guessed }, most, detail) {
  return [
    html("span", { class: "meter" }, bytes ? bar("traffic", bytes / most) : []),
    html("span", { class: "amount" }, bytes ? rough(guessed) + size(bytes) : ""),
    html("span", { class: "words" }, html("span", {}, breakable(name)), " ", detail),
  ];
}

function drawRanking(id, totals, detail) {
  const row = (total) => opening(id, total.name, totalTitle(total, totals[0].bytes, detail(total)), () => transferList(transfersOf(total)));
  show(byId(id), totals.length ? openings(totals, row, ({ name }) => isAsked(id, name), 10) : note("Nothing moves between devices."));
}

const groupDetail = ({ layers, bytes, guessed }) =>
  layers > 1 ? faint(`each of ${count(layers, "layer")}, ${rough(guessed)}${size(layers * bytes)} in all`) : [];
const drawByLayer = () => drawRanking("by-layer", plan.byLayer, groupDetail);
const drawByLine = () => drawRanking("by-line", plan.byLine, ({ line }) => quote(line));
const drawByKind = () => drawRanking("by-kind", plan.byKind, ({ transfers }) => faint(count(transfers.length, "transfer")));
