// What the audit says about each row, from the JSON that embedded.py writes. Rows are referred to by their ids.

const { audit } = data;
const positions = new Map(data.rows.id.map((id, index) => [id, index]));
const trustedRows = new Set(audit.trusted);
const heldOutRows = new Set(audit.heldOut);
const hasLabels = ["classes", "multi_label", "scores"].includes(audit.task);
const hasPairs = audit.task === "pairs";

/** Return, for each row in some pairs, the ascending ids of all the rows that the pairs link it to, and its own. */
function linkedGroups(pairs) {
  const groups = new Map(pairs.flat().map((id) => [id, [id]]));
  for (const pair of pairs) {
    const [smaller, larger] = pair.map((id) => groups.get(id)).sort((one, other) => one.length - other.length);
    if (smaller === larger) continue;
    for (const id of smaller) {
      larger.push(id);
      groups.set(id, larger);
    }
  }
  for (const group of new Set(groups.values())) group.sort((one, other) => one - other);
  return groups;
}

/** The rows that share an input with each row. Two rows in conflict each name the other, and are one group. */
const duplicateGroups = linkedGroups(audit.duplicateOf);

/** Return everything that the page knows about a row. `texts` are its fields other than the label. */
function auditedRow(id) {
  const index = positions.get(id);
  const fields = fieldsOf(data.rows, index);
  const named = (wanted) => fields.find(([name]) => name === wanted)?.[1] ?? null;
  const [suggestion, isSure] = decode(audit.suggestion, index) ?? [null, false];
  return {
    id,
    place: placeOf(data.rows, index),
    fields,
    texts: fields.filter(([name]) => name !== "label"),
    label: named("label"),
    answer: named("label") ?? named("response") ?? named("chosen"),
    suspicion: audit.suspicion[index],
    isFlagged: data.rows.flagged[index] === 1,
    finding: decode(audit.finding, index),
    reason: decode(audit.reason, index),
    suggestion,
    isSure,
  };
}

/** Format a probability as a percentage. Only a certain value is shown as 0% or 100%. */
function formatPercent(probability) {
  if (probability > 0 && probability < 0.01) return "<1%";
  return probability > 0.99 && probability < 1 ? ">99%" : `${Math.round(100 * probability)}%`;
}

/** Create the badges that name a row's finding, and say if it is held out or has been checked. */
function rowBadges({ id, finding, isFlagged }) {
  const name = finding === null ? isFlagged && "flagged" : audit.findingNames[finding].toLowerCase();
  return [
    name && badge(name, isFlagged ? "fault" : ""),
    heldOutRows.has(id) && badge("held out"),
    trustedRows.has(id) && badge("already checked", "good"),
  ].filter(Boolean);
}

/** Return the options of `addTableBrowser` that show the audit, and let the reader decide about any row. */
function auditTableOptions() {
  const ids = data.rows.id;
  const findings = Object.entries(audit.findingNames).map(([kind, name]) => ({
    name,
    test: (index) => decode(audit.finding, index) === kind,
  }));
  return {
    noun: "rows",
    columns: [{ name: "Suspicion", values: audit.suspicion, format: formatPercent }],
    sortedBy: "Suspicion",
    kinds: [
      ...findings,
      { name: "Held out", test: (index) => heldOutRows.has(ids[index]) },
      { name: "Already checked", test: (index) => trustedRows.has(ids[index]) },
    ],
    badges: (index) => rowBadges(auditedRow(ids[index])),
    details: (index) => foldedChoices(auditedRow(ids[index])),
  };
}
