"""Telling a text file's encoding from its bytes."""

import codecs
import re
from collections.abc import Iterator
from typing import BinaryIO

from lightning_lora.datamodules.readers import limits
from lightning_lora.datamodules.readers.parts import ContentError

# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_MULTIBYTE_UTF8 = re.compile(rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}|[\xf0-\xf4][\x80-\xbf]{3}")
_NOT_WINDOWS_1252 = re.compile(rb"[\x00\x81\x8d\x8f\x90\x9d]|[\x80-\xff]{4}")
_CHUNK_BYTES = 1 << 20


def marked_encoding(start: bytes) -> str | None:
    """UTF-16 or UTF-32, if a file's first bytes show it."""
    for mark, encoding in _MARKS:
        if start.startswith(mark):
            return encoding
    if len(start) >= 4 and start[:4].count(0) == 2 and (start[0] == start[2] == 0 or start[1] == start[3] == 0):
        return "utf-16-be" if start[0] == 0 else "utf-16-le"
    return None


def detect_encoding(file: BinaryIO, notes: list[str]) -> str:
    """UTF-8, UTF-16 or UTF-32; or Windows-1252, with a note, where nothing speaks against it."""
    if encoding := marked_encoding(file.read(4)):
        return encoding
    if (bad := _first_bad_byte(file)) is None:
        return "utf-8-sig"
    if any(_MULTIBYTE_UTF8.search(chunk) or _NOT_WINDOWS_1252.search(chunk) for chunk in _chunks(file)):
        raise ContentError(f"is not UTF-8 text: {bad}. Save it as UTF-8.")
    notes.append(f"{bad}, which is not UTF-8, so the file was read as Windows-1252")
    return "cp1252"


def _first_bad_byte(file: BinaryIO) -> str | None:
    decoder, line = codecs.getincrementaldecoder("utf-8")(), 1
    try:
        for chunk in _chunks(file):
            decoder.decode(chunk, final=not chunk)
            line += chunk.count(b"\n")
    except UnicodeDecodeError as error:
        line += error.object.count(b"\n", 0, error.start)
        return f"line {line} has the byte 0x{error.object[error.start]:02x}"
    return None


def _chunks(file: BinaryIO) -> Iterator[bytes]:
    """The file's bytes and then an empty chunk. A line too long for a row ends them early, as it may never end."""
    file.seek(0)
    unbroken = 0
    while unbroken <= limits.ROW_CHARACTERS:
        yield (chunk := file.read(_CHUNK_BYTES))
        if not chunk:
            return
        unbroken = 0 if b"\n" in chunk else unbroken + len(chunk)
