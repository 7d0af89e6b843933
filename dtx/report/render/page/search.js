// Searches the tensors and the transfers. An item is found if it matches every term of the query.
// For matching, an item is { names, layers, lines, facts }, where `facts` is the rest of its text.

const FIRST_TENSORS = 100;
const FIRST_TENSORS_BEFORE_TRANSFERS = 8;
const FIRST_TRANSFERS = 25;
const MOST_UNFOLDED = 2000;
// The scopes that a loop or a branch puts around the layers that it calls.
const CONTROL_FLOW_SCOPE = /(?<=^|\/)(while|cond)(_\d+)?\//g;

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

// The texts that one item in braces stands for: "_1..3" is _1, _2 and _3.
function unfoldRange(item) {
  const [, prefix, low, high] = item.match(/^(_?)(\d+)\.\.(\d+)$/) ?? [];
  if (!low) return [item];
  const length = Math.min(high - low + 1, MOST_UNFOLDED);
  return Array.from({ length }, (_, offset) => `${prefix}${Number(low) + offset}`);
}

// The names that a folded one stands for, such as dense_{1,3} or block_{0..5}. See names.py.
function unfold(folded) {
  let names = [""];
  // Splitting at a captured pattern puts the contents of the braces at the odd positions.
  folded.split(/\{([^{}]*)\}/).forEach((text, position) => {
    const endings = position % 2 ? text.split(",").flatMap(unfoldRange) : [text];
    names = names.flatMap((name) => endings.map((ending) => name + ending));
    names = names.slice(0, MOST_UNFOLDED);
  });
  return names;
}

// Whether a layer or a tensor of the signature has exactly this name.
function isName(text) {
  plan.allNames ??= new Set([
    ...plan.layers.map(({ name }) => name),
    ...plan.tensors.flatMap(({ names }) => names),
  ]);
  return plan.allNames.has(text);
}

// Whether a name, or one of the scopes that it lies in, is in a set.
function isWithin(name, scopes) {
  const components = name.split("/");
  return components.some((_, last) => scopes.has(components.slice(0, last + 1).join("/")));
}

// The test for the tensors and layers that have one of these names. A layer has its weights, and
// all that it does inside loops and branches too.
function exactMatcher(keys) {
  const wanted = new Set(keys);
  const scopes = new Set(plan.layers.map(({ name }) => name).filter((name) => wanted.has(name)));
  const isNamed = ({ names }) => names.some((name) => wanted.has(name));
  const isLayerWanted = plan.layers.map(
    ({ name }) => isWithin(name, scopes) || isWithin(name.replace(CONTROL_FLOW_SCOPE, ""), scopes),
  );
  return (item) =>
    isNamed(item) ||
    item.layers.some((layer) => isLayerWanted[layer]) ||
    (item.isWeight && isWithin(item.names[0], scopes)) ||
    item.facts.split(/[^\w-]+/).some((fact) => wanted.has(fact));
}

// The test for the names that fit one of these globs, or contain one of these texts.
function looseMatcher(keys) {
  const patterns = keys.filter((key) => /[*?[]/.test(key)).map(globToRegExp);
  const escaped = keys.map((key) => [...key].map(escapeCharacter).join(""));
  const anyKey = new RegExp(escaped.join("|"), "iu");
  const fits = (name) => anyKey.test(name) || patterns.some((pattern) => pattern.test(name));
  return ({ names, facts }) => names.some(fits) || anyKey.test(facts);
}

// Returns the test for one word of a query. If a layer or a tensor has exactly that name, only
// exact matches count. Otherwise the word is a glob over full names, or any substring.
function wordMatcher(word) {
  // A key that is copied from a spec may end in a colon, have quotes, or end in the port :0.
  const key = word
    .replace(/:$/, "")
    .replace(/^(["'])(.*)\1$/, "$2")
    .replace(/:0$/, "");
  const keys = isName(key) ? [key] : [...new Set([key, ...unfold(key)])];
  const exact = keys.filter(isName);
  const loose = keys.filter((each) => !isName(each));
  const matchers = [];
  if (exact.length) matchers.push(exactMatcher(exact));
  if (loose.length) matchers.push(looseMatcher(loose));
  return (item) => matchers.some((matcher) => matcher(item));
}

// Returns the spec lines that a query names, as "line 8" or "spec.yaml:8", and the test for items.
function parseQuery(query) {
  const lineTerm = /(?<!\S)line\s+(\d+)(?!\S)/gi;
  const text = query.replaceAll(`${report.specName}:`, "line ");
  const lines = [...text.matchAll(lineTerm)].map(([, line]) => Number(line));
  const words = text.replace(lineTerm, "").match(/\S+/g) ?? [];
  // The terminal prints the number of names after a folded one, as in dense_{1,3} x2.
  if (words.length > 1 && /^x\d+$/.test(words.at(-1)) && !isName(words.at(-1))) words.pop();
  const matchers = words.map(wordMatcher);
  const matches = (item) =>
    lines.every((line) => item.lines.includes(line)) && matchers.every((matcher) => matcher(item));
  return { lines, matches };
}

function tensorItem({ names, layers, lines, op, type, layout, block, origin }) {
  const facts = [op, type, layout, block, lines.length ? "" : origin].join(" ");
  return { names, layers, lines, facts, isWeight: isWeight({ op }) };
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
  const matching = plan.tensors.filter((tensor) => matches(tensorItem(tensor)));
  // A link searches for a tensor by its name, so that one must not be behind "Show more".
  const tensors = matching.sort((a, b) => b.names.includes(query) - a.names.includes(query));
  const transfers = plan.transfers.filter((transfer) => query && matches(transferItem(transfer)));
  const quotes = lines
    .filter((line) => report.quotes[line])
    .map((line) => html("p", {}, `${report.specName}:${line} `, quote(line)));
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
