"""Showing what a datamodule made of the user's rows, before any training."""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from lightning_lora.core.rows import Rows
from lightning_lora.core.text import counted, listing
from lightning_lora.datamodules.row import RowDataModule
from lightning_lora.datamodules.tokenization.rows import TokenizedRows
from lightning_lora.errors import InputError

_SHOWN_CHARACTERS = 600
_LEAST_OF_A_PIECE = 80
_HARMLESS = "\n\t\xa0\u3000\u200c\u200d"
_GREEN, _RESET = "\x1b[32m", "\x1b[0m"


class _Piece(NamedTuple):
    text: str
    is_trained: bool


@dataclass(frozen=True)
class Preview:
    split: str
    rows: TokenizedRows
    examples: list[int]

    def as_json(self) -> dict[str, Any]:
        rows = self.rows
        return {
            "split": self.split,
            "source": rows.table.name,
            "rows": len(rows.table),
            "kept": len(rows),
            "held_out": rows.held_out,
            "layout": rows.layout.name,
            "columns": dict(rows.layout.columns),
            "unused_columns": list(rows.layout.unused),
            "settings": rows.settings.known(),
            "notes": [
                {"text": rows.sentence(note), "count": note.number, "first_rows": note.first} for note in rows.notes
            ],
            "lengths": self._lengths(),
            "examples": [self._example(row) for row in self.examples],
        }

    def as_text(self, color: bool = False) -> str:
        rows, settings = self.rows, self.rows.settings
        other = "held out for validation" if self.split == "train" else "left for training"
        facts = {
            "Source": f"{rows.table.name} ({self.split})",
            "Rows": f"{len(rows.table):,} read, {len(rows):,} kept"
            + f", {rows.held_out:,} {other}" * (rows.held_out > 0),
            "Layout": f"{rows.layout.name}: {rows.layout.origins}",
            "Unused": listing(map(repr, rows.layout.unused), 20),
            "Template": rows.template,
            "Classes": settings.labels and f"{len(settings.labels):,}: {listing(settings.labels, 10)}",
            "Labels": "any number of classes for each row"
            if settings.multi_label
            else settings.regression and "numbers, for regression",
            "Tokens": "{min:,} to {max:,} a row; median {median:,}, 95% within {p95:,}; {total:,} in all".format_map(
                self._lengths()
            ),
        }
        lines = [f"{name:<9}{value}" for name, value in facts.items() if value]
        lines += [f"{'Note':<9}{rows.sentence(note)}" for note in rows.notes]
        examples = [_shown(rows, row, _pieces(rows, row), color) for row in self.examples]
        return "\n\n".join(["\n".join(_printable(line).replace("\n", r"\n") for line in lines), *examples])

    def _lengths(self) -> dict[str, int]:
        lengths = np.asarray(self.rows.lengths)
        quantiles = np.quantile(lengths, [0, 0.5, 0.95, 1], method="inverted_cdf").tolist()
        return dict(zip(("min", "median", "p95", "max"), quantiles, strict=True)) | {"total": int(lengths.sum())}

    def _example(self, row: int) -> dict[str, Any]:
        file, line = self.rows.table.origin(row)
        return {
            "row": row,
            "file": file,
            "line": line,
            "text": _decoded(self.rows, self.rows.tokens[row].ids),
            "trained": [piece.text for piece in _pieces(self.rows, row) if piece.is_trained],
        }


def preview(datamodule: RowDataModule, split: str = "train", examples: int = 3) -> Preview:
    """Of a split that is loaded, with its first few rows as the examples."""
    rows = datamodule.rows(split)
    if not isinstance(rows, TokenizedRows):
        raise InputError(f"{type(datamodule).__name__} has no text to preview; use a datamodule that reads files.")
    rows = rows or rows.without_answers(only_as_far=False)  # A pool that is yet to be labelled.
    return Preview(split, rows, list(rows.ids[:examples]))


def show_row(rows: Rows, row: int, color: bool = False) -> str:
    """A row with its trained spans marked, and shortened if it is long. Empty if the rows are not text."""
    if not isinstance(rows, TokenizedRows):
        return ""
    pieces = _pieces(rows, row)
    if sum(len(piece.text) for piece in pieces) > _SHOWN_CHARACTERS:
        if len(pieces) > 6:
            pieces = [*pieces[:2], _Piece("\n[...]\n", False), *pieces[-3:]]
        room = max(_LEAST_OF_A_PIECE, _SHOWN_CHARACTERS // len(pieces))
        pieces = [piece._replace(text=_shortened(piece.text, room)) for piece in pieces]
    return _shown(rows, row, pieces, color)


def _pieces(rows: TokenizedRows, row: int) -> list[_Piece]:
    encoded, settings = rows.tokens[row], rows.settings
    if encoded.bounds:
        parts = (encoded.ids[start:stop] for start, stop in pairwise([0, *encoded.bounds, len(encoded.ids)]))
        return [_Piece(_decoded(rows, ids), index % 2 == 1) for index, ids in enumerate(parts) if ids]
    source = _Piece(_decoded(rows, encoded.ids), False)
    if settings.labels and settings.multi_label and not math.isnan(encoded.label):
        classes = [_Piece(settings.labels[index], True) for index in encoded.classes] or [_Piece("no class", False)]
        return [source, _Piece("\n->", False), *(piece for found in classes for piece in (_Piece(" ", False), found))]
    if not math.isnan(encoded.label):
        target = settings.labels[int(encoded.label)] if settings.labels else str(encoded.label)
    else:
        target = _decoded(rows, list(encoded.second)) if settings.template else ""
    return [source, _Piece("\n-> ", False), _Piece(target, True)] if target else [source]


def _decoded(rows: TokenizedRows, ids: list[int]) -> str:
    return str(rows.tokenizer.decode(ids, clean_up_tokenization_spaces=False))


def _shown(rows: TokenizedRows, row: int, pieces: list[_Piece], color: bool) -> str:
    opening, closing = (f"{_GREEN}[[", f"]]{_RESET}") if color else ("[[", "]]")
    length = counted(rows.lengths[rows.ids.index(row)], "token")
    heading = f"Row {row} ({_printable(rows.table.place(row))}; {length}), with what is trained in [[ ]]:"
    texts = (opening + _printable(text) + closing if is_trained else _printable(text) for text, is_trained in pieces)
    return f"{heading}\n{''.join(texts).rstrip()}"


def _shortened(text: str, room: int) -> str:
    return text if len(text) <= room else f"{text[: room // 2]} [...] {text[-(room // 2) :]}"


def _printable(text: str) -> str:
    """A row must not be able to move the cursor or to reverse the line."""
    return "".join(char if char.isprintable() or char in _HARMLESS else ascii(char)[1:-1] for char in text)
