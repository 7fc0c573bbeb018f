"""Tokenising queries, the rows on which the training rows' influence is measured.

A query may lack its answer, which the model then generates. It may also have a *correction*: the right answer, where
its own is wrong. Queries are few, so they stay in memory.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from torch import Tensor

from lightning_lora.core.fingerprints import fingerprint
from lightning_lora.core.rows import Rows, RowText
from lightning_lora.core.text import counted, listing
from lightning_lora.datamodules.formatting.conversations import trim_to_last_trained_reply
from lightning_lora.datamodules.formatting.example import Example, cell_text, error_in_row, is_target
from lightning_lora.datamodules.formatting.layouts import ColumnLayout
from lightning_lora.datamodules.formatting.row_warnings import DropReason, WarningCounter, report_warnings
from lightning_lora.datamodules.io import Table
from lightning_lora.datamodules.tokenization.encoders import Encoded, Encoder
from lightning_lora.datamodules.tokenization.encoders.base import drop_row, with_row_ids
from lightning_lora.errors import InputError, warn

CORRECTION = "correction"
"""The column that has the right answer to a row whose own answer is unwanted."""


def detect_query_layout(table: Table, detect_layout: Callable[[Table, Sequence[str]], ColumnLayout]) -> ColumnLayout:
    """Return a layout with answers if the table has one, as training rows do, and else one without answers."""
    with suppress(InputError):
        layout = detect_layout(table, ("group",))  # The tuple names the roles that may lack a column.
        if CORRECTION not in layout.columns.values():  # The corrections must not be taken for the answers.
            return layout
    layout = detect_layout(table, ("group", "response", "label"))
    if unused := [name for name in layout.unused if name != CORRECTION]:
        warn(
            f"{table.name} has no column of answers, so the queries are about the model's own. "
            f"Not used: {listing(map(repr, unused))}."
        )
    return layout


class QueryRows(Rows):
    """Tokenised queries.

    Attributes:
        tokens: Maps a query's id to its tokens.
    """

    def __init__(
        self,
        encoder: Encoder,
        tokens: Mapping[int, Encoded],
        texts: Mapping[int, RowText],
        examples: Mapping[int, Example],
    ) -> None:
        self.tokens = tokens
        self.ids = sorted(tokens)
        self.lengths = [encoder.length(tokens[row]) for row in self.ids]
        self.fingerprint = fingerprint(*(f"{row} {tokens[row]}" for row in self.ids))
        self._encoder = encoder
        self._texts = texts
        self._examples = examples

    def batch(self, ids: Sequence[int]) -> dict[str, Tensor]:
        return with_row_ids(self._encoder.collate([self.tokens[row] for row in ids]), ids)

    def describe(self, row: int) -> RowText:
        return self._texts[row]

    def example(self, row: int) -> Example:
        """Return the whole content of a query, whatever ``data.max_length`` cuts off."""
        return self._examples[row]


class QueryTable:
    """A table of queries, checked and tokenised as far as that is possible without the model's answers.

    A reply that the row marks as not to be trained is left out, unless ``is_unwanted`` is set or the row has a
    correction.

    Args:
        table: The rows.
        layout: The role of each column.
        encoder: The encoder of the training rows.
        is_unwanted: Whether the rows' answers are examples of what the model should not say.

    Attributes:
        unanswered: The prompts of the rows that have no answer.
        corrections: The rows that have a correction, with that as their answer.
    """

    def __init__(self, table: Table, layout: ColumnLayout, encoder: Encoder, is_unwanted: bool = False) -> None:
        self.table = table
        self._encoder = encoder
        self._is_unwanted = is_unwanted
        self._unused_columns = [name for name in layout.unused if name != CORRECTION]
        self._examples: dict[int, Example] = {}
        self._texts: dict[int, RowText] = {}
        for row, record in enumerate(table.records()):
            try:
                self._read_row(row, record, layout)
            except InputError as error:
                raise error_in_row(table, row, error) from error

        unanswered = {row: example for row, example in self._examples.items() if self._lacks_answer(row)}
        answered = {row: example for row, example in self._examples.items() if row not in unanswered}
        self._answered_tokens = self._tokenize(answered)
        self.unanswered = QueryRows(encoder, self._tokenize(unanswered, needs_answers=False), self._texts, unanswered)

        corrected = {
            row: self._examples[row].with_answer(self._texts[row].fields[CORRECTION])
            for row in (*self._answered_tokens, *self.unanswered.ids)
            if CORRECTION in self._texts[row].fields
        }
        self.corrections = QueryRows(encoder, self._tokenize(corrected), self._texts, corrected)
        # A query whose correction cannot be tokenised is left out as a whole.
        self._with_dropped_correction = corrected.keys() - set(self.corrections.ids)
        if not len(self):
            raise InputError(f"{table.name} has no usable query. Give each a prompt that fits in data.max_length.")

    def __len__(self) -> int:
        return len(self._answered_tokens) + len(self.unanswered) - len(self._with_dropped_correction)

    def describe(self, row: int) -> RowText:
        """Return a query's file, line and texts."""
        return self._texts[row]

    def require_answers(self) -> None:
        """Raise ``InputError`` if a row has no answer."""
        if len(self.unanswered):
            place = self.table.place(self.unanswered.ids[0])
            raise InputError(f"{self.table.name}, {place}: the row has no answer. Add it, or remove the row.")

    def summary(self) -> str:
        """Return one line on how many queries there are, and of which kinds."""
        clauses = [f"{self.table.name}: {len(self):,} of {counted(len(self.table), 'row')}"]
        if len(self.unanswered):
            clauses.append(f"the model answers {len(self.unanswered):,} itself")
        if len(self.corrections):
            clauses.append(f"{len(self.corrections):,} with a correction")
        if self._unused_columns:
            clauses.append(f"unused: {listing(map(repr, self._unused_columns))}")
        return "; ".join(clauses)

    def completed(self, answers: Mapping[int, str]) -> QueryRows:
        """Return all the usable queries, given the model's answers to the :attr:`unanswered` ones by id."""
        newly_answered = {row: self._examples[row].with_answer(answer) for row, answer in answers.items()}
        tokens = self._answered_tokens | self._tokenize(newly_answered)
        tokens = {row: encoded for row, encoded in tokens.items() if row not in self._with_dropped_correction}
        if already_right := [row for row in self.corrections.ids if tokens.get(row) == self.corrections.tokens[row]]:
            message = f"{self.table.name}: the answer already equals its correction, which leaves nothing to ask"
            if len(already_right) == len(tokens):
                raise InputError(f"{message}. Ask without the correction.")
            warn(f"{message}. Left out: {listing(map(self.table.place, already_right))}.")
            tokens = {row: encoded for row, encoded in tokens.items() if row not in already_right}
        if not tokens:
            raise InputError(
                f"The model's answer to {self.table.name} is empty or too long. Give the query a response."
            )
        texts = dict(self._texts)
        for row, example in newly_answered.items():
            texts[row] = replace(texts[row], fields={**texts[row].fields, **example.fields})
        return QueryRows(self._encoder, tokens, texts, self._examples | newly_answered)

    def _read_row(self, row: int, record: Mapping[str, object], layout: ColumnLayout) -> None:
        example = layout.example(record)
        correction = cell_text(record, CORRECTION).strip()
        if example.is_answered:
            trains_last_reply = example.is_trained and is_target(example.turns[-1])
            if (correction or self._is_unwanted) and not trains_last_reply:
                # The reply is masked because it is bad, and that is why it is asked about.
                example = example.with_answer(example.fields["response"])
            else:
                example = trim_to_last_trained_reply(example)
        text = RowText(*self.table.origin(row), layout.group(record), example.fields)
        if correction and text.answer_field is None:
            raise InputError("there is a correction, and the row has no single answer. Give a prompt and a response.")
        self._examples[row] = example
        self._texts[row] = replace(text, fields={**text.fields, CORRECTION: correction}) if correction else text

    def _lacks_answer(self, row: int) -> bool:
        text = self._texts[row]
        return text.answer_field is not None and not text.fields[text.answer_field].strip()

    def _tokenize(self, examples: Mapping[int, Example], needs_answers: bool = True) -> dict[int, Encoded]:
        """Return the tokens of the usable examples, and shorten the shown text of any conversation that was cut."""
        tokens = {}
        counter = WarningCounter()
        for row, example in examples.items():
            try:
                (result,) = self._encoder.encode([example], needs_answers)
            except InputError as error:
                raise error_in_row(self.table, row, error) from error
            if result.encoded is not None and (replies := result.encoded.replies_before_cut):
                text = self._texts[row]
                if self._is_unwanted or CORRECTION in text.fields:  # The query is about the reply that was cut off.
                    result = drop_row(DropReason.TOO_LONG, "whose last reply starts beyond data.max_length")
                else:
                    self._texts[row] = replace(text, fields=trim_to_last_trained_reply(example, replies).fields)
            counter.add(row, result.warnings)
            if result.encoded is not None:
                tokens[row] = result.encoded
        report_warnings(self.table, counter.summaries)
        return tokens
