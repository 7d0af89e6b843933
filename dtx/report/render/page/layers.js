// "Where data moves": a row for each layer, in the order of the run. An arc joins a layer to each one that it feeds.

const FEW_LAYERS = 24;
const FIRST_ROWS = 60;
const hasFewLayers = () => plan.layers.length <= FEW_LAYERS;
let rowOfLayer = [];

function layerBody(at) {
  const own = plan.tensors.filter((tensor) => tensor.layers.includes(at));
  const transfers = transfersOf(plan.layers[at]);
  return [
    transfers.length ? transferList(transfers) : note("Nothing moves here."),
    own.length ? tensorTable([...own.filter(isWeight), ...own.filter((tensor) => !isWeight(tensor))], 15, false) : [],
  ];
}

function drawLayers() {
  const most = largest(plan.layers.map((layer) => layer.bytes));
  const isLayerAsked = (at) => isAsked("layer", plan.layers[at].name);
  const layerRow = (at) => {
    const layer = plan.layers[at];
    const kinds = html("span", { class: "kinds" }, [...new Set(transfersOf(layer).map((each) => each.title))].join("; "));
    const row = opening("layer", layer.name, totalTitle(layer, most, kinds), () => layerBody(at));
    return fill(row, { class: layer.bytes ? "moves" : "quiet" }, []);
  };
  const runRow = (run) => {
    const first = plan.layers[run[0]];
    const title = totalTitle(first, most, `and ${count(run.length - 1, "more layer")}`);
    const row = opening("layers-from", first.name, title, () => openings(run, layerRow, isLayerAsked, FIRST_ROWS), run.some(isLayerAsked));
    return fill(row, { class: "quiet" }, []);
  };
  const runs = [];
  rowOfLayer = plan.layers.map((layer, at) => {
    if (!byId("every-layer").checked && at && !layer.bytes && !plan.layers[at - 1].bytes) runs.at(-1).push(at);
    else runs.push([at]);
    return runs.length - 1;
  });
  const isWanted = (run) => run.some(isLayerAsked) || isAsked("layers-from", plan.layers[run[0]].name);
  show(byId("graph").lastChild, openings(runs, (run) => (run.length > 1 ? runRow(run) : layerRow(run[0])), isWanted, FIRST_ROWS));
  drawArcs();
}

// Rows wrap and open, so the arcs follow where they really are. The picture is 100 units wide, with the rows at its right.
function drawArcs() {
  const [picture, rows] = byId("graph").children;
  const heights = [...rows.firstChild.children].map((row) => row.offsetTop + 13);
  const pairs = plan.edges.map((edge) => edge.map((layer) => rowOfLayer[layer]));
  const arcs = pairs.filter(([a, b]) => a !== b && Math.max(a, b) < heights.length).map(([a, b]) => {
    const bend = 100 - (b === a + 1 ? 0 : Math.min(130, 20 * Math.sqrt(Math.abs(b - a))));
    return `M100 ${heights[a]}C${bend} ${heights[a]} ${bend} ${heights[b]} 100 ${heights[b]}`;
  });
  picture.setAttribute("viewBox", `0 0 100 ${rows.offsetHeight}`);
  show(picture, svg("path", { d: [...new Set(arcs)].join("") }));
}
