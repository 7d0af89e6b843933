// Searches the tensors and the transfers. An item is found if it matches every term of the query.
// For matching, an item is { names, layers, lines, facts }, where `facts` is the rest of its text.

const FIRST_TENSORS = 100;
const FIRST_TENSORS_BEFORE_TRANSFERS = 8;
const FIRST_TRANSFERS = 25;

const escapeCharacter = (character) => `\\u{${character.codePointAt(0).toString(16)}}`;

// The members of a glob's [...] as those of a regular expression. A reversed range is empty.
function characterSet(members) {
  return members.replace(/(.)(?:-(.))?/gsu, (_, low, high = low) =>
    low <= high ? `${escapeCharacter(low)}-${escapeCharacter(high)}` : "",
  );
}

// Translates a glob as Python's fnmatch does, by which the keys of a spec are matched.
function globToRegExp(glob) {
  const tokens = /\[(?:!(.[^\]]*)|([^!][^\]]*))\]|./gsu;
  const withStars = glob.replace(tokens, (token, excluded, included) => {
    if (excluded) return `[^${characterSet(excluded)}]`;
    if (included) return `[${characterSet(included)}]`;
    if (token === "*") return "*";
    if (token === "?") return ".";
    return escapeCharacter(token);
  });
  const [first, ...rest] = withStars.split("*");
  const last = rest.length ? `.*${rest.pop()}` : "";
  // Matching never backtracks into a lookahead, so many stars take no longer than a few.
  const middle = rest.map((segment, index) => `(?=(.*?${segment}))\\${index + 1}`).join("");
  return new RegExp(`^${first}${middle}${last}$`, "su");
}

// Returns the test for one word of a query. If a layer or a tensor has exactly that name, only
// exact matches count. Otherwise the word is a glob over full names, or any substring.
function wordMatcher(word) {
  // A key that is copied from a spec may end in a colon, have quotes, or end in the port :0.
  const key = word
    .replace(/:$/, "")
    .replace(/^(["'])(.*)\1$/, "$2")
    .replace(/:0$/, "");
  const isLayer = plan.layers.some(({ name }) => name === key);
  if (isLayer || plan.tensors.some(({ names }) => names.includes(key))) {
    const isWithin = (layer) => isLayer && `${plan.layers[layer].name}/`.startsWith(`${key}/`);
    return ({ names, layers, facts }) =>
      names.includes(key) || layers.some(isWithin) || facts.split(/[^\w-]+/).includes(key);
  }
  const pattern = globToRegExp(key);
  const containsKey = (text) => text.toLowerCase().includes(key.toLowerCase());
  return ({ names, facts }) =>
    names.some((name) => pattern.test(name) || containsKey(name)) || containsKey(facts);
}

// Returns the spec lines that a query names, as "line 8" or "spec.yaml:8", and the test for items.
function parseQuery(query) {
  const lineTerm = /(?<!\S)line\s+(\d+)(?!\S)/gi;
  const text = query.replaceAll(`${report.specName}:`, "line ");
  const lines = [...text.matchAll(lineTerm)].map(([, line]) => Number(line));
  const words = text.replace(lineTerm, "").match(/\S+/g) ?? [];
  const matchers = words.map(wordMatcher);
  const matches = (item) =>
    lines.every((line) => item.lines.includes(line)) && matchers.every((matcher) => matcher(item));
  return { lines, matches };
}

function tensorItem({ names, layers, lines, op, type, layout, block, origin }) {
  const facts = [op, type, layout, block, lines.length ? "" : origin].join(" ");
  return { names, layers, lines, facts };
}

function transferItem({ names, layer, causes, title, op, shape, before, after }) {
  const facts = [title, op, shape, before, after].join(" ");
  return { names, layers: [layer], lines: causes.map(({ line }) => line), facts };
}

function searchStatus(query, tensors, transfers) {
  const tensorCount = count(tensors.length, "tensor");
  if (!query) return `${tensorCount}. Type to find transfers too.`;
  const traffic = transfers.length ? `, ${totalSize(transfers)} in all` : "";
  return `${tensorCount} and ${count(transfers.length, "transfer")}${traffic}.`;
}

function noMatchNote(lines) {
  const hint = lines.length
    ? "A line finds what it pins or places, and what moves for that."
    : "As in a spec, a glob covers the whole name: */kernel, or *dense*.";
  return note(`Nothing in ${plan.name} fits. `, hint);
}

function drawSearch() {
  const query = byId("search").value.trim();
  const { lines, matches } = parseQuery(query);
  const tensors = plan.tensors.filter((tensor) => matches(tensorItem(tensor)));
  const transfers = plan.transfers.filter((transfer) => query && matches(transferItem(transfer)));
  const quotes = lines
    .filter((line) => report.quotes[line])
    .map((line) => html("p", {}, `${report.spec}:${line} `, quote(line)));
  const firstTensors = transfers.length ? FIRST_TENSORS_BEFORE_TRANSFERS : FIRST_TENSORS;

  byId("found").textContent = searchStatus(query, tensors, transfers);
  show(
    byId("tensors"),
    quotes,
    tensors.length ? tensorTable(tensors, firstTensors) : [],
    tensors.length || transfers.length ? [] : noMatchNote(lines),
  );
  show(byId("transfers"), transferList(transfers, FIRST_TRANSFERS));
}

// The section is at least as tall as the window, so the search box stays where it is, however few
// the matches are.
function onSearchInput() {
  const wasScrolledPast = byId("finder").getBoundingClientRect().top < 0;
  drawSearch();
  if (wasScrolledPast) byId("finder").scrollIntoView();
  recordView(byId("search"));
}
