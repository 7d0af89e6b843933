// Draws the figures at the top, and what qualifies them: warnings, guesses, the ops that run
// replicated, and the validation.

// The CSS class for each outcome of a validation. Any other outcome is "bad".
const OUTCOME_CLASSES = { passed: "good", ok: "good", partly: "caution", "not run": "faint" };

function outcome(tag, word, text = word) {
  return html(tag, { class: OUTCOME_CLASSES[word] ?? "bad" }, text);
}

function figure({ target: [key, value], title, amount, detail }) {
  return html("div", { class: "figure" }, link(key, value, title, amount), faint(detail));
}

function fallbackSummary() {
  const number = plan.fallbacks.length;
  const text = `${count(number, "op")} ${number === 1 ? "runs" : "run"} replicated`;
  return number ? link("at", "whole", text) : text;
}

function drawSummary() {
  const bold = (text) => html("b", {}, text);
  const weights = largest(report.weights);
  const weightPercent = Math.round((100 * weights) / report.allWeights);
  const peak = report.weights[plan.fullest.index] + plan.activations[plan.fullest.index];
  const { word, leftOut } = report.validation ?? { word: "not run", leftOut: [] };
  const notCompared = `${count(leftOut.length, "result")} not compared`;
  const figures = [
    {
      target: ["largest", "weights"],
      title: "Weights per device",
      amount: bold(size(weights)),
      detail: report.allWeights ? `${weightPercent}% of ${size(report.allWeights)}` : "",
    },
    {
      target: ["largest", "activations"],
      title: "Peak per device",
      amount: bold(guessMark("memory") + size(peak)),
      detail: `on device ${plan.fullest.index}, with its weights`,
    },
    {
      target: ["at", "traffic"],
      title: "Traffic per call",
      amount: bold(guessMark("traffic") + size(plan.traffic)),
      detail: guessMark("collectives") + count(plan.collectives, "collective"),
    },
    {
      target: ["at", "devices"],
      title: "Work per device",
      amount: bold(guessMark("work") + flops(largest(plan.flops))),
      detail: fallbackSummary(),
    },
    {
      target: ["at", "validation"],
      title: "Validation",
      amount: outcome("b", word),
      detail: leftOut.length ? notCompared : "against the original",
    },
  ];
  show(byId("summary"), figures.map(figure));
  byId("assumed").textContent = plan.assumed;
}

// A link to the fallbacks of each signature that has some.
function fallbackLinks() {
  const signatures = report.signatures.filter(({ fallbacks }) => fallbacks.length);
  return signatures.map(({ name, fallbacks }) => {
    const href = toFragment([["at", "whole"]], name);
    return [" ", html("a", { href }, `See the ${count(fallbacks.length, "op")} of ${name}.`)];
  });
}

function drawWarnings() {
  const items = report.warnings.map(({ code, message, spec_line: line }) => {
    const source = line ? [lineLink(line), " ", quote(line), " "] : [];
    return html("li", {}, source, message, code === "fallback" ? fallbackLinks() : []);
  });
  show(byId("warnings").querySelector("ul"), items);
  byId("warnings").hidden = !items.length;
}

function drawGuesses() {
  const columns = [["spec entry", "name"], ["spec section"], ["what", "text"], ["affects", "text"]];
  const cells = ({ line, section, what, affects }) => [
    html("code", {}, line),
    section,
    what,
    affects.join(", "),
  ];
  show(byId("guesses").querySelector("div"), table(columns, plan.guesses, cells, 5));
  byId("guesses").hidden = !plan.guesses.length;
}

function drawFallbacks() {
  const columns = [["node", "name"], ["op"], ["reason", "text"], ["operands"]];
  const cells = ({ node, op, reason, sharded }) => [
    searchLink(node),
    op,
    reason,
    sharded ? "gathered" : "already replicated",
  ];
  show(byId("fallbacks").querySelector("div"), table(columns, plan.fallbacks, cells, 25));
  byId("fallbacks").hidden = !plan.fallbacks.length;
}

function resultTable(rows) {
  const columns = [
    ["signature"],
    ["result", "name"],
    ["error", "number"],
    ["tolerance", "number"],
    [""],
  ];
  return table(columns, rows, ([signature, name, error, tolerance, word]) => [
    signature,
    breakable(name),
    error,
    tolerance,
    outcome("span", word),
  ]);
}

function notComparedTable(entries) {
  const columns = [["signature"], ["not compared", "name"], ["reason", "text"]];
  const cells = ({ signature, name, reason }) => [signature, breakable(name), reason];
  return table(columns, entries, cells);
}

function drawValidation() {
  const result = report.validation;
  if (!result) {
    show(byId("validation"), note("Not run yet. Run dtx validate on this folder."));
    return;
  }
  show(
    byId("validation"),
    outcome("p", result.word, result.sentence),
    result.rows.length ? resultTable(result.rows) : [],
    result.notes.map((text) => note(text)),
    result.leftOut.length ? notComparedTable(result.leftOut) : [],
  );
}
