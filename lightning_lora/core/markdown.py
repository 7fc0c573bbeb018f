"""Showing users' text in TensorBoard's text panel, which would otherwise read it as Markdown."""

from collections.abc import Iterable, Sequence
from string import punctuation

from lightning_lora.core.text import one_line

# Markdown has no backslash escape for "<" or "&", so punctuation is written as HTML character references.
_REFERENCES = {ord(mark): f"&#{ord(mark)};" for mark in punctuation}


def table(head: Sequence[str], lines: Iterable[Iterable[str]], width: int = 300) -> str:
    """Return a Markdown table in which each cell is plain text, on one line of at most ``width`` characters."""

    def table_row(cells: Iterable[str]) -> str:
        escaped = [one_line(cell, width).translate(_REFERENCES) for cell in cells]
        return "| " + " | ".join(escaped) + " |"

    rule = "|" + " --- |" * len(head)
    return "\n".join([table_row(head), rule, *map(table_row, lines)])


def verbatim(text: str) -> str:
    """Return Markdown that shows ``text`` as it is, with its line breaks."""
    # The width is more than the line needs, so `one_line` only cleans it. Two spaces end a line in Markdown.
    lines = [one_line(line, len(line) + 3).translate(_REFERENCES) for line in text.splitlines()]
    return "  \n".join(lines)
