// Draws transfers, each with the spec lines behind it, and the rankings of traffic that list them.

// A line of the spec as the file has it, without the padding that aligns its comment.
function quote(line) {
  const text = report.quotes[line];
  return text ? html("code", {}, text.replace(/(?<=\S) {3,}/g, "  ")) : [];
}

function lineLink(line, text = `${report.specName}:${line}`) {
  return link("search", `line ${line}`, text);
}

function layerLink(index, text = plan.layers[index].name) {
  return link("layer", plan.layers[index].name, breakable(text));
}

function causeList(causes) {
  return causes.map(({ line, source, action }) =>
    html("p", {}, line ? lineLink(line) : source, " ", quote(line), " ", faint(breakable(action))),
  );
}

function iterationsText({ bytes, iterations, loop, sizeGuessed, iterationsGuessed }) {
  const each = rough(sizeGuessed) + size(bytes / iterations);
  const times = rough(iterationsGuessed) + count(iterations, "iteration");
  return `${each} an iteration × ${times} of ${loop ?? "a loop"}`;
}

function transferCard(transfer) {
  const { tensor, weight, before, after, causes } = transfer;
  const fallback = plan.fallbacks.find(({ node }) => node === transfer.node);
  const weightNote = weight ? faint(", the weight ", breakable(weight)) : [];
  const fallbackNote = fallback ? faint(`. It runs replicated, as ${fallback.reason}.`) : [];
  const isInLoop = transfer.loop || transfer.iterations > 1;
  const fact = (name, ...content) => [html("dt", {}, name), html("dd", {}, content)];
  const facts = [
    isInLoop ? fact("loop", breakable(iterationsText(transfer))) : [],
    fact("tensor", breakable(tensor), ` ${transfer.shape}`, weightNote),
    fact("layout", html("code", {}, before), " → ", html("code", {}, after)),
    fact("op", transfer.op, " in ", layerLink(transfer.layer), fallbackNote),
    fact("why", causes.length ? causeList(causes) : faint("No pin leads here.")),
  ];
  const title = html("b", {}, `${totalSize([transfer])} ${transfer.title}`);
  const heading = html("p", {}, title, " ", faint(report.meanings[transfer.kind] ?? ""));
  return html("div", { class: "transfer" }, heading, html("dl", {}, facts));
}

const transferList = (transfers, firstCount = 5) => list(transfers, transferCard, firstCount);

// A total is a named sum of transfers, such as those of one layer or one spec line.
const transfersOf = (total) => total.transfers.map((index) => plan.transfers[index]);

// The title of a total's row: a bar for its bytes out of `mostBytes`, its name and a detail.
function totalTitle({ name, bytes, guessed }, mostBytes, detail) {
  return [
    html("span", { class: "share" }, bytes ? bar("traffic", bytes / mostBytes) : []),
    html("span", { class: "amount" }, bytes ? rough(guessed) + size(bytes) : ""),
    html("span", { class: "words" }, html("span", {}, breakable(name)), " ", detail),
  ];
}

// `totals` has the largest first. `id` is both the element's id and the key of its parameters.
function drawRanking(id, totals, detailOf) {
  if (!totals.length) {
    show(byId(id), note("Nothing moves between devices."));
    return;
  }

  function row(total) {
    const title = totalTitle(total, totals[0].bytes, detailOf(total));
    return expandableRow(id, total.name, title, () => transferList(transfersOf(total)));
  }

  const isRequested = (total) => hasParam(id, total.name);
  show(byId(id), expandableList(totals, row, isRequested, 10));
}

function drawByLayer() {
  drawRanking("by-layer", plan.byLayer, ({ layers, bytes, guessed }) => {
    if (layers === 1) return [];
    const inAll = rough(guessed) + size(layers * bytes);
    return faint(`each of ${count(layers, "layer")}, ${inAll} in all`);
  });
}

function drawByLine() {
  drawRanking("by-line", plan.byLine, (total) => quote(total.line));
}

function drawByKind() {
  drawRanking("by-kind", plan.byKind, (total) => faint(count(total.transfers.length, "transfer")));
}
