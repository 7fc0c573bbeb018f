// This script adds the searchable tables to the report. Their data is the JSON that embedded.py writes, by column.

const { rows, queries } = data;

/** Create the badges that say if a row is flagged or has no scores. An audit has badges that say more. */
function influenceBadges(index) {
  if (rows.harm[index] === null) return [badge("not scored")];
  return rows.flagged[index] === 1 ? [badge("flagged", "fault")] : [];
}

/** Create the fold that shows the training rows which harm a query most. */
function contributorsFold(query) {
  const note = decode(queries.note, query);
  const contributors = queries.contributors[query];
  if (contributors.length === 0 && note === "") return null;
  const head = [["place", "Row"], ["text", "Text"], ["number", "Score"], ["number", "Loss"]];
  const table = element(
    "table",
    { className: "rows" },
    element("thead", {}, element("tr", {}, ...head.map(([className, name]) => element("th", { className }, name)))),
    ...contributors.map(([row, score]) => {
      const numbers = [["Score", formatNumber(score)], ["Loss", formatNumber(rows.loss[row])]];
      return element("tbody", {}, tableRow(rows, row, numbers, influenceBadges(row)));
    }),
  );
  return element(
    "details",
    {},
    element("summary", {}, decode(queries.caption, query)),
    note !== "" && element("p", { className: "note" }, note),
    contributors.length > 0 && table,
  );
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
const rowOptions = data.audit
  ? auditTableOptions()
  : {
      noun: "rows",
      columns: [],
      sortedBy: "Harm",
      kinds: [{ name: "Held out or skipped", test: (index) => rows.harm[index] === null }],
      badges: influenceBadges,
    };
rowOptions.columns.push(
  { name: "Harm", values: rows.harm },
  { name: "Loss", values: rows.loss },
  { name: "Self-influence", values: rows.self },
  ...(hasQueries ? [{ name: "Cosine harm", values: rows.cosine }] : []),
);
addTableBrowser(document.getElementById("rows"), rows, rowOptions);
if (hasQueries) {
  addTableBrowser(document.getElementById("queries"), queries, {
    noun: "queries",
    columns: [
      { name: "Loss", values: queries.loss },
      ...(queries.base ? [{ name: "Adapter off", values: queries.base }] : []),
    ],
    labelNames: ["trusted answer", "held-out answer", "unwanted answer", "model's answer"],
    details: contributorsFold,
  });
}
const groupMap = document.querySelector(".map");
if (groupMap) addMapReadout(groupMap, document.querySelector(".readout"));
