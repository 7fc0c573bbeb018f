// The buttons with which the reader decides about one row, wherever on the page that row is shown.

const labelChip = (label) => element("bdi", { className: "label" }, label === "" ? "(none)" : label);

const SWAP = { action: "relabel", label: "swap" };

/** Return what can be decided about a row: each choice's `key`, its `name`, and its `decision` unless it has to ask. */
function choicesFor(row) {
  const keep = { key: "r", name: row.isFlagged ? "Reject, keep it" : "It is right", decision: { action: "keep" } };
  const drop = { key: "d", name: "Drop", decision: { action: "drop" } };
  if (hasPairs && row.finding !== "identical_replies" && row.finding !== "skipped") {
    const swap = { key: "a", name: row.isFlagged ? "Accept, swap" : "Swap them", decision: SWAP };
    return row.isFlagged ? [swap, keep, drop] : [keep, swap, drop];
  }
  const change = hasLabels && { key: "c", name: "Change…" };
  const relabel = row.suggestion !== null && { key: "a", decision: { action: "relabel", label: row.suggestion } };
  if (!row.isFlagged) return [keep, relabel && { ...relabel, name: "Use that label" }, change, drop].filter(Boolean);
  // Without a suggestion, the audit's own repair is to drop the row.
  const accept = relabel ? { ...relabel, name: "Accept" } : { ...drop, key: "a", name: "Accept, drop it" };
  return [accept, keep, change, relabel && drop].filter(Boolean);
}

/** Return the words for a decision, as a list of strings and elements. */
function describeDecision({ action, label }) {
  if (action === "relabel") return hasPairs ? ["Swapped"] : ["Relabelled as ", labelChip(label)];
  return [action === "keep" ? "Kept as it is" : "Dropped"];
}

/** Give an element a function that is called now, and whenever a decision changes while the element is on the page. */
function keepUpToDate(node, refresh) {
  node.classList.add("live");
  node.refresh = refresh;
  refresh();
  return node;
}
decisions.addEventListener("change", () => document.querySelectorAll(".live").forEach((node) => node.refresh()));

/** Create the buttons for a row, and a note of what is decided. `onDecided` is called after each decision. */
function choiceButtons(row, onDecided = () => {}) {
  function decide(decision) {
    decisions.set([[row.id, decision]]);
    announce(`${capitalize(row.place)}: ${outcome.textContent || "Undecided"}.`);
    if (decision) onDecided();
  }
  const choices = choicesFor(row);
  const buttons = choices.map(({ key, name, decision }) => {
    const hint = element("kbd", { ariaHidden: true }, key.toUpperCase());
    const node = button([name, hint], () => (decision ? decide(decision) : askForLabel(row, decide)));
    node.ariaKeyShortcuts = key;
    node.dataset.keys = decision?.action === "drop" ? `${key} d` : key;
    return node;
  });
  const outcome = element("span", { className: "outcome" });
  const clear = button("Clear", () => (buttons[0].focus(), decide(null)), { className: "plain" });
  const group = element("div", { className: "buttons choices", role: "group" }, ...buttons, outcome, clear);
  group.ariaLabel = `Decide about ${row.place}`;

  return keepUpToDate(group, () => {
    const decided = decisions.get(row.id);
    const isTaken = ({ decision }) => decision && isSameDecision(decision, decided);
    const taken = decided && (choices.find(isTaken)?.key ?? "c");
    buttons.forEach((node, position) => (node.ariaPressed = choices[position].key === taken));
    outcome.replaceChildren(...(decided ? describeDecision(decided) : []));
    clear.hidden = !decided;
  });
}

/** Create the line with a row's label and the suggested one, or return null if it has neither. */
function labelChange(row) {
  if (hasPairs || (row.label === null && row.suggestion === null)) return null;
  const caption = (text) => element("span", { className: "muted small" }, text);
  const suggested = row.suggestion !== null && [
    caption(row.isFlagged ? (row.isSure ? "→ suggested" : "→ best guess") : "next likeliest"),
    Object.assign(labelChip(row.suggestion), { className: "label suggested" }),
  ];
  return element("p", { className: "labels" }, caption("Label"), labelChip(row.label ?? ""), ...(suggested || []));
}

const reasonFor = (row) => row.reason !== null && element("p", { className: "reason", dir: "ltr" }, row.reason);

/** Create a fold that shows what is decided about a row, and opens to its suggestion, its reason and its buttons. */
function foldedChoices(row) {
  const summary = element("summary");
  keepUpToDate(summary, () => {
    const decided = decisions.get(row.id);
    summary.replaceChildren(...(decided ? describeDecision(decided) : ["Decide"]));
    summary.classList.toggle("outcome", decided !== null);
  });
  const content = element("div", {}, row.suggestion !== null && labelChange(row), reasonFor(row), choiceButtons(row));
  return element("details", { className: "decidable" }, summary, content);
}

/** Return the letter of a key that was pressed on its own outside a text box. It is the same in any script. */
function shortcutOf(event) {
  const isTyping = event.target.matches("input, select") || event.target.closest("dialog");
  if (isTyping || event.ctrlKey || event.metaKey || event.altKey) return null;
  const isOtherScript = event.key.length === 1 && event.key > "\u007f";
  return (isOtherScript ? event.code.replace("Key", "") : event.key).toLowerCase();
}

/** Press the button in `container` that has this key, if there is one. A key that is held down decides only once. */
function pressChoice(container, key, event) {
  const node = /^[a-z]$/.test(key ?? "") && container?.querySelector(`button[data-keys~="${key}"]`);
  if (!node) return;
  event.preventDefault();
  if (!event.repeat) node.click();
}

addEventListener("keydown", (event) => pressChoice(event.target.closest(".decidable[open]"), shortcutOf(event), event));
