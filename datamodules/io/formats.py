"""Telling a file's format from its first bytes and its name."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

from lightning_lora.datamodules.io.arrow import read_arrow, read_parquet
from lightning_lora.datamodules.io.delimited import read_csv, read_tsv
from lightning_lora.datamodules.io.encoding import marked_encoding
from lightning_lora.datamodules.io.json_files import read_json
from lightning_lora.datamodules.io.parts import ContentError, NumberedRecords, Part, Reading, file_digest
from lightning_lora.datamodules.io.sheets import read_workbook
from lightning_lora.datamodules.io.streams import open_bytes
from lightning_lora.datamodules.io.text import read_text

Reader = Callable[[Path, Reading], NumberedRecords]

TEXT_SUFFIXES = (".txt", ".text", ".md")
READERS: dict[str, Reader] = {
    ".jsonl": read_json,
    ".ndjson": read_json,
    ".json": read_json,
    ".csv": read_csv,
    ".tsv": read_tsv,
    ".tab": read_tsv,
    ".xlsx": read_workbook,
    ".xlsm": read_workbook,
    ".parquet": read_parquet,
    ".pq": read_parquet,
    ".arrow": read_arrow,
    ".feather": read_arrow,
    **dict.fromkeys(TEXT_SUFFIXES, read_text),
}

_SAVE_AS = "Save the rows as JSONL, JSON, CSV, TSV, xlsx, Parquet or plain text."
_UNPACK = "Unpack it: of the compressed formats, only gzip is read."
_REFUSED = {
    **dict.fromkeys((".pkl", ".pickle", ".pt", ".pth", ".joblib"), f"Opening a pickle can run code. {_SAVE_AS}"),
    **dict.fromkeys((".xls", ".xlsb", ".ods", ".numbers"), "Save it as xlsx or CSV."),
    **dict.fromkeys((".zip", ".tar", ".tgz", ".bz2", ".xz", ".zst", ".7z", ".rar"), _UNPACK),
    **dict.fromkeys((".pdf", ".doc", ".docx", ".npy", ".npz", ".h5", ".db", ".sqlite"), _SAVE_AS),
}
_READER_OF_MARK: dict[bytes, Reader] = {b"PAR1": read_parquet, b"ARROW1": read_arrow, b"PK\x03\x04": read_workbook}
_REFUSED_MARKS = {
    b"\xd0\xcf\x11\xe0": "is an xls workbook, or one with a password. Save it as xlsx, without a password.",
    b"version https://git-lfs": "is a Git LFS pointer, not the data. Run `git lfs pull`.",
}
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')
_HEADER = re.compile(r'[\w"]*([\t,;][\w"]+)+[\r\n]')
_USUAL_COLUMNS = ("text", "sentence", "label", "score", "prompt", "question", "instruction", "input", "response")
_HEAD_BYTES = 4096


def format_suffix(path: Path) -> str:
    """``.csv`` for ``Train.CSV.gz``."""
    return Path(path.name.lower().removesuffix(".gz").removesuffix(".gzip")).suffix


def refusal(path: Path) -> str | None:
    """Why a file of this name is not read, and what to do."""
    suffix = format_suffix(path)
    return f"{suffix} files are not supported. {_REFUSED[suffix]}" if suffix in _REFUSED else None


def file_part(path: Path) -> Part:
    stamp = _stamp(path)
    return Part(str(path), f"{format_suffix(path)} {file_digest(path)}", partial(_read, path, stamp), path)


def reader_of(path: Path, reading: Reading) -> Reader:
    with open_bytes(path) as file:
        head = file.read(_HEAD_BYTES)
    for mark, problem in _REFUSED_MARKS.items():
        if head.startswith(mark):
            raise ContentError(problem)
    return _choose_reader(head, format_suffix(path), reading)


def _read(path: Path, stamp: tuple[int, int], reading: Reading) -> NumberedRecords:
    yield from reader_of(path, reading)(path, reading)
    # The records would otherwise be stored under the digest of other content.
    if _stamp(path) != stamp:
        raise ContentError("changed while it was being read. Start again when it is complete.")


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def _choose_reader(head: bytes, suffix: str, reading: Reading) -> Reader:
    for mark, reader in _READER_OF_MARK.items():
        # Text may begin with the same letters, and has no zero byte.
        if head.startswith(mark) and b"\0" in head:
            return reader
    asked_for_text = suffix in TEXT_SUFFIXES and reading.text_unit != "line"
    start = head.decode(marked_encoding(head) or "utf-8-sig", "ignore")
    if not asked_for_text and _JSON_START.match(start):
        return read_json
    # Excel gives its tab-separated files this suffix.
    if not asked_for_text and suffix == ".txt" and (header := _HEADER.match(start)):
        names = set(re.findall(r"\w+", header[0].casefold()))
        if not names.isdisjoint(_USUAL_COLUMNS):
            return read_tsv if "\t" in header[0] else read_csv
    if suffix not in READERS:
        raise ContentError("does not show its format. End its name in .jsonl, .json, .csv, .tsv, .xlsx or .txt.")
    return READERS[suffix]
