// Draws the view that the address asks for, and keeps the two in step.

const SECTIONS = ["Traffic", "Layers", "Devices", "Validation", "Search"];
// Each part of the page, and the keys of the address that it follows beside the signature.
const PARTS = [
  [drawNavigation], [drawSummary], [drawWarnings], [drawGuesses], [drawStages], [drawMemory], [drawWholeOps],
  [drawByLayer, "by-layer"], [drawByLine, "by-line"], [drawByKind, "by-kind"],
  [drawLayers, "layer", "layers-from", "every-layer"], [drawLargest, "largest"], [drawSearch, "search"],
];

function drawNavigation() {
  byId("signature").selectedIndex = report.signatures.indexOf(plan);
  show(document.querySelector("nav"), SECTIONS.map((title) => link("at", title.toLowerCase(), title)));
}

// Only what differs is drawn again, so that the rest keeps its length and its focus.
function drawView(wanted) {
  const named = (name) => report.signatures.find((each) => each.name === name);
  const [earlier, shown] = [asked, plan];
  const differs = (key) => String(earlier.getAll(key).sort()) !== String(wanted.getAll(key).sort());
  asked = wanted;
  plan = named(asked.get("signature")) ?? named("serving_default") ?? report.signatures[0];
  byId("search").value = asked.get("search") ?? "";
  byId("every-layer").checked = asked.has("every-layer") ? isAsked("every-layer", "yes") : hasFewLayers();
  for (const [draw, ...keys] of PARTS) if (plan !== shown || keys.some(differs)) draw();
}

function followAddress(scrolls) {
  drawView(partsOf(location.hash));
  arrive(scrolls);
  if (!history.state) history.replaceState({}, "");
}

function followLink(event) {
  const anchor = event.target.closest("a");
  if (!anchor || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  recordLink(anchor);
  followAddress(true);
}

function start() {
  for (const each of report.signatures) each.tensors = each.tensors.map(unpackTensor);
  document.title = byId("model").textContent = `${report.model} on ${report.meshText}`;
  show(byId("signature"), report.signatures.map(({ name }) => html("option", {}, name)));
  byId("signature").addEventListener("change", ({ target }) => {
    asked.set("signature", report.signatures[target.selectedIndex].name);
    drawView(asked);
    record(target);
  });
  byId("every-layer").addEventListener("change", ({ target }) => {
    drawLayers();
    record(target);
  });
  byId("search").addEventListener("input", searchAgain);
  // Only a step back or forward has a state, and then the browser returns to where the reader was.
  window.addEventListener("popstate", ({ state }) => followAddress(!state));
  document.addEventListener("click", followLink);
  drawMesh();
  drawValidation();
  followAddress(true);
  new ResizeObserver(drawArcs).observe(byId("graph"));
}

start();
