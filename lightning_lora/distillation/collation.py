"""A batch's three parts: what the models read, what they are scored on, and the prompts that answers are sampled from.

A batch holds whole rows, padded on the right, with unshifted ``labels`` and ``prompt_lengths``. The padding may be a
real token's id, so no mask is ever found by comparing ids.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lightning_lora.core.rows import IGNORE_INDEX

Batch = Mapping[str, Tensor]


class Sample(NamedTuple):
    """A prompt, and the answer that a model wrote for it, through its end token if it reached one."""

    prompt: list[int]
    answer: list[int]


class Parts(NamedTuple):
    """Each is only as wide as its longest row.

    Attributes:
        model: ``input_ids`` and ``attention_mask`` of all but each row's last token, from position 0.
        labels: Already shifted: the token that each position should predict, or -100.
        generation: ``input_ids`` and ``attention_mask`` of the prompts, padded on the left.
    """

    model: dict[str, Tensor]
    labels: Tensor
    generation: dict[str, Tensor]

    @property
    def prompts(self) -> list[list[int]]:
        """A plain text and an idle row have an empty one."""
        ids, mask = self.generation["input_ids"], self.generation["attention_mask"].bool()
        return [row[is_real].tolist() for row, is_real in zip(ids, mask, strict=True)]


def split_batch(batch: Batch, padding: int) -> Parts:
    ids, labels, mask = batch["input_ids"], batch["labels"], batch["attention_mask"][:, 1:]
    lengths = batch["prompt_lengths"] if "prompt_lengths" in batch else (labels != IGNORE_INDEX).int().argmax(1)
    width = min(int(lengths.max()), ids.shape[1])
    columns = torch.arange(-width, 0, device=ids.device) + lengths[:, None]
    prompts = ids.gather(1, columns.clamp(0, ids.shape[1] - 1)).where(columns >= 0, padding)
    model = {"input_ids": ids[:, :-1].where(mask.bool(), padding), "attention_mask": mask}
    return Parts(model, labels[:, 1:], {"input_ids": prompts, "attention_mask": (columns >= 0).long()})


def collate_samples(samples: Sequence[Sample], padding: int) -> dict[str, Tensor]:
    """No samples give a short row with no target."""
    samples = samples or [Sample([padding] * 2, [])]

    def padded(rows: Sequence[list[int]], filler: int) -> Tensor:
        return pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=filler)

    return {
        "input_ids": padded([prompt + answer for prompt, answer in samples], padding),
        "attention_mask": padded([[1] * len(prompt + answer) for prompt, answer in samples], 0),
        "labels": padded([[IGNORE_INDEX] * len(prompt) + answer for prompt, answer in samples], IGNORE_INDEX),
        "prompt_lengths": torch.tensor([len(prompt) for prompt, _ in samples]),
    }
