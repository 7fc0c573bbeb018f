"use strict";

const PAGE_SIZE = 20;
const MOST_GROUPS = 1000;
const { rows, queries } = JSON.parse(document.getElementById("data").textContent);

/** Strings among the children become text nodes: nothing from a row is ever parsed as markup. */
function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.filter((child) => child !== null && child !== false));
  return node;
}

const decoded = (column, index) => column.values[column.codes[index]];
const thousands = (number) => number.toLocaleString("en-US", { maximumFractionDigits: 0 });
const isolated = (text) => element("bdi", {}, text);
const literal = (text) => text.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");

function figure(number) {
  const size = Math.abs(number);
  if (size >= 100 && size < 1e9) return thousands(number);
  const rounded = Number(number.toPrecision(3));
  return size === 0 || (size >= 1e-4 && size < 100) ? String(rounded) : rounded.toExponential();
}

function marked(text, pattern) {
  return pattern ? text.split(pattern).map((part, at) => (at % 2 ? element("mark", {}, part) : part)) : [text];
}

function placeCell(table, index) {
  const file = decoded(table.file, index);
  const line = [file, table.line[index]].filter((part) => part !== null).join(":");
  const group = decoded(table.group, index);
  return element(
    "td",
    { className: "place" },
    element("b", {}, String(table.id[index])),
    " ",
    table.flagged?.[index] === 1 && element("span", { className: "flag" }, "flagged"),
    line !== "" && element("small", {}, isolated(file === null ? `line ${line}` : line)),
    group !== null && element("small", {}, isolated(group)),
  );
}

function textCell(table, index, pattern) {
  const fields = decoded(table.names, index).flatMap((name, at) => [
    element("dt", {}, isolated(name.charAt(0).toUpperCase() + name.slice(1).replaceAll("_", " "))),
    element("dd", { dir: "auto" }, ...marked(table.texts[index][at], pattern)),
  ]);
  return element("td", { className: "text" }, element("dl", { className: "fields" }, ...fields));
}

/** `figures` is a list of pairs of a name and a number. */
function tableRow(table, index, figures, pattern) {
  const cells = figures.map(([name, value]) => {
    const cell = element("td", { className: "number" }, figure(value));
    cell.dataset.name = name;
    return cell;
  });
  return element("tr", {}, placeCell(table, index), textCell(table, index, pattern), ...cells);
}

function rowsBehind(query, width) {
  const note = decoded(queries.note, query);
  const behind = queries.behind[query];
  if (behind.length === 0 && note === "") return null;
  const head = [["place", "Row"], ["text", "Text"], ["number", "Score"], ["number", "Loss"]];
  const table = element(
    "table",
    { className: "rows" },
    element("thead", {}, element("tr", {}, ...head.map(([className, name]) => element("th", { className }, name)))),
    ...behind.map(([row, score]) => element("tbody", {}, tableRow(rows, row, [["Score", score], ["Loss", rows.loss[row]]]))),
  );
  const details = element(
    "details",
    {},
    element("summary", {}, decoded(queries.caption, query)),
    note !== "" && element("p", { className: "note" }, note),
    behind.length > 0 && table,
  );
  return element("tr", { className: "more" }, element("td", { colSpan: width }, details));
}

