"""The encoder of *pairs*, which are prompts with a chosen and a rejected reply.

A *side* is the prompt with one of the replies. In the text of a ``RowWarning``, ``{}`` stands for a number of rows.
"""

from collections.abc import Sequence
from itertools import chain, takewhile

import torch
from torch import Tensor

from lightning_lora.datamodules.formatting.example import Example, Pair
from lightning_lora.datamodules.formatting.row_warnings import DropReason, RowWarning
from lightning_lora.datamodules.formatting.templates import Template
from lightning_lora.datamodules.formatting.templates.literal import Span
from lightning_lora.datamodules.tokenization.encoders.base import (
    Encoded,
    EncodeResult,
    add_warnings,
    drop_row,
    truncation_warning,
)
from lightning_lora.datamodules.tokenization.encoders.generative import CausalEncoder, shorten_prompt

_SAME_REPLIES = drop_row(DropReason.NO_PREFERENCE, "whose two replies are the same")
_SAME_AFTER_CUT = drop_row(
    DropReason.TOO_LONG, "whose two replies are the same as far as they fit", "Raise data.max_length."
)
_OTHER_PROMPTS = drop_row(DropReason.NO_PREFERENCE, "whose two conversations differ in a prompt before any reply")
_MISSING_REPLY = drop_row(DropReason.NO_PREFERENCE, "with a blank reply")
_SHORTENED_PROMPT = RowWarning("shortened the prompt of {} from the left, to fit data.max_length")


class PairEncoder:
    """Encodes pairs for a causal model. A row with one reply or none, such as a query, is encoded as for fine-tuning.

    If a side is too long, the prompt first loses its start, down to half the limit. The replies then lose their ends.

    Args:
        template: Lays out prompts and replies.
        max_length: The most tokens in a side.
    """

    def __init__(self, template: Template, max_length: int) -> None:
        self._max_length = max_length
        self._start_ids = template.tokenizer.start_ids
        self._singles = CausalEncoder(template, max_length, train_on_prompts=False)
        self._sides = _UncutEncoder(template, max_length, train_on_prompts=False)

    def encode(self, examples: Sequence[Example], needs_answers: bool) -> list[EncodeResult]:
        """Return a result for each example. Without ``needs_answers``, only the prompt of a pair is encoded."""
        if not (needs_answers and examples and isinstance(examples[0], Pair)):
            singles = [example.prompt if isinstance(example, Pair) else example for example in examples]
            return self._singles.encode(singles, needs_answers)
        pairs = [example for example in examples if isinstance(example, Pair)]
        sides = self._sides.encode([side for pair in pairs for side in pair.sides()], needs_answers=True)
        return list(map(self._join, pairs, sides[::2], sides[1::2]))

    def length(self, row: Encoded) -> int:
        """Return the number of tokens in the prompt and both replies."""
        return len(row.ids) + len(row.second)

    def collate(self, rows: Sequence[Encoded]) -> dict[str, Tensor]:
        """Return a causal batch of ``[prompt, chosen, rejected]``, whose ``rejected_starts`` are 0 for other rows."""
        batch = self._singles.collate([row._replace(ids=[*row.ids, *row.second]) for row in rows])
        starts = [len(row.ids) if row.second else 0 for row in rows]
        return batch | {"rejected_starts": torch.tensor(starts or [0])}

    def _join(self, pair: Pair, chosen: EncodeResult, rejected: EncodeResult) -> EncodeResult:
        if any(reply and reply[0]["role"] != "assistant" for reply in (pair.chosen, pair.rejected)):
            return _OTHER_PROMPTS
        if chosen.encoded is None or rejected.encoded is None:
            dropped = chosen if chosen.encoded is None else rejected
            return _MISSING_REPLY if dropped.warnings[0].drop_reason is DropReason.NO_ANSWER else dropped
        sides = [chosen.encoded, rejected.encoded]
        if sides[0].ids == sides[1].ids or pair.has_same_replies:
            return _SAME_REPLIES

        warnings = [*chosen.warnings, *rejected.warnings]
        longest_reply = max(len(side.ids) - side.bounds[0] for side in sides)
        prompt_limit = max(self._max_length - longest_reply, self._max_length // 2, 1)
        if any(side.bounds[0] > prompt_limit for side in sides):
            warnings.append(_SHORTENED_PROMPT)
        sides = [self._with_shorter_prompt(side, prompt_limit) for side in sides]
        if any(len(side.ids) > self._max_length for side in sides):
            warnings.append(truncation_warning(self._max_length))
        return add_warnings(_as_one_row(*(_cut(side, self._max_length) for side in sides)), warnings)

    def _with_shorter_prompt(self, side: Encoded, limit: int) -> Encoded:
        ids = shorten_prompt(side.ids, side.bounds[0], limit, self._start_ids)
        removed = len(side.ids) - len(ids)
        return Encoded(ids, [bound - removed for bound in side.bounds])


class _UncutEncoder(CausalEncoder):
    """Encodes one side up to its last target, and leaves the cutting to :class:`PairEncoder`."""

    def _truncate(self, ids: list[int], spans: list[Span], prompt_length: int) -> EncodeResult:
        bounds = [max(1, bound) for start, stop in spans if start < stop for bound in (start, stop)]
        return EncodeResult(Encoded(ids[: bounds[-1]], bounds)) if bounds else _MISSING_REPLY


def _cut(side: Encoded, limit: int) -> Encoded:
    """Return a side up to its last target within ``limit`` tokens."""
    spans = [(start, min(stop, limit)) for start, stop in side.spans if start < limit]
    return Encoded(side.ids[: spans[-1][1] if spans else 0], list(chain.from_iterable(spans)))


def _as_one_row(chosen: Encoded, rejected: Encoded) -> EncodeResult:
    """Join two sides. If a template lays the prompt out differently for them, each keeps its own end of it."""
    if chosen.ids == rejected.ids:
        return _SAME_AFTER_CUT
    prompts = zip(chosen.ids[: chosen.bounds[0]], rejected.ids[: rejected.bounds[0]], strict=False)
    shared = sum(1 for _ in takewhile(lambda tokens: tokens[0] == tokens[1], prompts))
    if not shared:
        return _OTHER_PROMPTS
    bounds = [*chosen.bounds, *(bound - shared + len(chosen.ids) for bound in rejected.bounds)]
    return EncodeResult(Encoded(chosen.ids, bounds, prompt_length=shared, second=rejected.ids[shared:]))
