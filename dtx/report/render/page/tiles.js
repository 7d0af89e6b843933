// Draws how each tiled input is divided, the loops over tiles, and the ops that run in one piece.

const PICTURE_WIDTH = 240;
const PICTURE_HEIGHT = 140;
const MAX_GRID_LINES = 48; // Any more would blur.

// One dimension of a picture that is `length` pixels long: its grid lines, and a tile in the middle.
function tileScale({ size: indices, axes, tiles, margin }, length) {
  const mesh = new Map(report.mesh);
  const blocks = axes.reduce((product, axis) => product * mesh.get(axis), 1);
  const parts = Math.max(Math.min(blocks * tiles, indices), 1);
  const step = length / parts;
  const start = Math.floor((parts - 1) / 2) * step;
  const reach = (margin * length) / Math.max(indices, 1);
  const drawn = parts > MAX_GRID_LINES ? 0 : parts - 1;
  return {
    lines: Array.from({ length: drawn }, (_, index) => (index + 1) * step),
    tile: [start, start + step],
    withMargins: [Math.max(start - reach, 0), Math.min(start + step + reach, length)],
  };
}

function tilePicture({ input, dims }) {
  const undivided = { size: 1, axes: [], tiles: 1, margin: 0 };
  const [down, across] = dims.length > 1 ? dims : [undivided, dims[0]];
  const rows = tileScale(down, PICTURE_HEIGHT);
  const columns = tileScale(across, PICTURE_WIDTH);
  const box = (kind, [left, right], [top, bottom]) =>
    svg("rect", { class: kind, x: left, y: top, width: right - left, height: bottom - top });
  const grid = [
    ...rows.lines.map((y) => `M0 ${y}H${PICTURE_WIDTH}`),
    ...columns.lines.map((x) => `M${x} 0V${PICTURE_HEIGHT}`),
  ];
  const shapes = [
    box("input", [0, PICTURE_WIDTH], [0, PICTURE_HEIGHT]),
    box("margins", columns.withMargins, rows.withMargins),
    box("tile", columns.tile, rows.tile),
    svg("path", { d: grid.join("") }),
  ];
  const attributes = { width: PICTURE_WIDTH, height: PICTURE_HEIGHT, "aria-hidden": true };

  function describe({ dim, size: indices, axes, tiles, margin }) {
    const perDevice = axes.length ? " on each device" : "";
    const margins = margin ? `, with margins of ${margin}` : "";
    return note(`Dimension ${dim}: ${indices} in ${count(tiles, "tile")}${perDevice}${margins}`);
  }

  const tiled = dims.filter(({ tiles }) => tiles > 1);
  const caption = html("figcaption", {}, searchLink(input), tiled.map(describe));
  return html("figure", {}, fill(svg("svg", attributes), {}, shapes), caption);
}

function tileLoopTable(loops) {
  const columns = [
    ["tiles", "number"],
    ["ops", "number"],
    ["tile"],
    ["margins"],
    ["of", "name"],
    ["gives", "name"],
  ];
  const cells = ({ tiles, ops, tile, margins, of: read, gives }) => [
    tiles,
    ops,
    tile,
    margins,
    searchLink(read),
    searchLink(gives),
  ];
  return table(columns, loops, cells, 10);
}

function untiledTable(ops) {
  const columns = [["runs in one piece", "name"], ["op"], ["reason", "text"], ["size", "number"]];
  const cells = ({ node, op, reason, bytes }) => [
    searchLink(node),
    op,
    reason,
    guessMark("memory") + size(bytes),
  ];
  return table(columns, ops, cells, 10);
}

function drawTiles() {
  const tiling = plan.tiling;
  byId("tiles").hidden = !tiling;
  if (!tiling) return;
  show(
    byId("tiles").querySelector("div"),
    html("p", {}, tiling.note),
    tiling.pictures.map(tilePicture),
    tiling.loops.length ? tileLoopTable(tiling.loops) : [],
    tiling.untiled.length ? untiledTable(tiling.untiled) : [],
  );
}
