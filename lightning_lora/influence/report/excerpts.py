"""Rows' texts, read once and cut so that the page stays of a size that a browser opens quickly."""

from collections.abc import Container, Mapping
from dataclasses import replace

from lightning_lora.core.rows import RowText
from lightning_lora.influence.result import ScoredRows

ROW_CHARACTERS = 3_000
GAP = " […] "


class Excerpts:
    """A ``describe`` that shares ``budget`` characters among ``count`` rows. The ``featured`` ids get their fill."""

    def __init__(self, rows: ScoredRows, count: int, budget: int, featured: Container[int] = ()) -> None:
        self.rows = replace(rows, describe=self._excerpt)
        self.characters = min(ROW_CHARACTERS, budget // max(count, 1))
        self.cut_rows = 0
        self._describe, self._featured = rows.describe, featured
        self._texts: dict[int, RowText] = {}

    def _excerpt(self, row: int) -> RowText:
        if row not in self._texts:
            text = self._describe(row)
            characters = ROW_CHARACTERS if row in self._featured else self.characters
            if sum(map(len, text.fields.values())) > characters:
                text = replace(text, fields=cut_fields(text.fields, characters))
                self.cut_rows += 1
            self._texts[row] = text
        return self._texts[row]


def cut_fields(fields: Mapping[str, str], characters: int) -> dict[str, str]:
    """Short fields stay whole, and the long ones share what is left."""
    kept = dict(fields)
    for done, name in enumerate(sorted(fields, key=lambda name: len(fields[name]))):
        kept[name] = cut(fields[name], characters // (len(fields) - done))
        characters -= len(kept[name])
    return kept


def cut(text: str, characters: int) -> str:
    """Drop the middle: conversations often start alike, and differ at the end."""
    half = max(1, (characters - len(GAP)) // 2)
    return text if len(text) <= max(characters, 2 * half + len(GAP)) else text[:half] + GAP + text[-half:]
