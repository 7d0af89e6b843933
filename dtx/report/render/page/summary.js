// The figures at the top, and all that qualifies them: warnings, guesses, ops that run whole and the validation.

const MOODS = { passed: "good", ok: "good", partly: "caution", "not run": "faint" };
const outcome = (tag, word, text = word) => html(tag, { class: MOODS[word] ?? "bad" }, text);

function drawSummary() {
  const figure = (key, value, title, amount, detail) =>
    html("div", { class: "figure" }, link(key, value, title, amount), faint(detail));
  const bold = (text) => html("b", {}, text);
  const held = largest(report.weights);
  const share = report.allWeights ? `${Math.round((100 * held) / report.allWeights)}% of ${size(report.allWeights)}` : "";
  const peak = largest(report.weights.map((bytes, device) => bytes + plan.activations[device]));
  const whole = `${count(plan.fallbacks.length, "op")} ${plan.fallbacks.length === 1 ? "runs" : "run"} whole`;
  const { word, leftOut } = report.validation ?? { word: "not run", leftOut: [] };
  show(byId("summary"),
    figure("largest", "weights", "Weights per device", bold(size(held)), share),
    figure("largest", "activations", "Peak per device", bold(mark("memory") + size(peak)), "weights and activations"),
    figure("at", "traffic", "Traffic per call", bold(mark("traffic") + size(plan.traffic)), mark("collectives") + count(plan.collectives, "collective")),
    figure("at", "devices", "Work per device", bold(mark("work") + flops(largest(plan.flops))), plan.fallbacks.length ? link("at", "whole", whole) : whole),
    figure("at", "validation", "Validation", outcome("b", word), leftOut.length ? `${count(leftOut.length, "result")} not compared` : "against the original"));
  byId("assumed").textContent = plan.assumed;
}

function drawWarnings() {
  const wholeOps = () => report.signatures.filter(({ fallbacks }) => fallbacks.length).map(({ name, fallbacks }) =>
    [" ", html("a", { href: fragment([["at", "whole"]], name) }, `See the ${count(fallbacks.length, "op")} of ${name}.`)]);
  const item = ({ code, message, spec_line: line }) =>
    html("li", {}, line ? [lineLink(line), " ", quote(line), " "] : [], message, code === "fallback" ? wholeOps() : []);
  show(byId("warnings").querySelector("ul"), report.warnings.map(item));
  byId("warnings").hidden = !report.warnings.length;
}

function drawGuesses() {
  const columns = [["line that settles it", "name"], ["spec section"], ["what", "text"], ["affects", "text"]];
  const cells = (guess) => [html("code", {}, guess.line), guess.section, guess.what, guess.affects.join(", ")];
  show(byId("guesses").querySelector("div"), table(columns, plan.guesses, cells, 5));
  byId("guesses").hidden = !plan.guesses.length;
}

function drawWholeOps() {
  const columns = [["node", "name"], ["op"], ["reason", "text"], ["operands"]];
  const cells = ({ node, op, reason, sharded }) => [searchLink(node), op, reason, sharded ? "gathered" : "whole already"];
  show(byId("whole").querySelector("div"), table(columns, plan.fallbacks, cells, 25));
  byId("whole").hidden = !plan.fallbacks.length;
}

function drawValidation() {
  const result = report.validation;
  if (!result) return show(byId("validation"), note("Not run yet. Run dtx validate on this folder."));
  const columns = [["signature"], ["result", "name"], ["error", "number"], ["tolerance", "number"], [""]];
  const cells = ([signature, name, error, tolerance, word]) => [signature, breakable(name), error, tolerance, outcome("span", word)];
  const leftColumns = [["signature"], ["not compared", "name"], ["reason", "text"]];
  show(byId("validation"),
    outcome("p", result.word, result.sentence),
    result.rows.length ? table(columns, result.rows, cells) : [],
    result.notes.map((text) => note(text)),
    result.leftOut.length ? table(leftColumns, result.leftOut, ({ signature, name, reason }) => [signature, breakable(name), reason]) : []);
}
