"""What the writer of a format is given."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, TextIO

from lightning_lora.datamodules.io.encoding import detect_encoding
from lightning_lora.datamodules.io.parts import Reading
from lightning_lora.datamodules.io.streams import open_bytes

_MARK = "\ufeff"


@dataclass(frozen=True)
class Cut:
    """One file's rewriting.

    Attributes:
        wanted: For each of the file's rows, whether it stays.
        notes: How the output differs from the file, apart from the rows that are gone.
    """

    source: Path
    output: BinaryIO
    wanted: bytes
    reading: Reading
    notes: list[str] = field(default_factory=list)

    @contextmanager
    def original(self) -> Iterator[TextIO]:
        """The source's very characters, with its byte-order mark and line endings."""
        with open_bytes(self.source) as file:
            encoding = _exact_encoding(file)
            with io.TextIOWrapper(file, encoding, newline="") as text:
                yield text

    @contextmanager
    def texts(self) -> Iterator[tuple[TextIO, TextIO]]:
        """The source and the output in one encoding, both past the byte-order mark."""
        with self.original() as original:
            output = io.TextIOWrapper(self.output, original.encoding, newline="")
            try:
                if original.read(1) == _MARK:
                    output.write(_MARK)
                else:
                    original.seek(0)
                yield original, output
            finally:
                output.detach()


def _exact_encoding(file: BinaryIO) -> str:
    """Python's codecs that take off a mark would write their own, in this machine's byte order."""
    encoding = detect_encoding(file, [])
    file.seek(0)
    if encoding in ("utf-16", "utf-32"):
        encoding += "-le" if file.read(1) == b"\xff" else "-be"
        file.seek(0)
    return encoding.removesuffix("-sig")
