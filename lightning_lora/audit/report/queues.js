// The section in which the reader works through a *queue* of rows. Each row is shown as a *card*.

const CARDS_PER_PAGE = 10;
const QUEUES = [
  {
    name: "Flagged",
    ids: () => audit.flagged,
    purpose: "These rows are probably wrong. The most suspect come first.",
    whenEmpty: "No row is flagged.",
  },
  {
    name: "Improve the audit",
    ids: () => audit.toReview,
    purpose:
      "Check these rows to make the next audit better. Many are not flagged, and saying that a row is right helps as " +
      "much as correcting one. Go in order, and stop whenever you like.",
    whenEmpty: "The audit has no rows to ask about.",
  },
  {
    name: "Decided",
    ids: () => decisions.ids().filter((id) => positions.has(id)),
    purpose: "These are all your decisions, including those about rows that you found elsewhere on this page.",
    whenEmpty: "You have not decided about any row yet.",
    hasNoGoal: true,
  },
];

const isSettled = (id) => trustedRows.has(id) || decisions.get(id) !== null;

/** Create a sentence about another row with the same input, preferably one with another answer, if there is any. */
function duplicateNote(row) {
  const group = duplicateGroups.get(row.id) ?? [];
  const others = group.slice(0, 50).filter((id) => id !== row.id).map(auditedRow);
  const other = others.find(({ answer }) => answer !== row.answer) ?? others[0];
  if (!other) return null;
  const label = other.label === null ? [] : [", labelled ", labelChip(other.label)];
  return element("p", { className: "reason" }, "Nearly the same input is at ", isolated(other.place), ...label, ".");
}

function reviewCard(row, onDecided) {
  const suspicion = row.suspicion !== null && `${formatPercent(row.suspicion)} suspicion`;
  const head = element(
    "div",
    { className: "card-head" },
    element("b", { className: "where" }, isolated(capitalize(row.place))),
    ...rowBadges(row),
    element("span", { className: "muted small suspicion" }, suspicion),
  );
  const content = element("div", {}, head, fieldList(row.texts), labelChange(row), reasonFor(row), duplicateNote(row));
  const card = element("article", { className: "review-card", tabIndex: -1 }, content, choiceButtons(row, onDecided));
  card.ariaLabel = capitalize(row.place);
  card.dataset.row = row.id;
  card.classList.toggle("one-text", row.texts.length === 1);
  return keepUpToDate(card, () => card.classList.toggle("settled", isSettled(row.id)));
}

/** Create the button that loads a review, and the hidden input that it opens. `report` is told how that went. */
function loadControls(report) {
  const input = element("input", { type: "file", accept: ".json,application/json", hidden: true });
  input.onchange = () => {
    const [file] = input.files;
    // Unlike `file.text()`, a FileReader also reads a file that an editor has saved as UTF-16.
    const reader = new FileReader();
    reader.onloadend = () => {
      try {
        if (reader.error) throw new Error("It could not be read.");
        report(decisions.load(reader.result));
      } catch (error) {
        report(isolated(file.name), ` was not loaded. ${error.message}`);
      }
      input.value = "";
    };
    if (file) reader.readAsText(file);
  };
  return [button("Load a saved review", () => input.click(), { className: "plain small" }), input];
}

function keyHelp() {
  const keys = [["A", "accept"], ["R", "row is right"], hasLabels && ["C", "change"], ["D", "drop"]];
  const entries = [...keys, ["J", "next"], ["K", "previous"], ["U", "undo"]].filter(Boolean);
  const items = entries.map(([key, meaning]) => element("span", {}, element("kbd", {}, key), ` ${meaning}`));
  return element("p", { className: "keys" }, ...items);
}

class Review {
  constructor(section) {
    this.section = section;
    this.tabs = QUEUES.map((queue) => button([], () => this.open(queue)));
    this.purpose = element("p", { className: "muted purpose" });
    this.list = element("div", { className: "queue" });
    this.bar = element("progress", { ariaLabel: "Decided rows of this queue" });
    this.progress = element("span");
    this.undoButton = button("Undo", () => this.undo());
    this.toCommands = element("a", { href: "#next" }, "See the commands");
    this.message = element("p", { className: "note", role: "status", hidden: true });
    this.storageWarning = element(
      "p",
      { className: "note", role: "alert" },
      "This browser does not let the page store your decisions, so a reload would lose them. Save them first.",
    );
    const progress = element("div", { className: "progress" }, this.bar, this.progress);
    const actions = element("div", { className: "buttons" }, this.toCommands, this.undoButton, saveButton());
    this.pager = new Pager(CARDS_PER_PAGE, (start, stop) => this.draw(start, stop), progress, actions);

    const load = loadControls((...message) => {
      this.message.replaceChildren(...message);
      this.message.hidden = false;
      this.open(this.queue);
    });
    const tabs = element("div", { className: "tabs", role: "group", ariaLabel: "Queues" }, ...this.tabs);
    const top = element("div", { className: "review-top" }, tabs, ...load);
    const parts = [top, this.storageWarning, this.message, this.purpose, keyHelp(), this.list, this.pager.node];
    section.append(element("div", { className: "card" }, ...parts));

    this.open(QUEUES.find((queue) => queue.ids().some((id) => !trustedRows.has(id))) ?? QUEUES[0]);
    followDecisions(() => this.refresh());
    addEventListener("keydown", (event) => this.onKey(event));
  }

