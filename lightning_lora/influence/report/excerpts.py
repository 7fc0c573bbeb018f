"""Shortening the rows' texts, so that the page stays small enough for a browser to open quickly."""

from collections.abc import Container, Mapping
from dataclasses import replace

from lightning_lora.core.rows import RowText
from lightning_lora.influence.result import ScoredRows

ROW_CHARACTERS = 3_000
"""The most characters that the page shows of one row."""
GAP = " […] "


class Excerpts:
    """A view of some rows in which each text is read only once, and is shortened to its share of a budget.

    Args:
        rows: The rows with their whole texts.
        count: The number of rows that the page will show.
        budget: The most characters for all of those rows together.
        featured: The ids of the rows that may keep ``ROW_CHARACTERS`` characters, whatever the budget is.

    Attributes:
        rows: The same rows with the shortened texts.
        characters: The number of characters that a row may keep if it is not featured.
        shortened_rows: The number of rows whose texts have been read and shortened so far.
    """

    def __init__(self, rows: ScoredRows, count: int, budget: int, featured: Container[int] = ()) -> None:
        self.rows = replace(rows, describe=self._excerpt)
        self.characters = min(ROW_CHARACTERS, budget // max(count, 1))
        self.shortened_rows = 0
        self._describe = rows.describe
        self._featured = featured
        self._texts: dict[int, RowText] = {}

    def _excerpt(self, row: int) -> RowText:
        if row not in self._texts:
            text = self._describe(row)
            characters = ROW_CHARACTERS if row in self._featured else self.characters
            if sum(map(len, text.fields.values())) > characters:
                text = replace(text, fields=shorten_fields(text.fields, characters))
                self.shortened_rows += 1
            self._texts[row] = text
        return self._texts[row]


def shorten_fields(fields: Mapping[str, str], characters: int) -> dict[str, str]:
    """Shorten the fields to about this many characters in all. Short ones stay whole, and long ones share the rest."""
    shortened = dict(fields)
    shortest_first = sorted(fields, key=lambda name: len(fields[name]))
    for position, name in enumerate(shortest_first):
        fields_left = len(fields) - position
        shortened[name] = shorten(fields[name], characters // fields_left)
        characters -= len(shortened[name])
    return shortened


def shorten(text: str, characters: int) -> str:
    """Cut the middle out of a text that is too long. Conversations often start alike and differ at the end.

    Example:
        >>> shorten("The quick brown fox jumps", 15)
        'The q […] jumps'
    """
    half = max(1, (characters - len(GAP)) // 2)
    if len(text) <= max(characters, 2 * half + len(GAP)):
        return text
    return text[:half] + GAP + text[-half:]
