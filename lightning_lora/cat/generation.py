"""Continuing prompts of unequal lengths without padding them, for the Compress and Attend Transformer.

That model cuts a row into chunks of equally many tokens, and padding would move their borders.
"""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import StoppingCriteriaList

from lightning_lora.cat.cache import Cache

Choose = Callable[[Tensor], Tensor]
"""Maps logits, ``(rows, vocabulary)``, to the next token of each row."""


def generate_continuations(
    new_cache: Callable[[int], Cache],
    prompts: Sequence[Tensor],
    count: int,
    choose: Choose,
    stops: Sequence[int],
    criteria: StoppingCriteriaList | None = None,
) -> list[Tensor]:
    """Return up to ``count`` new tokens for each prompt.

    An answer ends early with the first token that is in ``stops``, which it includes, or once ``criteria`` hold.
    ``new_cache`` returns an empty cache with room for a given number of tokens.
    """
    by_row: dict[int, Tensor] = {}
    for group in _group_by_length([len(prompt) for prompt in prompts], count):
        answers = _generate_group(new_cache, [prompts[row] for row in group], count, choose, stops, criteria)
        by_row |= zip(group, answers, strict=True)
    return [by_row[row] for row in range(len(prompts))]


def _group_by_length(lengths: Sequence[int], count: int) -> Iterator[list[int]]:
    """Yield groups of rows whose prompts differ in length by less than an answer of ``count`` tokens."""
    waiting = sorted(range(len(lengths)), key=lengths.__getitem__)
    while waiting:
        group = [row for row in waiting if lengths[row] < lengths[waiting[0]] + count]
        yield group
        del waiting[: len(group)]


def _generate_group(
    new_cache: Callable[[int], Cache],
    prompts: list[Tensor],
    count: int,
    choose: Choose,
    stops: Sequence[int],
    criteria: StoppingCriteriaList | None,
) -> list[Tensor]:
    """Generate for one batch. All rows are prefilled as far as the shortest prompt, and the rest is fed stepwise."""
    lengths = [len(prompt) for prompt in prompts]
    device = prompts[0].device
    tokens = torch.nn.functional.pad(pad_sequence(prompts, batch_first=True), (0, count))
    stop_ids = torch.tensor(stops, dtype=torch.long, device=device)
    starts = torch.tensor(lengths, dtype=torch.long, device=device)
    ends = starts + count
    cache = new_cache(tokens.shape[1] - 1)
    logits = cache.prefill(tokens[:, : min(lengths)])
    for position in range(min(lengths), tokens.shape[1]):
        is_new = starts <= position
        chosen = choose(logits).where(is_new, tokens[:, position])  # A row that is still in its prompt follows that.
        tokens[:, position] = chosen
        is_end = torch.isin(chosen, stop_ids)
        if criteria:
            is_end |= criteria(tokens[:, : position + 1], logits)
        # A row that stops here ends after this position, unless it has ended earlier.
        ends = ends.clamp(max=position + 1).where(is_new & is_end, ends)
        can_end_early = bool(stops or criteria)  # If not, reading `ends` would wait for the device in vain.
        if position + 1 == tokens.shape[1] or (can_end_early and ends.max() <= position + 1):
            break
        logits = cache.step(chosen)
    return [row[start:end] for row, start, end in zip(tokens, lengths, ends.tolist(), strict=True)]
