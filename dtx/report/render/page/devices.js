// The stages, the mesh, and what each device holds.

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
    note(breakable(`Layers: ${stage.layers || "none"}`)));
  const passing = (found, direction) => (found.length ? html("div", { class: direction }, moved(found)) : []);
  const cut = (at) => html("div", { class: "cut" },
    passing(crossings.filter((each) => each.source < at && each.target >= at), "forward"),
    passing(crossings.filter((each) => each.source >= at && each.target < at), "backward"));
  byId("idle").textContent = idle;
  show(byId("pipeline"), stages.map((stage, at) => [at ? cut(at) : [], card(stage, at)]));
  const rows = crossings
    .flatMap((each) => each.tensors.map(([name, bytes]) => ({ ...each, name, bytes })))
    .sort((a, b) => b.bytes - a.bytes);
  const columns = [["tensor", "name"], ["from stage", "number"], ["to stage", "number"], ["in one call", "number"]];
  const isGuessed = (name) => plan.transfers.some(({ tensor, guessed }) => tensor === name && guessed);
  const cells = ({ source, target, name, bytes }) => [searchLink(name), source, target, rough(isGuessed(name)) + size(bytes)];
  show(byId("crossings"), rows.length ? table(columns, rows, cells, 5) : note("Nothing passes between stages."));
}

// A row that is too long wraps, and so do the indices above it.
function drawMesh() {
  const [outer, [lastAxis, width]] = [report.mesh.slice(0, -1), report.mesh.at(-1)];
  const places = (row) =>
    outer.reduceRight(([rest, names], [axis, length]) => [Math.floor(rest / length), [`${axis} ${rest % length}`, ...names]], [row, []])[1];
  const across = (kind, first) => html("div", { class: kind }, Array.from({ length: width }, (_, at) => html("span", {}, first + at)));
  const rows = Array.from({ length: report.weights.length / width }, (_, row) => [faint(places(row).join(", ")), across("devices", row * width)]);
  show(byId("mesh"), outer.length ? [faint(lastAxis), across("faint", 0)] : [], rows);
  byId("mesh").style.setProperty("--digits", String(report.weights.length - 1).length);
  byId("axes").textContent = `${count(report.weights.length, "device")}, numbered row-major. The axis ${lastAxis} runs across.`;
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
  const cells = ({ first, last, figures: [weights, live, work, sent] }) => [
    first === last ? first : `${first}–${last}`,
    [bar("weights", weights / most), bar("activations", live / most)],
    size(weights), mark("memory") + size(live), mark("work") + flops(work), mark("traffic") + size(sent),
  ];
  const numbers = ["weights", "activations", "work", "sent"].map((title) => [title, "number"]);
  show(byId("memory"), table([["device"], ["", "bars"], ...numbers], runs, cells, 8));
}

function drawLargest() {
  const weights = () => plan.tensors.filter(isWeight).sort((a, b) => b.bytes - a.bytes);
  const live = ({ tensor, bytes, causes }) => html("div", { class: "transfer" },
    html("p", {}, html("b", {}, mark("memory") + size(bytes)), " ", searchLink(tensor)), causeList(causes));
  show(byId("largest"),
    opening("largest", "weights", "The largest blocks of weights", () => (report.allWeights ? tensorTable(weights(), 10) : note("The model has no weights."))),
    opening("largest", "activations", "The largest activations at the peak", () => plan.atPeak.filter(({ bytes }) => bytes).map(live)));
}
