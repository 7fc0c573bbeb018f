"""Sizes far above any real row's, beyond which input is refused before it fills the memory."""

from lightning_lora.datamodules.io.parts import ContentError

ROW_CHARACTERS = 32_000_000
NESTING = 100
COLUMNS = 20_000
WORKBOOK_BYTES = 1_000_000_000


def too_long(line: int | None, fix: str = "Split it into several rows.", *, row: int | None = None) -> ContentError:
    return ContentError(f"is longer than the {ROW_CHARACTERS:,} characters that a row may have. {fix}", line, row=row)


def too_deep(line: int | None = None) -> ContentError:
    return ContentError(f"is nested too deeply: the limit is {NESTING} levels. Flatten it.", line)
