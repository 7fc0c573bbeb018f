"""Counting what happens to rows on their way to token ids, so that nothing is dropped, cut or changed silently."""

from collections.abc import Callable, Iterable, Sequence
from enum import StrEnum, auto
from typing import Any, NamedTuple, Self

from lightning.pytorch.utilities import rank_zero_info

from lightning_lora.core.text import counted, listing
from lightning_lora.datamodules.io import Table
from lightning_lora.errors import warn

ROWS_NAMED = 3
"""How many rows a warning points to."""

_SAMPLES_SHOWN = 6


class DropReason(StrEnum):
    """Why a row is not used."""

    NO_INPUT = auto()
    """The row's text or prompt is blank."""
    NO_ANSWER = auto()
    """The row's label or response is blank."""
    MASKED = auto()
    """A loss mask says that the row is not to be trained."""
    TOO_LONG = auto()
    """What matters in the row lies beyond ``data.max_length``."""
    NO_PREFERENCE = auto()
    """The row's two replies are the same, or answer different prompts."""


class RowWarning(NamedTuple):
    """Something that happened to one row.

    Attributes:
        text: What happened, with ``{}`` in place of a number of rows, as in ``"dropped {} with no prompt"``.
        samples: The characters, names or keys that it happened to.
        advice: A sentence that says what the user can do about it.
        is_minor: Whether it is normal for the model, as when an uncased tokenizer lowers the case of an input.
            A minor warning is printed as information.
        drop_reason: Why the row was dropped, if it was.
    """

    text: str
    samples: Sequence[str] = ()
    advice: str = ""
    is_minor: bool = False
    drop_reason: DropReason | None = None


class WarningSummary(NamedTuple):
    """One kind of warning, the number of rows that it applies to, and the ids of the first few of those."""

    warning: RowWarning
    row_count: int
    first_rows: list[int]

    @classmethod
    def from_json(cls, value: Sequence[Any]) -> Self:
        """Rebuild a summary from the nested lists that JSON makes of it."""
        (text, samples, advice, is_minor, reason), row_count, first_rows = value
        drop_reason = None if reason is None else DropReason(reason)
        return cls(RowWarning(text, samples, advice, is_minor, drop_reason), row_count, first_rows)

    @property
    def is_about_answers(self) -> bool:
        """Whether the rows were dropped because they have no label or no response."""
        return self.warning.drop_reason is DropReason.NO_ANSWER

    def sentence(self, place: Callable[[int], str]) -> str:
        """Return the message, without a final full stop. ``place`` says where the user finds a row.

        Example:
            >>> WarningSummary(RowWarning("dropped {} with no prompt"), 2, [4, 9]).sentence("row {}".format)
            'dropped 2 rows with no prompt: row 4, row 9'
        """
        text = self.warning.text.format(counted(self.row_count, "row"))
        if self.warning.samples:
            text += f" ({', '.join(map(repr, self.warning.samples))})"
        text += f": {listing(map(place, self.first_rows), total=self.row_count)}"
        return f"{text}. {self.warning.advice.removesuffix('.')}" if self.warning.advice else text


MAX_ROWS_WARNING = RowWarning("left out {} beyond data.max_rows")


class WarningCounter:
    """Collects the warnings about many rows into one summary for each kind of warning."""

    def __init__(self) -> None:
        self._summaries: dict[str, WarningSummary] = {}

    @property
    def summaries(self) -> list[WarningSummary]:
        """The summaries, in the order in which their warnings first occurred."""
        return list(self._summaries.values())

    def add(self, row: int, warnings: Iterable[RowWarning]) -> None:
        """Count the warnings about one row. Each kind must occur only once."""
        for warning in warnings:
            earlier = self._summaries.get(warning.text, WarningSummary(warning, 0, []))
            samples = list(dict.fromkeys([*earlier.warning.samples, *warning.samples]))
            self._summaries[warning.text] = WarningSummary(
                warning._replace(samples=samples[:_SAMPLES_SHOWN]),
                row_count=earlier.row_count + 1,
                first_rows=[*earlier.first_rows, row][:ROWS_NAMED],
            )

    def add_range(self, rows: range, warning: RowWarning) -> None:
        """Count one warning for all these rows, if there are any."""
        if rows:
            self._summaries[warning.text] = WarningSummary(warning, len(rows), list(rows[:ROWS_NAMED]))


def report_warnings(table: Table, summaries: Iterable[WarningSummary], on_every_rank: bool = False) -> None:
    """Issue each warning about a table's rows, or print it as information if it is minor."""
    for summary in summaries:
        message = f"{table.name}: {summary.sentence(table.place)}."
        if summary.warning.is_minor:
            rank_zero_info(message)
        else:
            warn(message, on_every_rank=on_every_rank)
