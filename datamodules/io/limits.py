"""Size limits, far above those of any real row, at which input is refused before it fills the memory."""

from lightning_lora.datamodules.io.parts import ContentError

ROW_CHARACTERS = 32_000_000
NESTING = 100
COLUMNS = 20_000
WORKBOOK_BYTES = 1_000_000_000


def too_long_error(
    line: int | None, fix: str = "Split it into several rows.", *, row: int | None = None
) -> ContentError:
    """Return the error for a row that has more than ``ROW_CHARACTERS`` characters."""
    return ContentError(f"is longer than the {ROW_CHARACTERS:,} characters that a row may have. {fix}", line, row=row)


def too_deep_error(line: int | None = None) -> ContentError:
    """Return the error for a value whose lists and objects are nested more than ``NESTING`` levels deep."""
    return ContentError(f"is nested too deeply: the limit is {NESTING} levels. Flatten it.", line)
