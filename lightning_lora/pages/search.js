// Searching a table. The words of a search may stand in any order, and a row has to match all of them.

const SEARCH_HELP = 'Words, "a phrase", line:12, label:name or #12 for row 12';
// This matches one term: an optional `line:`, `line ` or `label:`, and then a phrase in quotes or a word.
const SEARCH_TERM = /(?:(line)(?::\s*|\s+)(?=\d[\d,]*(?:\s|$))|(label):\s*)?(?:["“„]([^"“”]*)["“”]?|(\S+))/giu;

const searchable = (text) => text.normalize().toLowerCase().replace(/\s+/g, " ");
const escapeRegExp = (text) => text.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");

/** Split a search into the ids, lines, labels, words and phrases that it asks for. */
function parseSearch(search) {
  const terms = { ids: [], lines: [], labels: [], words: [], phrases: [] };
  for (const [, line, label, phrase, word] of search.matchAll(SEARCH_TERM)) {
    const text = searchable(phrase ?? word);
    if (text.trim() === "" || text === "label:" || text === "line:") continue;
    if (line) terms.lines.push(Number(text.replaceAll(",", "")));
    else if (label) terms.labels.push(text);
    else if (phrase !== undefined) terms.phrases.push(text);
    else if (/^#\d+$/.test(text)) terms.ids.push(Number(text.slice(1)));
    else terms.words.push(text);
  }
  return terms;
}

/** Finds the rows of a table that match a search. A row's label is its first text with one of the `labelNames`. */
class TableSearch {
  constructor(table, labelNames) {
    this.table = table;
    this.labelFields = table.names.values.map((names) => names.findIndex((name) => labelNames.includes(name)));
  }

  /** Return the matching ones of some indices, and a pattern for the texts to highlight, which may be null. */
  find(search, indices) {
    const { table } = this;
    const { ids, lines, labels, words, phrases } = parseSearch(search);
    const tests = [...labels.map((label) => this.labelTest(label)), ...phrases.map((text) => this.textTest(text))];
    if (ids.length) tests.push((index) => ids.includes(table.id[index]));
    if (lines.length) tests.push((index) => lines.includes(table.line[index]));
    // A word such as 12 or a.csv:12 may be a row's place as well as a part of its text. The row at that place is first.
    const placeTests = words.map((word) => this.placeTest(word));
    words.forEach((word, position) => {
      const isInText = this.textTest(word);
      tests.push((index) => placeTests[position](index) || isInText(index));
    });
    const isAtPlace = (index) => placeTests.some((test) => test(index));
    const found = indices.filter((index) => tests.every((test) => test(index)));

    const typed = [...phrases, ...words].map((text) => escapeRegExp(text).replaceAll(" ", "\\s+"));
    return {
      found: found.filter(isAtPlace).concat(found.filter((index) => !isAtPlace(index))),
      pattern: typed.length ? new RegExp(`(${typed.join("|")})`, "iu") : null,
    };
  }

  textTest(text) {
    const { table } = this;
    // The fields are joined by a line break, which no search contains, so that a phrase cannot span two of them.
    this.texts ??= table.texts.map((texts, index) =>
      [...texts, decode(table.group, index) ?? ""].map(searchable).join("\n"),
    );
    return (index) => this.texts[index].includes(text);
  }

  placeTest(word) {
    const { table } = this;
    const [, file = "", line] = word.match(/^(?:(.+):)?(\d+)$/) ?? [];
    if (line === undefined) return () => false;
    return (index) => table.line[index] === Number(line) && searchable(decode(table.file, index) ?? "").endsWith(file);
  }

  /** A label that some row has in full finds only such rows. Any other text finds the labels that contain it. */
  labelTest(label) {
    const { table } = this;
    this.labels ??= table.texts.map((texts, index) =>
      searchable(texts[this.labelFields[table.names.codes[index]]] ?? decode(table.group, index) ?? "").trim(),
    );
    if (this.labels.includes(label)) return (index) => this.labels[index] === label;
    return (index) => this.labels[index].includes(label);
  }
}
