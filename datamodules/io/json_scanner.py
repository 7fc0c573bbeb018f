"""Walking through a JSON document of any size, a value at a time, knowing the line."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from lightning_lora.datamodules.io import limits
from lightning_lora.datamodules.io.json_values import DECODER, invalid_json
from lightning_lora.datamodules.io.parts import ContentError

_CHUNK_CHARACTERS = 1 << 16
# This close to the buffer's end, a number or an error may be the doing of the cut: `1.` of `1.5`, `tru` of `true`.
_MARGIN = 16


class Scanner:
    """Steps into the outer arrays and objects, and leaves whole values to the ``json`` module."""

    content = re.compile(r"[^ \t\n\ufeff\x1a]")

    def __init__(self, text: TextIO) -> None:
        text.seek(0)
        self.line = 1
        self._text, self._buffer, self._position = text, "", 0
        self._passed = 0

    @property
    def offset(self) -> int:
        """The number of characters before the scanner's place."""
        return self._passed + self._position

    def peek(self) -> str:
        """Move to the next character that is not white space, and return it. Empty at the end."""
        while not (found := self.content.search(self._buffer, self._position)):
            self._move_to(len(self._buffer))
            if not self._read_more():
                return ""
        self._move_to(found.start())
        return found.group()

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = DECODER.raw_decode(self._buffer, self._position)
            except json.JSONDecodeError as error:
                may_be_cut = error.msg.startswith("Unterminated") or error.pos > len(self._buffer) - _MARGIN
                if not (may_be_cut and self._read_more()):
                    raise self._invalid(error.msg, error.pos) from error
            except RecursionError as error:
                raise limits.too_deep(self.line) from error
            else:
                if end <= len(self._buffer) - _MARGIN or not self._read_more():
                    self._move_to(end)
                    return value

    def items(self) -> Iterator[int]:
        """The line of each item of the array that comes next. The caller takes the item."""
        return self._entries("[", "]")

    def members(self) -> Iterator[str]:
        """Each key of the object that comes next. The caller takes its value."""
        for _ in self._entries("{", "}"):
            if self.peek() != '"':
                raise self._invalid("Expecting property name enclosed in double quotes", self._position)
            key = self.value()
            self._take(":")
            yield key

    def _entries(self, opening: str, closing: str) -> Iterator[int]:
        self._take(opening)
        if self.peek() == closing:
            self._take(closing)
            return
        yield self.line
        while self._take("," + closing) == ",":
            self.peek()
            yield self.line

    def _take(self, expected: str) -> str:
        found = self.peek()
        if not found:
            raise ContentError("ends before its JSON is complete. Copy or write the file again.", self.line)
        if found not in expected:
            raise self._invalid(f"Expecting {' or '.join(map(repr, expected))}", self._position)
        self._position += 1
        return found

    def _move_to(self, position: int) -> None:
        self.line += self._buffer.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        pending = len(self._buffer) - self._position
        room = limits.ROW_CHARACTERS + _MARGIN - pending
        if room <= 0:
            raise limits.too_long(self.line, "Look for a quote or a bracket that is not closed.")
        if more := self._text.read(min(max(pending, _CHUNK_CHARACTERS), room)):
            self._passed += self._position
            self._buffer, self._position = self._buffer[self._position :] + more, 0
        return bool(more)

    def _invalid(self, message: str, position: int) -> ContentError:
        line = self.line + self._buffer.count("\n", self._position, position)
        return invalid_json(json.JSONDecodeError(message, self._buffer, position), line)
