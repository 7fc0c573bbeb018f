"""Counting what happened to rows on their way to token ids, so that nothing is dropped, cut or changed silently."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from lightning.pytorch.utilities import rank_zero_info

from lightning_lora.core.text import counted, listing
from lightning_lora.datamodules.io import Table
from lightning_lora.errors import InputWarning

_ROWS_NAMED = 3
_SAMPLES_SHOWN = 6


class Remark(NamedTuple):
    """Something that happened to one row.

    Attributes:
        text: What happened. ``{}`` stands for a number of rows, as in ``"dropped {} with no prompt"``.
        samples: The characters, names or keys that it happened to.
        advice: A sentence that says what the user can do about it.
        is_minor: Whether it is normal for the model, as when an uncased tokenizer lowers the case of an input.
            A minor remark is shown, but not as a warning.
    """

    text: str
    samples: Sequence[str] = ()
    advice: str = ""
    is_minor: bool = False


class Note(NamedTuple):
    """A remark that applies to ``number`` rows, of which ``first`` are the earliest."""

    remark: Remark
    number: int
    first: list[int]

    @property
    def is_about_answers(self) -> bool:
        """Whether the rows were dropped because they have no label or no response."""
        return self.remark.text in ("dropped {} with no label", "dropped {} with no response")

    def sentence(self, place: Callable[[int], str]) -> str:
        """Describe the note, without a final full stop. ``place`` says where the user finds a row."""
        text = self.remark.text.format(counted(self.number, "row"))
        if self.remark.samples:
            text += f" ({', '.join(map(repr, self.remark.samples))})"
        text += f": {listing(map(place, self.first), total=self.number)}"
        return f"{text}. {self.remark.advice.removesuffix('.')}" if self.remark.advice else text


class NoteCounter:
    """Collects the remarks on many rows into one note for each kind of remark."""

    def __init__(self) -> None:
        self._notes: dict[str, Note] = {}

    @property
    def notes(self) -> list[Note]:
        """The notes, in the order in which their remarks were first made."""
        return list(self._notes.values())

    def add(self, row: int, remarks: Iterable[Remark]) -> None:
        """Count the remarks on one row. Each kind must occur only once."""
        for remark in remarks:
            earlier = self._notes.get(remark.text, Note(remark, 0, []))
            samples = list(dict.fromkeys([*earlier.remark.samples, *remark.samples]))
            merged = remark._replace(samples=samples[:_SAMPLES_SHOWN])
            self._notes[remark.text] = Note(merged, earlier.number + 1, [*earlier.first, row][:_ROWS_NAMED])

    def add_range(self, rows: range, remark: Remark) -> None:
        """Count one remark for all these rows, if there are any."""
        if rows:
            self._notes[remark.text] = Note(remark._replace(samples=[]), len(rows), list(rows[:_ROWS_NAMED]))


def report(table: Table, notes: Iterable[Note]) -> None:
    """Warn of each note on a table's rows. A minor one is printed as information."""
    for note in notes:
        message = f"{table.name}: {note.sentence(table.place)}."
        if note.remark.is_minor:
            rank_zero_info(message)
        else:
            warnings.warn(message, InputWarning, stacklevel=1)
