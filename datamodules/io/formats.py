"""Telling a file's format from its first bytes and its name."""

import re
from functools import partial
from pathlib import Path

from lightning_lora.datamodules.io.arrow import ARROW, PARQUET
from lightning_lora.datamodules.io.delimited import CSV, TSV
from lightning_lora.datamodules.io.excel import EXCEL
from lightning_lora.datamodules.io.json_files import JSON
from lightning_lora.datamodules.io.parts import (
    ContentError,
    FileFormat,
    NumberedRecords,
    Part,
    ReadContext,
    TextUnit,
    file_digest,
)
from lightning_lora.datamodules.io.plain_text import PLAIN_TEXT
from lightning_lora.datamodules.io.streams import open_bytes, wide_encoding

TEXT_SUFFIXES = (".txt", ".text", ".md")
FORMAT_OF_SUFFIX: dict[str, FileFormat] = {
    ".jsonl": JSON,
    ".ndjson": JSON,
    ".json": JSON,
    ".csv": CSV,
    ".tsv": TSV,
    ".tab": TSV,
    ".xlsx": EXCEL,
    ".xlsm": EXCEL,
    ".parquet": PARQUET,
    ".pq": PARQUET,
    ".arrow": ARROW,
    ".feather": ARROW,
    **dict.fromkeys(TEXT_SUFFIXES, PLAIN_TEXT),
}
_FORMAT_OF_MAGIC = {b"PAR1": PARQUET, b"ARROW1": ARROW, b"PK\x03\x04": EXCEL}

_SAVE_AS = "Save the rows as JSONL, JSON, CSV, TSV, xlsx, Parquet or plain text."
_UNPACK = "Unpack it: of the compressed formats, only gzip is read."
_ADVICE_FOR_UNSUPPORTED_SUFFIX = {
    **dict.fromkeys((".pkl", ".pickle", ".pt", ".pth", ".joblib"), f"Opening a pickle can run code. {_SAVE_AS}"),
    **dict.fromkeys((".xls", ".xlsb", ".ods", ".numbers"), "Save it as xlsx or CSV."),
    **dict.fromkeys((".zip", ".tar", ".tgz", ".bz2", ".xz", ".zst", ".7z", ".rar"), _UNPACK),
    **dict.fromkeys((".pdf", ".doc", ".docx", ".npy", ".npz", ".h5", ".db", ".sqlite"), _SAVE_AS),
}
_PROBLEM_OF_UNSUPPORTED_MAGIC = {
    b"\xd0\xcf\x11\xe0": "is an xls workbook, or one with a password. Save it as xlsx, without a password.",
    b"version https://git-lfs": "is a Git LFS pointer, not the data. Run `git lfs pull`.",
}
# This matches the start of an object up to its first key, as in {"text": or [{"text":.
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')
# This matches a line of two or more names without spaces, between which are tabs, commas or semicolons.
_DELIMITED_HEADER = re.compile(r'[\w"]*([\t,;][\w"]+)+[\r\n]')
_COMMON_COLUMNS = ("text", "sentence", "label", "score", "prompt", "question", "instruction", "input", "response")
_HEAD_BYTES = 4096


def format_suffix(path: Path) -> str:
    """Return the suffix that names a file's format, in lower case and without that of gzip.

    Example:
        >>> format_suffix(Path("Train.CSV.gz"))
        '.csv'
    """
    return Path(path.name.lower().removesuffix(".gz").removesuffix(".gzip")).suffix


def explain_unsupported(path: Path) -> str | None:
    """Return why a file of this name is not read and what to do, or ``None`` if its suffix is acceptable."""
    suffix = format_suffix(path)
    if suffix not in _ADVICE_FOR_UNSUPPORTED_SUFFIX:
        return None
    return f"{suffix} files are not supported. {_ADVICE_FOR_UNSUPPORTED_SUFFIX[suffix]}"


def file_part(path: Path) -> Part:
    """Return the ``Part`` that describes one file. Its digest is taken now, and its format is detected on reading."""
    size_and_time = _size_and_time(path)
    digest = f"{format_suffix(path)} {file_digest(path)}"
    return Part(str(path), digest, partial(_read_file, path, size_and_time), path)


def detect_format(path: Path, text_unit: TextUnit) -> FileFormat:
    """Return a file's format. Its content decides where that is clear, and otherwise its suffix does."""
    with open_bytes(path) as file:
        head = file.read(_HEAD_BYTES)
    for magic, problem in _PROBLEM_OF_UNSUPPORTED_MAGIC.items():
        if head.startswith(magic):
            raise ContentError(problem)
    for magic, file_format in _FORMAT_OF_MAGIC.items():
        if head.startswith(magic) and b"\0" in head:  # A text may begin with the same letters, but has no zero byte.
            return file_format

    suffix = format_suffix(path)
    # A user who asks for paragraphs or whole files as rows means plain text, whatever the content looks like.
    if suffix in TEXT_SUFFIXES and text_unit != "line":
        return PLAIN_TEXT
    start = head.decode(wide_encoding(head) or "utf-8-sig", "ignore")
    if _JSON_START.match(start):
        return JSON
    if suffix == ".txt" and (header := _DELIMITED_HEADER.match(start)):  # Excel saves tab-separated files as .txt.
        names = set(re.findall(r"\w+", header[0].casefold()))
        if not names.isdisjoint(_COMMON_COLUMNS):
            return TSV if "\t" in header[0] else CSV
    if suffix not in FORMAT_OF_SUFFIX:
        raise ContentError("does not show its format. End its name in .jsonl, .json, .csv, .tsv, .xlsx or .txt.")
    return FORMAT_OF_SUFFIX[suffix]


def _read_file(path: Path, size_and_time: tuple[int, int], context: ReadContext) -> NumberedRecords:
    yield from detect_format(path, context.text_unit).read(path, context)
    # The records of a file that has changed would be cached under the digest of its earlier content.
    if _size_and_time(path) != size_and_time:
        raise ContentError("changed while it was being read. Start again when it is complete.")


def _size_and_time(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns
