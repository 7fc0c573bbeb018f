"""Splitting a row's score among its tokens, prompts and replies.

A *target* is a token on which the loss is computed, and a run of targets is shown as a *reply*.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_lora.core.rows import IGNORE_INDEX
from lightning_lora.influence.result import Attribution, TokenSpan

Decode = Callable[[Sequence[int]], str]
"""A function that turns token ids into text."""

_DECODING_CONTEXT = 8


class _EncodedSpan(NamedTuple):
    """A :class:`TokenSpan` whose tokens are still ids."""

    name: str
    ids: Tensor
    scores: Tensor


def attribute_to_tokens(
    batch: Mapping[str, Tensor],
    contributions: Mapping[int, Tensor],
    score: float,
    decode: Decode,
    has_encoder: bool,
    generates: bool = True,
    special_ids: Collection[int] = (),
) -> Attribution:
    """Assign each position's part of a row's score to a token, and group the tokens into prompts and replies.

    A position that predicts a target gives its part to that target. Any other position gives it to its own token.

    Args:
        batch: A batch of one row.
        contributions: The score's parts by position, for each sequence length that a layer saw.
        score: The row's whole score. What the tokens do not account for becomes the remainder.
        decode: Turns token ids into text.
        has_encoder: Whether the model is an encoder-decoder, whose labels are a sequence of their own.
        generates: Whether the model generates text. If not, its labels are classes.
        special_ids: The tokens that the tokenizer adds to a text, such as ``[CLS]``. A classifier reads its whole row
            at such a position, so the part of the score there goes to the remainder and not to the token.
    """
    ids = batch["input_ids"][0].cpu()
    is_real = batch["attention_mask"][0].cpu().bool() if "attention_mask" in batch else torch.ones_like(ids).bool()
    labels = batch["labels"].cpu().flatten() if "labels" in batch else torch.empty(0)
    scores = contributions.get(len(ids), torch.zeros(len(ids)))
    labels_are_tokens = (
        generates
        and batch.get("labels", ids).ndim >= 2
        and not labels.is_floating_point()
        and (has_encoder or len(labels) == len(ids))
    )
    is_target = labels != IGNORE_INDEX

    if not labels_are_tokens:
        scores = scores.masked_fill(torch.isin(ids, ids.new_tensor(list(special_ids))), 0)
        encoded = [_EncodedSpan("text", ids[is_real], scores[is_real])]
    elif has_encoder:
        reply_scores = _decoder_scores(contributions, len(labels), encoder_length=len(ids))
        encoded = [
            _EncodedSpan("prompt", ids[is_real], scores[is_real]),
            _EncodedSpan("reply", labels[is_target], reply_scores[is_target]),
        ]
    else:
        predicts_target = torch.cat([is_target[1:], torch.tensor([False])])
        # A position that predicts a target passes its score on to the next position, which holds that target.
        receivers = torch.arange(len(ids)) + predicts_target
        scores = torch.zeros_like(scores).index_add_(0, receivers, scores)
        if rejected_start := int(batch.get("rejected_starts", 0)):
            starts = [int(batch["prompt_lengths"]), rejected_start]
            parts = (values[is_real].tensor_split(starts) for values in (ids, scores))
            encoded = list(map(_EncodedSpan, ("prompt", "chosen", "rejected"), *parts))
        else:
            encoded = list(_split_into_turns(ids[is_real], scores[is_real], is_target[is_real]))

    spans = [_decode_span(span, decode) for span in encoded]
    return Attribution(spans, remainder=score - sum(sum(span.scores) for span in spans))


def _decoder_scores(contributions: Mapping[int, Tensor], label_count: int, encoder_length: int) -> Tensor:
    """Return the decoder's part of the score for each label.

    The decoder is recognised by its sequence length. That is the number of labels, or one more if the labels were
    padded so that the decoder's length differs from the encoder's.
    """
    for length in (label_count, label_count + 1):
        if length != encoder_length and length in contributions:
            return contributions[length][:label_count]
    return torch.zeros(label_count)


def _split_into_turns(ids: Tensor, scores: Tensor, is_target: Tensor) -> Iterator[_EncodedSpan]:
    """Yield each run of targets as a reply, and the tokens before it as its prompt."""
    if is_target[1:].all():  # The row is a plain text. Its first token cannot be a target, as nothing predicts it.
        yield _EncodedSpan("text", ids, scores)
        return
    runs = [(is_reply, len(list(run))) for is_reply, run in groupby(is_target.tolist())]
    reply_count = sum(is_reply for is_reply, _ in runs)
    start = 0
    turn = 1
    for is_reply, length in runs:
        name = "reply" if is_reply else "prompt"
        if turn > reply_count:
            name = "end"
        elif reply_count > 1:
            name = f"{name} {turn}"
        yield _EncodedSpan(name, ids[start : start + length], scores[start : start + length])
        start += length
        if is_reply:
            turn += 1


def _decode_span(span: _EncodedSpan, decode: Decode) -> TokenSpan:
    """Decode each token. Tokens that hold only some bytes of a character are joined, and their scores are added."""
    ids = span.ids.tolist()
    scores = span.scores.tolist()
    texts = []
    sums = []
    done = 0
    for stop in range(1, len(ids) + 1):
        # Whether a token starts with a space can depend on the tokens before it, so some of those are decoded too.
        start = max(0, done - _DECODING_CONTEXT)
        context = decode(ids[start:done])
        text = decode(ids[start:stop])[len(context) :]
        if not text.endswith("\N{REPLACEMENT CHARACTER}") or stop == len(ids):
            texts.append(text)
            sums.append(sum(scores[done:stop]))
            done = stop
    return TokenSpan(span.name, texts, sums)
