// Draws "Where data moves": a row for each layer, in the order in which they run, and an arc from
// each layer to each one that it feeds. Layers are referred to by their index in `plan.layers`.

const FEW_LAYERS = 24;
const FIRST_ROWS = 60;
const ROW_CENTRE = 13; // In pixels from the top of a row.

// The index of the row that shows each layer.
let rowOfLayer = [];

// With few layers, each has a row of its own by default.
const hasFewLayers = () => plan.layers.length <= FEW_LAYERS;
const isLayerRequested = (layer) => hasParam("layer", plan.layers[layer].name);

function layerBody(layer) {
  const transfers = transfersOf(plan.layers[layer]);
  const tensors = plan.tensors.filter((tensor) => tensor.layers.includes(layer));
  const weightsFirst = [...tensors.filter(isWeight), ...tensors.filter((row) => !isWeight(row))];
  return [
    transfers.length ? transferList(transfers) : note("Nothing moves here."),
    tensors.length ? tensorTable(weightsFirst, 15, false) : [],
  ];
}

function layerRow(layer, mostBytes) {
  const total = plan.layers[layer];
  const kinds = new Set(transfersOf(total).map((transfer) => transfer.title));
  const detail = html("span", { class: "kinds" }, [...kinds].join("; "));
  const title = totalTitle(total, mostBytes, detail);
  const row = expandableRow("layer", total.name, title, () => layerBody(layer));
  row.className = total.bytes ? "moves" : "quiet";
  return row;
}

// One row for a run of layers without traffic, which opens to a row for each.
function runRow(run, mostBytes) {
  const first = plan.layers[run[0]];
  const title = totalTitle(first, mostBytes, `and ${count(run.length - 1, "more layer")}`);
  const drawBody = () =>
    expandableList(run, (layer) => layerRow(layer, mostBytes), isLayerRequested, FIRST_ROWS);
  const row = expandableRow("layers-from", first.name, title, drawBody, run.some(isLayerRequested));
  row.className = "quiet";
  return row;
}

// Divides the layers into runs that share a row: consecutive ones without traffic, if so chosen.
function layerRuns() {
  const mergesQuietLayers = !byId("every-layer").checked;
  const runs = [];
  plan.layers.forEach(({ bytes }, layer) => {
    const continuesQuietRun = layer > 0 && !bytes && !plan.layers[layer - 1].bytes;
    if (mergesQuietLayers && continuesQuietRun) runs.at(-1).push(layer);
    else runs.push([layer]);
  });
  return runs;
}

function drawLayers() {
  const mostBytes = largest(plan.layers.map((layer) => layer.bytes));
  const runs = layerRuns();
  rowOfLayer = runs.flatMap((run, row) => run.map(() => row));
  const drawRow = (run) => (run.length > 1 ? runRow(run, mostBytes) : layerRow(run[0], mostBytes));
  const isRequested = (run) =>
    run.some(isLayerRequested) || hasParam("layers-from", plan.layers[run[0]].name);
  show(byId("graph").lastElementChild, expandableList(runs, drawRow, isRequested, FIRST_ROWS));
  drawArcs();
}

// Rows can wrap and open, so the arcs are drawn from their actual positions. The picture is 100
// units wide, and the rows are at its right edge.
function drawArcs() {
  const [picture, rows] = byId("graph").children;
  const centres = [...rows.firstChild.children].map((row) => row.offsetTop + ROW_CENTRE);
  const arcs = new Set();
  for (const edge of plan.edges) {
    const [from, to] = edge.map((layer) => rowOfLayer[layer]);
    const areBothShown = Math.max(from, to) < centres.length;
    if (from === to || !areBothShown) continue;
    // A straight line leads to the next row. Longer arcs bulge further to the left.
    const bulge = to === from + 1 ? 0 : Math.min(130, 20 * Math.sqrt(Math.abs(to - from)));
    const x = 100 - bulge;
    arcs.add(`M100 ${centres[from]}C${x} ${centres[from]} ${x} ${centres[to]} 100 ${centres[to]}`);
  }
  picture.setAttribute("viewBox", `0 0 100 ${rows.offsetHeight}`);
  show(picture, svg("path", { d: [...arcs].join("") }));
}
