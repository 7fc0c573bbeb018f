// The dialog in which the reader gives a row another label: a class, several classes, or a number.

const SHOWN_CLASSES = 200;
const NUMBER = /^[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?$/i;

/** Return the known classes in a multi-label row's label, which is a JSON list or names between separators. */
function classesIn(label) {
  let names;
  try {
    names = JSON.parse(label);
  } catch {
    names = null;
  }
  const unquote = (part) => part.replace(/^[\s['"]+|[\s\]'"]+$/g, "");
  if (!Array.isArray(names)) names = [label, ...label.split(/[,;|\n]/).map(unquote)];
  return audit.classes.filter((name) => names.map(String).includes(name));
}

/** Return the classes that have every word of a search. A class that equals the search, or starts with it, is first. */
function findClasses(search) {
  const plain = (text) => searchable(text.replaceAll("_", " ")).trim();
  const wanted = plain(search);
  const rank = (name) => (plain(name) === wanted ? 0 : plain(name).startsWith(wanted) ? 1 : 2);
  return audit.classes
    .filter((name) => wanted.split(" ").every((word) => plain(name).includes(word)))
    .sort((one, other) => rank(one) - rank(other));
}

/** Create a search box above a list of classes. `entry` creates the control for a class, and Enter uses the first. */
function classList(entry, onEmptyEnter) {
  const search = element("input", { type: "search", dir: "auto", placeholder: "Search the classes", autofocus: true });
  search.ariaLabel = search.placeholder;
  const list = element("div", { className: "classes", role: "group", ariaLabel: "Classes" });
  const status = element("output", { className: "muted small" });
  const controls = () => [...list.querySelectorAll("button, input")];

  function draw() {
    const found = findClasses(search.value);
    const isSearching = search.value.trim() !== "";
    list.replaceChildren(...found.slice(0, SHOWN_CLASSES).map(entry));
    list.classList.toggle("searching", isSearching);
    if (found.length > SHOWN_CLASSES) status.textContent = `Search to see the other ${found.length - SHOWN_CLASSES}.`;
    else if (found.length === 0) status.textContent = "No class matches.";
    else status.textContent = isSearching ? "Enter chooses the first class." : "";
  }

  function onkeydown(event) {
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (event.isComposing) return;
    if (step) {
      const stops = [search, ...controls()];
      stops[stops.indexOf(event.target) + step]?.focus();
    } else if (event.key === "Enter" && event.target === search && search.value.trim() !== "") {
      if (controls().length === 0) return;
      controls()[0].click();
      search.value = "";
      draw();
    } else if (event.key === "Enter" && !event.target.matches("button")) {
      onEmptyEnter?.();
    } else {
      return;
    }
    event.preventDefault();
  }

  search.oninput = draw;
  draw();
  return element("div", { className: "class-list", onkeydown }, search, list, status);
}

/** Each editor returns its `content`, and `apply` if it needs a button. It calls `choose` with the new label. */
function oneClassEditor(row, choose) {
  const entry = (name) =>
    button(
      [isolated(name), name === row.label && badge("now"), name === row.suggestion && badge("suggested", "good")],
      () => choose(name),
    );
  return { content: classList(entry) };
}

function severalClassesEditor(row, choose) {
  const chosen = new Set(classesIn(decisions.get(row.id)?.label ?? row.suggestion ?? row.label ?? ""));
  const inOrder = () => audit.classes.filter((name) => chosen.has(name));
  const summary = element("p", { className: "chosen-classes", role: "status" });
  const summarize = () =>
    summary.replaceChildren(chosen.size ? "Chosen:" : "No class is chosen.", ...inOrder().map(labelChip));
  const entry = (name) => {
    const box = element("input", { type: "checkbox", checked: chosen.has(name) });
    box.onchange = () => {
      if (box.checked) chosen.add(name);
      else chosen.delete(name);
      summarize();
    };
    return element("label", {}, box, isolated(name));
  };
  const apply = () => choose(JSON.stringify(inOrder()));
  summarize();
  return { content: element("div", { className: "class-list" }, summary, classList(entry, apply)), apply };
}

function numberEditor(row, choose) {
  const value = decisions.get(row.id)?.label ?? row.suggestion ?? "";
  const input = element("input", { type: "text", value, autofocus: true, onfocus: () => input.select() });
  const problem = element("p", { className: "alert small", role: "alert" });
  function apply() {
    const text = input.value.trim();
    if (NUMBER.test(text) && Number.isFinite(Number(text))) choose(text);
    else problem.textContent = "Type a number such as 3 or -0.25, with a point before any decimals.";
  }
  input.onkeydown = (event) => {
    if (event.key !== "Enter") return;
    event.preventDefault();
    apply();
  };
  return { content: element("div", {}, element("label", {}, "New score ", input), problem), apply };
}

/** Open the dialog for a row. Unless the reader cancels it, `decide` is called with the decision. */
function askForLabel(row, decide) {
  function finish(decision) {
    dialog.close();
    decide(decision);
  }
  const choose = (label) => finish(label === row.label ? { action: "keep" } : { action: "relabel", label });
  const editor = { classes: oneClassEditor, multi_label: severalClassesEditor, scores: numberEditor }[audit.task];
  const { content, apply } = editor(row, choose);
  const dialog = element(
    "dialog",
    { ariaLabel: "Change the label", onclose: () => dialog.remove() },
    element("h3", {}, "Change the label of ", isolated(row.place)),
    fieldList(row.fields),
    content,
    element(
      "div",
      { className: "buttons" },
      apply && button("Apply", apply, { className: "primary" }),
      button("Drop the row", () => finish({ action: "drop" })),
      button("Cancel", () => dialog.close()),
    ),
  );
  document.body.append(dialog);
  dialog.showModal();
}
