// Draws the view that the address asks for, and keeps the two in step.

const SECTIONS = ["Traffic", "Layers", "Devices", "Validation", "Search"];

function drawView() {
  const named = (name) => report.signatures.find((each) => each.name === name);
  plan = named(asked.get("signature")) ?? named("serving_default") ?? report.signatures[0];
  byId("signature").selectedIndex = report.signatures.indexOf(plan);
  byId("search").value = asked.get("search") ?? "";
  byId("every-layer").checked = asked.has("every-layer") ? isAsked("every-layer", "yes") : hasFewLayers();
  show(document.querySelector("nav"), SECTIONS.map((title) => link("at", title.toLowerCase(), title)));
  for (const draw of [drawSummary, drawWarnings, drawGuesses, drawStages, drawRankings, drawLayers, drawMemory, drawLargest, drawWholeOps, drawSearch]) draw();
}

function followAddress(scrolls) {
  asked = new URLSearchParams(location.hash.slice(1));
  drawView();
  arrive(scrolls);
  history.replaceState({}, "");
}

function start() {
  for (const each of report.signatures) each.tensors = each.tensors.map(unpackTensor);
  document.title = byId("model").textContent = `${report.model} on ${report.meshText}`;
  show(byId("signature"), report.signatures.map(({ name }) => html("option", {}, name)));
  byId("signature").addEventListener("change", ({ target }) => {
    asked.set("signature", report.signatures[target.selectedIndex].name);
    drawView();
    record(target);
  });
  byId("every-layer").addEventListener("change", ({ target }) => {
    drawLayers();
    record(target);
  });
  byId("search").addEventListener("input", searchAgain);
  // Only a step back or forward has a state, and then the browser returns to where the reader was.
  window.addEventListener("popstate", ({ state }) => followAddress(!state));
  // A link to the present address is no step at all.
  document.addEventListener("click", ({ target }) => target.closest("a")?.hash === location.hash && arrive(true));
  drawMesh();
  drawValidation();
  followAddress(true);
  new ResizeObserver(drawArcs).observe(byId("graph"));
}

start();
