// Draws tables of inputs, outputs, weights and intermediate tensors.

const TENSOR_COLUMNS = [
  ["name", "name"],
  ["op"],
  ["global"],
  ["layout", "text"],
  ["per device"],
  ["from"],
  ["size", "number"],
];

const isWeight = (tensor) => tensor.op === "weight";

// The data has each tensor as a list without keys, to keep the page small.
function unpackTensor([names, op, type, layout, block, origin, lines, bytes, layers]) {
  return { names, op, type, layout, block, origin, lines, bytes, layers };
}

// A link that searches for a name, or plain text if the search would find nothing. Constants are
// in no table, and neither is an op without results.
function searchLink(name) {
  const hasName = ({ names }) => names.includes(name);
  const isListed = plan.tensors.some(hasName) || plan.transfers.some(hasName);
  return isListed ? link("search", name, breakable(name)) : breakable(name);
}

function originCell({ lines, origin }) {
  if (!lines.length) return origin;
  return lines.map((line, index) => [index ? ", " : "", lineLink(line, `line ${line}`)]);
}

function blockSizeCell({ bytes, type }) {
  if (bytes === null) return "";
  const hasDynamicShape = /[?*]/.test(type);
  return (hasDynamicShape ? guessMark("memory") : "") + size(bytes);
}

function tensorTable(tensors, firstCount, linksToLayers = true) {
  function cells(tensor) {
    const { names, op, type, layout, block, layers } = tensor;
    const isLinked = linksToLayers && layers.length;
    const name = isLinked ? layerLink(layers[0], names[0]) : breakable(names[0]);
    return [name, op, type, layout, block, originCell(tensor), blockSizeCell(tensor)];
  }

  return table(TENSOR_COLUMNS, tensors, cells, firstCount);
}
