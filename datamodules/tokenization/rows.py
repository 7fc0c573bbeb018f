"""A split's rows as token ids, each of which leads back to its file, line and text."""

import copy
import json
from array import array
from collections import ChainMap
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, cast

import numpy as np
import torch
from lightning.pytorch.utilities import rank_zero_info
from numpy.typing import NDArray
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from lightning_lora.core.data_settings import DataSettings
from lightning_lora.core.fingerprints import fingerprint
from lightning_lora.core.progress import Progress, silent
from lightning_lora.core.rows import Rows, RowText
from lightning_lora.core.text import counted, listing
from lightning_lora.datamodules.formatting.conversations import trim_to_last_trained_reply
from lightning_lora.datamodules.formatting.example import Example
from lightning_lora.datamodules.formatting.row_warnings import report_warnings
from lightning_lora.datamodules.tokenization.cache import TokenCache
from lightning_lora.datamodules.tokenization.encoders import Encoded, Encoder
from lightning_lora.datamodules.tokenization.encoders.base import with_row_ids
from lightning_lora.datamodules.tokenization.job import TokenizationJob
from lightning_lora.errors import InputError


class TokenizedRows(Rows):
    """The usable rows of a table, tokenised. Only their ids and lengths are in memory, and the rest is in the cache.

    Attributes:
        table: The rows as they were read.
        layout: The role of each of the table's columns.
        tokenizer: The tokenizer that made the ids.
        settings: The settings that the ids were made with.
        template: The value of ``data.template`` that made the ids, or ``None`` if the rows need no template.
        tokens: Maps a row's id to its tokens.
        largest_token: The highest token id in any row.
        warnings: What was dropped, cut or changed, as one summary for each kind of warning.
        held_out: How many usable rows of the same table are in the other split, after :meth:`split_randomly`.
    """

    lengths: Sequence[int]

    def __init__(
        self, job: TokenizationJob, tokenizer: PreTrainedTokenizerBase, settings: DataSettings, progress: Progress
    ) -> None:
        result = job.run(progress)
        self.ids = result.tokens.ids
        self.lengths = result.tokens.lengths
        self.fingerprint = result.fingerprint
        self.span = len(job.table)  # This counts the dropped rows too.
        self.has_groups = "group" in job.layout.columns
        self.table = job.table
        self.layout = job.layout
        self.tokenizer = tokenizer
        self.settings = settings
        self.template = None if job.layout.name == "text" else settings.template
        self.tokens: TokenCache | ChainMap[int, Encoded] = result.tokens
        self.largest_token = result.largest_token
        self.warnings = result.warnings
        self.held_out = 0
        self._job = job
        self._added_answers: dict[int, str] = {}

    @property
    def input_fingerprint(self) -> str:
        return self.table.fingerprint

    @property
    def encoder(self) -> Encoder:
        """The encoder that made the tokens."""
        return self._job.encoder

    @property
    def unanswered(self) -> int:
        """How many rows were dropped because they have no label or no response."""
        return sum(summary.row_count for summary in self.warnings if summary.is_about_answers)

    def require_rows(self) -> None:
        """Raise ``InputError``, with the reasons, if every row was dropped."""
        if not self.ids:
            reasons = "; ".join(summary.sentence(self.table.place) for summary in self.warnings)
            raise InputError(f"{self.table.name} has no usable row; {reasons}.")

    def batch(self, ids: Sequence[int]) -> dict[str, Tensor]:
        """Return the model's inputs for these rows, padded on the right, with the ids under ``rows``."""
        return with_row_ids(self._job.encoder.collate([self.tokens[row] for row in ids]), ids)

    def describe(self, row: int) -> RowText:
        record = self.table.record(row)
        example = self._example_of(row, record)
        if self._job.needs_answers:  # A conversation is shown only as far as it is trained.
            max_replies = None
            if len(example.trained_replies) > 1:
                with suppress(KeyError):  # The row was dropped.
                    max_replies = self.tokens[row].replies_before_cut
            example = trim_to_last_trained_reply(example, max_replies)
        return RowText(*self.table.origin(row), self.layout.group(record), example.fields)

    def example(self, row: int) -> Example:
        """Return the whole content of a row, whatever ``data.max_length`` cuts off."""
        return self._example_of(row, self.table.record(row))

    def encode(self, example: Example) -> Encoded:
        """Tokenise one more example as these rows were, or raise ``InputError`` if it would be dropped."""
        (result,) = self._job.encoder.encode([example], needs_answers=True)
        if result.encoded is None:
            consequence = result.warnings[0].text.format("a row")
            raise InputError(f"that cannot be trained on; it would have {consequence}. Leave it blank.")
        return result.encoded

    def with_answers(self, answers: Mapping[int, str], tokens: Mapping[int, Encoded]) -> "TokenizedRows":
        """Return these rows with new answers, given with their tokens by id. A row that had no answer is added."""
        if not answers:
            return self
        length_of_row = dict(zip(self.ids, self.lengths, strict=True))
        length_of_row |= {row: self._job.encoder.length(encoded) for row, encoded in tokens.items()}
        rows = copy.copy(self)
        rows.ids = sorted(length_of_row)
        rows.lengths = [length_of_row[row] for row in rows.ids]
        rows.fingerprint = fingerprint(self.fingerprint, json.dumps(sorted(answers.items())))
        rows.tokens = ChainMap(dict(tokens), cast(Any, self.tokens))
        rows._added_answers = dict(answers)
        return rows

    def without_answers(self, stop_at_last_row: bool) -> "TokenizedRows":
        """Return the table's rows tokenised as if none had an answer.

        Args:
            stop_at_last_row: How ``data.max_rows`` applies, if it is set. If true, the table is read up to the last
                row that has been kept here. If false, the first ``max_rows`` usable rows are taken, answered or not.
        """
        max_rows = self._job.max_rows
        if stop_at_last_row and max_rows:
            max_rows = self.ids[-1] + 1
        job = replace(self._job, needs_answers=False, hides_answers=True, max_rows=max_rows)
        rows = TokenizedRows(job, self.tokenizer, self.settings, silent)
        rows.require_rows()
        return rows

    def split_randomly(self, fraction: float, seed: int, by_file: bool) -> tuple["TokenizedRows", "TokenizedRows"]:
        """Return the rows that remain and a random ``fraction`` that is held out, of all rows or of each file's.

        At least one row is held out and at least one remains, of every file that has two.
        """
        if len(self) < 2:
            raise InputError(
                f"data.validation is {fraction}, and {self.table.name} has fewer than two usable rows with an answer. "
                "Give more, or a validation file."
            )
        ids = np.asarray(self.ids)
        is_held_out = np.zeros(len(self), dtype=bool)
        id_ranges = self.table.part_rows() if by_file else [range(self.ids[-1] + 1)]
        for id_range in id_ranges:
            positions = slice(*np.searchsorted(ids, [id_range.start, id_range.stop]))
            # Every id gets a random number, so dropping some rows hardly changes which of the others are held out.
            draws = np.random.default_rng(seed).random(len(id_range))[ids[positions] - id_range.start]
            if len(draws):
                count = min(max(1, round(fraction * len(draws))), len(draws) - 1)
                is_held_out[positions] = draws < np.partition(draws, count)[count]  # The `count` lowest draws.
        return self._select(~is_held_out), self._select(is_held_out)

    def joined_with(self, other: "TokenizedRows") -> "TokenizedRows":
        """Return these rows together with others of the same table, such as those that were held out of them."""
        length_of_row = dict(zip(other.ids, other.lengths, strict=True)) | dict(
            zip(self.ids, self.lengths, strict=True)
        )
        rows = copy.copy(self)
        rows.ids = sorted(length_of_row)
        rows.lengths = [length_of_row[row] for row in rows.ids]
        rows.fingerprint = fingerprint(self.fingerprint, other.fingerprint)
        rows.held_out = 0
        return rows

    def summary(self) -> str:
        """Return one line on how many rows were kept, and from which columns."""
        text = f"{self.table.name}: {len(self):,} of {counted(len(self.table), 'row')}"
        if self.template:
            is_users_own = "{" in self.template  # Such a template is a text with placeholders, and not a name.
            text += f", {'own' if is_users_own else self.template} template"
        unused = f"; unused: {listing(map(repr, self.layout.unused))}" if self.layout.unused else ""
        return f"{text} ({self.layout.origins}{unused})"

    def report(self, is_pool: bool = False, on_every_rank: bool = False) -> None:
        """Print the summary, and issue the warnings.

        Args:
            is_pool: Whether the rows are a pool to select from and label. Rows without answers are then expected, so
                they are counted and not warned about.
            on_every_rank: Whether every process warns, because each has different rows.
        """
        awaiting = f"; {self.unanswered:,} more have no label yet" if is_pool and self.unanswered else ""
        rank_zero_info(self.summary() + awaiting)
        warnings = [summary for summary in self.warnings if not (is_pool and summary.is_about_answers)]
        report_warnings(self.table, warnings, on_every_rank)

    def warn_about_missing_answers(self) -> None:
        """Warn about the rows that were dropped because they have no label or no response."""
        report_warnings(self.table, [summary for summary in self.warnings if summary.is_about_answers])

    def _example_of(self, row: int, record: Mapping[str, Any]) -> Example:
        example = self.layout.example(record)
        return example.with_answer(self._added_answers[row]) if row in self._added_answers else example

    def _select(self, mask: NDArray[np.bool_]) -> "TokenizedRows":
        part = copy.copy(self)
        part.ids = _compact(np.asarray(self.ids)[mask])
        part.lengths = _compact(np.asarray(self.lengths)[mask])
        part.fingerprint = fingerprint(self.fingerprint, torch.from_numpy(np.packbits(mask)))
        part.held_out = len(self) - len(part)
        return part


def _compact(values: NDArray[Any]) -> Sequence[int]:
    """Return a sequence of Python integers that takes no more memory than the NumPy array."""
    return array(values.dtype.char, values.tobytes())
