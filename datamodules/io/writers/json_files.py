"""JSON Lines and JSON: each row's own characters, and whatever stands round the rows."""

import re
import shutil
from collections.abc import Iterator
from typing import TextIO

from lightning_lora.datamodules.io.json_files import read_json, skip_value
from lightning_lora.datamodules.io.json_scanner import Scanner
from lightning_lora.datamodules.io.writers.cuts import Cut

_CHUNK_CHARACTERS = 1 << 20


class _OriginalScanner(Scanner):
    """For a text that the reader has accepted, with its own line endings."""

    content = re.compile(r"[^\s\ufeff\x1a]")


def cut_json(cut: Cut) -> None:
    with cut.texts() as (original, output):
        _copy(cut, original, output)


def bracket_json(cut: Cut) -> None:
    """A file's only object may be taken for a wrapper of rows. In an array it cannot."""
    with cut.texts() as (original, output):
        output.write("[")
        _copy(cut, original, output)
        output.write("]")
    cut.notes.append("its only row was put in an array, or it would be misread")


def _copy(cut: Cut, original: TextIO, output: TextIO) -> None:
    at, started, separator = 0, False, ""
    for position, ((start, end), stays) in enumerate(zip(_spans(cut), cut.wanted, strict=True)):
        if position == 0:
            for done in range(0, start, _CHUNK_CHARACTERS):
                output.write(original.read(min(start - done, _CHUNK_CHARACTERS)))
        else:
            between = original.read(start - at)
            # Of the separators between two rows that stay, the first that ends a line.
            separator = separator if "\n" in separator or "\r" in separator else between
        row, at = original.read(end - start), end
        if stays:
            output.write(separator + row if started else row)
            started, separator = True, ""
    shutil.copyfileobj(original, output)


def _spans(cut: Cut) -> Iterator[tuple[int, int]]:
    """Where each row starts and ends, in characters after the byte-order mark."""
    next(read_json(cut.source, cut.reading))
    with cut.original() as text:
        mark = text.read(1) == "\ufeff"
        scanner = _OriginalScanner(text)
        for _ in _stops(scanner, cut.reading.found_under):
            start = scanner.offset
            scanner.value()
            yield start - mark, scanner.offset - mark


def _stops(scanner: Scanner, wanted: str | None) -> Iterator[int]:
    """Bring ``scanner`` to each row in turn. The caller takes it."""
    if wanted is not None:
        for key in scanner.members():
            if key == wanted:
                yield from scanner.items()
            else:
                skip_value(scanner)
    elif scanner.peek() == "[":
        yield from scanner.items()
    else:
        while scanner.peek():
            yield scanner.line
