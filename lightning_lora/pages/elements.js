"use strict";
// Functions that create the parts of a page. A *table* is a set of rows in the form that columns.py gives them.

const data = JSON.parse(document.getElementById("data").textContent);

/** Create an element. Strings among the children become text nodes, so no row's text is ever parsed as markup. */
function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.filter((child) => child !== null && child !== undefined && child !== false));
  return node;
}

/** Return an entry of a dictionary-encoded column. */
const decode = (column, index) => column.values[column.codes[index]];
const thousands = (number) => number.toLocaleString("en-US", { maximumFractionDigits: 0 });
const counted = (number, noun) => `${thousands(number)} ${noun}${number === 1 ? "" : "s"}`;
const capitalize = (text) => text.charAt(0).toUpperCase() + text.slice(1);
/** Wrap a user's text so that right-to-left characters in it cannot reorder the text around it. */
const isolated = (text) => element("bdi", {}, text);
const badge = (text, kind = "") => element("span", { className: `badge ${kind}` }, text);

/** Have a screen reader say this. */
function announce(text) {
  document.getElementById("announcement").textContent = text;
}

/** Create a button. It is switched off through `ariaDisabled`, because a disabled button loses the keyboard's focus. */
function button(children, action, properties = {}) {
  const node = element("button", { type: "button", ...properties }, ...[children].flat());
  node.onclick = () => {
    if (node.ariaDisabled !== "true") action();
  };
  return node;
}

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

/** Return where a row is in the user's data: "line 12", "a.csv:12" among several files, or "row 11" without lines. */
function placeOf(table, index) {
  const line = table.line[index];
  if (line === null) return `row ${table.id[index]}`;
  return table.file.values.length > 1 ? `${decode(table.file, index)}:${line}` : `line ${line}`;
}

/** Return a row's texts as pairs of a name and a text. */
const fieldsOf = (table, index) => decode(table.names, index).map((name, field) => [name, table.texts[index][field]]);

const sideClass = (name) => (["chosen", "rejected"].includes(name) ? name : "");

/** Create the list of some texts under their names, in which the matches of a search pattern are highlighted. */
function fieldList(fields, pattern = null) {
  const entries = fields.map(([name, text]) => [
    element("dt", {}, isolated(capitalize(name).replaceAll("_", " "))),
    element("dd", { dir: "auto" }, ...(text === "" ? [] : highlight(text, pattern))),
  ]);
  const isPair = ["chosen", "rejected"].every((side) => fields.some(([name]) => name === side));
  if (!isPair) return element("dl", { className: "fields" }, ...entries.flat());
  const groups = entries.map((entry, index) => element("div", { className: sideClass(fields[index][0]) }, ...entry));
  return element("dl", { className: "fields pair" }, ...groups);
}

/** A bar with the buttons that turn pages. It stays in view, so the focus is seen wherever the page has scrolled to. */
class Pager {
  /** `draw` is called with the positions of the first entry of a page, and of the entry after its last. */
  constructor(size, draw, ...otherControls) {
    this.size = size;
    this.draw = draw;
    this.status = element("output");
    this.previous = button("Previous", () => this.turn(-1));
    this.next = button("Next", () => this.turn(1));
    const buttons = element("div", { className: "buttons" }, this.previous, this.next);
    this.node = element("div", { className: "pager" }, this.status, ...otherControls, buttons);
  }

  /** Draw the page that has the entry at `position`, of `count` entries. */
  show(count, position = 0, textIfEmpty = "") {
    this.count = count;
    this.start = position - (position % this.size);
    const stop = Math.min(count, this.start + this.size);
    const range = `${thousands(this.start + 1)} to ${thousands(stop)} of ${thousands(count)}`;
    this.status.textContent = count ? range : textIfEmpty;
    this.previous.ariaDisabled = this.start === 0;
    this.next.ariaDisabled = stop === count;
    this.next.parentNode.hidden = count <= this.size;
    this.draw(this.start, stop);
  }

  turn(step) {
    this.show(this.count, this.start + step * this.size);
    this.node.parentNode.scrollIntoView();
  }
}

/** Add a button that copies the text of the <code> in `box`. If the browser refuses, the text is selected instead. */
function addCopyButton(box) {
  const code = box.querySelector("code");
  const copy = button("Copy", async () => {
    try {
      await navigator.clipboard.writeText(code.textContent);
      copy.textContent = "Copied";
    } catch {
      getSelection().selectAllChildren(code);
      copy.textContent = "Selected";
    }
    announce(`${copy.textContent} the command.`);
    setTimeout(() => (copy.textContent = "Copy"), 2000);
  });
  copy.ariaLabel = `Copy the command: ${box.parentNode.querySelector("h3").textContent}`;
  box.append(copy);
}

document.querySelectorAll(".command").forEach(addCopyButton);
