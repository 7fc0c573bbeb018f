"""Storing sampled answers: DistiLLM's replay buffer, and a compact form for checkpoints."""

from collections import deque
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from lightning_lora.distillation.collation import Sample


class ReplayBuffer:
    """The latest samples, as tokens on the CPU."""

    def __init__(self, capacity: int) -> None:
        self.samples: deque[Sample] = deque(maxlen=capacity)

    @property
    def is_full(self) -> bool:
        """Whether a new sample would push out the oldest."""
        return len(self.samples) == self.samples.maxlen

    def draw(self, count: int, random: np.random.Generator) -> list[Sample]:
        """Return up to ``count`` samples, drawn uniformly without replacement. They stay in the buffer."""
        chosen = random.choice(len(self.samples), min(count, len(self.samples)), replace=False)
        return [self.samples[index] for index in chosen]


def pack_samples(samples: Iterable[Sample]) -> dict[str, Tensor]:
    """Return all prompts and answers as one tensor of ``tokens``, with the ``lengths`` that divide it."""
    pieces = [piece for sample in samples for piece in sample]
    return {
        "tokens": torch.tensor([token for piece in pieces for token in piece], dtype=torch.int32),
        "lengths": torch.tensor([len(piece) for piece in pieces], dtype=torch.int32),
    }


def unpack_samples(state: Mapping[str, Tensor]) -> Sequence[Sample]:
    """Return the samples that :func:`pack_samples` stored."""
    pieces = [piece.tolist() for piece in state["tokens"].split(state["lengths"].tolist())]
    prompts = pieces[::2]
    answers = pieces[1::2]
    return list(map(Sample, prompts, answers))
