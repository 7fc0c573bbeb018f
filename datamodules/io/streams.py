"""Opening a file as bytes, text or lines, whether or not it is compressed."""

import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import BinaryIO, TextIO, cast

from lightning_lora.core.text import first_line
from lightning_lora.datamodules.io import limits
from lightning_lora.datamodules.io.encoding import detect_encoding, not_utf8
from lightning_lora.datamodules.io.parts import ContentError

_GZIP = b"\x1f\x8b"


def is_gzip(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_GZIP)) == _GZIP


@contextmanager
def open_bytes(path: Path) -> Iterator[BinaryIO]:
    with path.open("rb") as file:
        if not is_gzip(path):
            yield file
            return
        try:
            with gzip.GzipFile(fileobj=file) as unpacked:
                yield cast(BinaryIO, unpacked)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise ContentError(f"is a damaged gzip file: {first_line(error)}. Copy or pack it again.") from error


@contextmanager
def open_text(path: Path, notes: list[str]) -> Iterator[TextIO]:
    """Every kind of line ending is read as a line feed."""
    with open_bytes(path) as file:
        encoding = detect_encoding(file, notes)
        file.seek(0)
        with io.TextIOWrapper(file, encoding) as text:
            try:
                yield text
            except UnicodeError as error:
                if encoding == "utf-8-sig":
                    raise not_utf8(file) from error
                problem = f"starts as {encoding} text and then breaks off ({error}). Save it as UTF-8."
                raise ContentError(problem) from error


def numbered_lines(text: TextIO) -> Iterator[tuple[int, str]]:
    """From the top of ``text``, each line's number and the line without its ending."""
    text.seek(0)
    for number in count(1):
        # One name holds the line throughout, so that a very long one is not in memory twice.
        if not (line := text.readline(limits.ROW_CHARACTERS + 1)):
            return
        line = line.removesuffix("\n")
        if len(line) > limits.ROW_CHARACTERS:
            raise limits.too_long(number)
        if number == 1 and "\0" in line:
            raise ContentError("does not start as text does: it has a zero byte. Save it as UTF-8.")
        # Files that were joined keep each one's byte-order mark, and DOS ends a file with Ctrl-Z.
        line = line.lstrip("\ufeff").rstrip("\x1a")
        yield number, line
