"""Shortening the rows' texts, so that a page stays small enough for a browser to open quickly."""

from collections.abc import Callable, Container, Mapping
from dataclasses import replace

from lightning_lora.core.rows import RowText

ROW_CHARACTERS = 3_000
"""The most characters that a page shows of one row."""
GAP = " […] "


class Excerpts:
    """A reader of rows that shortens each row's texts to their share of a budget. A label always stays whole.

    Args:
        describe: Reads the whole texts of the row with a given id.
        count: The number of rows that the page will show.
        budget: The most characters for all of those rows together.
        featured: The ids of the rows that may keep ``ROW_CHARACTERS`` characters, whatever the budget is. Each of them
            is read only once, however often it is asked for.

    Attributes:
        characters: The number of characters that a row may keep if it is not featured.
        shortened: The ids of the rows whose texts have been read and shortened so far.
    """

    def __init__(
        self, describe: Callable[[int], RowText], count: int, budget: int, featured: Container[int] = ()
    ) -> None:
        self.characters = min(ROW_CHARACTERS, budget // max(count, 1))
        self.shortened: set[int] = set()
        self._describe = describe
        self._featured = featured
        self._featured_texts: dict[int, RowText] = {}

    def __call__(self, row: int) -> RowText:
        if row not in self._featured:
            return self._read(row, self.characters)
        if row not in self._featured_texts:
            self._featured_texts[row] = self._read(row, ROW_CHARACTERS)
        return self._featured_texts[row]

    def _read(self, row: int, characters: int) -> RowText:
        text = self._describe(row)
        if sum(map(len, text.fields.values())) <= characters:
            return text
        fields = shorten_fields(text.fields, characters)
        if fields != text.fields:
            self.shortened.add(row)
        return replace(text, fields=fields)


def shorten_fields(fields: Mapping[str, str], characters: int) -> dict[str, str]:
    """Shorten the fields to about this many characters in all, without counting or cutting a label.

    Short fields stay whole, and long ones share the rest.
    """
    shortened = dict(fields)
    shortest_first = sorted((name for name in fields if name != "label"), key=lambda name: len(fields[name]))
    for position, name in enumerate(shortest_first):
        fields_left = len(shortest_first) - position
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
