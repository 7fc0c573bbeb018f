"""A folder of token files: its splits, its manifest, and what one pass over its tokens finds."""

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from lightning_lora.core.files import write_json
from lightning_lora.core.fingerprints import fingerprint
from lightning_lora.core.manifest import require_version
from lightning_lora.core.text import first_line
from lightning_lora.datamodules.indexed.files import IndexedFiles, has_split, separator_of
from lightning_lora.errors import InputError

VERSION = 1
STEMS = {"train": "train", "validation": "valid", "test": "test"}
"""Our name for a split -> that of its files."""

_MANIFEST = "tokens.json"


class Location(NamedTuple):
    folder: Path
    stem: str

    def __str__(self) -> str:
        return str(self.folder / f"{self.stem}_*.bin")


class Survey(NamedTuple):
    """For each record: its tokens without the separator, and those before it, or -1 where there is none."""

    lengths: NDArray[np.int64]
    prompts: NDArray[np.int64]
    fingerprint: str


def find_token_files(source: Any, split: str) -> Location | None:
    """Where ``source`` has token files: as a folder, for that split; or as any one of a split's files."""
    if not isinstance(source, str | os.PathLike):
        return None
    path = Path(source).expanduser()
    if (
        path.suffix in (".bin", ".idx")
        and path.is_file()
        and has_split(path.parent, stem := path.stem.rpartition("_")[0])
    ):
        return Location(path.parent, stem)
    has_any = any(has_split(path, stem) for stem in STEMS.values())
    return Location(path, STEMS.get(split, "test")) if has_any else None


def find_token_splits(sources: Mapping[str, Any]) -> dict[str, Location]:
    """Those that have token files. The training folder also serves the splits that were not given."""
    found = {split: location for split, source in sources.items() if (location := find_token_files(source, split))}
    for split, stem in STEMS.items() if "train" in found else ():
        if sources[split] is None and has_split(found["train"].folder, stem):
            found[split] = Location(found["train"].folder, stem)
    return found


def vocabulary_fingerprint(tokenizer: PreTrainedTokenizerBase) -> str:
    return fingerprint(json.dumps(sorted(tokenizer.get_vocab().items())))


def write_manifest(folder: Path, tokenizer: PreTrainedTokenizerBase, notes: Mapping[str, Any]) -> None:
    made_by = {"tokenizer": tokenizer.name_or_path, "vocabulary_fingerprint": vocabulary_fingerprint(tokenizer)}
    write_json(folder / _MANIFEST, {"format": "lightning_lora.tokens", "version": VERSION, **made_by, **notes})


def read_manifest(folder: Path, tokenizer: PreTrainedTokenizerBase | None = None) -> dict[str, Any]:
    """Files from elsewhere have none. Ours are refused if another vocabulary than ``tokenizer``'s made them."""
    if not (path := folder / _MANIFEST).is_file():
        return {}
    try:
        found = json.loads(path.read_text(encoding="utf-8"))
        version, made_by, vocabulary = int(found["version"]), found["tokenizer"], found["vocabulary_fingerprint"]
        found |= {name: int(found[name]) for name in ("max_length", "max_prompt_length") if name in found}
    except (ValueError, TypeError, KeyError) as error:
        raise InputError(f"{path} is damaged: {first_line(error)}. Copy it again, or tokenize again.") from error
    require_version(str(folder), version, VERSION)
    if tokenizer is not None and vocabulary != vocabulary_fingerprint(tokenizer):
        raise InputError(
            f"The token files in {folder} were made by the tokenizer of {made_by}, and this run has that of "
            f"{tokenizer.name_or_path}. Use that one, or tokenize again."
        )
    return found


def survey(files: IndexedFiles, vocabulary: int) -> Survey:
    """Refuses an id that the vocabulary lacks, and a record with two separators."""
    digest, lengths, prompts = hashlib.sha256(), [], []
    for shard in files.shards:
        separator, found = separator_of(shard.dtype), np.full(len(shard.lengths), -1)
        if shard.dtype == np.uint16 and vocabulary > 65535:
            raise InputError(f"{shard.path} has 16 bits a token, too few for {vocabulary:,} ids. Tokenize again.")
        digest.update(shard.lengths.tobytes())
        for start, tokens in shard.blocks():
            digest.update(tokens.tobytes())
            places = np.flatnonzero((tokens < 0) | (tokens >= vocabulary))
            records = np.searchsorted(shard.starts, start + places, side="right") - 1
            if (is_foreign := tokens[places] != separator).any():
                first = is_foreign.argmax()
                raise InputError(
                    f"{shard.path}, record {records[first]}: the token id {tokens[places[first]]} is outside the "
                    f"tokenizer's {vocabulary:,}. Use the tokenizer that made the file."
                )
            if (is_second := (found[records] >= 0) | (np.diff(records, prepend=-1) == 0)).any():
                raise InputError(
                    f"{shard.path}, record {records[is_second.argmax()]} has two separators. Tokenize again."
                )
            found[records] = start + places - shard.starts[records]
        lengths.append(shard.lengths - (found >= 0))
        prompts.append(found)
    return Survey(np.concatenate(lengths), np.concatenate(prompts), digest.hexdigest()[:16])
