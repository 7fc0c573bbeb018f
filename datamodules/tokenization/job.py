"""Tokenising a table into the cache, a chunk at a time, unless that was done before."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

from lightning_lora.cache import lock_for_writing
from lightning_lora.core.fingerprints import fingerprint
from lightning_lora.core.progress import Progress
from lightning_lora.datamodules.formatting.example import Example, fault_in
from lightning_lora.datamodules.formatting.layouts import Layout
from lightning_lora.datamodules.formatting.remarks import Note, NoteCounter, Remark
from lightning_lora.datamodules.io import Table
from lightning_lora.datamodules.tokenization.cache import TokenWriter, saved_summary, token_writer
from lightning_lora.datamodules.tokenization.encoders import Encoded, Encoder, Outcome
from lightning_lora.errors import InputError

_VERSION = 4
"""Goes up with every change to the tokens or notes that the same input gives."""

_CHUNK_ROWS = 1024
_CHUNK_CHARACTERS = 1 << 18


class Tokenized(NamedTuple):
    """``fingerprint`` covers the rows' ids, tokens and targets."""

    path: Path
    fingerprint: str
    largest_token: int
    notes: list[Note]


@dataclass(frozen=True)
class TokenizationJob:
    """``recipe`` is a fingerprint of all that the encoder was made from."""

    table: Table
    layout: Layout
    encoder: Encoder
    recipe: str
    needs_answers: bool
    max_rows: int | None
    hides_answers: bool = False

    def result(self, progress: Progress) -> Tokenized:
        answers = self.needs_answers, self.hides_answers
        options = json.dumps(
            [_VERSION, self.layout.name, self.layout.columns, self.layout.marks, answers, self.max_rows]
        )
        if not self.layout.unused:
            self.table.keep_cached()
        path = self.table.cache_entry("tokens", self.recipe, options, suffix=".arrow").path
        summary = saved_summary(path)
        if summary is None:
            with lock_for_writing(path):
                summary = saved_summary(path)  # Another process may have held the lock.
                if summary is None:
                    with token_writer(path) as writer:
                        summary = writer.summary = self._write(writer, progress)
        notes = [Note(Remark(*remark), number, first) for remark, number, first in summary["notes"]]
        return Tokenized(path, summary["fingerprint"], summary["largest_token"], notes)

    def _write(self, writer: TokenWriter, progress: Progress) -> dict[str, Any]:
        total, digest, largest = len(self.table), hashlib.sha256(), 0
        records = zip(progress(range(total), "TokenizationJob"), self.table.records(), strict=True)
        counter = NoteCounter()
        seen, room = 0, self.max_rows or total
        while examples := self._chunk(islice(records, min(room, _CHUNK_ROWS))):
            entries = []
            for row, (encoded, remarks) in enumerate(self._encode(examples, seen), start=seen):
                counter.add(row, remarks)
                if encoded is not None:
                    entries.append((row, self.encoder.length(encoded), encoded))
                    digest.update(_digested(row, encoded))
                    largest = max(largest, *encoded.ids, *encoded.second)
            writer.write(entries)
            seen, room = seen + len(examples), room - len(entries)
        counter.add_range(range(seen, total), Remark("left out {} beyond data.max_rows"))
        return {"fingerprint": digest.hexdigest()[:16], "largest_token": largest, "notes": counter.notes}

    def _chunk(self, records: Iterator[tuple[int, Mapping[str, Any]]]) -> list[Example]:
        """Fewer rows where they are long: a tokenizer needs hundreds of bytes for each token."""
        examples, characters = [], 0
        for row, record in records:
            try:
                self.layout.group(record)  # A bad cell is refused now, and not when the scores are written.
                example = self.layout.example(record)
            except InputError as error:
                raise fault_in(self.table, row, error) from error
            examples.append(example.without_answer() if self.hides_answers else example)
            characters += sum(map(len, examples[-1].texts()))
            if characters > _CHUNK_CHARACTERS:
                break
        return examples

    def _encode(self, examples: Sequence[Example], first_row: int) -> list[Outcome]:
        try:
            return self.encoder.encode(examples, self.needs_answers)
        except InputError as error:
            if len(examples) == 1:
                raise fault_in(self.table, first_row, error) from error
        # One at a time, to find the row at fault.
        return [self._encode([example], row)[0] for row, example in enumerate(examples, start=first_row)]


def _digested(row: int, encoded: Encoded) -> bytes:
    """Checkpoints and adapters record the fingerprint, so this form has to stay."""
    targets: Sequence[object] = encoded.bounds or [encoded.label, list(encoded.second), *encoded.classes]
    data = " ".join(map(str, [row, *targets, encoded.ids])).encode()
    return len(data).to_bytes(8, "little") + data


def tokenizer_fingerprint(tokenizer: PreTrainedTokenizerBase) -> str:
    """Of all that decides its ids, whatever its name or folder."""
    # A call also clears the truncation and padding that an earlier one left in the back end.
    sample = [dict(tokenizer("A b", "c")), dict(tokenizer(text_target="A b"))]
    if tokenizer.is_fast:
        content = tokenizer.backend_tokenizer.to_str()
    else:
        options = {name: value for name, value in tokenizer.init_kwargs.items() if isinstance(value, bool | int)}
        content = json.dumps([tokenizer.get_vocab(), options], sort_keys=True)
    names = ("chat_template", "special_tokens_map", "split_special_tokens", "truncation_side")
    settings = json.dumps([sample, *(getattr(tokenizer, name) for name in names)], sort_keys=True, default=str)
    return fingerprint(type(tokenizer).__name__, content, settings)
