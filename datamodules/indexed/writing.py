"""Writing tokenised rows as token files."""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from lightning_lora.cache import lock_for_writing
from lightning_lora.core.data_settings import DataSettings
from lightning_lora.core.files import atomic_path
from lightning_lora.core.fingerprints import fingerprint
from lightning_lora.core.progress import Progress
from lightning_lora.core.text import counted
from lightning_lora.datamodules.formatting.layouts import ColumnLayout
from lightning_lora.datamodules.formatting.templates import choose_template
from lightning_lora.datamodules.indexed.files import SHARD_TOKENS, TokenRecord, write_split
from lightning_lora.datamodules.indexed.folders import (
    FILE_STEMS,
    VERSION,
    TokenFileLocation,
    vocabulary_fingerprint,
    write_token_manifest,
)
from lightning_lora.datamodules.io import Table
from lightning_lora.datamodules.tokenization.encoders import CausalEncoder
from lightning_lora.datamodules.tokenization.job import TokenizationJob, tokenizer_fingerprint
from lightning_lora.datamodules.tokenization.rows import TokenizedRows
from lightning_lora.errors import warn

_NO_LENGTH_LIMIT = 2**31 - 1


def tokenize_untruncated(
    table: Table,
    layout: ColumnLayout,
    tokenizer: PreTrainedTokenizerBase,
    settings: DataSettings,
    progress: Progress,
    max_rows: int | None = None,
) -> TokenizedRows:
    """Tokenise rows with the plain template and no length limit, since they are going to be joined."""
    template = choose_template(tokenizer, DataSettings("plain", special_tokens=settings.special_tokens))
    encoder = CausalEncoder(template, max_length=_NO_LENGTH_LIMIT, train_on_prompts=True)
    # The word "whole" keeps these untruncated tokens apart from others of the same rows in the cache.
    encoder_fingerprint = fingerprint("whole", tokenizer_fingerprint(tokenizer), json.dumps(settings.special_tokens))
    job = TokenizationJob(
        table=table,
        layout=layout,
        encoder=encoder,
        encoder_fingerprint=encoder_fingerprint,
        needs_answers=True,  # A prompt without a response is left out. A plain text is its own answer.
        max_rows=max_rows,
    )
    rows = TokenizedRows(job, tokenizer, settings, progress)
    rows.require_rows()
    return rows


def write_token_folder(
    folder: Path, splits: Mapping[str, TokenizedRows], progress: Progress, shard_tokens: int = SHARD_TOKENS
) -> None:
    """Write the splits and a manifest, completely or not at all. Plain texts come from :func:`tokenize_untruncated`."""
    first = next(iter(splits.values()))
    with atomic_path(folder) as temporary:
        temporary.mkdir()
        for split, rows in splits.items():
            ids = progress(rows.ids, f"Writing {split}")
            if rows.layout.name == "text":
                records = _joined_records(rows, ids)
            else:
                records = _prompt_records(rows, ids, temporary / f"{FILE_STEMS[split]}.jsonl")
            write_split(temporary, FILE_STEMS[split], records, len(rows.tokenizer), shard_tokens)
        # The manifest also records the data options that are set, such as the template.
        made_from = {"data_fingerprint": fingerprint(*(rows.fingerprint for rows in splits.values()))}
        write_token_manifest(temporary, first.tokenizer, made_from | first.settings.known())


def cached_token_files(rows: TokenizedRows, progress: Progress) -> TokenFileLocation:
    """Return token files in the cache that hold the rows joined into one stream, after writing them if need be."""
    key = fingerprint(
        rows.fingerprint, vocabulary_fingerprint(rows.tokenizer), str([VERSION, rows.settings.max_length])
    )
    lease = rows.table.cache_entry("pieces", key)  # "pieces" is the name of the cache's folder.
    lease.hold_until_exit()  # The files are read long after the rows have been freed.
    folder = lease.path
    if not folder.is_dir():
        with lock_for_writing(folder):
            if not folder.is_dir():  # Another process may have written it while this one waited.
                with atomic_path(folder) as temporary:
                    temporary.mkdir()
                    records = _joined_records(rows, progress(rows.ids, "Joining"))
                    write_split(temporary, "train", records, len(rows.tokenizer))
    return TokenFileLocation(folder, "train")


def _joined_records(rows: TokenizedRows, ids: Iterable[int]) -> Iterator[TokenRecord]:
    """Join the texts, each with its end token, and cut them into records of ``max_length``. The last is shorter."""
    length = rows.settings.max_length or SHARD_TOKENS
    pending: list[int] = []
    for row in ids:
        pending += rows.tokens[row].ids
        whole = len(pending) - len(pending) % length
        yield from (TokenRecord(None, pending[start : start + length]) for start in range(0, whole, length))
        del pending[:whole]
    if pending:
        yield TokenRecord(None, pending)


def _prompt_records(rows: TokenizedRows, ids: Iterable[int], path: Path) -> Iterator[TokenRecord]:
    """Yield a record for each row, and write its texts and its place in the user's file as a line of ``path``."""
    with_earlier_replies = 0
    with path.open("w", encoding="utf-8", newline="") as file:
        for row in ids:
            encoded = rows.tokens[row]
            text = rows.describe(row)
            # `bounds` lists where each span of trained tokens starts and ends.
            prompt = encoded.ids[: encoded.prompt_length]
            response = encoded.ids[encoded.prompt_length : encoded.bounds[-1]]
            if encoded.bounds[0] < encoded.prompt_length:  # A trained span starts before the last reply.
                with_earlier_replies += 1
            # `parts` is the instruction and the input, if the row has its prompt in those two columns.
            instruction, context = rows.layout.example(rows.table.record(row)).parts or (text.fields["prompt"], "")
            # The first four keys are those of DistiLLM's files, whose "prompt" is the text with its template.
            entry: dict[str, Any] = {
                "instruction": instruction,
                "prompt": rows.tokenizer.decode(prompt),
                "input": context,
                "output": text.fields["response"],
                "row": row,
                "file": text.file,
                "line": text.line,
            }
            if text.group is not None:
                entry["group"] = text.group
            file.write(json.dumps(entry) + "\n")
            yield TokenRecord(prompt, response)
    if with_earlier_replies:
        message = f"{rows.table.name}: only the last reply is a target in {counted(with_earlier_replies, 'row')}"
        warn(f"{message}, since a record has one prompt and one response.")
