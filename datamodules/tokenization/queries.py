"""Queries: rows to ask about, which may lack their answer or come with a correction. They are few, and in memory."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from lightning_lora.core.fingerprints import fingerprint
from lightning_lora.core.rows import Rows, RowText
from lightning_lora.core.text import counted, listing
from lightning_lora.datamodules.formatting.conversations import to_last_trained_reply
from lightning_lora.datamodules.formatting.example import Example, cell_text, fault_in, is_target
from lightning_lora.datamodules.formatting.layouts import Layout
from lightning_lora.datamodules.formatting.remarks import NoteCounter, report
from lightning_lora.datamodules.io import Table
from lightning_lora.datamodules.tokenization.encoders import Encoded, Encoder
from lightning_lora.datamodules.tokenization.encoders.base import dropped
from lightning_lora.errors import InputError, InputWarning

CORRECTION = "correction"
"""The column that has the right answer to a row whose own answer is unwanted."""


def query_layout(table: Table, recognize: Callable[[Table, Sequence[str]], Layout], is_loud: bool) -> Layout:
    """That of training rows if it fits, which may guess a column from the others; else one that needs no answers."""
    with suppress(InputError):
        if CORRECTION not in (layout := recognize(table, ("group",))).columns.values():
            return layout
    layout = recognize(table, ("group", "response", "label"))
    if is_loud and (unused := [name for name in layout.unused if name != CORRECTION]):
        message = f"{table.name} has no column of answers, so the queries are about the model's own."
        warnings.warn(f"{message} Not used: {listing(map(repr, unused))}.", InputWarning, stacklevel=1)
    return layout


class QueryRows(Rows):
    def __init__(self, encoder: Encoder, tokens: Mapping[int, Encoded], texts: Mapping[int, RowText]) -> None:
        self._encoder, self.tokens, self._texts = encoder, tokens, texts
        self.ids = sorted(tokens)
        self.lengths = [encoder.length(tokens[row]) for row in self.ids]
        self.fingerprint = fingerprint(*(f"{row} {tokens[row]}" for row in self.ids))

    def batch(self, ids: Sequence[int]) -> dict[str, Tensor]:
        return self._encoder.collate([self.tokens[row] for row in ids]) | {"rows": torch.tensor(list(ids) or [-1])}

    def describe(self, row: int) -> RowText:
        return self._texts[row]


class QueryTable:
    """A table of queries, checked and tokenised as far as that can be done without the model's answers.

    A reply that is marked as not to be trained is no query, unless the queries are unwanted answers or it has a
    correction.

    Attributes:
        unanswered: The prompts of the rows that have no answer.
        corrections: The rows that have a correction, with that as their answer.
    """

    def __init__(
        self, table: Table, layout: Layout, encoder: Encoder, is_loud: bool, is_unwanted: bool = False
    ) -> None:
        self._is_unwanted = is_unwanted
        self.table, self._encoder, self._is_loud = table, encoder, is_loud
        self._unused = [name for name in layout.unused if name != CORRECTION]
        self._examples: dict[int, Example] = {}
        self._texts: dict[int, RowText] = {}
        for row, record in enumerate(table.records()):
            try:
                self._read(row, record, layout)
            except InputError as error:
                raise fault_in(table, row, error) from error
        lacking = {row: example for row, example in self._examples.items() if self._lacks_answer(row)}
        self._given = self._tokenized({row: found for row, found in self._examples.items() if row not in lacking})
        self.unanswered = QueryRows(encoder, self._tokenized(lacking, needs_answers=False), self._texts)
        usable = (row for row in (*self._given, *self.unanswered.ids) if CORRECTION in self._texts[row].fields)
        right = {row: self._examples[row].with_answer(self._texts[row].fields[CORRECTION]) for row in usable}
        self.corrections = QueryRows(encoder, self._tokenized(right), self._texts)
        self._spoilt = right.keys() - set(self.corrections.ids)
        if not len(self):
            raise InputError(f"{table.name} has no usable query. Give each a prompt that fits in data.max_length.")

    def __len__(self) -> int:
        return len(self._given) + len(self.unanswered) - len(self._spoilt)

    def describe(self, row: int) -> RowText:
        return self._texts[row]

    def summary(self) -> str:
        own = f"; the model answers {len(self.unanswered):,} itself" if len(self.unanswered) else ""
        corrected = f"; {len(self.corrections):,} with a correction" if len(self.corrections) else ""
        unused = f"; unused: {listing(map(repr, self._unused))}" if self._unused else ""
        return f"{self.table.name}: {len(self):,} of {counted(len(self.table), 'row')}{own}{corrected}{unused}"

    def completed(self, answers: Mapping[int, str]) -> QueryRows:
        """All the queries, with these answers to the :attr:`unanswered` ones."""
        own = {row: self._examples[row].with_answer(answer) for row, answer in answers.items()}
        tokens = {row: found for row, found in (self._given | self._tokenized(own)).items() if row not in self._spoilt}
        if same := [row for row in self.corrections.ids if tokens.get(row) == self.corrections.tokens[row]]:
            places = listing(map(self.table.place, same))
            message = f"{self.table.name}: the answer already equals its correction, which leaves nothing to ask"
            if len(same) == len(tokens):
                raise InputError(f"{message}. Ask without the correction.")
            if self._is_loud:
                warnings.warn(f"{message}. Left out: {places}.", InputWarning, stacklevel=1)
            tokens = {row: found for row, found in tokens.items() if row not in same}
        if not tokens:
            raise InputError(
                f"The model's answer to {self.table.name} is empty or too long. Give the query a response."
            )
        texts = {row: replace(self._texts[row], fields={**self._texts[row].fields, **own[row].fields}) for row in own}
        return QueryRows(self._encoder, tokens, self._texts | texts)

    def _read(self, row: int, record: Mapping[str, object], layout: Layout) -> None:
        example, correction = layout.example(record), cell_text(record, CORRECTION).strip()
        if example.is_answered and (correction or self._is_unwanted) and not _trains_last_reply(example):
            example = example.with_answer(example.fields["response"])  # It is asked about because it is bad.
        elif example.is_answered:
            example = to_last_trained_reply(example)
        text = RowText(*self.table.origin(row), layout.group(record), example.fields)
        if correction and text.answer_field is None:
            raise InputError("there is a correction, and a plain text has no answer. Give a prompt and a response.")
        self._examples[row] = example
        self._texts[row] = replace(text, fields={**text.fields, CORRECTION: correction}) if correction else text

    def _lacks_answer(self, row: int) -> bool:
        text = self._texts[row]
        return text.answer_field is not None and not text.fields[text.answer_field].strip()

    def _tokenized(self, examples: Mapping[int, Example], needs_answers: bool = True) -> dict[int, Encoded]:
        tokens, counter = {}, NoteCounter()
        for row, example in examples.items():
            try:
                ((encoded, remarks),) = self._encoder.encode([example], needs_answers)
            except InputError as error:
                raise fault_in(self.table, row, error) from error
            if encoded is not None and (replies := encoded.replies_before_cut):
                text = self._texts[row]
                if self._is_unwanted or CORRECTION in text.fields:  # The query is about the reply that was cut off.
                    encoded, remarks = dropped("whose last reply starts beyond data.max_length")
                else:
                    self._texts[row] = replace(text, fields=to_last_trained_reply(example, replies).fields)
            counter.add(row, remarks)
            if encoded is not None:
                tokens[row] = encoded
        report(self.table, counter.notes if self._is_loud else ())
        return tokens


def _trains_last_reply(example: Example) -> bool:
    return example.is_trained and is_target(example.turns[-1])
