"""A score's shares by position, laid over the row's tokens and turns."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import groupby

import torch
from torch import Tensor

from lightning_lora.core.rows import IGNORE_INDEX
from lightning_lora.influence.result import Attribution, Stretch

Decode = Callable[[Sequence[int]], str]

_CONTEXT = 8


def attribution(
    batch: Mapping[str, Tensor],
    shares: Mapping[int, Tensor],
    score: float,
    decode: Decode,
    has_encoder: bool,
    generates: bool = True,
) -> Attribution:
    """``batch`` has one row, and ``shares`` its parts of ``score`` for each length of sequence that a layer saw.

    A position that predicts a target gives its share to that target, and any other to its own token.
    """
    ids = batch["input_ids"][0].cpu()
    is_real = batch["attention_mask"][0].cpu().bool() if "attention_mask" in batch else torch.ones_like(ids).bool()
    labels = batch["labels"].cpu().flatten() if "labels" in batch else torch.empty(0)
    scores = shares.get(len(ids), torch.zeros(len(ids)))
    are_tokens = not labels.is_floating_point() and (has_encoder or len(labels) == len(ids))
    if not generates or batch.get("labels", ids).ndim < 2 or not are_tokens:
        turns = [("text", ids[is_real], scores[is_real])]
    elif has_encoder:
        widths = (width for width in (len(labels), len(labels) + 1) if width != len(ids) and width in shares)
        decoder = next((shares[width][: len(labels)] for width in widths), torch.zeros(len(labels)))
        is_target = labels != IGNORE_INDEX
        turns = [("prompt", ids[is_real], scores[is_real]), ("reply", labels[is_target], decoder[is_target])]
    else:
        is_target = labels != IGNORE_INDEX
        predicts = torch.cat([is_target[1:], torch.tensor([False])])
        scores = torch.zeros_like(scores).index_add_(0, torch.arange(len(ids)) + predicts, scores)
        turns = list(_turns(ids[is_real], scores[is_real], is_target[is_real]))
    stretches = [Stretch(name, *_pieces(tokens.tolist(), parts.tolist(), decode)) for name, tokens, parts in turns]
    return Attribution(stretches, score - sum(sum(stretch.scores) for stretch in stretches))


def _turns(ids: Tensor, scores: Tensor, is_target: Tensor) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Each run of targets is a reply, and what comes before it is its prompt."""
    if is_target[1:].all():
        yield "text", ids, scores
        return
    runs = [(is_reply, len(list(run))) for is_reply, run in groupby(is_target.tolist())]
    replies, start, number = sum(is_reply for is_reply, _ in runs), 0, 1
    for is_reply, length in runs:
        name = ("reply" if is_reply else "prompt") + (f" {number}" if replies > 1 else "")
        yield name if number <= replies else "end", ids[start : start + length], scores[start : start + length]
        start, number = start + length, number + is_reply


def _pieces(ids: list[int], scores: list[float], decode: Decode) -> tuple[list[str], list[float]]:
    """Each token's text. Tokens that hold part of a character are joined, and those before decide about spaces."""
    texts, sums, done = [], [], 0
    for stop in range(1, len(ids) + 1):
        start = max(0, done - _CONTEXT)
        text = decode(ids[start:stop])[len(decode(ids[start:done])) :]
        if not text.endswith("\ufffd") or stop == len(ids):
            texts.append(text)
            sums.append(sum(scores[done:stop]))
            done = stop
    return texts, sums
