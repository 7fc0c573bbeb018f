"""The interface of an encoder, the form of its results, and the helpers that all encoders use.

An *encoder* here turns examples, which hold the content of one row each, into token ids. It is no part of a
transformer. In the text of a ``RowWarning``, ``{}`` stands for a number of rows, such as "3 rows".
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from lightning_lora.datamodules.formatting.example import Example
from lightning_lora.datamodules.formatting.row_warnings import DropReason, RowWarning
from lightning_lora.models.padding import pad_rows


class Encoded(NamedTuple):
    """One row's tokens and targets. The fingerprint of queries is made from its ``repr``, so that must not change.

    Attributes:
        ids: The input's token ids.
        bounds: The start and the stop of each trained span of ``ids``, as ``[start, stop, start, stop, ...]``.
        prompt_length: The number of tokens before the last reply, or 0 if truncation removed that reply.
        second: The target ids for a decoder, the token type ids for a classifier, or the ids of a pair's rejected
            reply. The ``bounds`` of a pair count on through those, as if they followed ``ids``.
        label: A class's index, or a number to predict, or NaN for no label. For a multi-label row it is the lowest
            index, or -1 if the row is labelled as having no class.
        classes: The indices of all the classes of a multi-label row.
    """

    ids: list[int]
    bounds: Sequence[int] = ()
    prompt_length: int = 0
    second: Sequence[int] = ()
    label: float = math.nan
    classes: Sequence[int] = ()

    @property
    def spans(self) -> list[tuple[int, int]]:
        """The ``(start, stop)`` of each trained span of ``ids``."""
        return list(zip(self.bounds[::2], self.bounds[1::2], strict=True))

    @property
    def replies_before_cut(self) -> int | None:
        """How many replies carry a loss, if the row is a conversation that was truncated before its last reply."""
        return len(self.spans) if self.spans and not self.prompt_length else None


class EncodeResult(NamedTuple):
    """A row's tokens, which are ``None`` if it is dropped, and the warnings about it."""

    encoded: Encoded | None
    warnings: Sequence[RowWarning] = ()


class Encoder(Protocol):
    """Turns examples into token ids, and those into batches, for one kind of model."""

    def encode(self, examples: Sequence[Example], needs_answers: bool) -> list[EncodeResult]:
        """Return a result for each example. If ``needs_answers``, one without its label or response is dropped."""

    def length(self, row: Encoded) -> int:
        """Return how many tokens the model takes in for a row."""

    def collate(self, rows: Sequence[Encoded]) -> dict[str, Tensor]:
        """Return a batch that is padded on the right. Without rows, return one short row that has no label."""


def pad_right(rows: Sequence[Sequence[int]], padding: int) -> Tensor:
    """Return the rows as a tensor of shape ``(rows, longest row)``, which has a column even if all are empty."""
    return pad_rows([row or [padding] for row in rows], padding)


def model_inputs(rows: Sequence[Encoded], padding: int) -> dict[str, Tensor]:
    """Return ``input_ids`` and ``attention_mask``. The mask comes from the lengths, as padding may be a real token."""
    input_ids = pad_right([row.ids for row in rows], padding)
    lengths = torch.tensor([len(row.ids) for row in rows])
    return {"input_ids": input_ids, "attention_mask": (torch.arange(input_ids.shape[1]) < lengths[:, None]).long()}


def with_row_ids(batch: dict[str, Tensor], ids: Sequence[int]) -> dict[str, Tensor]:
    """Return a batch with its rows' ids under ``rows``.

    If there are no ids, because this process's rows have run out, the batch's one placeholder row gets the id -1.
    """
    return batch | {"rows": torch.tensor(list(ids) or [-1])}


def truncation_warning(max_length: int) -> RowWarning:
    """Return the warning for a row that was truncated to ``max_length`` tokens."""
    return RowWarning(f"cut {{}} to {max_length} tokens (data.max_length)")


def drop_row(reason: DropReason, description: str, advice: str = "") -> EncodeResult:
    """Return the result for a row that is not used. ``description`` continues the words "dropped 3 rows"."""
    return EncodeResult(None, [RowWarning(f"dropped {{}} {description}", advice=advice, drop_reason=reason)])


def add_warnings(result: EncodeResult, warnings: Sequence[RowWarning]) -> EncodeResult:
    """Add warnings to a row that is kept, each kind once. A dropped row keeps only the reason for dropping it."""
    if result.encoded is None or not (warnings or result.warnings):
        return result
    by_text = {warning.text: warning for warning in (*result.warnings, *warnings)}
    return EncodeResult(result.encoded, list(by_text.values()))


MASKED_ROW = drop_row(DropReason.MASKED, "marked as not to be trained")
