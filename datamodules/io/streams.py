"""Opening a file, which may be compressed with gzip, as bytes, as text or as lines."""

import codecs
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import count, islice
from pathlib import Path
from typing import BinaryIO, TextIO, cast

import chardet

from lightning_lora.core.text import first_line
from lightning_lora.datamodules.io import limits
from lightning_lora.datamodules.io.parts import ContentError, FilterJob

BOM = "\ufeff"
"""The byte-order mark, as a character."""

_GZIP_MAGIC = b"\x1f\x8b"
_MULTIBYTE_UTF8 = re.compile(rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}|[\xf0-\xf4][\x80-\xbf]{3}")
_NOT_WINDOWS_1252 = re.compile(rb"[\x00\x81\x8d\x8e\x8f\x90\x9d]|(?<![\w\xc0-\xff])[\xc0-\xff]{2,}(?![\w\xc0-\xff])")
"""Matches what speaks against Windows-1252.

That is a zero byte, a byte that Windows-1252 leaves undefined, 0x8e (an e with an acute accent in Mac Roman), or a word
of two or more letters of which none is ASCII, as in Russian or Greek.
"""
_CODE_PAGES = (*(f"cp{number}" for number in (*range(1250, 1259), 850, 874, 932, 949)), "mac_roman", "gb18030", "big5")
"""The encodings in which spreadsheets and editors save text when they do not use Unicode."""
_SAME_IN_ALL_CODE_PAGES = re.compile(rb"\xa0|\x92(?=(?:s|t|d|m|ll|re|ve)\b)")
"""Matches a no-break space or the apostrophe of an English contraction, which say nothing about the code page."""
_MIN_RELATIVE_CONFIDENCE = 0.75
"""Windows-1252 is by far the commonest code page, so it needs only this fraction of the best guess's confidence."""
_CHUNK_BYTES = 1 << 20
_SAMPLE_CHUNKS = 64


def is_gzip(path: Path) -> bool:
    """Return whether a file is compressed with gzip, whatever its name."""
    with path.open("rb") as file:
        return file.read(len(_GZIP_MAGIC)) == _GZIP_MAGIC


@contextmanager
def open_bytes(path: Path) -> Iterator[BinaryIO]:
    """Open a file for reading bytes, and decompress it if it is a gzip file."""
    with path.open("rb") as file:
        if not is_gzip(path):
            yield file
            return
        try:
            with gzip.GzipFile(fileobj=file) as decompressed:
                yield cast(BinaryIO, decompressed)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise ContentError(f"is a damaged gzip file: {first_line(error)}. Copy or compress it again.") from error


@contextmanager
def open_text(path: Path, warnings: list[str]) -> Iterator[TextIO]:
    """Open a file as text in its own encoding. Every kind of line ending is read as a line feed."""
    with open_bytes(path) as file:
        encoding = _detect_encoding(file, warnings)
        file.seek(0)
        with io.TextIOWrapper(file, encoding) as text:
            try:
                yield text
            except UnicodeError as error:
                if encoding == "utf-8-sig":
                    raise _not_utf8_error(file) from error
                problem = f"starts as {encoding} text and then breaks off ({error}). Save it as UTF-8."
                raise ContentError(problem) from error


@contextmanager
def open_verbatim(path: Path) -> Iterator[TextIO]:
    """Open a file as text that keeps its byte-order mark and its line endings."""
    with open_bytes(path) as file:
        encoding = _detect_encoding(file, []).removesuffix("-sig")
        if encoding in ("utf-16", "utf-32"):  # These codecs would drop the mark, and write in this machine's order.
            file.seek(0)
            encoding += "-le" if file.read(1) == b"\xff" else "-be"
        file.seek(0)
        with io.TextIOWrapper(file, encoding, newline="") as text:
            yield text


@contextmanager
def open_for_copying(job: FilterJob) -> Iterator[tuple[TextIO, TextIO]]:
    """Yield a job's source and output as text in the source's encoding, after copying any byte-order mark."""
    with open_verbatim(job.source) as original:
        output = io.TextIOWrapper(job.output, original.encoding, newline="")
        try:
            if original.read(1) == BOM:
                output.write(BOM)
            else:
                original.seek(0)
            yield original, output
        except UnicodeEncodeError as error:
            character = error.object[error.start]
            problem = f"is {original.encoding} text, which cannot hold the {character!r} of a new cell."
            raise ContentError(f"{problem} Save it as UTF-8.") from error
        finally:
            output.detach()


