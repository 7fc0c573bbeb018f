"""Splitting a batch into model inputs, targets and prompts, and collating sampled answers into a batch.

A batch holds whole rows, padded on the right, with unshifted ``labels`` and ``prompt_lengths``. The padding may be a
real token's id, so no mask is ever found by comparing ids.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_lora.core.rows import IGNORE_INDEX
from lightning_lora.models.batch_layouts import prompt_lengths
from lightning_lora.models.padding import pad_rows

Batch = Mapping[str, Tensor]


class Sample(NamedTuple):
    """A prompt, and the answer that a model wrote for it, including its end token if it reached one."""

    prompt: list[int]
    answer: list[int]


class BatchParts(NamedTuple):
    """The three parts of a batch. Each is only as wide as its longest row.

    Attributes:
        model: ``input_ids`` and ``attention_mask`` of all but each row's last token, from position 0.
        labels: The shifted labels: the token that each position should predict, or -100.
        generation: ``input_ids`` and ``attention_mask`` of the prompts, padded on the left.
    """

    model: dict[str, Tensor]
    labels: Tensor
    generation: dict[str, Tensor]

    @property
    def prompts(self) -> list[list[int]]:
        """The token ids of each row's prompt. It is empty for a plain text, and for a row that only pads a batch."""
        ids, mask = self.generation["input_ids"], self.generation["attention_mask"].bool()
        return [row[is_real].tolist() for row, is_real in zip(ids, mask, strict=True)]


def split_batch(batch: Batch, padding: int) -> BatchParts:
    """Return the batch's model inputs, shifted labels and prompts. ``padding`` is the id to pad with."""
    ids = batch["input_ids"]
    mask = batch["attention_mask"][:, 1:]  # A position is an input only if a real token follows it.
    lengths = prompt_lengths(batch)
    width = min(int(lengths.max()), ids.shape[1])
    # These columns end each prompt at the right edge. A negative column is padding on the left.
    columns = torch.arange(-width, 0, device=ids.device) + lengths[:, None]
    prompts = ids.gather(1, columns.clamp(0, ids.shape[1] - 1)).where(columns >= 0, padding)
    model = {"input_ids": ids[:, :-1].where(mask.bool(), padding), "attention_mask": mask}
    return BatchParts(model, batch["labels"][:, 1:], {"input_ids": prompts, "attention_mask": (columns >= 0).long()})


def collate_samples(samples: Sequence[Sample], padding: int) -> dict[str, Tensor]:
    """Return a training batch whose targets are the answers. No samples give one short row with no target."""
    samples = samples or [Sample([padding] * 2, [])]
    return {
        "input_ids": pad_rows([prompt + answer for prompt, answer in samples], padding),
        "attention_mask": pad_rows([[1] * len(prompt + answer) for prompt, answer in samples], 0),
        "labels": pad_rows([[IGNORE_INDEX] * len(prompt) + answer for prompt, answer in samples], IGNORE_INDEX),
        "prompt_lengths": torch.tensor([len(prompt) for prompt, _ in samples]),
    }
