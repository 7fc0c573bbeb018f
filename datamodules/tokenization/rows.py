"""A split's rows as token ids, with the way back to their file, line and text."""

import copy
import json
from array import array
from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from lightning_lora.core.data_settings import DataSettings
from lightning_lora.core.fingerprints import fingerprint
from lightning_lora.core.progress import Progress, silent
from lightning_lora.core.rows import Rows, RowText
from lightning_lora.core.text import counted, listing
from lightning_lora.datamodules.formatting.conversations import to_last_trained_reply
from lightning_lora.datamodules.formatting.example import Example
from lightning_lora.datamodules.formatting.remarks import Note, report
from lightning_lora.datamodules.tokenization.cache import TokenCache
from lightning_lora.datamodules.tokenization.encoders import Encoded
from lightning_lora.datamodules.tokenization.job import TokenizationJob
from lightning_lora.errors import InputError


class TokenizedRows(Rows):
    """Only the ids and lengths are in memory. The text and the tokens are mapped from the cache.

    Attributes:
        template: The value of ``data.template`` that made the ids, if one did.
        tokens: A row's id -> its tokens.
        notes: What was dropped, cut or passed over.
        held_out: How many usable rows of the same input are in the other split.
    """

    lengths: Sequence[int]

    def __init__(
        self, work: TokenizationJob, tokenizer: PreTrainedTokenizerBase, settings: DataSettings, progress: Progress
    ) -> None:
        self.table, self.layout, self.has_groups = work.table, work.layout, "group" in work.layout.columns
        self._work, self._answers = work, dict[int, str]()
        self.tokenizer, self.settings = tokenizer, settings
        self.template = None if work.layout.name == "text" else settings.template
        path, self.fingerprint, self.largest_token, self.notes = work.result(progress)
        file = TokenCache(path)
        self.tokens: TokenCache | ChainMap[int, Encoded] = file
        self.ids, self.lengths, self.span, self.held_out = file.ids, file.lengths, len(self.table), 0

    @property
    def input_fingerprint(self) -> str:
        return self.table.fingerprint

    @property
    def unanswered(self) -> int:
        """How many rows were dropped for lack of a label or a response."""
        return sum(note.number for note in self.notes if note.is_about_answers)

    def require_rows(self) -> None:
        if not self.ids:
            raise InputError(f"{self.table.name} has no usable row; {'; '.join(map(self.sentence, self.notes))}.")

    def batch(self, ids: Sequence[int]) -> dict[str, Tensor]:
        """What the model takes, padded on the right, and the ids as ``rows``. An idle batch's row is -1."""
        return self._work.encoder.collate([self.tokens[row] for row in ids]) | {"rows": torch.tensor(list(ids) or [-1])}

    def describe(self, row: int) -> RowText:
        record = self.table.record(row)
        example = self.layout.example(record)
        example = example.with_answer(self._answers[row]) if row in self._answers else example
        if self._work.needs_answers:
            replies = None
            if len(example.trained_replies) > 1:
                with suppress(KeyError):  # The row was dropped.
                    replies = self.tokens[row].replies_before_cut
            example = to_last_trained_reply(example, replies)
        return RowText(*self.table.origin(row), self.layout.group(record), example.fields)

    def encode(self, example: Example) -> Encoded:
        """One more row, as these were made. Errors go on from its place."""
        ((encoded, remarks),) = self._work.encoder.encode([example], True)
        if encoded is None:
            raise InputError(
                f"that cannot be trained on; it would have {remarks[0].text.format('a row')}. Leave it blank."
            )
        return encoded

    def with_answers(self, answers: Mapping[int, str], tokens: Mapping[int, Encoded]) -> "TokenizedRows":
        """These rows, and those that had no answer in the input and have one now."""
        if not answers:
            return self
        rows = copy.copy(self)
        rows._answers, rows.tokens = dict(answers), ChainMap(dict(tokens), cast(Any, self.tokens))
        lengths = dict(zip(self.ids, self.lengths, strict=True))
        lengths |= {row: self._work.encoder.length(encoded) for row, encoded in tokens.items()}
        rows.ids, rows.lengths = sorted(lengths), [lengths[row] for row in sorted(lengths)]
        rows.fingerprint = fingerprint(self.fingerprint, json.dumps(sorted(answers.items())))
        return rows

    def without_answers(self, only_as_far: bool) -> "TokenizedRows":
        """The input's rows, tokenised as if none had an answer; perhaps ``only_as_far`` as these go."""
        most = self.ids[-1] + 1 if only_as_far and self._work.max_rows else self._work.max_rows
        work = replace(self._work, needs_answers=False, hides_answers=True, max_rows=most)
        rows = TokenizedRows(work, self.tokenizer, self.settings, silent)
        rows.require_rows()
        return rows

    def divided(self, fraction: float, seed: int, by_file: bool) -> tuple["TokenizedRows", "TokenizedRows"]:
        """The rows that stay, and a random ``fraction`` of all, or of each file, that is held out. Each has some."""
        if len(self) < 2:
            raise InputError(
                f"data.validation is {fraction}, and {self.table.name} has fewer than two usable rows with an answer. "
                "Give more, or a validation file."
            )
        ids, is_held = np.asarray(self.ids), np.zeros(len(self), dtype=bool)
        for span in self.table.part_rows() if by_file else [range(self.ids[-1] + 1)]:
            own = slice(*np.searchsorted(ids, [span.start, span.stop]))
            # A draw for each id, so that dropping some rows hardly changes the fate of the others.
            if len(draws := np.random.default_rng(seed).random(len(span))[ids[own] - span.start]):
                count = min(max(1, round(fraction * len(draws))), len(draws) - 1)
                is_held[own] = draws < np.partition(draws, count)[count]
        return self._subset(~is_held), self._subset(is_held)

    def summary(self) -> str:
        """One line on what was read, and from which columns."""
        template = f", {'own' if '{' in self.template else self.template} template" if self.template else ""
        unused = f"; unused: {listing(map(repr, self.layout.unused))}" if self.layout.unused else ""
        kept = f"{len(self):,} of {counted(len(self.table), 'row')}"
        return f"{self.table.name}: {kept}{template} ({self.layout.origins}{unused})"

    def sentence(self, note: Note) -> str:
        return note.sentence(self.table.place)

    def warn(self, notes: Iterable[Note]) -> None:
        report(self.table, notes)

    def warn_about_missing_answers(self) -> None:
        """Warn about the rows that were dropped because they have no label or no response."""
        self.warn(note for note in self.notes if note.is_about_answers)

    def _subset(self, is_in: NDArray[np.bool_]) -> "TokenizedRows":
        part = copy.copy(self)
        columns = (np.asarray(values)[is_in] for values in (self.ids, self.lengths))
        part.ids, part.lengths = (array(values.dtype.char, values.tobytes()) for values in columns)
        part.fingerprint = fingerprint(self.fingerprint, torch.from_numpy(np.packbits(is_in)))
        part.held_out = len(self) - len(part)
        return part
