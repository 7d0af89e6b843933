// Tables of inputs, outputs, weights and tensors.

const TENSOR_COLUMNS = [["name", "name"], ["op"], ["global"], ["layout", "text"], ["first block"], ["from"], ["block", "number"]];
const isWeight = (tensor) => tensor.op === "weight";

// Constants are in no table, and neither is an op without results.
function searchLink(name) {
  const isFound = ({ names }) => names.includes(name);
  return plan.tensors.some(isFound) || plan.transfers.some(isFound) ? link("search", name, breakable(name)) : breakable(name);
}

function unpackTensor([names, op, type, layout, block, origin, lines, bytes, layers]) {
  return { names, op, type, layout, block, origin, lines, bytes, layers };
}

// With `linked`, a name leads to its layer.
function tensorTable(tensors, first, linked = true) {
  const cells = ({ names: [name], op, type, layout, block, origin, lines, bytes, layers }) => [
    linked && layers.length ? layerLink(layers[0], name) : breakable(name),
    op, type, layout, block,
    lines.length ? lines.map((line, at) => [at ? ", " : "", lineLink(line, `line ${line}`)]) : origin,
    bytes === null ? "" : (/[?*]/.test(type) ? mark("memory") : "") + size(bytes),
  ];
  return table(TENSOR_COLUMNS, tensors, cells, first);
}
