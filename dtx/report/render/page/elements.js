// The page's data, and what all its parts are made of. Text from the model enters only as text nodes.

const report = JSON.parse(document.getElementById("data").textContent);
const ONE_DECIMAL = new Intl.NumberFormat("en", { minimumFractionDigits: 1, maximumFractionDigits: 1, roundingMode: "halfEven", useGrouping: false });
const MORE_AT_ONCE = 200;
let plan; // the signature that is shown

const byId = (id) => document.getElementById(id);
const largest = (numbers) => numbers.reduce((a, b) => Math.max(a, b), 0);
const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

function fill(node, attributes, children) {
  for (const [key, value] of Object.entries(attributes)) node.setAttribute(key, value);
  for (const child of children.flat(Infinity)) node.append(child);
  return node;
}
const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes) => fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, []);

function show(node, ...children) {
  node.replaceChildren();
  fill(node, {}, children);
}

function scaled(value, base, units) {
  let power = 0;
  while (value >= base ** (power + 1) && power < units.length - 1) power++;
  return `${power ? ONE_DECIMAL.format(value / base ** power) : Math.round(value)} ${units[power]}`;
}
const size = (bytes) => scaled(bytes, 1024, ["B", "KiB", "MiB", "GiB", "TiB"]);
const flops = (total) => scaled(total, 1000, ["FLOP", "kFLOP", "MFLOP", "GFLOP", "TFLOP", "PFLOP"]);
const rough = (isGuessed) => (isGuessed ? "~" : "");
const moved = (parts) => rough(parts.some((each) => each.guessed)) + size(parts.reduce((sum, each) => sum + each.bytes, 0));
const mark = (cost) => rough(plan.guesses.some((guess) => guess.affects.includes(cost)));
const bar = (kind, share) => html("span", { class: `bar ${kind}`, style: `width:${(share || 0) * 99}%` });
const breakable = (name) => name.split(/(?<=\/)/).map((part) => [part, html("wbr", {})]);
const faint = (...text) => html("span", { class: "faint" }, text);
const note = (...text) => html("p", { class: "faint" }, text);

function focusOn(node) {
  if (node.tabIndex < 0) node.tabIndex = -1;
  node.focus({ preventScroll: true });
}

// Fills `holder` with the first items. Returns the button that adds more, if any are left.
function pages(holder, items, draw, first) {
  const button = html("button", {});
  let shown = 0;
  const add = (number) => {
    const added = items.slice(shown, shown + number).map((item) => draw(item));
    shown += added.length;
    fill(holder, {}, added);
    const left = items.length - shown;
    button.textContent = `Show ${Math.min(left, MORE_AT_ONCE)} more${left > MORE_AT_ONCE ? ` of ${left.toLocaleString("en")}` : ""}`;
    if (!left) button.remove();
    return added[0];
  };
  add(items.length > 1.5 * first ? first : items.length); // A few more are no reason for a button.
  button.addEventListener("click", () => {
    const next = add(MORE_AT_ONCE);
    focusOn(next.querySelector("summary") ?? next);
  });
  return shown < items.length ? [button] : [];
}

function list(items, draw, first) {
  const holder = html("div", {});
  return [holder, pages(holder, items, draw, first)];
}

// `columns` holds a title and a class for each column. In a narrow place, each cell is shown after its title.
function table(columns, items, cellsOf, first = 10) {
  const cell = (tag, content, at) => html(tag, { class: columns[at][1] ?? "", "data-title": columns[at][0] }, content);
  const body = html("tbody", {});
  const more = pages(body, items, (item) => html("tr", {}, cellsOf(item).map((each, at) => cell("td", each, at))), first);
  const head = html("thead", {}, html("tr", {}, columns.map(([title], at) => cell("th", title, at))));
  return html("div", { class: columns.length > 6 ? "table broad" : "table" }, html("table", {}, head, body), more);
}
