"""Finding the data files that a path, a glob or a folder stands for.

A *part* is one file, or one data set that the ``datasets`` library wrote with ``save_to_disk``.
"""

import glob
import os
import re
from collections import defaultdict
from pathlib import Path

from lightning_lora import configs
from lightning_lora.core.text import counted, listing, suggestion
from lightning_lora.datamodules.io.formats import (
    FORMAT_OF_SUFFIX,
    TEXT_SUFFIXES,
    explain_unsupported,
    file_part,
    format_suffix,
)
from lightning_lora.datamodules.io.hf_datasets import is_saved_dataset, saved_dataset_part
from lightning_lora.datamodules.io.parts import ContentError, Part
from lightning_lora.datamodules.io.splits import choose_split, recognize_split
from lightning_lora.errors import InputError

_PACKAGE_SCHEME = "package:"
_NOT_DATA_STEMS = {"readme", "license", "licence", "dataset_info", "dataset_infos"}
_HIDDEN_PREFIXES = (".", "~$", "_SUCCESS", "__MACOSX")
"""How the names of hidden files start, and those of Excel's lock files and of the markers of Spark and macOS."""


def expand_path(source: str) -> Path:
    """Expand ``~``, and ``package:NAME``, which is a file that ships with the presets."""
    if source.startswith(_PACKAGE_SCHEME):
        return configs.FOLDER / source.removeprefix(_PACKAGE_SCHEME)
    return Path(os.path.expanduser(source))  # noqa: PTH111 (Path's method raises on an unknown user)


def find_paths(source: str, option: str) -> list[Path]:
    """Return the file or folder that ``source`` names, or else those that it matches as a glob.

    Raises:
        InputError: If there is none, or one of an unsupported type. The message names ``option``.
    """
    if not source.strip():
        raise InputError(f"{option} is empty. Give a file, a folder, a glob or a hub name.")
    if "://" in source:
        raise InputError(f"{option} is {source!r}, and URLs are not read. Download it, or give a hub name: owner/name.")
    path = expand_path(source)
    if path.exists():
        paths = [path]
    elif glob.has_magic(source):
        matches = [Path(match) for match in glob.glob(str(path), recursive=True)]  # noqa: PTH207 (may be absolute)
        # `**` matches a folder and also what is in it.
        parents = {parent for match in matches for parent in match.parents}
        paths = sorted(set(matches) - parents, key=natural_sort_key)
        if not paths:
            raise InputError(f"{option} is {source!r}, which matches no file. Check the pattern and the folder.")
    else:
        neighbours = [entry.name for entry in path.parent.iterdir()] if path.parent.is_dir() else []
        raise InputError(
            f"{option} is {source!r}, which does not exist. Give a file, a folder, a glob, or a hub name such as "
            f"hf:owner/name.{suggestion(path.name, neighbours)}"
        )
    for match in paths:
        subject = f"{option} is {source!r}" if match == path else f"{option} is {source!r}, which matches {match}"
        if match.is_file() and (reason := explain_unsupported(match)):
            raise InputError(f"{subject}, and {reason}")
        if not match.is_file() and not match.is_dir():
            raise InputError(f"{subject}, which is not a regular file. Write its content to one.")
    return paths


def natural_sort_key(path: Path) -> tuple[list[str | int], str]:
    """Return a sort key that compares runs of digits as numbers, so that ``part-2`` comes before ``part-10``."""
    pieces = re.split(r"([0-9]+)", path.as_posix())
    # Splitting on a group puts the runs of digits at the odd positions.
    return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)], path.as_posix()


def folder_parts(folder: Path, split: str, warnings: list[str]) -> list[Part]:
    """Return the parts that hold one split of a folder, which ``save_to_disk`` wrote or which has data files."""
    if (folder / "dataset_dict.json").is_file():
        splits = sorted(state.parent.name for state in folder.glob("*/state.json"))
        fix = f"Name the split's own folder, such as {folder / next(iter(splits), split)}."
        return [saved_dataset_part(folder / choose_split(splits, split, warnings, fix))]
    if is_saved_dataset(folder):
        return [saved_dataset_part(folder)]
    if splits := sorted(entry.name for entry in folder.iterdir() if is_saved_dataset(entry)):
        return [saved_dataset_part(folder / choose_split(splits, split, warnings, "Name the split's own folder."))]
    return [file_part(folder / name) for name in _choose_data_files(folder, split, warnings)]


def _choose_data_files(folder: Path, split: str, warnings: list[str]) -> list[Path]:
    """Return the files to read, relative to ``folder``: those of the split if their names tell, and otherwise all."""
    all_files = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    visible = sorted((path for path in all_files if not _is_hidden(path)), key=natural_sort_key)
    chosen = [path for path in visible if _may_hold_data(path)]
    # Markdown files count as data only if there is nothing else.
    chosen = [path for path in chosen if format_suffix(path) != ".md"] or chosen
    if not chosen:
        raise ContentError("is a folder that save_to_disk did not write, and it has no data files. Name a file.")

    files_of_split: dict[str, list[Path]] = defaultdict(list)
    without_split = []
    for path in chosen:
        if named_split := _split_in_name(path):
            files_of_split[named_split].append(path)
        else:
            without_split.append(path)
    if files_of_split:
        if without_split:
            # Files that name no split are the training files, unless some file names that split.
            files_of_split = {"train": without_split} | files_of_split
        chosen = files_of_split[choose_split(files_of_split, split, warnings, "Name the file itself.")]

    suffixes = sorted(set(map(format_suffix, chosen)))
    if len(suffixes) > 1 and not set(suffixes) <= set(TEXT_SUFFIXES):
        raise ContentError(
            f"has files of several formats ({listing(suffixes)}), which may hold the same rows. "
            f"Name a file, or a glob such as {folder / ('*' + suffixes[0])}."
        )
    if others := sorted(set(visible) - set(chosen), key=natural_sort_key):
        warnings.append(f"read {listing(chosen, 3)}, and skipped {counted(len(others), 'file')}: {listing(others, 3)}")
    return chosen


def _may_hold_data(path: Path) -> bool:
    return format_suffix(path) in FORMAT_OF_SUFFIX and path.stem.lower() not in _NOT_DATA_STEMS


def _split_in_name(path: Path) -> str | None:
    """Return the first split that a word of the path names, as ``dev`` does in ``en/dev-0001.jsonl``."""
    words = re.findall(r"[A-Za-z]+", str(path))
    return next(filter(None, map(recognize_split, words)), None)


def _is_hidden(path: Path) -> bool:
    return any(name.startswith(_HIDDEN_PREFIXES) for name in path.parts)
