"""The learning-rate schedules."""

import math
from dataclasses import dataclass


@dataclass
class WarmupCosine:
    """Gives the fraction of the peak rate at each step: a linear rise, then half a cosine towards 0. No step gets 0.

    The schedule lasts ``steps`` updates and begins at ``first_step``, which is above 0 if it was restarted during a
    run. ``LambdaLR`` saves these fields with its state, so a resumed run keeps them.

    >>> [round(WarmupCosine(steps=4, warmup_fraction=0.5)(step), 2) for step in range(4)]
    [0.5, 1.0, 1.0, 0.5]
    """

    steps: int
    warmup_fraction: float
    first_step: int = 0

    def __call__(self, step: int) -> float:
        step -= self.first_step
        warmup = math.ceil(self.warmup_fraction * self.steps)
        if step < warmup:
            return (step + 1) / warmup
        progress = min(1, (step - warmup) / max(1, self.steps - warmup))
        return (1 + math.cos(math.pi * progress)) / 2


@dataclass
class FlooredCosine(WarmupCosine):
    """The schedule of pre-training, which rises from 0 and decays to ``floor`` times the peak rate."""

    floor: float = 0.0

    def __call__(self, step: int) -> float:
        warmup = math.ceil(self.warmup_fraction * self.steps)
        if step - self.first_step < warmup:
            return (step - self.first_step) / warmup
        return self.floor + (1 - self.floor) * super().__call__(step)