/** A searchable, sortable and paged view of `table`. `columns` maps a heading to its numbers. */
function browser(section, table, { noun, columns, sortedBy, more }) {
  const all = Array.from(table.id.keys());
  let order = all;
  let shown = all;
  let page = 0;
  let pattern = null;
  let haystacks = null;

  const search = element("input", { type: "search", dir: "auto", placeholder: "Search for words, or #12 for row 12" });
  search.ariaLabel = `Search the ${noun}`;
  const groups = (table.group.values.length <= MOST_GROUPS ? table.group.values : [])
    .map((name, code) => new Option(name ?? "(no group)", code))
    .sort((one, other) => one.text.localeCompare(other.text, "en", { numeric: true }));
  const group = element("select", { ariaLabel: "Group" }, new Option("All groups", ""));
  for (const option of groups) group.append(option);
  const flagged = element("input", { type: "checkbox" });
  const status = element("output");
  const previous = element("button", { onclick: () => turn(-1) }, "Previous");
  const next = element("button", { onclick: () => turn(1) }, "Next");

  function heading(name, values, className) {
    const cell = element("th", { className }, element("button", { onclick: () => sort(cell, values) }, name));
    if (name === sortedBy) cell.ariaSort = "descending";
    return cell;
  }
  const headings = [
    heading("Row", table.id, "place"),
    element("th", { className: "text" }, "Text"),
    ...Object.entries(columns).map(([name, values]) => heading(name, values, "number")),
  ];
  const head = element("thead", {}, element("tr", {}, ...headings));
  const body = element("table", { className: "rows" });

  function sort(cell, values) {
    const ascending = cell.ariaSort ? cell.ariaSort === "descending" : values === table.id;
    for (const other of headings) other.ariaSort = null;
    cell.ariaSort = ascending ? "ascending" : "descending";
    const sign = ascending ? 1 : -1;
    order = all.slice().sort((one, other) => sign * (values[one] - values[other]));
    filter();
  }

  function filter() {
    const terms = search.value.split(/\s+/).filter(Boolean);
    const isId = (term) => /^#\d+$/.test(term);
    const ids = terms.filter(isId).map((term) => Number(term.slice(1)));
    const typed = terms.filter((term) => !isId(term));
    const words = typed.map((word) => word.toLowerCase());
    pattern = typed.length ? new RegExp(`(${typed.map(literal).join("|")})`, "iu") : null;
    if (words.length) {
      haystacks ??= table.texts.map((texts, at) => [...texts, decoded(table.group, at)].join("\n").toLowerCase());
    }
    const code = group.value === "" ? null : Number(group.value);
    const onlyFlagged = flagged.checked;
    shown = order.filter(
      (at) =>
        (!onlyFlagged || table.flagged[at] === 1) &&
        (code === null || table.group.codes[at] === code) &&
        (ids.length === 0 || ids.includes(table.id[at])) &&
        words.every((word) => haystacks[at].includes(word)),
    );
    page = 0;
    draw();
  }

  function turn(step) {
    page += step;
    draw();
    section.scrollIntoView();
  }

  function draw() {
    const start = page * PAGE_SIZE;
    const indices = shown.slice(start, start + PAGE_SIZE);
    const bodies = indices.map((at) => {
      const figures = Object.entries(columns).map(([name, values]) => [name, values[at]]);
      return element("tbody", {}, tableRow(table, at, figures, pattern), more ? more(at, headings.length) : null);
    });
    // The head stays in place, so that its buttons keep the focus.
    for (const old of [...body.tBodies]) old.remove();
    body.append(...bodies);
    const range = `${thousands(start + 1)} to ${thousands(start + indices.length)}`;
    status.textContent = shown.length ? `${range} of ${thousands(shown.length)}` : `No ${noun} match.`;
    previous.disabled = page === 0;
    next.disabled = start + PAGE_SIZE >= shown.length;
  }

  search.oninput = group.onchange = flagged.onchange = filter;
  const controls = element(
    "div",
    { className: "controls" },
    search,
    groups.length > 1 && group,
    Boolean(table.flagged?.includes(1)) && element("label", {}, flagged, " Flagged only"),
  );
  const pager = element("div", { className: "pager" }, status, previous, next);
  body.append(head);
  section.append(element("div", { className: "card browser" }, controls, body, pager));
  draw();
}

function mapReadout(map, readout) {
  readout.textContent = "Point at a cell to read it.";
  map.onpointerover = ({ target }) => {
    if (!target.matches("tbody td")) return;
    const [across, down] = [map.rows[0].cells[target.cellIndex], target.parentNode.cells[0]];
    const name = (cell) => element("b", {}, isolated(cell.textContent));
    readout.replaceChildren("Rows of ", name(across), " for queries of ", name(down), `: ${target.title}`);
  };
}

const hasQueries = queries.id.length > 0;
browser(document.getElementById("rows"), rows, {
  noun: "rows",
  columns: { Harm: rows.harm, Loss: rows.loss, "Self-influence": rows.self, ...(hasQueries && { "Cosine harm": rows.cosine }) },
  sortedBy: "Harm",
});
if (hasQueries) {
  browser(document.getElementById("queries"), queries, {
    noun: "queries",
    columns: { Loss: queries.loss, ...(queries.base && { "Adapter off": queries.base }) },
    more: rowsBehind,
  });
}
if (document.querySelector(".map")) mapReadout(document.querySelector(".map"), document.querySelector(".readout"));
