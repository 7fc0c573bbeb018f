"""Tokenising a table into the cache, a chunk at a time, unless the cache has the result already."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

from lightning_lora.cache.arrow_files import AppendBatch, open_or_write
from lightning_lora.core.fingerprints import fingerprint
from lightning_lora.core.progress import Progress
from lightning_lora.datamodules.formatting.example import Example, error_in_row
from lightning_lora.datamodules.formatting.layouts import ColumnLayout
from lightning_lora.datamodules.formatting.row_warnings import MAX_ROWS_WARNING, WarningCounter, WarningSummary
from lightning_lora.datamodules.io import Table
from lightning_lora.datamodules.tokenization.cache import SCHEMA, TokenCache, to_record_batch
from lightning_lora.datamodules.tokenization.encoders import Encoded, Encoder, EncodeResult
from lightning_lora.errors import InputError

_VERSION = 5
"""Increase this with every change to the tokens or the warnings that the same input gives."""

_CHUNK_ROWS = 1024
_CHUNK_CHARACTERS = 1 << 18


class TokenizationResult(NamedTuple):
    """A tokenised table.

    Attributes:
        tokens: The tokens of the rows that were kept.
        fingerprint: A digest of those rows' ids, tokens and targets.
        largest_token: The highest token id in any row.
        warnings: What was dropped, cut or changed.
    """

    tokens: TokenCache
    fingerprint: str
    largest_token: int
    warnings: list[WarningSummary]


@dataclass(frozen=True, kw_only=True)
class TokenizationJob:
    """A table, and everything that decides its tokens.

    Attributes:
        table: The rows.
        layout: The role of each column.
        encoder: Turns examples into token ids.
        encoder_fingerprint: A digest of all that the encoder was made from.
        needs_answers: Whether a row without its label or response is dropped.
        max_rows: The number of kept rows after which the rest are left out.
        hides_answers: Whether each row's label or last reply is removed before it is tokenised.
    """

    table: Table
    layout: ColumnLayout
    encoder: Encoder
    encoder_fingerprint: str
    needs_answers: bool
    max_rows: int | None
    hides_answers: bool = False

    def run(self, progress: Progress) -> TokenizationResult:
        """Return the tokens from the cache, after writing them there if they are missing."""
        layout = self.layout
        # Unused columns may hold private data, so the parsed rows stay in the cache only if there are none.
        if not layout.unused:
            self.table.keep_cached()
        layout_key = [layout.name, layout.columns, layout.mask_columns]
        options_key = json.dumps([_VERSION, layout_key, self.needs_answers, self.hides_answers, self.max_rows])
        lease = self.table.cache_entry("tokens", self.encoder_fingerprint, options_key, suffix=".arrow")
        write = partial(self._write, progress=progress)
        file, metadata = open_or_write(lease.path, SCHEMA, write, source_name=self.table.name)
        return TokenizationResult(
            tokens=TokenCache(file),
            fingerprint=metadata["fingerprint"],
            largest_token=metadata["largest_token"],
            warnings=[WarningSummary.from_json(summary) for summary in metadata["warnings"]],
        )

    def _write(self, append: AppendBatch, progress: Progress) -> dict[str, Any]:
        """Tokenise the rows into record batches, and return the metadata to cache with them."""
        total = len(self.table)
        records = zip(progress(range(total), "Tokenizing"), self.table.records(), strict=True)
        digest = hashlib.sha256()
        largest_token = 0
        counter = WarningCounter()
        rows_read = 0
        rows_wanted = self.max_rows or total
        while examples := self._read_chunk(islice(records, min(rows_wanted, _CHUNK_ROWS))):
            kept = []
            for row, (encoded, warnings) in enumerate(self._encode(examples, rows_read), start=rows_read):
                counter.add(row, warnings)
                if encoded is not None:
                    kept.append((row, self.encoder.length(encoded), encoded))
                    digest.update(_fingerprint_bytes(row, encoded))
                    # `second` holds a decoder's target ids, a rejected reply, or a classifier's token type ids.
                    largest_token = max(largest_token, *encoded.ids, *encoded.second)
            if kept:
                append(to_record_batch(kept))
            rows_read += len(examples)
            rows_wanted -= len(kept)
        counter.add_range(range(rows_read, total), MAX_ROWS_WARNING)
        return {"fingerprint": digest.hexdigest()[:16], "largest_token": largest_token, "warnings": counter.summaries}

    def _read_chunk(self, records: Iterator[tuple[int, Mapping[str, Any]]]) -> list[Example]:
        """Return the next examples. Long ones end the chunk early, since tokenising takes a lot of memory."""
        examples = []
        characters = 0
        for row, record in records:
            try:
                self.layout.group(record)  # A bad group cell is refused now, and not when the scores are written.
                example = self.layout.example(record)
            except InputError as error:
                raise error_in_row(self.table, row, error) from error
            if self.hides_answers:
                example = example.without_answer()
            examples.append(example)
            characters += sum(map(len, example.texts()))
            if characters > _CHUNK_CHARACTERS:
                break
        return examples

    def _encode(self, examples: Sequence[Example], first_row: int) -> list[EncodeResult]:
        try:
            return self.encoder.encode(examples, self.needs_answers)
        except InputError as error:
            if len(examples) == 1:
                raise error_in_row(self.table, first_row, error) from error
        # Encoding the examples one at a time finds the row that caused the error.
        return [self._encode([example], row)[0] for row, example in enumerate(examples, start=first_row)]


def _fingerprint_bytes(row: int, encoded: Encoded) -> bytes:
    """Return what a row adds to the fingerprint. Checkpoints and adapters record that, so this must not change."""
    # A causal model's targets are its trained spans and any rejected reply. Other models have a label or decoder ids.
    targets: Sequence[object] = [encoded.label, list(encoded.second), *encoded.classes]
    if encoded.bounds:
        targets = [*encoded.bounds, *encoded.second]
    data = " ".join(map(str, [row, *targets, encoded.ids])).encode()
    return len(data).to_bytes(8, "little") + data


def tokenizer_fingerprint(tokenizer: PreTrainedTokenizerBase) -> str:
    """Return a digest of everything that decides a tokenizer's ids, which leaves out its name and folder."""
    # The sample shows which special tokens are added. Tokenising it also clears the truncation and padding that an
    # earlier call left in the back end, which would otherwise change the digest.
    sample = [dict(tokenizer("A b", "c")), dict(tokenizer(text_target="A b"))]
    if tokenizer.is_fast:
        content = tokenizer.backend_tokenizer.to_str()
    else:
        options = {name: value for name, value in tokenizer.init_kwargs.items() if isinstance(value, bool | int)}
        content = json.dumps([tokenizer.get_vocab(), options], sort_keys=True)
    names = ("chat_template", "special_tokens_map", "split_special_tokens", "truncation_side")
    settings = json.dumps([sample, *(getattr(tokenizer, name) for name in names)], sort_keys=True, default=str)
    return fingerprint(type(tokenizer).__name__, content, settings)
