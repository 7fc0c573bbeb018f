"""Telling a text file's encoding from its bytes."""

import codecs
from collections.abc import Iterable, Iterator
from typing import BinaryIO

from lightning_lora.datamodules.readers.parts import ContentError

# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_CHUNK_BYTES = 1 << 20


def marked_encoding(start: bytes) -> str | None:
    """UTF-16 or UTF-32, if a file's first bytes show it."""
    for mark, encoding in _MARKS:
        if start.startswith(mark):
            return encoding
    if len(start) >= 4 and start[:4].count(0) == 2 and (start[0] == start[2] == 0 or start[1] == start[3] == 0):
        return "utf-16-be" if start[0] == 0 else "utf-16-le"
    return None


def encoding_of(file: BinaryIO) -> str:
    """Return UTF-16 or UTF-32 where the file's first bytes show it, and otherwise UTF-8."""
    encoding = marked_encoding(file.read(4))
    file.seek(0)
    return encoding or "utf-8-sig"


def not_utf8(file: BinaryIO) -> ContentError:
    return ContentError(
        f"is not UTF-8 text: {_first_bad_byte(_chunks(file))}. Save it as UTF-8, because the older encodings cannot "
        'be told apart. In Excel, choose the type "CSV UTF-8" or xlsx.'
    )


def _first_bad_byte(chunks: Iterable[bytes]) -> str | None:
    decoder, line = codecs.getincrementaldecoder("utf-8")(), 1
    try:
        for chunk in chunks:
            decoder.decode(chunk, final=not chunk)
            line += chunk.count(b"\n")
    except UnicodeDecodeError as error:
        line += error.object.count(b"\n", 0, error.start)
        return f"line {line} has the byte 0x{error.object[error.start]:02x}"
    return None


def _chunks(file: BinaryIO) -> Iterator[bytes]:
    """The file's bytes, and then an empty chunk."""
    file.seek(0)
    while chunk := file.read(_CHUNK_BYTES):
        yield chunk
    yield b""
