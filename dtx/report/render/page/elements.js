// The page's data, and the helpers that build its elements and format its numbers.
// Text from the model only ever becomes text nodes, so it cannot act as markup.

// See view.py for what this holds.
const report = JSON.parse(document.getElementById("data").textContent);
// The entry of `report.signatures` that is shown.
let plan;

const ONE_DECIMAL = new Intl.NumberFormat("en", {
  minimumFractionDigits: 1,
  maximumFractionDigits: 1,
  roundingMode: "halfEven", // As in Python, so that the page and the terminal agree.
  useGrouping: false,
});

const byId = (id) => document.getElementById(id);
const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);
const largest = (numbers) => numbers.reduce((a, b) => Math.max(a, b), 0);

// Sets a node's attributes and appends its children. Those may be nested arrays, and `[]` is none.
function fill(node, attributes, children) {
  for (const [key, value] of Object.entries(attributes)) node.setAttribute(key, value);
  for (const child of children.flat(Infinity)) node.append(child);
  return node;
}

function html(tag, attributes, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

function svg(tag, attributes) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, []);
}

// Replaces a node's children.
function show(node, ...children) {
  node.replaceChildren();
  fill(node, {}, children);
}

function count(number, noun) {
  return `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
}

function withUnit(value, base, units) {
  let power = 0;
  while (value >= base ** (power + 1) && power < units.length - 1) power++;
  const number = power ? ONE_DECIMAL.format(value / base ** power) : Math.round(value);
  return `${number} ${units[power]}`;
}

const size = (bytes) => withUnit(bytes, 1024, ["B", "KiB", "MiB", "GiB", "TiB"]);
const flops = (work) => withUnit(work, 1000, ["FLOP", "kFLOP", "MFLOP", "GFLOP", "TFLOP", "PFLOP"]);

// A figure that depends on a guess has a ~ before it.
const rough = (isGuessed) => (isGuessed ? "~" : "");
const guessMark = (cost) => rough(plan.guesses.some((guess) => guess.affects.includes(cost)));

// The bytes of some transfers together, as text.
function totalSize(transfers) {
  const bytes = sum(transfers.map((transfer) => transfer.bytes));
  return rough(transfers.some((transfer) => transfer.guessed)) + size(bytes);
}

function bar(kind, share) {
  return html("span", { class: `bar ${kind}`, style: `width:${(share || 0) * 99}%` });
}

// A name that may wrap after each slash.
const breakable = (name) => name.split(/(?<=\/)/).map((component) => [component, html("wbr", {})]);
const faint = (...text) => html("span", { class: "faint" }, text);
const note = (...text) => html("p", { class: "faint" }, text);

function focusOn(node) {
  if (node.tabIndex < 0) node.tabIndex = -1;
  node.focus({ preventScroll: true });
}
