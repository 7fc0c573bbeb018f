// A view of a table that can be searched, filtered, sorted and paged.

const ROWS_PER_PAGE = 20;
const MAX_GROUPS = 1000;

/** Create the cell with a row's id, line, group and badges. */
function placeCell(table, index, badges) {
  const group = decode(table.group, index);
  return element(
    "td",
    { className: "place" },
    element("b", {}, String(table.id[index])),
    table.line[index] !== null && element("small", {}, isolated(placeOf(table, index))),
    group !== null && element("small", {}, isolated(group)),
    ...badges,
  );
}

/** Create the table row for one row. `numbers` holds a pair of a heading and a formatted value for each number. */
function tableRow(table, index, numbers, badges = [], pattern = null) {
  const cells = numbers.map(([name, value]) => {
    const cell = element("td", { className: "number" }, value);
    cell.dataset.name = name;
    return cell;
  });
  const text = element("td", { className: "text" }, fieldList(fieldsOf(table, index), pattern));
  return element("tr", {}, placeCell(table, index, badges), text, ...cells);
}

/** Create a menu whose first entry chooses nothing, or return null if there is nothing else to choose. */
function menu(ariaLabel, firstEntry, options) {
  if (options.length === 0) return null;
  return element("select", { ariaLabel }, new Option(firstEntry, ""), ...options);
}

function groupMenu(table) {
  const names = table.group.values;
  const options = (names.length > 1 && names.length <= MAX_GROUPS ? names : [])
    .map((name, code) => new Option(name ?? "(no group)", code))
    .sort((one, other) => one.text.localeCompare(other.text, "en", { numeric: true }));
  return menu("Group", "All groups", options);
}

/**
 * Add a view of `table` to a section of the page.
 *
 * - `noun` names the entries.
 * - `columns` lists a `name`, the `values` and perhaps a `format` for each column of numbers. A value may be null.
 * - `sortedBy` is the name of the column by which the entries are sorted at first, if any.
 * - `kinds` lists a `name` and a `test` of an index for each kind of entry to which the view can be limited.
 * - `labelNames` are the names of the texts in which `label:` searches.
 * - `badges` and `details` return what is shown beside and under the entry at an index.
 */
function addTableBrowser(section, table, options) {
  const { noun, columns, sortedBy, kinds = [], labelNames = ["label"], badges = () => [], details } = options;
  const all = Array.from(table.id.keys());
  const searcher = new TableSearch(table, labelNames);
  let order = all;
  let shown = all;
  let pattern = null;

  const search = element("input", { type: "search", dir: "auto", placeholder: `Search the ${noun}` });
  search.ariaLabel = search.placeholder;
  const help = element("small", { className: "help" }, SEARCH_HELP);
  search.ariaDescribedByElements = [help];
  const group = groupMenu(table);
  const kindOptions = kinds.flatMap(({ name, test }, position) => (all.some(test) ? [new Option(name, position)] : []));
  const kind = menu(`Kind of ${noun}`, `All ${noun}`, kindOptions);
  const flagged = element("input", { type: "checkbox" });
  const pager = new Pager(ROWS_PER_PAGE, draw);

  function heading(name, values, className) {
    const cell = element("th", { className, scope: "col" });
    cell.append(button(name, () => sort(cell, values)));
    return cell;
  }
  const headings = [
    heading("Row", table.id, "place"),
    element("th", { className: "text", scope: "col" }, "Text"),
    ...columns.map(({ name, values }) => heading(name, values, "number")),
  ];
  const body = element("table", { className: "rows" }, element("thead", {}, element("tr", {}, ...headings)));

  function sort(cell, values) {
    // A first click sorts ids in ascending and numbers in descending order. Another click reverses the order.
    const ascending = cell.ariaSort ? cell.ariaSort === "descending" : values === table.id;
    for (const other of headings) other.ariaSort = null;
    cell.ariaSort = ascending ? "ascending" : "descending";
    const sign = ascending ? 1 : -1;
    const hasValue = (index) => values[index] !== null;
    const sorted = all.filter(hasValue).sort((one, other) => sign * (values[one] - values[other]));
    order = sorted.concat(all.filter((index) => !hasValue(index)));
    filter();
  }

  function filter() {
    const tests = [];
    if (flagged.checked) tests.push((index) => table.flagged[index] === 1);
    if (kind?.value) tests.push(kinds[kind.value].test);
    if (group?.value) {
      const code = Number(group.value);
      tests.push((index) => table.group.codes[index] === code);
    }
    const candidates = order.filter((index) => tests.every((test) => test(index)));
    ({ found: shown, pattern } = searcher.find(search.value, candidates));
    pager.show(shown.length, 0, `No ${noun} match.`);
  }

  function draw(start, stop) {
    const bodies = shown.slice(start, stop).map((index) => {
      const numbers = columns.map(({ name, values, format = formatNumber }) => [
        name,
        values[index] === null ? null : format(values[index]),
      ]);
      const content = details?.(index);
      const colSpan = headings.length;
      const more = content && element("tr", { className: "more" }, element("td", { colSpan }, content));
      return element("tbody", {}, tableRow(table, index, numbers, badges(index), pattern), more);
    });
    // The head stays in place, so that its buttons keep the focus.
    for (const old of [...body.tBodies]) old.remove();
    body.append(...bodies);
  }

  const flaggedOnly = Boolean(table.flagged?.includes(1)) && element("label", {}, flagged, " Flagged only");
  const controls = element("div", { className: "controls", oninput: filter }, search, kind, group, flaggedOnly);
  section.append(element("div", { className: "card browser" }, controls, help, body, pager.node));
  const first = columns.findIndex(({ name }) => name === sortedBy);
  if (first < 0) filter();
  else sort(headings[2 + first], columns[first].values);
}
