"""Continuing prompts of unequal lengths with no padding, which would move the chunks' borders."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import StoppingCriteriaList

from lightning_lora.cat.cache import Cache

Choose = Callable[[Tensor], Tensor]
"""Logits ``(rows, vocabulary)`` -> a token for each row."""


def continuations(
    new_cache: Callable[[int], Cache],
    prompts: Sequence[Tensor],
    count: int,
    choose: Choose,
    stops: Sequence[int],
    criteria: StoppingCriteriaList | None = None,
) -> list[Tensor]:
    """Up to ``count`` new tokens for each prompt, through the first of ``stops`` or until the ``criteria`` end it."""
    found: dict[int, Tensor] = {}
    for group in _groups([len(prompt) for prompt in prompts], count):
        answers = _together(new_cache, [prompts[row] for row in group], count, choose, stops, criteria)
        found |= zip(group, answers, strict=True)
    return [found[row] for row in range(len(prompts))]


def _groups(lengths: Sequence[int], count: int) -> Iterator[list[int]]:
    """A longer prompt joins a group if the wait for it takes fewer steps than an answer."""
    waiting = sorted(range(len(lengths)), key=lengths.__getitem__)
    while waiting:
        yield (group := [row for row in waiting if lengths[row] < lengths[waiting[0]] + count])
        del waiting[: len(group)]


def _together(
    new_cache: Callable[[int], Cache],
    prompts: list[Tensor],
    count: int,
    choose: Choose,
    stops: Sequence[int],
    criteria: StoppingCriteriaList | None,
) -> list[Tensor]:
    """All rows are prefilled as far as the shortest. From there, a row is fed its prompt until that runs out."""
    lengths, device = [len(prompt) for prompt in prompts], prompts[0].device
    tokens = torch.nn.functional.pad(pad_sequence(prompts, batch_first=True), (0, count))
    starts, stop_ids = (torch.tensor(values, dtype=torch.long, device=device) for values in (lengths, stops))
    ends, cache = starts + count, new_cache(tokens.shape[1] - 1)
    logits = cache.prefill(tokens[:, : min(lengths)])
    for place in range(min(lengths), tokens.shape[1]):
        is_new = starts <= place
        tokens[:, place] = chosen = choose(logits).where(is_new, tokens[:, place])
        is_end = torch.isin(chosen, stop_ids)
        if criteria:
            is_end |= criteria(tokens[:, : place + 1], logits)
        ends = ends.clamp(max=place + 1).where(is_new & is_end, ends)
        if place + 1 == tokens.shape[1] or ((stops or criteria) and ends.max() <= place + 1):
            break
        logits = cache.step(chosen)
    return [row[start:end] for row, start, end in zip(tokens, lengths, ends.tolist(), strict=True)]
