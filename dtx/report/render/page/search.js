// The search among tensors and transfers. Something is found if every term fits it.

const [FIRST_TENSORS, FIRST_TRANSFERS] = [100, 25];
const literal = (character) => `\\u{${character.codePointAt(0).toString(16)}}`;

// As Python's fnmatch, by which a spec's keys are matched.
function globPattern(glob) {
  const member = (_, low, high = low) => (low <= high ? `${literal(low)}-${literal(high)}` : "");
  const source = glob.replace(/\[(?:!(.[^\]]*)|([^!][^\]]*))\]|./gsu, (token, without, within) => {
    if (without ?? within) return `[${without ? "^" : ""}${(without ?? within).replace(/(.)(?:-(.))?/gsu, member)}]`;
    return token === "*" ? "*" : token === "?" ? "." : literal(token);
  });
  const [first, ...rest] = source.split("*");
  const last = rest.length ? `.*${rest.pop()}` : "";
  // A lookahead is not entered again, so many stars take no longer than a few.
  return new RegExp(`^${first}${rest.map((part, at) => `(?=(.*?${part}))\\${at + 1}`).join("")}${last}$`, "su");
}

// A word is an exact name; failing that, a glob over whole names, or a part of one. It may also be a part of the facts.
function wordTest(word) {
  const key = word.replace(/:$/, "").replace(/^(["'])(.*)\1$/, "$2").replace(/:0$/, "");
  const has = (text) => text.toLowerCase().includes(key.toLowerCase());
  const layer = plan.layers.findIndex(({ name }) => name === key);
  if (layer >= 0 || plan.tensors.some(({ names }) => names.includes(key))) {
    const isWithin = (at) => layer >= 0 && `${plan.layers[at].name}/`.startsWith(`${key}/`);
    return ({ names, layers, facts }) => names.includes(key) || layers.some(isWithin) || facts.split(/[^\w-]+/).includes(key);
  }
  const pattern = globPattern(key);
  return ({ names, facts }) => names.some((name) => pattern.test(name) || has(name)) || has(facts);
}

function parseQuery(query) {
  const lines = [];
  const rest = query.replaceAll(`${report.specName}:`, "line ").replace(/(?<!\S)line\s+(\d+)(?!\S)/gi, (_, line) => {
    lines.push(Number(line));
    return "";
  });
  const tests = (rest.match(/\S+/g) ?? []).map(wordTest);
  return { lines, fits: (thing) => lines.every((line) => thing.lines.includes(line)) && tests.every((test) => test(thing)) };
}

function drawSearch() {
  const query = byId("search").value.trim();
  const { lines, fits } = parseQuery(query);
  const tensors = plan.tensors.filter(({ names, layers, lines, op, type, layout, block, origin }) =>
    fits({ names, layers, lines, facts: [op, type, layout, block, lines.length ? "" : origin].join(" ") }));
  const transfers = plan.transfers.filter(({ names, layer, causes, title, op, shape, before, after }) => query &&
    fits({ names, layers: [layer], lines: causes.map(({ line }) => line), facts: [title, op, shape, before, after].join(" ") }));
  byId("found").textContent = !query ? `${count(tensors.length, "tensor")}. Type to find transfers too.`
    : `${count(tensors.length, "tensor")} and ${count(transfers.length, "transfer")}${transfers.length ? `, ${moved(transfers)} in all` : ""}.`;
  const hint = lines.length ? "A line finds what it pins or places, and what moves for that."
    : "As in a spec, a glob covers the whole name: */kernel, or *dense*.";
  show(byId("tensors"),
    lines.filter((line) => report.quotes[line]).map((line) => html("p", {}, `${report.spec}:${line} `, quote(line))),
    tensors.length ? tensorTable(tensors, transfers.length ? 8 : FIRST_TENSORS) : [],
    tensors.length + transfers.length ? [] : note(`Nothing in ${plan.name} fits. `, hint));
  show(byId("transfers"), transferList(transfers, FIRST_TRANSFERS));
}

// The section is as tall as the window, so the box stays where it is however few the matches are.
function searchAgain() {
  const isScrolled = byId("finder").getBoundingClientRect().top < 0;
  drawSearch();
  if (isScrolled) byId("finder").scrollIntoView();
  record(byId("search"));
}
