// Starts the page: draws the view that the URL asks for, and keeps the two in step.

// Each function that draws a section, followed by the URL parameters that the section depends on.
// All of them also depend on the signature, and on the lengths of lists.
const SECTIONS = [
  [drawSummary],
  [drawWarnings],
  [drawGuesses],
  [drawStages],
  [drawTiles],
  [drawMemory],
  [drawFallbacks],
  [drawValidation],
  [drawByLayer, "by-layer"],
  [drawByLine, "by-line"],
  [drawByKind, "by-kind"],
  [drawLayers, "layer", "layers-from", "every-layer"],
  [drawLargest, "largest"],
  [drawSearch, "search"],
  [drawNavigation], // last, since it leaves out the sections that the others hide
];

function drawNavigation() {
  const sections = [...document.querySelectorAll("section[data-title]:not([hidden])")];
  const links = sections.map(({ dataset }) => link("at", dataset.value, dataset.title));
  show(document.querySelector("nav"), links);
  byId("signature").selectedIndex = report.signatures.indexOf(plan);
}

// Only the sections that change are drawn again, so that the others keep their length and focus.
function drawView(newParams) {
  const oldParams = params;
  const oldPlan = plan;
  const named = (name) => report.signatures.find((signature) => signature.name === name);
  params = newParams;
  plan = named(params.get("signature")) ?? named("serving_default") ?? report.signatures[0];

  byId("search").value = params.get("search") ?? "";
  byId("every-layer").checked = params.has("every-layer")
    ? hasParam("every-layer", "yes")
    : hasFewLayers();
  const hasChanged = (key) =>
    String(oldParams.getAll(key).sort()) !== String(newParams.getAll(key).sort());
  for (const [draw, ...keys] of SECTIONS) {
    if (plan !== oldPlan || [LENGTH, ...keys].some(hasChanged)) draw();
  }
  restoreListLengths(params.getAll(LENGTH));
}

function followAddress(shouldScroll) {
  drawView(parseFragment(location.hash));
  goToTarget(shouldScroll);
  if (!history.state) history.replaceState({}, "");
}

function onClick(event) {
  const anchor = event.target.closest("a");
  const opensElsewhere = event.ctrlKey || event.metaKey || event.shiftKey;
  if (!anchor || opensElsewhere) return;
  event.preventDefault();
  recordLink(anchor);
  followAddress(true);
}

function start() {
  for (const signature of report.signatures) {
    signature.tensors = signature.tensors.map(unpackTensor);
  }
  const title = `${report.model} on ${report.meshText}`;
  document.title = title;
  byId("model").textContent = title;
  const options = report.signatures.map(({ name }) => html("option", {}, name));
  show(byId("signature"), options);

  byId("signature").addEventListener("change", ({ target }) => {
    params.set("signature", report.signatures[target.selectedIndex].name);
    drawView(params);
    recordView(target);
  });
  byId("every-layer").addEventListener("change", ({ target }) => {
    drawLayers();
    recordView(target);
  });
  byId("search").addEventListener("input", onSearchInput);
  // Only a step back or forward has a state, and then the browser restores the scroll position.
  window.addEventListener("popstate", ({ state }) => followAddress(!state));
  document.addEventListener("click", onClick);

  drawMesh();
  followAddress(true);
  new ResizeObserver(drawArcs).observe(byId("graph"));
}

start();
