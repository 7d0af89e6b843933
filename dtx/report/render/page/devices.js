// Draws the pipeline stages, the mesh, and the memory and work of each device.

const MAX_UNMERGED_DEVICES = 8;

function drawStages() {
  byId("stages").hidden = !plan.staging;
  if (!plan.staging) return;
  const { stages, crossings, idle } = plan.staging;
  const mostBytes = largest(stages.map((stage) => stage.weight_bytes + stage.activation_bytes));
  const pipeline = stages.map((stage, index) => [
    index > 0 ? stageBoundary(crossings, index) : [],
    stageCard(stage, index, mostBytes),
  ]);
  byId("idle").textContent = idle;
  show(byId("pipeline"), pipeline);
  show(byId("crossings"), crossingTable(crossings));
}

function stageCard(stage, index, mostBytes) {
  const memoryBars = [
    bar("weights", stage.weight_bytes / mostBytes),
    bar("activations", stage.activation_bytes / mostBytes),
  ];
  const busy = `${plan.staging.timeMark}${Math.round(100 * stage.busy_share)}%`;
  return html(
    "div",
    { class: "stage" },
    html("b", {}, `Stage ${index}`),
    html("div", { class: "track" }, memoryBars),
    `${size(stage.weight_bytes)} + ${guessMark("memory")}${size(stage.activation_bytes)}`,
    html("div", { class: "track" }, bar("busy", stage.busy_share)),
    `${busy} busy, ${guessMark("work")}${flops(stage.flops)}`,
    note(breakable(`Layers: ${stage.layers || "none"}`)),
  );
}

// All traffic across the boundary before a stage, whichever stages it goes from and to.
function stageBoundary(crossings, stage) {
  const forward = crossings.filter(({ source, target }) => source < stage && target >= stage);
  const backward = crossings.filter(({ source, target }) => source >= stage && target < stage);
  return html(
    "div",
    { class: "boundary" },
    forward.length ? html("div", { class: "forward" }, totalSize(forward)) : [],
    backward.length ? html("div", { class: "backward" }, totalSize(backward)) : [],
  );
}

function crossingTable(crossings) {
  const rows = crossings
    .flatMap(({ source, target, tensors }) =>
      tensors.map(([name, bytes]) => ({ source, target, name, bytes })),
    )
    .sort((a, b) => b.bytes - a.bytes);
  if (!rows.length) return note("Nothing passes between stages.");
  const columns = [
    ["tensor", "name"],
    ["from stage", "number"],
    ["to stage", "number"],
    ["in one call", "number"],
  ];

  function cells({ source, target, name, bytes }) {
    const isGuessed = plan.transfers.some(({ tensor, guessed }) => tensor === name && guessed);
    return [searchLink(name), source, target, rough(isGuessed) + size(bytes)];
  }

  return table(columns, rows, cells, 5);
}

// The last axis runs across. A row that is too long wraps, and so do the indices above it.
function drawMesh() {
  const devices = report.weights.length;
  const outerAxes = report.mesh.slice(0, -1);
  const [lastAxis, width] = report.mesh.at(-1);

  function numberRow(className, first) {
    const numbers = Array.from({ length: width }, (_, index) => html("span", {}, first + index));
    return html("div", { class: className }, numbers);
  }

  const header = outerAxes.length ? [faint(lastAxis), numberRow("faint", 0)] : [];
  const rows = Array.from({ length: devices / width }, (_, row) => [
    faint(meshRowTitle(outerAxes, row)),
    numberRow("devices", row * width),
  ]);
  show(byId("mesh"), header, rows);
  byId("mesh").style.setProperty("--digits", String(devices - 1).length);
  byId("axes").textContent =
    `${count(devices, "device")}, numbered row-major. The axis ${lastAxis} runs across.`;
}

// A row's index along each of these axes, as in "data 1, model 0".
function meshRowTitle(axes, row) {
  const indices = [];
  let remaining = row;
  for (const [axis, length] of [...axes].reverse()) {
    indices.unshift(`${axis} ${remaining % length}`);
    remaining = Math.floor(remaining / length);
  }
  return indices.join(", ");
}

// The figures of each device. On a large mesh, consecutive devices with equal ones share an entry.
function deviceRuns() {
  const mergesEqual = report.weights.length > MAX_UNMERGED_DEVICES;
  const runs = [];
  report.weights.forEach((weights, device) => {
    const figures = [weights, plan.activations[device], plan.flops[device], plan.sent[device]];
    const previous = runs.at(-1);
    if (mergesEqual && String(previous?.figures) === String(figures)) previous.last = device;
    else runs.push({ first: device, last: device, figures });
  });
  return runs;
}

function drawMemory() {
  const runs = deviceRuns();
  const mostBytes = largest(runs.map(({ figures: [weights, live] }) => weights + live));
  const numbers = ([weights, live, work, sent]) => [
    size(weights),
    guessMark("memory") + size(live),
    guessMark("memory") + size(weights + live),
    guessMark("work") + flops(work),
    guessMark("traffic") + size(sent),
  ];

  function cells({ first, last, figures }) {
    const [weights, live] = figures;
    const bars = [bar("weights", weights / mostBytes), bar("activations", live / mostBytes)];
    return [first === last ? first : `${first}–${last}`, bars, ...numbers(figures)];
  }

  const titles = ["weights", "activations", "total", "work", "sent"];
  const columns = [["device"], ["", "bars"], ...titles.map((title) => [title, "number"])];
  const sums = [report.weights, plan.activations, plan.flops, plan.sent].map(sum);
  const lastRow = report.weights.length > 1 ? ["together", [], ...numbers(sums)] : null;
  byId("fullest").textContent = plan.fullestNote;
  show(byId("memory"), table(columns, runs, cells, 8, lastRow));
}

// A device's weights, each with the bytes that it takes there.
function weightsOn({ title, weights }, firstCount) {
  if (!weights.length) return note(`There are no weights on ${title}.`);
  const byName = new Map(plan.tensors.filter(isWeight).map((weight) => [weight.names[0], weight]));
  const blocks = weights.map(([name, bytes]) => ({ ...byName.get(name), bytes }));
  return [note(`The weights on ${title}:`), tensorTable(blocks, firstCount)];
}

function largestActivations() {
  function card({ tensor, bytes, causes }) {
    const amount = html("b", {}, guessMark("memory") + size(bytes));
    const heading = html("p", {}, amount, " ", searchLink(tensor));
    return html("div", { class: "transfer" }, heading, causeList(causes));
  }

  const cards = plan.atPeak.filter(({ bytes }) => bytes).map(card);
  if (!cards.length) return note(`There are no activations on ${plan.atPeakOn}.`);
  return [note(`The largest activations at the peak of ${plan.atPeakOn}:`), cards];
}

function drawLargest() {
  const row = (value, title, drawBody) => expandableRow("largest", value, title, drawBody);
  const mostWeights = () => weightsOn(report.heaviest, 10);
  const atPeak = () => [
    html("p", {}, plan.fullestNote),
    weightsOn(plan.fullest, 3),
    largestActivations(),
    plan.overheadNotes.map((text) => note(text)),
  ];
  show(
    byId("largest"),
    row("weights", "The device with the most weights", mostWeights),
    row("activations", "The fullest device at its peak", atPeak),
  );
}
