"""The learning-rate schedule."""

import math
from dataclasses import dataclass


@dataclass
class WarmupCosine:
    """The share of the peak rate at each step: a linear rise, then half a cosine towards 0. No step gets 0.

    ``LambdaLR`` saves these fields with its state, so a resumed run keeps a restarted schedule's ``first_step``.
    """

    steps: int
    warmup_fraction: float
    first_step: int = 0

    def __call__(self, step: int) -> float:
        step -= self.first_step
        warmup = math.ceil(self.warmup_fraction * self.steps)
        if step < warmup:
            return (step + 1) / warmup
        return (1 + math.cos(math.pi * min(1, (step - warmup) / max(1, self.steps - warmup)))) / 2


@dataclass
class FlooredCosine(WarmupCosine):
    """For pre-training: it rises from 0, and falls to ``floor``."""

    floor: float = 0.0

    def __call__(self, step: int) -> float:
        if step - self.first_step < (warmup := math.ceil(self.warmup_fraction * self.steps)):
            return (step - self.first_step) / warmup
        return self.floor + (1 - self.floor) * super().__call__(step)
