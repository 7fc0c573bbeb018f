"""Folders: those that ``save_to_disk`` wrote, and plain ones with data files."""

import json
import re
from collections import defaultdict
from functools import partial
from pathlib import Path

from lightning_lora.core.text import counted, first_line, listing
from lightning_lora.datamodules.io.formats import READERS, TEXT_SUFFIXES, file_part, format_suffix
from lightning_lora.datamodules.io.objects import dataset_records
from lightning_lora.datamodules.io.parts import ContentError, NumberedRecords, Part, Reading, file_digest
from lightning_lora.datamodules.io.paths import natural_order
from lightning_lora.datamodules.io.splits import choose_split, split_named

_NOT_DATA = {"readme", "license", "licence", "dataset_info", "dataset_infos"}


def folder_parts(folder: Path, split: str, notes: list[str]) -> list[Part]:
    if (folder / "dataset_dict.json").is_file():
        splits = sorted(state.parent.name for state in folder.glob("*/state.json"))
        fix = f"Name the split's own folder, such as {folder / next(iter(splits), split)}."
        return [_saved_part(folder / choose_split(splits, split, notes, fix))]
    if is_saved(folder):
        return [_saved_part(folder)]
    if saved := sorted(entry.name for entry in folder.iterdir() if is_saved(entry)):
        return [_saved_part(folder / choose_split(saved, split, notes, "Name the split's own folder."))]
    return [file_part(folder / name) for name in _data_files(folder, split, notes)]


def is_saved(folder: Path) -> bool:
    return (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()


def _saved_part(folder: Path) -> Part:
    try:
        shards = [shard["filename"] for shard in json.loads((folder / "state.json").read_bytes())["_data_files"]]
    except (ValueError, KeyError, TypeError) as error:
        raise ContentError(f"has a damaged state.json: {first_line(error)}. Save it again.") from error
    digest = " ".join(file_digest(folder / name) for name in ("dataset_info.json", *shards))
    return Part(str(folder), digest, partial(_read_saved, folder), folder)


def _read_saved(folder: Path, reading: Reading) -> NumberedRecords:
    from datasets import Dataset

    try:
        dataset = Dataset.load_from_disk(str(folder.absolute()))
    except (ValueError, KeyError, IndexError, TypeError) as error:
        raise ContentError(f"is damaged or empty: {first_line(error)}. Save it again.") from error
    return dataset_records(dataset, reading)


def _data_files(folder: Path, split: str, notes: list[str]) -> list[Path]:
    """The files to read, relative to ``folder``: those of the split if their names tell, or else all with data."""
    everything = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    files = sorted((path for path in everything if not _is_hidden(path)), key=natural_order)
    chosen = [path for path in files if format_suffix(path) in READERS and path.stem.lower() not in _NOT_DATA]
    chosen = [path for path in chosen if format_suffix(path) != ".md"] or chosen
    if not chosen:
        raise ContentError("is a folder that save_to_disk did not write, and it has no data files. Name a file.")

    by_split: dict[str, list[Path]] = defaultdict(list)
    for path in chosen:
        by_split[next(filter(None, map(split_named, re.findall(r"[A-Za-z]+", str(path)))), "")].append(path)
    unnamed = by_split.pop("", [])
    if by_split:
        splits = {"train": unnamed} | by_split if unnamed else by_split
        chosen = splits[choose_split(splits, split, notes, "Name the file itself.")]
    if len(suffixes := sorted(set(map(format_suffix, chosen)))) > 1 and not set(suffixes) <= set(TEXT_SUFFIXES):
        raise ContentError(
            f"has files of several formats ({listing(suffixes)}), which may hold the same rows. "
            f"Name a file, or a glob such as {folder / ('*' + suffixes[0])}."
        )
    if others := sorted(set(files) - set(chosen), key=natural_order):
        notes.append(f"read {listing(chosen, 3)}, and passed over {counted(len(others), 'file')}: {listing(others, 3)}")
    return chosen


def _is_hidden(path: Path) -> bool:
    """Also Excel's lock files, and the marks that Spark and macOS leave."""
    return any(name.startswith((".", "~$", "_SUCCESS", "__MACOSX")) for name in path.parts)
