// The sections that show leaks, conflicts and repeats. Each entry puts rows with the same input side by side.

const DUPLICATES_PER_PAGE = 5;
const ROWS_SIDE_BY_SIDE = 4;
const LISTED_PLACES = 10;

function duplicateBox(heading, fields, ...others) {
  const head = element("div", { className: "card-head" }, ...heading);
  return element("div", { className: "duplicate" }, head, fieldList(fields), ...others);
}

function auditedBox(id, prefix = "") {
  const row = auditedRow(id);
  const place = prefix ? `${prefix} ${row.place}` : capitalize(row.place);
  const heading = [element("b", { className: "where" }, isolated(place)), ...rowBadges(row)];
  return duplicateBox(heading, row.fields, foldedChoices(row));
}

/** Create a sentence that says where some further rows are, or return null if there are none. */
function placesNote(start, ids) {
  if (ids.length === 0) return null;
  const places = ids.slice(0, LISTED_PLACES).flatMap((id) => [", ", isolated(auditedRow(id).place)]);
  const rest = ids.length > LISTED_PLACES ? ` and ${thousands(ids.length - LISTED_PLACES)} more` : "";
  return element("p", { className: "reason" }, start, ...places.slice(1), `${rest}.`);
}

function leakEntry(index) {
  const { leaks } = audit;
  const file = decode(leaks.file, index);
  const place = leaks.line[index] === null ? `row ${leaks.id[index]}` : `line ${leaks.line[index]}`;
  const heading = [
    element("b", { className: "where" }, `${capitalize(decode(leaks.split, index))} ${place}`),
    file !== null && element("small", {}, isolated(file)),
  ];
  return [duplicateBox(heading, fieldsOf(leaks, index)), auditedBox(leaks.duplicateOf[index], "Training")];
}

/** Show the first row with each of a group's answers. */
function conflictEntry(group) {
  const firstWithAnswer = new Map();
  for (const { id, answer } of group.map(auditedRow)) if (!firstWithAnswer.has(answer)) firstWithAnswer.set(answer, id);
  const shown = [...new Set([...firstWithAnswer.values(), ...group.slice(0, 2)])].slice(0, ROWS_SIDE_BY_SIDE);
  const others = group.filter((id) => !shown.includes(id));
  return [...shown.map((id) => auditedBox(id)), placesNote("The input is also at ", others)];
}

function repeatEntry(group) {
  const repeats = group.filter((id) => findingOf(id) === "repeat");
  const { answer } = auditedRow(repeats[0]);
  const original = group.find((id) => id !== repeats[0] && auditedRow(id).answer === answer) ?? group[0];
  return [auditedBox(original), auditedBox(repeats[0]), placesNote("Further repeats are at ", repeats.slice(1))];
}

const findingOf = (id) => decode(audit.finding, positions.get(id));
const allGroups = [...new Set(duplicateGroups.values())];
const groupsWith = (finding) => allGroups.filter((ids) => ids.some((id) => findingOf(id) === finding));

/** Add a paged list to the section with this id, if the page has it. `entry` creates the boxes for one of `items`. */
function addDuplicateList(sectionId, items, entry) {
  const section = document.getElementById(sectionId);
  if (!section) return;
  const list = element("div");
  const pager = new Pager(DUPLICATES_PER_PAGE, (start, stop) => {
    const entries = items.slice(start, stop).map((item) => element("div", { className: "duplicates" }, ...entry(item)));
    list.replaceChildren(...entries);
  });
  section.append(element("div", { className: "card" }, list, pager.node));
  pager.show(items.length, 0, "These rows are only in rows.csv.");
}

addDuplicateList("leaks", [...audit.leaks.id.keys()], leakEntry);
addDuplicateList("conflicts", groupsWith("conflict"), conflictEntry);
addDuplicateList("repeats", groupsWith("repeat"), repeatEntry);
