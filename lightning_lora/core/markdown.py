"""Users' text in TensorBoard's text panel, which reads Markdown."""

from collections.abc import Iterable, Sequence
from string import punctuation

from lightning_lora.core.text import one_line

# Markdown has no backslash escape for "<" or "&", and acts on no character reference.
_REFERENCES = {ord(mark): f"&#{ord(mark)};" for mark in punctuation}


def table(head: Sequence[str], lines: Iterable[Iterable[str]], width: int = 300) -> str:
    """Each cell becomes one line of at most ``width`` characters, and stays text."""

    def row(cells: Iterable[str]) -> str:
        return "| " + " | ".join(one_line(cell, width).translate(_REFERENCES) for cell in cells) + " |"

    return "\n".join([row(head), "|" + " --- |" * len(head), *map(row, lines)])


def verbatim(text: str) -> str:
    """With its line breaks."""
    return "  \n".join(one_line(line, len(line) + 3).translate(_REFERENCES) for line in text.splitlines())
