"""From tokenised rows to token files."""

import json
import warnings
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
from lightning_lora.datamodules.formatting.layouts import Layout
from lightning_lora.datamodules.formatting.templates import choose_template
from lightning_lora.datamodules.indexed.files import SHARD_TOKENS, Record, write_split
from lightning_lora.datamodules.indexed.folders import STEMS, VERSION, Location, vocabulary_fingerprint, write_manifest
from lightning_lora.datamodules.io import Table
from lightning_lora.datamodules.tokenization.encoders import CausalEncoder
from lightning_lora.datamodules.tokenization.job import TokenizationJob, tokenizer_fingerprint
from lightning_lora.datamodules.tokenization.rows import TokenizedRows
from lightning_lora.errors import InputWarning


def whole_texts(
    table: Table,
    layout: Layout,
    tokenizer: PreTrainedTokenizerBase,
    settings: DataSettings,
    progress: Progress,
    max_rows: int | None = None,
) -> TokenizedRows:
    """Rows that are not cut, since they are going to be joined."""
    template = choose_template(tokenizer, DataSettings("plain", special_tokens=settings.special_tokens))
    encoder = CausalEncoder(template, 2**31 - 1, train_on_prompts=True)
    recipe = fingerprint("whole", tokenizer_fingerprint(tokenizer), json.dumps(settings.special_tokens))
    work = TokenizationJob(table, layout, encoder, recipe, True, max_rows)
    rows = TokenizedRows(work, tokenizer, settings, progress)
    rows.require_rows()
    return rows


def write_folder(
    folder: Path, splits: Mapping[str, TokenizedRows], progress: Progress, shard_tokens: int = SHARD_TOKENS
) -> None:
    """Whole or not at all. Plain texts must be :func:`whole_texts`."""
    first = next(iter(splits.values()))
    with atomic_path(folder) as temporary:
        temporary.mkdir()
        for split, rows in splits.items():
            ids = progress(rows.ids, f"Writing {split}")
            if rows.layout.name == "text":
                records = _pieces(rows, ids)
            else:
                records = _exchanges(rows, ids, temporary / f"{STEMS[split]}.jsonl")
            write_split(temporary, STEMS[split], records, len(rows.tokenizer), shard_tokens)
        made_from = {"data_fingerprint": fingerprint(*(rows.fingerprint for rows in splits.values()))}
        write_manifest(temporary, first.tokenizer, made_from | first.settings.known())


def cached_pieces(rows: TokenizedRows, progress: Progress) -> Location:
    """The rows, joined as plain texts are, as token files in the cache."""
    key = fingerprint(
        rows.fingerprint, vocabulary_fingerprint(rows.tokenizer), str([VERSION, rows.settings.max_length])
    )
    lease = rows.table.cache_entry("pieces", key)
    lease.hold_until_exit()  # The pieces are read long after the rows have gone.
    folder = lease.path
    if not folder.is_dir():
        with lock_for_writing(folder):
            if not folder.is_dir():  # Another process may have held the lock.
                with atomic_path(folder) as temporary:
                    temporary.mkdir()
                    write_split(temporary, "train", _pieces(rows, progress(rows.ids, "Joining")), len(rows.tokenizer))
    return Location(folder, "train")


def _pieces(rows: TokenizedRows, ids: Iterable[int]) -> Iterator[Record]:
    """The texts, each with its end token, joined and cut. The last piece is shorter."""
    waiting, length = list[int](), rows.settings.max_length or SHARD_TOKENS
    for row in ids:
        waiting += rows.tokens[row].ids
        whole = len(waiting) - len(waiting) % length
        yield from (Record(None, waiting[start : start + length]) for start in range(0, whole, length))
        del waiting[:whole]
    if waiting:
        yield Record(None, waiting)


def _exchanges(rows: TokenizedRows, ids: Iterable[int], path: Path) -> Iterator[Record]:
    """A record for each row, and a line of ``path`` with its texts and the way back to the user's file."""
    with_earlier_replies = 0
    with path.open("w", encoding="utf-8", newline="") as file:
        for row in ids:
            encoded, text = rows.tokens[row], rows.describe(row)
            prompt, response = (
                encoded.ids[: encoded.prompt_length],
                encoded.ids[encoded.prompt_length : encoded.bounds[-1]],
            )
            with_earlier_replies += encoded.bounds[0] < encoded.prompt_length
            instruction, given = rows.layout.example(rows.table.record(row)).parts or (text.fields["prompt"], "")
            line: dict[str, Any] = {"instruction": instruction, "prompt": rows.tokenizer.decode(prompt), "input": given}
            line |= {"output": text.fields["response"], "row": row, "file": text.file, "line": text.line}
            file.write(json.dumps(line | ({} if text.group is None else {"group": text.group})) + "\n")
            yield Record(prompt, response)
    if with_earlier_replies:
        message = f"{rows.table.name}: only the last reply is a target in {counted(with_earlier_replies, 'row')}"
        warnings.warn(f"{message}, since a record has one prompt and one response.", InputWarning, stacklevel=1)
