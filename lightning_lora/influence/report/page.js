"use strict";
// This script adds the searchable tables to the report. Their data is the JSON that embedded.py writes, by column.

const PAGE_SIZE = 20;
const MAX_GROUPS = 1000;
const { rows, queries } = JSON.parse(document.getElementById("data").textContent);

/** Create an element. Strings among the children become text nodes, so no row's text is ever parsed as markup. */
function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.filter((child) => child !== null && child !== false));
  return node;
}

/** Return an entry of a dictionary-encoded column. */
const decode = (column, index) => column.values[column.codes[index]];
const thousands = (number) => number.toLocaleString("en-US", { maximumFractionDigits: 0 });
/** Wrap a user's text so that right-to-left characters in it cannot reorder the text around it. */
const isolated = (text) => element("bdi", {}, text);
const escapeRegExp = (text) => text.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");

/** Format a number with three significant digits, or as a whole number if it is from 100 to a billion. */
function formatNumber(number) {
  const size = Math.abs(number);
  if (size >= 100 && size < 1e9) return thousands(number);
  const rounded = Number(number.toPrecision(3));
  return size === 0 || (size >= 1e-4 && size < 100) ? String(rounded) : rounded.toExponential();
}

/** Split a text into strings and <mark> elements. The pattern has one group, so every second part is a match. */
function highlight(text, pattern) {
  if (!pattern) return [text];
  return text.split(pattern).map((part, index) => (index % 2 ? element("mark", {}, part) : part));
}

/** Create the cell with a row's id, flag, file, line and group. */
function placeCell(table, index) {
  const file = decode(table.file, index);
  const line = [file, table.line[index]].filter((part) => part !== null).join(":");
  const group = decode(table.group, index);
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

/** Create the cell with a row's texts, in which the matches of the search pattern are highlighted. */
function textCell(table, index, pattern) {
  const fields = decode(table.names, index).flatMap((name, field) => [
    element("dt", {}, isolated(name.charAt(0).toUpperCase() + name.slice(1).replaceAll("_", " "))),
    element("dd", { dir: "auto" }, ...highlight(table.texts[index][field], pattern)),
  ]);
  return element("td", { className: "text" }, element("dl", { className: "fields" }, ...fields));
}

/** Create the table row for a training row or a query. `numbers` holds a [heading, value] pair for each number. */
function tableRow(table, index, numbers, pattern) {
  const cells = numbers.map(([name, value]) => {
    const cell = element("td", { className: "number" }, formatNumber(value));
    cell.dataset.name = name;
    return cell;
  });
  return element("tr", {}, placeCell(table, index), textCell(table, index, pattern), ...cells);
}

/** Create the table row, `width` columns wide, that unfolds to show the training rows which harm a query most. */
function contributorsRow(query, width) {
  const note = decode(queries.note, query);
  const contributors = queries.contributors[query];
  if (contributors.length === 0 && note === "") return null;
  const head = [["place", "Row"], ["text", "Text"], ["number", "Score"], ["number", "Loss"]];
  const table = element(
    "table",
    { className: "rows" },
    element("thead", {}, element("tr", {}, ...head.map(([className, name]) => element("th", { className }, name)))),
    ...contributors.map(([row, score]) => {
      const numbers = [["Score", score], ["Loss", rows.loss[row]]];
      return element("tbody", {}, tableRow(rows, row, numbers));
    }),
  );
  const details = element(
    "details",
    {},
    element("summary", {}, decode(queries.caption, query)),
    note !== "" && element("p", { className: "note" }, note),
    contributors.length > 0 && table,
  );
  return element("tr", { className: "more" }, element("td", { colSpan: width }, details));
}

/**
 * Add a searchable, sortable and paged view of `table` to a section of the page.
 *
 * `noun` names the entries, `columns` maps a heading to its numbers, and `sortedBy` is the heading by which the entries
 * are already sorted. `detailsRow`, if it is given, creates a further table row to go under each entry.
 */
function addTableBrowser(section, table, { noun, columns, sortedBy, detailsRow }) {
  const all = Array.from(table.id.keys());
  let order = all;
  let shown = all;
  let page = 0;
  let pattern = null;
  let searchTexts = null;

  const search = element("input", { type: "search", dir: "auto", placeholder: "Search for words, or #12 for row 12" });
  search.ariaLabel = `Search the ${noun}`;
  const groups = (table.group.values.length <= MAX_GROUPS ? table.group.values : [])
    .map((name, code) => new Option(name ?? "(no group)", code))
    .sort((one, other) => one.text.localeCompare(other.text, "en", { numeric: true }));
  const group = element("select", { ariaLabel: "Group" }, new Option("All groups", ""));
  for (const option of groups) group.append(option);
  const flagged = element("input", { type: "checkbox" });
  const status = element("output");
  const previous = element("button", { onclick: () => turnPage(-1) }, "Previous");
  const next = element("button", { onclick: () => turnPage(1) }, "Next");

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
    // A first click sorts ids in ascending and numbers in descending order. Another click reverses the order.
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
    pattern = typed.length ? new RegExp(`(${typed.map(escapeRegExp).join("|")})`, "iu") : null;
    if (words.length) {
      searchTexts ??= table.texts.map((texts, index) =>
        [...texts, decode(table.group, index)].join("\n").toLowerCase(),
      );
    }
    const code = group.value === "" ? null : Number(group.value);
    const onlyFlagged = flagged.checked;
    shown = order.filter(
      (index) =>
        (!onlyFlagged || table.flagged[index] === 1) &&
        (code === null || table.group.codes[index] === code) &&
        (ids.length === 0 || ids.includes(table.id[index])) &&
        words.every((word) => searchTexts[index].includes(word)),
    );
    page = 0;
    draw();
  }

  function turnPage(step) {
    page += step;
    draw();
    section.scrollIntoView();
  }

  function draw() {
    const start = page * PAGE_SIZE;
    const indices = shown.slice(start, start + PAGE_SIZE);
    const bodies = indices.map((index) => {
      const numbers = Object.entries(columns).map(([name, values]) => [name, values[index]]);
      const details = detailsRow ? detailsRow(index, headings.length) : null;
      return element("tbody", {}, tableRow(table, index, numbers, pattern), details);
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

/** Let `readout` show the groups and the score of the cell of the map that the pointer is on. */
function addMapReadout(map, readout) {
  readout.textContent = "Point at a cell to see its score.";
  map.onpointerover = ({ target }) => {
    if (!target.matches("tbody td")) return;
    const rowGroup = map.rows[0].cells[target.cellIndex];
    const queryGroup = target.parentNode.cells[0];
    const name = (cell) => element("b", {}, isolated(cell.textContent));
    readout.replaceChildren("Rows of ", name(rowGroup), " for queries of ", name(queryGroup), `: ${target.title}`);
  };
}

const hasQueries = queries.id.length > 0;
addTableBrowser(document.getElementById("rows"), rows, {
  noun: "rows",
  columns: {
    Harm: rows.harm,
    Loss: rows.loss,
    "Self-influence": rows.self,
    ...(hasQueries && { "Cosine harm": rows.cosine }),
  },
  sortedBy: "Harm",
});
if (hasQueries) {
  addTableBrowser(document.getElementById("queries"), queries, {
    noun: "queries",
    columns: { Loss: queries.loss, ...(queries.base && { "Adapter off": queries.base }) },
    detailsRow: contributorsRow,
  });
}
const groupMap = document.querySelector(".map");
if (groupMap) addMapReadout(groupMap, document.querySelector(".readout"));
