"""Reading and filtering plain text, which has a row for each line, paragraph or file."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from lightning_lora.datamodules.io import limits
from lightning_lora.datamodules.io.parts import ContentError, FileFormat, FilterJob, ReadContext, Record
from lightning_lora.datamodules.io.streams import numbered_lines, open_for_copying, open_text


def read_text(path: Path, context: ReadContext) -> Iterator[tuple[int, Record]]:
    """Yield a record with the one column ``text`` for each unit of a text file."""
    with open_text(path, context.warnings) as file:
        lines = numbered_lines(file)
        if context.text_unit == "line":
            texts = _single_lines(lines, may_be_table=".txt" in map(str.lower, path.suffixes))
        else:
            texts = _joined_lines(lines, ends_at_blank=context.text_unit == "paragraph")
        for number, text in texts:
            yield number, {"text": text}


def filter_text(job: FilterJob) -> None:
    """Copy a text file without the lines of the unwanted rows."""
    if job.edits:
        column = job.edits[0].column
        raise ContentError(f"is plain text, in which {column!r} cannot be changed. Save it as JSONL or CSV.")
    records = read_text(job.source, job.context)
    copy_kept_lines(job, (line_range(line, [record["text"]]) for line, record in records), new_lines={})


def line_range(start: int, cells: Sequence[str]) -> range:
    """Return the numbers of the lines that a row takes up, given its first line and its cells."""
    return range(start, start + 1 + sum(cell.count("\n") for cell in cells))


def copy_kept_lines(job: FilterJob, lines_of_rows: Iterable[range], new_lines: Mapping[int, str]) -> None:
    """Copy a file line by line, leaving out the lines of the unwanted rows and replacing those in ``new_lines``.

    If an unwanted row stood between blank lines, those after it go too, so that blank lines do not pile up.
    """
    unwanted = (lines for lines, is_kept in zip(lines_of_rows, job.keep_mask, strict=True) if not is_kept)
    gap = next(unwanted, None)  # The lines of the next row to leave out.
    follows_blank = True  # Whether the last line that was written is blank, or there is none.
    follows_gap = False  # Whether a row has been left out since that line.
    with open_for_copying(job) as (original, output):
        for number, line in enumerate(original, start=1):
            if gap and number in gap:
                follows_gap = True
                if number == gap[-1]:
                    gap = next(unwanted, None)
            elif not (follows_gap and follows_blank and line.isspace()):
                output.write(new_lines.get(number, line))
                follows_blank = line.isspace()
                follows_gap = False


def _single_lines(lines: Iterable[tuple[int, str]], may_be_table: bool) -> Iterator[tuple[int, str]]:
    """Yield the lines that are not blank. If ``may_be_table``, refuse a file in which they all have a tab."""
    all_have_tabs = True
    count = 0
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


def _joined_lines(lines: Iterable[tuple[int, str]], ends_at_blank: bool) -> Iterator[tuple[int, str]]:
    """Yield each paragraph, or the whole file, without the blank lines before and after it."""
    pending: list[str] = []
    start = 0
    characters = 0
    lines_to_last_text = 0
    for number, line in lines:
        is_blank = not line.strip()
        if pending and is_blank and ends_at_blank:
            yield start, "\n".join(pending)
            pending = []
        if not pending:
            if is_blank:
                continue
            start = number
            characters = -1  # The first line has no line break before it.
        pending.append(line)
        if not is_blank:
            lines_to_last_text = len(pending)
        characters += len(line) + 1
        if characters > limits.ROW_CHARACTERS:
            raise limits.too_long_error(start, "Set data.text_unit to a smaller unit.")
    if pending:
        yield start, "\n".join(pending[:lines_to_last_text])


PLAIN_TEXT = FileFormat(read_text, [filter_text])
