"""Plain text, with a row for each line, paragraph or file."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from lightning_lora.datamodules.io import limits
from lightning_lora.datamodules.io.parts import ContentError, NumberedRecords, Reading
from lightning_lora.datamodules.io.streams import numbered_lines, open_text

_Lines = Iterable[tuple[int, str]]


def read_text(path: Path, reading: Reading) -> NumberedRecords:
    with open_text(path, reading.notes) as file:
        lines = numbered_lines(file)
        if reading.text_unit == "line":
            texts = _single(lines, may_be_table=".txt" in map(str.lower, path.suffixes))
        else:
            texts = _joined(lines, ends_at_blank=reading.text_unit == "paragraph")
        for number, text in texts:
            yield number, {"text": text}


def _single(lines: _Lines, may_be_table: bool) -> Iterator[tuple[int, str]]:
    all_have_tabs, count = True, 0
    for number, line in lines:
        if content := line.strip():
            all_have_tabs &= "\t" in content
            count += 1
            yield number, line
    if may_be_table and all_have_tabs and count > 1:
        raise ContentError(
            "has a tab in every line, so it may be a table. To read it as columns under a header, end its name in "
            ".tsv. To read each line as one text, end its name in .text."
        )


def _joined(lines: _Lines, ends_at_blank: bool) -> Iterator[tuple[int, str]]:
    """Runs of lines, without the blank ones before and after."""
    run: list[str] = []
    start = characters = filled = 0
    for number, line in lines:
        is_blank = not line.strip()
        if run and is_blank and ends_at_blank:
            yield start, "\n".join(run)
            run = []
        if not run:
            if is_blank:
                continue
            start, characters = number, -1
        run.append(line)
        filled = filled if is_blank else len(run)
        characters += len(line) + 1
        if characters > limits.ROW_CHARACTERS:
            raise limits.too_long(start, "Set data.text_unit to a smaller unit.")
    if run:
        yield start, "\n".join(run[:filled])
