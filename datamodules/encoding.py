"""Telling a text file's encoding from its bytes."""

import codecs
import re
import warnings
from pathlib import Path

from lightning_lora.errors import InputError, InputWarning

# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_MULTIBYTE_UTF8 = re.compile(rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}|[\xf0-\xf4][\x80-\xbf]{3}")
_NOT_WINDOWS_1252 = re.compile(rb"[\x00\x81\x8d\x8f\x90\x9d]|[\x80-\xff]{4}")


def detect_encoding(path: Path) -> str:
    """UTF-8, UTF-16 or UTF-32; or Windows-1252, with a warning, where nothing speaks against it."""
    with path.open("rb") as file:
        start = file.read(4)
        for mark, encoding in _MARKS:
            if start.startswith(mark):
                return encoding
        if start.count(0) == 2 and (start[0] == start[2] == 0 or start[1] == start[3] == 0):
            return "utf-16-be" if start[0] == 0 else "utf-16-le"

        file.seek(0)
        first_bad, could_be_windows = None, True
        for number, line in enumerate(file, start=1):
            if line.isascii():
                continue
            could_be_windows &= not (_MULTIBYTE_UTF8.search(line) or _NOT_WINDOWS_1252.search(line))
            try:
                line.decode("utf-8")
            except UnicodeDecodeError as error:
                first_bad = first_bad or f"line {number} has the byte 0x{line[error.start]:02x}"
    if first_bad is None:
        return "utf-8-sig"
    if not could_be_windows:
        raise InputError(f"{path} is not UTF-8 text: {first_bad}. Save it as UTF-8.")
    warnings.warn(f"{path} is not UTF-8 ({first_bad}), and was read as Windows-1252.", InputWarning, stacklevel=1)
    return "cp1252"
