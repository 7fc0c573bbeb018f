"""Decoding a JSON document of any size one value at a time, while keeping track of the line.

``json.load`` would hold the whole document in memory, and would not say on which line each row is.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from lightning_lora.datamodules.io import limits
from lightning_lora.datamodules.io.parts import ContentError
from lightning_lora.datamodules.io.records import NumberText

_CHUNK_CHARACTERS = 1 << 16
_BUFFER_MARGIN = 16
"""This close to the buffer's end, a value may be incomplete: ``1.`` may be part of ``1.5``, and ``tru`` of ``true``."""


def _parse_constant(name: str) -> NumberText | None:
    """Read ``NaN``, which Python writes for a missing value, as ``None``, and an infinity as a number."""
    return None if name == "NaN" else NumberText(name)


DECODER = json.JSONDecoder(
    parse_int=NumberText, parse_float=NumberText, parse_constant=_parse_constant, object_pairs_hook=tuple, strict=False
)
"""Keeps each number as it was typed, and gives an object as a tuple of pairs so that a repeated key is seen."""


def invalid_json_error(error: json.JSONDecodeError, line: int) -> ContentError:
    """Return an error that shows the text around a JSON syntax error."""
    nearby = error.doc[max(0, error.pos - 30) : error.pos + 30].strip()
    return ContentError(
        f"is not valid JSON: {error.msg.removesuffix(' at')} near {nearby!r}. Correct it: JSON has double quotes, "
        "no comments or Markdown fences, and no comma after a last item.",
        line,
    )


class JsonScanner:
    """Steps into a document's outer arrays and objects, and leaves the values inside them to the ``json`` module.

    Args:
        text: The document, which is rewound.
        whitespace: The characters that may stand between values, written as within a regular expression's brackets.

    Attributes:
        line: The line that the scanner has reached, counted from 1.
    """

    def __init__(self, text: TextIO, whitespace: str = r" \t\n") -> None:
        text.seek(0)
        self.line = 1
        self._text = text
        # A byte-order mark, and the Ctrl-Z with which DOS ends a file, are skipped like white space.
        self._non_whitespace = re.compile(rf"[^{whitespace}\ufeff\x1a]")
        self._buffer = ""
        self._buffer_offset = 0
        self._position = 0

    @property
    def offset(self) -> int:
        """The number of characters in the document before the scanner's position."""
        return self._buffer_offset + self._position

    def peek(self) -> str:
        """Move to the next character that is not white space, and return it. At the end, return an empty string."""
        while not (match := self._non_whitespace.search(self._buffer, self._position)):
            self._move_to(len(self._buffer))
            if not self._read_more():
                return ""
        self._move_to(match.start())
        return match.group()

    def read_value(self) -> Any:
        """Decode the next value with ``DECODER``, and move past it."""
        self.peek()
        while True:
            try:
                value, end = DECODER.raw_decode(self._buffer, self._position)
            except json.JSONDecodeError as error:
                is_near_end = error.pos > len(self._buffer) - _BUFFER_MARGIN
                may_be_incomplete = is_near_end or error.msg.startswith("Unterminated")
                if not (may_be_incomplete and self._read_more()):
                    raise self._syntax_error(error.msg, error.pos) from error
            except RecursionError as error:
                raise limits.too_deep_error(self.line) from error
            else:
                if end <= len(self._buffer) - _BUFFER_MARGIN or not self._read_more():
                    self._move_to(end)
                    return value

    def array_items(self) -> Iterator[int]:
        """Enter the next array, and yield the line of each item. The caller must read the item before going on."""
        return self._entries("[", "]")

    def object_keys(self) -> Iterator[str]:
        """Enter the next object, and yield each key. The caller must read the key's value before going on."""
        for _ in self._entries("{", "}"):
            if self.peek() != '"':
                raise self._syntax_error("Expecting property name enclosed in double quotes", self._position)
            key = self.read_value()
            self._expect(":")
            yield key

    def _entries(self, opening: str, closing: str) -> Iterator[int]:
        self._expect(opening)
        if self.peek() == closing:
            self._expect(closing)
            return
        yield self.line
        while self._expect("," + closing) == ",":
            self.peek()
            yield self.line

    def _expect(self, allowed: str) -> str:
        """Move past the next character, which must be one of ``allowed``, and return it."""
        character = self.peek()
        if not character:
            raise ContentError("ends before its JSON is complete. Copy or write the file again.", self.line)
        if character not in allowed:
            raise self._syntax_error(f"Expecting {' or '.join(map(repr, allowed))}", self._position)
        self._position += 1
        return character

    def _move_to(self, position: int) -> None:
        self.line += self._buffer.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        """Drop the part of the buffer that was scanned, add more of the document, and return whether there was more."""
        pending = len(self._buffer) - self._position
        room = limits.ROW_CHARACTERS + _BUFFER_MARGIN - pending
        if room <= 0:
            raise limits.too_long_error(self.line, "Look for a quote or a bracket that is not closed.")
        # Doubling the buffer keeps a long value from being decoded from its start very many times.
        more = self._text.read(min(max(pending, _CHUNK_CHARACTERS), room))
        if more:
            self._buffer_offset += self._position
            self._buffer = self._buffer[self._position :] + more
            self._position = 0
        return bool(more)

    def _syntax_error(self, message: str, position: int) -> ContentError:
        line = self.line + self._buffer.count("\n", self._position, position)
        return invalid_json_error(json.JSONDecodeError(message, self._buffer, position), line)
