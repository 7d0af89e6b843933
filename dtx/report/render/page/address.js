// The address holds the view, as in #signature=train&layer=dense&search=kernel, and its last part is scrolled to.
// An element that a part can name has it as data-key and data-value. Without a value, it stands for any.

let asked = new URLSearchParams();
const followed = []; // links, for Back to return the focus to

const partsOf = (address) => new URLSearchParams(address.slice(1));
const fragment = (parts, signature = plan.name) =>
  `#${String(new URLSearchParams([["signature", signature], ...parts])).replaceAll("%2F", "/")}`;
const link = (key, value, ...text) => html("a", { href: fragment([[key, value]]) }, text);
const isAsked = (key, value) => asked.getAll(key).includes(value);

// A row that opens. What it holds is drawn only then.
function opening(key, value, title, drawBody, holdsAsked = false) {
  const [summary, body] = [html("summary", {}, title), html("div", { class: "body" })];
  const row = html("details", { "data-key": key, "data-value": value }, summary, body);
  const setOpen = (isOpen) => {
    row.open = isOpen;
    show(body, isOpen ? drawBody() : []);
  };
  setOpen(holdsAsked || isAsked(key, value));
  // Not on toggle, which also fires for the rows that an address opens.
  summary.addEventListener("click", (event) => {
    event.preventDefault();
    setOpen(!row.open);
    record(row);
    body.querySelector(".transfer, summary, tbody tr")?.scrollIntoView({ block: "nearest" });
  });
  return row;
}

// A list of rows that open, long enough to show those that are asked for.
const openings = (items, draw, isWanted, first) => list(items, draw, Math.max(first, items.findLastIndex(isWanted) + 1));

// Writes the view into the address. A run of keystrokes is one step of the history.
function record(changed) {
  const [search, everyLayer] = [byId("search"), byId("every-layer")];
  const parts = new Map([...document.querySelectorAll("details[open]")].map((row) => [row, row.dataset.value]));
  if (everyLayer.checked !== hasFewLayers()) parts.set(everyLayer, everyLayer.checked ? "yes" : "no");
  if (search.value) parts.set(search, search.value);
  const ordered = [...parts].sort(([a], [b]) => (a === changed) - (b === changed));
  const address = fragment(ordered.map(([node, value]) => [node.dataset.key, value]));
  const isTyping = changed === search;
  history[isTyping && history.state?.isTyping ? "replaceState" : "pushState"]({ isTyping }, "", address);
  asked = partsOf(address);
  // A notice was about the earlier address. Its going must not move what the reader is using.
  const before = changed.getBoundingClientRect().top;
  show(byId("notice"));
  scrollBy(0, changed.getBoundingClientRect().top - before);
}

// Within a signature, a link adds its part to the view.
function recordLink(anchor) {
  const [[, signature], [key, value]] = partsOf(anchor.hash);
  const isKept = (part) => !["signature", "at"].includes(part[0]) && (part[0] !== key || (key !== "search" && part[1] !== value));
  const address = fragment([...(signature === plan.name ? [...asked].filter(isKept) : []), [key, value]], signature);
  history.replaceState({ link: followed.push(anchor) - 1 }, "");
  if (address !== location.hash) history.pushState({}, "", address);
}

// Goes to what the address names last, and says what it names in vain.
function arrive(scrolls) {
  const named = [...document.querySelectorAll("[data-key]:not([hidden])")];
  const find = ([key, value]) => named.find(({ dataset }) => dataset.key === key && (dataset.value ?? value) === value);
  const parts = [...asked].filter(([key, value]) => key !== "signature" || value !== plan.name);
  const missing = parts.filter((part) => !find(part));
  for (const part of missing) asked.delete(...part);
  const listed = missing.map(([key, value]) => `${key} “${value}”`).join(" and ");
  byId("notice").textContent = listed && `The link asks for ${listed}, which is not here. This is the signature ${plan.name}.`;
  const left = followed[history.state?.link];
  if (!scrolls && left?.isConnected) return focusOn(left);
  const target = missing.length ? byId("notice") : parts.length && find(parts.at(-1));
  if (!target) return;
  focusOn(target.querySelector(":scope > summary, #search") ?? target);
  if (scrolls) (target.closest("details, section") ?? document.body).scrollIntoView();
}
