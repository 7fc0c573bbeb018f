"""Reading the user's records from a JSON Lines file or a ``save_to_disk`` folder."""

import json
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning_lora import configs
from lightning_lora.datamodules.encoding import detect_encoding
from lightning_lora.errors import InputError, InputWarning, first_line, listing, suggestion

_SCHEME = "package:"
_SPLIT_NAMES = {
    "data.train": ("train",),
    "data.test": ("test",),
    "data.validation": ("validation", "valid", "val", "dev", "test"),
    "influence.queries": ("validation", "valid", "val", "dev", "test"),
}
_OTHER_FORMATS = {".csv", ".tsv", ".xlsx", ".xls", ".parquet", ".arrow", ".gz", ".zip", ".pkl", ".pt"}
_JSONL = "Give JSON Lines: one object on each line."


@dataclass(frozen=True)
class Source:
    """A file or folder's records, in order. ``lines`` has each one's line, counted from 1, where there are lines."""

    name: str
    records: list[dict[str, Any]]
    lines: list[int] | None

    def place(self, row: int) -> str:
        return f"row {row}" if self.lines is None else f"line {self.lines[row]}"


def column_key(name: str) -> str:
    """Columns are matched without regard to case or to spaces around their names."""
    return name.strip().casefold()


def locate(source: str, option: str) -> Path:
    """Find what the setting ``option`` names. ``package:NAME`` is a file that ships with the presets."""
    path = configs.FOLDER / source.removeprefix(_SCHEME) if source.startswith(_SCHEME) else Path(source).expanduser()
    if not path.exists():
        neighbours = (entry.name for entry in path.parent.iterdir()) if path.parent.is_dir() else ()
        raise InputError(
            f"{option} is {source!r}, which does not exist. Give a JSONL file or a save_to_disk folder."
            + suggestion(path.name, neighbours)
        )
    if path.suffix.lower() in _OTHER_FORMATS and not path.is_dir():
        raise InputError(f"{option} is {source!r}, and {path.suffix} files are not supported. {_JSONL}")
    return path


def read(source: str, option: str) -> Source:
    path = locate(source, option)
    try:
        found = _read_saved(path, option) if path.is_dir() else _read_jsonl(path)
    except OSError as error:
        raise InputError(f"{option} is {source!r}, which could not be read: {first_line(error)}") from error
    if not found.records:
        raise InputError(f"{option} is {source!r}, which has no rows. {_JSONL}")
    return found


def _read_jsonl(path: Path) -> Source:
    records: list[dict[str, Any]] = []
    lines = []
    for number, line in _numbered_lines(path):
        if not records and line.lstrip().startswith("["):
            raise InputError(f"{path} is a JSON array. {_JSONL} `jq -c '.[]'` converts it.")
        try:
            # Numbers stay as they were typed: 1.50 is a response, not a float.
            record = json.loads(line, parse_int=str, parse_float=str, parse_constant=_null, object_pairs_hook=_record)
        except json.JSONDecodeError as error:
            excerpt = line[max(0, error.pos - 30) : error.pos + 30].strip()
            raise InputError(
                f"{path}, line {number}, is not valid JSON: {error.msg.removesuffix(' at')} at column {error.pos + 1}, "
                f"near {excerpt!r}. {_JSONL}"
            ) from error
        except RecursionError as error:
            raise InputError(f"{path}, line {number}, is nested too deeply. Flatten it.") from error
        except InputError as error:
            raise InputError(f"{path}, line {number}, {error}") from error
        if not isinstance(record, dict):
            raise InputError(f"{path}, line {number}, is not a JSON object: {line.strip()[:40]!r}. {_JSONL}")
        records.append(record)
        lines.append(number)
    return Source(str(path), records, lines)


def _numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    encoding = detect_encoding(path)
    try:
        with path.open(encoding=encoding) as file:
            for number, line in enumerate(file, start=1):
                # Files that were joined keep each one's byte-order mark, and DOS ends a file with Ctrl-Z.
                if content := line.lstrip("\ufeff").rstrip().rstrip("\x1a"):
                    yield number, content
    except UnicodeError as error:
        raise InputError(
            f"{path} starts as {encoding} text and then breaks off ({error}). Save it as UTF-8."
        ) from error


def _null(_constant: str) -> None:
    """Python writes a missing value as ``NaN``."""


def _record(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for name, value in pairs:
        if record.setdefault(column_key(name), value) != value:
            raise InputError(f"has two different values for {name!r}. Keep one.")
    return record


def _read_saved(path: Path, option: str) -> Source:
    # Importing datasets takes a second, which readers of JSONL need not wait for.
    from datasets import ClassLabel, DatasetDict, load_from_disk

    if not any((path / marker).is_file() for marker in ("dataset_dict.json", "state.json")):
        raise InputError(
            f"{option} is {str(path)!r}, a folder that save_to_disk did not write. Name a JSONL file in it."
        )
    try:
        saved = load_from_disk(str(path))
    except (ValueError, KeyError, IndexError) as error:
        raise InputError(f"{option} is {str(path)!r}, which is damaged or empty: {first_line(error)}") from error
    if isinstance(saved, DatasetDict):
        split = next((name for name in _SPLIT_NAMES[option] if name in saved), None)
        if split is None:
            raise InputError(
                f"{option} is {str(path)!r}, which has the splits {listing(saved)} and no {_SPLIT_NAMES[option][0]}. "
                f"Name the split's own folder, such as {path / str(next(iter(saved)))}."
            )
        if split == "test" and option != "data.test":
            message = f"{option}: {path} has no validation split, so its test split is used."
            warnings.warn(message, InputWarning, stacklevel=1)
        path, saved = path / split, saved[split]
    # A ClassLabel column stores indices, and means the names.
    labels = {
        name: dict(enumerate(kind.names)) for name, kind in saved.features.items() if isinstance(kind, ClassLabel)
    }
    records = []
    for row, record in enumerate(saved.with_format(None).to_list()):
        record |= {name: names.get(record[name]) for name, names in labels.items()}
        try:
            records.append(_record(list(record.items())))
        except InputError as error:
            raise InputError(f"{path}, row {row}, {error}") from error
    return Source(str(path), records, None)