def numbered_lines(text: TextIO) -> Iterator[tuple[int, str]]:
    """Rewind ``text``, and yield each line's number, counted from 1, and the line without its ending."""
    text.seek(0)
    for number in count(1):
        # One variable holds the line throughout, so that a very long line is not in memory twice.
        line = text.readline(limits.ROW_CHARACTERS + 1)
        if not line:
            return
        line = line.removesuffix("\n")
        if len(line) > limits.ROW_CHARACTERS:
            raise limits.too_long_error(number)
        if number == 1 and "\0" in line:
            raise ContentError("is not a text file: its first line has a zero byte. Save it as UTF-8.")
        # Concatenated files keep each one's byte-order mark, and DOS ends a file with Ctrl-Z.
        line = line.lstrip(BOM).rstrip("\x1a")
        yield number, line


def wide_encoding(start: bytes) -> str | None:
    """Return the codec for a file that starts as UTF-16 or UTF-32 does, and otherwise ``None``."""
    encoding = json.detect_encoding(start)  # It goes by the byte-order mark, or else by the first zero bytes.
    return None if encoding.startswith("utf-8") else encoding


def _detect_encoding(file: BinaryIO, warnings: list[str]) -> str:
    """Return the codec for a Unicode or a Windows-1252 file, and raise ``ContentError`` for any other.

    A detector's best guess is not used as it is, because it reads files of other code pages as the wrong letters.
    """
    if encoding := wide_encoding(file.read(4)):
        return encoding
    bad_byte = _describe_first_bad_byte(islice(_chunks(file), _SAMPLE_CHUNKS))
    if bad_byte is None:
        return "utf-8-sig"
    if _is_windows_1252(b"".join(islice(_chunks(file), _SAMPLE_CHUNKS))):
        warnings.append(f"{bad_byte}, which is not UTF-8, so the file was read as Windows-1252")
        return "cp1252"
    raise _not_utf8_error(file)


def _is_windows_1252(sample: bytes) -> bool:
    """Return whether no other code page fits the sample clearly better than Windows-1252."""
    if _MULTIBYTE_UTF8.search(sample) or _NOT_WINDOWS_1252.search(sample):
        return False
    # Only the lines that are not ASCII are judged, since a few Polish lines would be lost among English ones.
    lines = _SAME_IN_ALL_CODE_PAGES.sub(b" ", sample).splitlines()
    evidence = b"\n".join(line for line in lines if not line.isascii())
    guesses = chardet.detect_all(
        evidence, ignore_threshold=True, include_encodings=_CODE_PAGES, empty_input_encoding="cp1252"
    )
    min_confidence = _MIN_RELATIVE_CONFIDENCE * guesses[0]["confidence"]
    likely = [guess["encoding"] for guess in guesses if guess["confidence"] >= min_confidence]
    return any(name and evidence.decode(name, "replace") == evidence.decode("cp1252") for name in likely)


def _not_utf8_error(file: BinaryIO) -> ContentError:
    return ContentError(
        f"is not UTF-8 text: {_describe_first_bad_byte(_chunks(file))}, and its encoding is not clear. Save it as "
        'UTF-8. In Excel, choose the type "CSV UTF-8" or xlsx.'
    )


def _describe_first_bad_byte(chunks: Iterable[bytes]) -> str | None:
    """Return a clause that gives the line and value of the first byte that is not UTF-8, if there is one."""
    decoder = codecs.getincrementaldecoder("utf-8")()
    line = 1
    try:
        for chunk in chunks:
            decoder.decode(chunk, final=not chunk)
            line += chunk.count(b"\n")
    except UnicodeDecodeError as error:
        line += error.object.count(b"\n", 0, error.start)
        return f"line {line} has the byte 0x{error.object[error.start]:02x}"
    return None


def _chunks(file: BinaryIO) -> Iterator[bytes]:
    """Yield the file's bytes from its start, and then an empty chunk."""
    file.seek(0)
    while chunk := file.read(_CHUNK_BYTES):
        yield chunk
    yield b""
