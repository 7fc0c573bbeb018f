// The reader's decisions: keeping them in the browser, undoing them, and saving and loading them as a *review*.
// A decision has an `action`, which is keep, relabel or drop, and for relabel a `label`. review.py reads the file.

const ACTIONS = ["keep", "relabel", "drop"];

/**
 * The decisions about one data set. Every report on that data shares them, through the browser's local storage.
 *
 * The stored state has the `rows` that are decided, a `revision` that counts the changes, and `saves`, which holds the
 * number and the revision of the last file that was saved from each run's report.
 */
class Decisions extends EventTarget {
  key = `${audit.review.format}:${audit.review.fingerprint}`;
  state = { rows: {}, revision: 0, saves: {} };
  history = [];
  hasStorage = true;

  constructor() {
    super();
    this.update(() => {});
    addEventListener("storage", ({ key }) => {
      if (key !== this.key) return;
      this.read();
      this.dispatchEvent(new Event("change"));
    });
    addEventListener("beforeunload", (event) => {
      if (!this.hasStorage && !this.isSaved && this.ids().length) event.preventDefault();
    });
  }

  read() {
    try {
      if (this.hasStorage) this.state = { ...this.state, ...JSON.parse(localStorage.getItem(this.key)) };
    } catch {
      this.hasStorage = false;
    }
  }

  /** Change the state. It is read first, so that what another tab has decided is not lost. */
  update(change) {
    this.read();
    change(this.state);
    try {
      if (this.hasStorage) localStorage.setItem(this.key, JSON.stringify(this.state));
    } catch {
      this.hasStorage = false;
    }
    this.dispatchEvent(new Event("change"));
  }

  /** Return the decision about a row, or null. An earlier run's decision is left out if this audit already has it. */
  get(id) {
    const decision = this.state.rows[id];
    return decision && (decision.run === audit.reviewName || !trustedRows.has(id)) ? decision : null;
  }

  ids() {
    return Object.keys(this.state.rows)
      .map(Number)
      .filter((id) => this.get(id));
  }

  /** Apply pairs of an id and a decision, as one step that can be undone. The decision null takes one back. */
  set(pairs) {
    this.update((state) => {
      this.history.push(pairs.map(([id]) => [id, state.rows[id]]));
      for (const [id, decision] of pairs) {
        state.rows[id] = decision ? { ...decision, run: audit.reviewName } : undefined;
      }
      state.revision += 1;
    });
  }

  /** Take back the last step, and return the ids of its rows. */
  undo() {
    const pairs = this.history.pop() ?? [];
    if (pairs.length === 0) return [];
    this.update((state) => {
      for (const [id, earlier] of pairs) state.rows[id] = earlier;
      state.revision += 1;
    });
    return pairs.map(([id]) => id);
  }

  get isSaved() {
    return this.state.saves[audit.reviewName]?.revision === this.state.revision;
  }

  get fileNumber() {
    return (this.state.saves[audit.reviewName]?.number ?? 0) + (this.isSaved ? 0 : 1);
  }

  /**
   * The name of the file that has, or will have, the decisions as they are now. A browser would rename a second file of
   * the same name, and the commands would then read the first, so each later file gets a number.
   */
  get fileName() {
    return this.fileNumber === 1 ? audit.reviewName : audit.reviewName.replace(".json", `-${this.fileNumber}.json`);
  }

  /** Hand the review to the browser as a download. */
  save() {
    this.update((state) => (state.saves[audit.reviewName] = { number: this.fileNumber, revision: state.revision }));
    const entries = this.ids().map((row) => ({ row, action: this.get(row).action, label: this.get(row).label }));
    const text = `${JSON.stringify({ ...audit.review, decisions: entries }, null, 1)}\n`;
    const href = URL.createObjectURL(new Blob([text], { type: "application/json" }));
    element("a", { href, download: this.fileName }).click();
  }

  /** Add the decisions in the text of a review, and return a sentence that says so. If it is faulty, throw instead. */
  load(text) {
    const pairs = [...parseReview(text)];
    const replaced = pairs.filter(([id, decision]) => this.get(id) && !isSameDecision(this.get(id), decision)).length;
    if (pairs.length) this.set(pairs);
    const replacement = replaced ? ` They replace ${thousands(replaced)} of yours, which Undo brings back.` : "";
    return `Loaded ${counted(pairs.length, "decision")}.${replacement}`;
  }
}

const isSameDecision = (one, other) => one.action === other.action && one.label === other.label;

/** Return the decisions of a review by id, or throw an error whose message says what is wrong with the file. */
function parseReview(text) {
  let review;
  try {
    review = JSON.parse(text);
  } catch {
    throw new Error("It is not JSON. Choose a file that a report has saved.");
  }
  if (review?.format !== audit.review.format || !Array.isArray(review.decisions)) {
    throw new Error("It is not a review. Choose a file that a report has saved.");
  }
  if (review.version !== audit.review.version) throw new Error("Another version of lightning-lora has saved it.");
  if (review.fingerprint !== audit.review.fingerprint) {
    throw new Error("It is a review of other data, so its ids may point to other rows.");
  }
  const parsed = new Map();
  review.decisions.forEach((entry, position) => {
    const { row, action, label } = entry ?? {};
    const isRow = Number.isInteger(row) && row >= 0 && row < audit.rowCount;
    const isComplete = action === "relabel" ? typeof label === "string" && label.trim() : ACTIONS.includes(action);
    if (!isRow || !isComplete) throw new Error(`Its decision number ${position + 1} is damaged.`);
    const decision = action === "relabel" ? { action, label } : { action };
    if (parsed.has(row) && !isSameDecision(parsed.get(row), decision)) {
      throw new Error(`It has two decisions about row ${row}.`);
    }
    parsed.set(row, decision);
  });
  return parsed;
}

const decisions = new Decisions();

/** Call `refresh` now, and whenever a decision changes. */
function followDecisions(refresh) {
  decisions.addEventListener("change", refresh);
  refresh();
}

function saveButton() {
  const node = button("Save decisions", () => decisions.save());
  followDecisions(() => {
    const count = decisions.ids().length;
    const isSaved = count > 0 && decisions.isSaved;
    node.ariaDisabled = count === 0;
    node.textContent = isSaved ? "Saved. Save again" : `Save ${count ? counted(count, "decision") : "decisions"}`;
    node.className = count && !isSaved ? "save primary" : "save";
  });
  return node;
}

/** Return whether a repair would change any row, given the decisions. */
function hasRepairs() {
  const isKept = (id) => decisions.get(id)?.action === "keep";
  return audit.hasRedundantRows || !audit.flagged.every(isKept) || !decisions.ids().every(isKept);
}

/** Show the commands that use the review once there are decisions, and keep the review's name in them up to date. */
function connectSteps() {
  const steps = document.getElementById("steps-with-review");
  const mentions = [...steps.querySelectorAll(".review-name, .command span")]
    .filter((node) => node.textContent.includes(audit.reviewName))
    .map((node) => [node, node.textContent]);
  const repairSteps = [...steps.children].slice(1, -1); // These lie between saving and the next audit.
  document.getElementById("saving").append(saveButton());
  followDecisions(() => {
    steps.hidden = decisions.ids().length === 0;
    document.getElementById("steps-without-review").hidden = !steps.hidden;
    for (const step of repairSteps) step.hidden = !hasRepairs();
    for (const [node, text] of mentions) node.textContent = text.replaceAll(audit.reviewName, decisions.fileName);
  });
}

connectSteps();
