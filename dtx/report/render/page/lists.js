// Lists and tables that start with their first items, and have a button for more.

const ITEMS_PER_CLICK = 200;

// For the container of each list that has a button, the function that lengthens it.
const lengtheners = new WeakMap();

// Draws the first items into `container`. Returns the button that draws more, if any are left.
function paginate(container, items, draw, firstCount) {
  const button = html("button", {});
  let shown = 0;

  function lengthenTo(length) {
    const nodes = items.slice(shown, length).map((item) => draw(item));
    shown += nodes.length;
    fill(container, {}, nodes);
    const left = items.length - shown;
    const outOf = left > ITEMS_PER_CLICK ? ` of ${left.toLocaleString("en")}` : "";
    button.textContent = `Show ${Math.min(left, ITEMS_PER_CLICK)} more${outOf}`;
    if (!left) button.remove();
    return nodes;
  }

  // Only a few more items are no reason for a button.
  lengthenTo(items.length > 1.5 * firstCount ? firstCount : items.length);
  if (shown === items.length) return [];
  container.classList.add("paged");
  lengtheners.set(container, lengthenTo);
  button.addEventListener("click", () => {
    container.dataset.length = Math.min(shown + ITEMS_PER_CLICK, items.length);
    recordView(button);
    const [firstNew] = lengthenTo(shown + ITEMS_PER_CLICK);
    focusOn(firstNew.querySelector("summary") ?? firstNew);
  });
  return [button];
}

// A list is named by the open row or the section that it is in, and by its position there.
function listName(container) {
  const ownerOf = (node) => node.parentElement.closest("details, [id]");
  const owner = ownerOf(container);
  const siblings = [...owner.querySelectorAll(".paged")].filter((node) => ownerOf(node) === owner);
  const place = owner.id || `${owner.dataset.key}:${owner.dataset.value}`;
  return `${place}:${siblings.indexOf(container)}`;
}

// The lists that the reader has lengthened, each as its length and its name: "210:tensors:0".
function listLengths() {
  const lengthened = [...document.querySelectorAll(".paged[data-length]")];
  return lengthened.map((container) => `${container.dataset.length}:${listName(container)}`);
}

// They are in the page's order, so a list that is inside another exists when its turn comes.
function restoreListLengths(lengths) {
  for (const entry of lengths) {
    const [, length, name] = entry.match(/^(\d+):(.*)$/s) ?? [];
    const lists = [...document.querySelectorAll(".paged")];
    const container = lists.find((node) => listName(node) === name);
    if (!container) continue;
    container.dataset.length = length;
    lengtheners.get(container)(Number(length));
  }
}

function list(items, draw, firstCount) {
  const container = html("div", {});
  return [container, paginate(container, items, draw, firstCount)];
}

// Each column is [title, CSS class]. In a narrow window, each cell is shown after its title.
// `lastRow`, such as one of sums, stays in view however many items are.
function table(columns, items, cellsOf, firstCount = 10, lastRow = null) {
  function row(tag, contents) {
    const cells = contents.map((content, index) => {
      const [title, className = ""] = columns[index];
      return html(tag, { class: className, "data-title": title }, content);
    });
    return html("tr", {}, cells);
  }

  const titles = columns.map(([title]) => title);
  const head = html("thead", {}, row("th", titles));
  const body = html("tbody", {});
  const foot = lastRow ? html("tfoot", {}, row("td", lastRow)) : [];
  const moreButton = paginate(body, items, (item) => row("td", cellsOf(item)), firstCount);
  const className = columns.length > 6 ? "table broad" : "table";
  return html("div", { class: className }, html("table", {}, head, body, foot), moreButton);
}
