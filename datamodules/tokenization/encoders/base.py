"""What the encoders have in common."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from lightning_lora.datamodules.formatting.example import Example
from lightning_lora.datamodules.formatting.remarks import Remark


class Encoded(NamedTuple):
    """A row's tokens, as the cache holds them.

    Attributes:
        bounds: The start and the stop of each span of ``ids`` that is trained, one after the other.
        second: The target ids for a decoder, or a classifier's token types.
        label: A class's index, or a number to predict. Of a row with several classes it is the first, and of a
            row that is labelled as having none it is -1.
        classes: The indices of all the row's classes, where a row may have several.
    """

    ids: list[int]
    bounds: Sequence[int] = ()
    prompt_length: int = 0
    second: Sequence[int] = ()
    label: float = math.nan
    classes: Sequence[int] = ()

    @property
    def spans(self) -> list[tuple[int, int]]:
        return list(zip(self.bounds[::2], self.bounds[1::2], strict=True))

    @property
    def replies_before_cut(self) -> int | None:
        """How many replies have a loss, if the row is a conversation that was cut before its last reply."""
        return len(self.spans) if self.spans and not self.prompt_length else None


class Outcome(NamedTuple):
    """A row's tokens, or none if it is dropped, and what happened to it."""

    encoded: Encoded | None
    remarks: Sequence[Remark] = ()


class Encoder(Protocol):
    def encode(self, examples: Sequence[Example], needs_answers: bool) -> list[Outcome]:
        """Errors go on from a row's place."""

    def length(self, row: Encoded) -> int:
        """How many tokens the model takes in."""

    def collate(self, rows: Sequence[Encoded]) -> dict[str, Tensor]:
        """Pad on the right. No rows give a short one with no label."""


def padded(rows: Sequence[Sequence[int]], padding: int) -> Tensor:
    """``(rows, longest)``, with at least one column."""
    table = np.full((len(rows), max(1, *map(len, rows))), padding, dtype=np.int64)
    for line, row in zip(table, rows, strict=True):
        line[: len(row)] = row
    return torch.from_numpy(table)


def model_inputs(rows: Sequence[Encoded], padding: int) -> dict[str, Tensor]:
    """The mask comes from the lengths, since the padding's id may be a real token's too."""
    input_ids, lengths = padded([row.ids for row in rows], padding), torch.tensor([len(row.ids) for row in rows])
    return {"input_ids": input_ids, "attention_mask": (torch.arange(input_ids.shape[1]) < lengths[:, None]).long()}


def cut_remark(max_length: int) -> Remark:
    return Remark(f"cut {{}} to {max_length} tokens (data.max_length)")


def dropped(reason: str) -> Outcome:
    """The outcome of a row that is not used. ``reason`` goes on from "dropped 3 rows"."""
    return Outcome(None, [Remark(f"dropped {{}} {reason}")])


def with_remarks(outcome: Outcome, remarks: Sequence[Remark]) -> Outcome:
    """Add remarks to a row that is kept, each kind once. Of a dropped row, only the reason matters."""
    if outcome.encoded is None:
        return outcome
    by_text = {remark.text: remark for remark in (*outcome.remarks, *remarks)}
    return Outcome(outcome.encoded, list(by_text.values()))


UNTRAINED = dropped("marked as not to be trained")
