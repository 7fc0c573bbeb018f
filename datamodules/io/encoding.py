"""Telling a text file's encoding from its bytes."""

import codecs
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import BinaryIO

import chardet

from lightning_lora.datamodules.io.parts import ContentError

# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_MULTIBYTE_UTF8 = re.compile(rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}|[\xf0-\xf4][\x80-\xbf]{3}")
_NOT_WINDOWS_1252 = re.compile(rb"[\x00\x81\x8d\x8e\x8f\x90\x9d]|(?<![\w\xc0-\xff])[\xc0-\xff]{2,}(?![\w\xc0-\xff])")
"""A byte that Windows-1252 leaves undefined, Mac Roman's commonest accent, or a word with no ASCII letter."""
_CODE_PAGES = (*(f"cp{number}" for number in (*range(1250, 1259), 850, 874, 932, 949)), "mac_roman", "gb18030", "big5")
"""The encodings in which spreadsheets and editors save text when they do not use Unicode."""
_NO_EVIDENCE = re.compile(rb"\xa0|\x92(?=(?:s|t|d|m|ll|re|ve)\b)")
"""A no-break space and the apostrophe of an English contraction are the same in all of Windows' code pages."""
_CLOSE_SECOND = 0.75
"""Windows-1252 is by far the commonest code page, so it needs only this share of the best guess's confidence."""
_CHUNK_BYTES = 1 << 20
_SAMPLE_CHUNKS = 64


def marked_encoding(start: bytes) -> str | None:
    """UTF-16 or UTF-32, if a file's first bytes show it."""
    for mark, encoding in _MARKS:
        if start.startswith(mark):
            return encoding
    if len(start) >= 4 and start[:4].count(0) == 2 and (start[0] == start[2] == 0 or start[1] == start[3] == 0):
        return "utf-16-be" if start[0] == 0 else "utf-16-le"
    return None


def detect_encoding(file: BinaryIO, notes: list[str]) -> str:
    """UTF-8, UTF-16 or UTF-32; or Windows-1252, with a note, where no other code page fits the file's start better."""
    if encoding := marked_encoding(file.read(4)):
        return encoding
    if (bad := _first_bad_byte(islice(_chunks(file), _SAMPLE_CHUNKS))) is None:
        return "utf-8-sig"
    if _is_windows_1252(b"".join(islice(_chunks(file), _SAMPLE_CHUNKS))):
        notes.append(f"{bad}, which is not UTF-8, so the file was read as Windows-1252")
        return "cp1252"
    raise not_utf8(file)


def not_utf8(file: BinaryIO) -> ContentError:
    return ContentError(
        f"is not UTF-8 text: {_first_bad_byte(_chunks(file))}, and its encoding is not clear. Save it as UTF-8. In "
        'Excel, choose the type "CSV UTF-8" or xlsx.'
    )


def _is_windows_1252(sample: bytes) -> bool:
    """Only the lines that are not ASCII are judged, since a few Polish lines would be lost among English ones."""
    if _MULTIBYTE_UTF8.search(sample) or _NOT_WINDOWS_1252.search(sample):
        return False
    lines = _NO_EVIDENCE.sub(b" ", sample).splitlines()
    evidence = b"\n".join(line for line in lines if not line.isascii())
    guesses = chardet.detect_all(
        evidence, ignore_threshold=True, include_encodings=_CODE_PAGES, empty_input_encoding="cp1252"
    )
    least_confidence = _CLOSE_SECOND * guesses[0]["confidence"]
    likely = [guess["encoding"] for guess in guesses if guess["confidence"] >= least_confidence]
    return any(name and evidence.decode(name, "replace") == evidence.decode("cp1252") for name in likely)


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
