"""A folder of token files: finding its splits, its manifest, and checking its tokens.

The files hold *records*. A record is a plain text, or else a prompt, a *separator* id and a response.
"""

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
from lightning_lora.core.manifest import read_manifest, reporting_damage
from lightning_lora.datamodules.indexed.files import IndexedFiles, has_split, separator_id
from lightning_lora.errors import InputError

VERSION = 1
FILE_STEMS = {"train": "train", "validation": "valid", "test": "test"}
"""Maps the name of a split to the name that its files have."""

_MANIFEST = "tokens.json"
_REPAIR = "Copy it again, or tokenize again."


class TokenFileLocation(NamedTuple):
    """Where one split's token files are: their folder, and the part of their names before the shard's number."""

    folder: Path
    stem: str

    def __str__(self) -> str:
        return str(self.folder / f"{self.stem}_*.bin")


class IndexStats(NamedTuple):
    """What one pass over a split's tokens finds.

    Attributes:
        lengths: Each record's number of tokens, without the separator.
        prompt_lengths: Each record's number of tokens before its separator, or -1 if it has none.
        fingerprint: A digest of all the records.
    """

    lengths: NDArray[np.int64]
    prompt_lengths: NDArray[np.int64]
    fingerprint: str


def find_token_files(source: Any, split: str) -> TokenFileLocation | None:
    """Return a split's token files if ``source`` is a folder of them or one such file, and otherwise ``None``."""
    if not isinstance(source, str | os.PathLike):
        return None
    path = Path(source).expanduser()
    if path.suffix in (".bin", ".idx") and path.is_file():
        file_stem = path.stem.rpartition("_")[0]
        if has_split(path.parent, file_stem):
            return TokenFileLocation(path.parent, file_stem)
    has_any = any(has_split(path, stem) for stem in FILE_STEMS.values())
    # A split that has no files of its own, such as `predict`, reads the test files.
    return TokenFileLocation(path, FILE_STEMS.get(split, "test")) if has_any else None


def find_token_splits(sources: Mapping[str, Any]) -> dict[str, TokenFileLocation]:
    """Return the splits that are token files. The training folder also supplies the splits that were not given."""
    locations = {split: location for split, source in sources.items() if (location := find_token_files(source, split))}
    if "train" in locations:
        folder = locations["train"].folder
        for split, stem in FILE_STEMS.items():
            if sources[split] is None and has_split(folder, stem):
                locations[split] = TokenFileLocation(folder, stem)
    return locations


def vocabulary_fingerprint(tokenizer: PreTrainedTokenizerBase) -> str:
    """Return a digest of a tokenizer's tokens and their ids."""
    return fingerprint(json.dumps(sorted(tokenizer.get_vocab().items())))


def write_token_manifest(folder: Path, tokenizer: PreTrainedTokenizerBase, metadata: Mapping[str, Any]) -> None:
    """Write the manifest of a token folder, with the tokenizer that made it and any further ``metadata``."""
    made_by = {"tokenizer": tokenizer.name_or_path, "vocabulary_fingerprint": vocabulary_fingerprint(tokenizer)}
    write_json(folder / _MANIFEST, {"format": "lightning_lora.tokens", "version": VERSION, **made_by, **metadata})


def read_token_manifest(folder: Path, tokenizer: PreTrainedTokenizerBase | None = None) -> dict[str, Any]:
    """Return a token folder's manifest, which is empty for files that another program made.

    Raises:
        InputError: If the manifest is damaged, or the files were made with another vocabulary than ``tokenizer``'s.
    """
    path = folder / _MANIFEST
    if not path.is_file():
        return {}
    manifest = read_manifest(path, newest_version=VERSION, repair=_REPAIR)
    with reporting_damage(path, _REPAIR):
        tokenizer_name = manifest["tokenizer"]
        vocabulary = manifest["vocabulary_fingerprint"]
        manifest |= {name: int(manifest[name]) for name in ("max_length", "max_prompt_length") if name in manifest}
    if tokenizer is not None and vocabulary != vocabulary_fingerprint(tokenizer):
        raise InputError(
            f"The token files in {folder} were made by the tokenizer of {tokenizer_name}, and this run has that of "
            f"{tokenizer.name_or_path}. Use that one, or tokenize again."
        )
    return manifest


def scan_tokens(files: IndexedFiles, vocabulary_size: int) -> IndexStats:
    """Read all the tokens once, to find each record's separator and to take their fingerprint.

    Raises:
        InputError: If a token is outside the vocabulary, or a record has two separators.
    """
    digest = hashlib.sha256()
    lengths = []
    prompt_lengths = []
    for shard in files.shards:
        if shard.dtype == np.uint16 and vocabulary_size > 65535:  # The id 65535 is the separator.
            raise InputError(f"{shard.path} has 16 bits a token, too few for {vocabulary_size:,} ids. Tokenize again.")
        digest.update(shard.lengths.tobytes())
        separators = np.full(len(shard.lengths), -1)
        for start, tokens in shard.blocks():
            digest.update(tokens.tobytes())
            # A separator's id lies outside the vocabulary, so this finds the separators together with any bad ids.
            positions = np.flatnonzero((tokens < 0) | (tokens >= vocabulary_size))
            records = np.searchsorted(shard.starts, start + positions, side="right") - 1
            is_invalid = tokens[positions] != separator_id(shard.dtype)
            if is_invalid.any():
                first = is_invalid.argmax()
                raise InputError(
                    f"{shard.path}, record {records[first]}: the token id {tokens[positions[first]]} is outside the "
                    f"tokenizer's {vocabulary_size:,}. Use the tokenizer that made the file."
                )
            # A separator is its record's second if an earlier block had one, or if the one before it is in that record.
            is_second = (separators[records] >= 0) | (np.diff(records, prepend=-1) == 0)
            if is_second.any():
                record = records[is_second.argmax()]
                raise InputError(f"{shard.path}, record {record} has two separators. Tokenize again.")
            separators[records] = start + positions - shard.starts[records]
        lengths.append(shard.lengths - (separators >= 0))
        prompt_lengths.append(separators)
    return IndexStats(np.concatenate(lengths), np.concatenate(prompt_lengths), digest.hexdigest()[:16])