  /** Show a queue, at its first row that is not decided yet. */
  open(queue) {
    this.queue = queue;
    this.ids = queue.ids();
    this.purpose.textContent = this.ids.length ? queue.purpose : queue.whenEmpty;
    const position = Math.max(0, this.ids.findIndex((id) => !isSettled(id)));
    this.pager.show(this.ids.length, position);
    this.mark(position);
    this.refresh();
  }

  draw(start, stop) {
    const cards = this.ids.slice(start, stop).map((id, offset) => {
      const card = reviewCard(auditedRow(id), () => this.advance(start + offset));
      card.addEventListener("focusin", () => this.mark(start + offset));
      return card;
    });
    this.list.replaceChildren(...cards);
    this.mark(start);
  }

  refresh() {
    QUEUES.forEach((queue, position) => {
      this.tabs[position].replaceChildren(queue.name, " ", badge(thousands(queue.ids().length)));
      this.tabs[position].ariaPressed = queue === this.queue;
    });
    const settled = this.ids.filter(isSettled).length;
    Object.assign(this.bar, { max: Math.max(1, this.ids.length), value: settled });
    this.progress.textContent = `${thousands(settled)} of ${thousands(this.ids.length)} decided`;
    this.bar.parentNode.hidden = this.queue.hasNoGoal || this.ids.length === 0;
    this.undoButton.ariaDisabled = decisions.history.length === 0;
    this.toCommands.hidden = !decisions.isSaved;
    this.storageWarning.hidden = decisions.hasStorage;
  }

  get currentCard() {
    return this.list.children[this.position - this.pager.start];
  }

  /** Make a card of this page the current one. */
  mark(position) {
    this.position = position;
    for (const card of this.list.children) card.classList.toggle("current", card === this.currentCard);
  }

  /** Give the focus to the card at a position of the queue, on whichever page it is. */
  goTo(position) {
    if (position < 0 || position >= this.ids.length) return;
    const isOnThisPage = position >= this.pager.start && position < this.pager.start + CARDS_PER_PAGE;
    if (!isOnThisPage) this.pager.show(this.ids.length, position);
    this.mark(position);
    this.currentCard.focus({ preventScroll: true });
    this.currentCard.scrollIntoView({ block: "nearest" });
  }

  /** Go on to the next row that is not decided yet, or stay at this one if there is none after it. */
  advance(from) {
    const next = this.ids.findIndex((id, position) => position > from && !isSettled(id));
    this.goTo(next < 0 ? from : next);
  }

  undo() {
    const ids = decisions.undo();
    if (ids.length === 0) return;
    const isOneRow = ids.length === 1 && positions.has(ids[0]);
    announce(`Undid the decision about ${isOneRow ? auditedRow(ids[0]).place : counted(ids.length, "row")}.`);
    if (isOneRow) this.goTo(this.ids.indexOf(ids[0]));
  }

  /** The keys work while the focus is in this section or nowhere. They decide only about a card that can be seen. */
  onKey(event) {
    const key = shortcutOf(event);
    const isInSection = this.section.contains(event.target);
    const box = this.currentCard?.getBoundingClientRect();
    const isInView = box !== undefined && box.bottom > 0 && box.top < innerHeight;
    if (key === null || !(isInSection || (event.target === document.body && isInView))) return;
    const arrows = event.target === this.currentCard ? { arrowdown: 1, arrowup: -1 } : {};
    const step = { j: 1, k: -1, ...arrows }[key];
    if (step) {
      event.preventDefault();
      this.goTo(this.position + step);
    } else if (key === "u") {
      if (!event.repeat) this.undo();
    } else if (isInView) {
      pressChoice(this.currentCard, key, event);
    } else if (/^[acdr]$/.test(key)) {
      this.goTo(this.position);
    }
  }
}

const review = new Review(document.getElementById("review"));
for (const link of document.querySelectorAll(".start-review")) {
  link.onclick = (event) => {
    event.preventDefault();
    review.section.scrollIntoView();
    review.goTo(review.position);
  };
}
