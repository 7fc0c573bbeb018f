"""Showing what a datamodule made of the user's rows, before any training."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from lightning_lora.core.rows import Rows
from lightning_lora.core.text import counted, listing
from lightning_lora.datamodules.row import RowDataModule
from lightning_lora.datamodules.tokenization.encoders import Encoded
from lightning_lora.datamodules.tokenization.rows import TokenizedRows
from lightning_lora.errors import InputError

_SHOWN_CHARACTERS = 600
_MIN_SEGMENT_CHARACTERS = 80
# These are the line feed, the tab, the no-break and ideographic spaces, and the zero-width non-joiner and joiner.
_HARMLESS_CHARACTERS = "\n\t\xa0\u3000\u200c\u200d"
_GREEN = "\x1b[32m"
_RESET = "\x1b[0m"


class _Segment(NamedTuple):
    """A stretch of a row's decoded text that is either all trained or not trained at all."""

    text: str
    is_trained: bool


@dataclass(frozen=True)
class Preview:
    """A summary of one split, with some of its rows as the model sees them.

    Attributes:
        split: The split's name.
        rows: The split's rows.
        examples: The ids of the rows to show.
    """

    split: str
    rows: TokenizedRows
    examples: list[int]

    def as_json(self) -> dict[str, Any]:
        """Return the preview as a dict that JSON can hold."""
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
                {
                    "text": summary.sentence(rows.table.place),
                    "count": summary.row_count,
                    "first_rows": summary.first_rows,
                }
                for summary in rows.warnings
            ],
            "lengths": self._length_statistics(),
            "examples": [self._example_as_json(row) for row in self.examples],
        }

    def as_text(self, color: bool = False) -> str:
        """Return the preview for a terminal. With ``color``, the trained spans are green."""
        rows = self.rows
        facts = [*self._facts().items(), *(("Note", summary.sentence(rows.table.place)) for summary in rows.warnings)]
        lines = [_escape_control_characters(f"{name:<9}{value}").replace("\n", r"\n") for name, value in facts if value]
        examples = [_format_row(rows, row, _segments(rows, row), color) for row in self.examples]
        return "\n\n".join(["\n".join(lines), *examples])

    def _facts(self) -> dict[str, str | None]:
        """Return the text for each heading of the preview. It is empty or ``None`` where the heading does not apply."""
        rows = self.rows
        settings = rows.settings
        counts = f"{len(rows.table):,} read, {len(rows):,} kept"
        if rows.held_out:
            other_split = "held out for validation" if self.split == "train" else "left for training"
            counts += f", {rows.held_out:,} {other_split}"
        labels = None
        if settings.multi_label:
            labels = "any number of classes for each row"
        elif settings.regression:
            labels = "numbers, for regression"
        tokens = "{min:,} to {max:,} a row; median {median:,}, 95% within {p95:,}; {total:,} in all"
        return {
            "Source": f"{rows.table.name} ({self.split})",
            "Rows": counts,
            "Layout": f"{rows.layout.name}: {rows.layout.origins}",
            "Unused": listing(map(repr, rows.layout.unused), 20),
            "Template": rows.template,
            "Classes": f"{len(settings.labels):,}: {listing(settings.labels, 10)}" if settings.labels else None,
            "Labels": labels,
            "Tokens": tokens.format_map(self._length_statistics()),
        }

    def _length_statistics(self) -> dict[str, int]:
        lengths = np.asarray(self.rows.lengths)
        quantiles = np.quantile(lengths, [0, 0.5, 0.95, 1], method="inverted_cdf").tolist()
        return dict(zip(("min", "median", "p95", "max"), quantiles, strict=True)) | {"total": int(lengths.sum())}

    def _example_as_json(self, row: int) -> dict[str, Any]:
        file, line = self.rows.table.origin(row)
        return {
            "row": row,
            "file": file,
            "line": line,
            "text": _decode(self.rows, self.rows.tokens[row].ids),
            "trained": [segment.text for segment in _segments(self.rows, row) if segment.is_trained],
        }


def preview(datamodule: RowDataModule, split: str = "train", examples: int = 3) -> Preview:
    """Return the preview of a split that has been loaded, which shows its first ``examples`` rows."""
    rows = datamodule.rows(split)
    if not isinstance(rows, TokenizedRows):
        raise InputError(f"{type(datamodule).__name__} has no text to preview; use a datamodule that reads files.")
    if not rows:  # No row has been labelled yet, as at the start of active learning.
        rows = rows.without_answers(stop_at_last_row=False)
    return Preview(split, rows, list(rows.ids[:examples]))


def show_row(rows: Rows, row: int, color: bool = False) -> str:
    """Return a row's text with its trained spans marked, shortened if it is long.

    The result is empty if ``rows`` were not tokenised from text, as with the user's own data set.
    """
    if not isinstance(rows, TokenizedRows):
        return ""
    segments = _segments(rows, row)
    if sum(len(segment.text) for segment in segments) > _SHOWN_CHARACTERS:
        if len(segments) > 6:  # Keep the first two segments and the last three, with a mark between them.
            segments = [*segments[:2], _Segment("\n[...]\n", False), *segments[-3:]]
        room = max(_MIN_SEGMENT_CHARACTERS, _SHOWN_CHARACTERS // len(segments))
        segments = [segment._replace(text=_shorten(segment.text, room)) for segment in segments]
    return _format_row(rows, row, segments, color)


def _segments(rows: TokenizedRows, row: int) -> list[_Segment]:
    """Return a row's decoded input, divided where training starts and stops, followed by any label or target."""
    encoded = rows.tokens[row]
    settings = rows.settings
    if encoded.bounds and encoded.second:
        return _pair_segments(rows, encoded)
    if encoded.bounds:
        return _trained_segments(rows, encoded.ids, encoded.bounds, range(len(encoded.ids)))
    source = _Segment(_decode(rows, encoded.ids), False)
    if settings.labels and settings.multi_label and not math.isnan(encoded.label):
        classes = [_Segment(settings.labels[index], True) for index in encoded.classes] or [_Segment("no class", False)]
        segments = [source, _Segment("\n->", False)]
        for name in classes:
            segments += [_Segment(" ", False), name]
        return segments
    if not math.isnan(encoded.label):
        target = settings.labels[int(encoded.label)] if settings.labels else str(encoded.label)
    else:
        # `second` holds a decoder's target ids. For a classifier, which has no template, it holds token type ids.
        target = _decode(rows, list(encoded.second)) if settings.template else ""
    return [source, _Segment("\n-> ", False), _Segment(target, True)] if target else [source]


def _pair_segments(rows: TokenizedRows, pair: Encoded) -> list[_Segment]:
    """Return a pair's prompt, and then each reply on a new line after its name."""
    ids = [*pair.ids, *pair.second]
    return [
        _Segment(_decode(rows, ids[: pair.prompt_length]).removesuffix("\n"), False),
        _Segment("\n-> chosen:   ", False),
        *_trained_segments(rows, ids, pair.bounds, range(pair.prompt_length, len(pair.ids))),
        _Segment("\n-> rejected: ", False),
        *_trained_segments(rows, ids, pair.bounds, range(len(pair.ids), len(ids))),
    ]


def _trained_segments(rows: TokenizedRows, ids: list[int], bounds: Sequence[int], shown: range) -> list[_Segment]:
    """Return the ``shown`` part of ``ids``, divided at the ``bounds`` of the trained spans."""
    edges = (min(max(bound, shown.start), shown.stop) for bound in (0, *bounds, len(ids)))
    # The bounds alternate between the starts and the stops of trained spans, so every second part is trained.
    parts = (ids[start:stop] for start, stop in pairwise(edges))
    return [_Segment(_decode(rows, part), index % 2 == 1) for index, part in enumerate(parts) if part]


def _decode(rows: TokenizedRows, ids: list[int]) -> str:
    return str(rows.tokenizer.decode(ids, clean_up_tokenization_spaces=False))


def _format_row(rows: TokenizedRows, row: int, segments: list[_Segment], color: bool) -> str:
    opening, closing = (f"{_GREEN}[[", f"]]{_RESET}") if color else ("[[", "]]")
    length = counted(rows.lengths[rows.ids.index(row)], "token")
    heading = (
        f"Row {row} ({_escape_control_characters(rows.table.place(row))}; {length}), with what is trained in [[ ]]:"
    )
    texts = []
    for segment in segments:
        text = _escape_control_characters(segment.text)
        texts.append(opening + text + closing if segment.is_trained else text)
    return f"{heading}\n{''.join(texts).rstrip()}"


def _shorten(text: str, room: int) -> str:
    return text if len(text) <= room else f"{text[: room // 2]} [...] {text[-(room // 2) :]}"


def _escape_control_characters(text: str) -> str:
    """Escape the characters with which a row could move the terminal's cursor or reverse the line."""
    # `ascii` writes a character as its escape sequence, in quotes that the slice removes.
    return "".join(char if char.isprintable() or char in _HARMLESS_CHARACTERS else ascii(char)[1:-1] for char in text)
